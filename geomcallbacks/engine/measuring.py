"""Taking one step's measurements, for all the measures that are due."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from geomcallbacks.errors import (
    MeasurementError,
    SetupError,
    describe_error,
    is_out_of_memory,
    without_locals,
)
from geomcallbacks.functional.estimate import without_more_examples
from geomcallbacks.functional.tensors import NOT_FINITE
from geomcallbacks.history import Curve, Info, Measurement, topics
from geomcallbacks.interrupts import GaveWay, give_way
from geomcallbacks.model import BoundModel
from geomcallbacks.model.rehearsal import compare_with_engine
from geomcallbacks.notes import UNCONFIRMED, Note, NoteKind, reason_in

from .announcing import announce_new_doubts
from .baselines import announce_halving, explain_first_values
from .binding import BoundMeasures
from .measure import AnyMeasure, cohorts_of
from .run import Run
from .shared_pass import SharedPass

_CURVE_DIGITS = 5
OUT_OF_MEMORY = NoteKind("out_of_memory", "{error}", "Lower HeldOut's batch_size.")
_NO_VALUE = NoteKind(
    "no_value", "the measure yielded no value", "Have compute yield each of its metric_names."
)
_NOT_A_NUMBER = NoteKind(
    "not_a_number", "the value is {value}", "Check what it is computed from, and the learning rate."
)

Task = tuple[int, str]
"""A measure's index, and a group."""


class Failure(NamedTuple):
    measure: int
    group: str
    kind: str
    reason: str
    in_setup: bool


@dataclass
class Outcome:
    """Holds what the first rank sends to the others. It knows a measure by its index."""

    measurement: Measurement
    others: list[Curve | Info] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """A shared pass is split evenly among the measures that used it."""
    gave_way: bool = False
    """Whether a rank dropped its work for a signal. The values are then incomplete."""


class Measurer:
    """Takes one round. All ranks collect; the first computes, and sends the others the outcome."""

    def __init__(
        self, measures: BoundMeasures, run: Run, on_activity: Callable[[str], Any]
    ) -> None:
        self._bound, self._measures, self._run = measures, measures.active, run
        self._step, self._on_activity = run.now.step, on_activity
        self._errors: dict[Task, Exception] = {}
        self._outcome = Outcome(Measurement(self._step, {}))

    def record(self, due: Sequence[int], first: bool) -> Outcome:
        """Adds the values of these measures to the history, unless a signal comes between.

        In the ``first`` round of a run, a mistake in the setup is an error and not a gap.
        """
        run = self._run
        with run.ranks.with_heartbeat() as self._ranks:
            self._take([(index, group) for index in due for group in self._measures[index].groups])
            models = dict.fromkeys(self._measures[index].model for index in due)
            halved = [model for model in models if self._retry_in_halves(model)]
        outcome = self._outcome
        if outcome.gave_way:
            run.console.say(f"The measurement of step {self._step} gave way to a signal.")
            return outcome
        self._report_failures(first)
        for model in halved:
            announce_halving(model, self._measures, run)
        announce_new_doubts(self._bound, outcome.measurement, run)
        explain_first_values(outcome.measurement, run.history)
        for entry in outcome.others:
            run.history.add(entry)
        run.history.add(outcome.measurement)
        return outcome

    def _report_failures(self, first: bool) -> None:
        """Raises for a mistake in the setup or a strict measure's failure. Warns of the rest."""
        for index, group, kind, reason, in_setup in self._outcome.failures:
            measure = self._measures[index]
            text = f"{measure.label} failed on group {group!r} at step {self._step}: {reason}"
            if first and in_setup and measure.has_arguments:
                raise SetupError(text)
            if measure.strict:
                raise MeasurementError(text) from self._errors.get((index, group))
            if reason_in(reason, NOT_FINITE) and self._run.history.info(topics.JUMP):
                continue  # the event says more
            self._run.console.warn_once(
                (measure.label, kind),
                f"{text}\nSuch failures leave gaps, with their reasons in "
                "history.notes(key). Pass strict=True to raise instead.",
            )

    def _take(self, tasks: Sequence[Task]) -> None:
        passes: dict[tuple[BoundModel, int], list[Task]] = defaultdict(list)
        cohorts, ranks = cohorts_of(self._measures), self._ranks
        for index, name in tasks:
            passes[self._measures[index].model, cohorts[index]].append((index, name))
        for (model, _), cohort in passes.items():
            compare_with_engine(model)
            # BatchNorm's statistics differ by rank, and the first rank's are those that get saved.
            buffers = ranks.from_first(model.buffers()) if ranks.size > 1 else {}
            with model.using_buffers(buffers), model.outside_training():
                for name, group in model.groups.items():
                    with closing(SharedPass(model, group, self._step)) as shared:
                        self._measure_group(shared, [n for n, wanted in cohort if wanted == name])
                    ranks.wait()
        self._outcome = ranks.from_first(self._outcome)

    def _retry_in_halves(self, model: BoundModel) -> bool:
        """Tries again what ran out of memory, and returns whether smaller micro-batches helped."""
        whole = useful = model.drawn
        while failed := self._out_of_memory(model):
            gc.collect()
            if self._outcome.gave_way or not model.halve():
                break
            for failure in failed:
                self._forget(failure)
            self._take([(failure.measure, failure.group) for failure in failed])
            useful = model.drawn if len(self._out_of_memory(model)) < len(failed) else useful
        model.drawn = whole if self._outcome.gave_way else useful
        return model.drawn is not whole

    def _out_of_memory(self, model: BoundModel) -> list[Failure]:
        own = (f for f in self._outcome.failures if self._measures[f.measure].model is model)
        return [failure for failure in own if reason_in(failure.reason, OUT_OF_MEMORY)]

    def _forget(self, failure: Failure) -> None:
        self._outcome.failures.remove(failure)
        for key in self._measures[failure.measure].keys(failure.group):
            self._outcome.measurement.values.pop(key, None)
            self._outcome.measurement.notes.pop(key, None)

    def _measure_group(self, shared: SharedPass, indices: Sequence[int]) -> None:
        group, ready = shared.group.name, []
        for index in indices:
            with self._attempt(index, group):
                self._measures[index].collect(shared)
                ready.append(index)
        began = time.perf_counter()
        shared.run(self._ranks, self._on_activity)
        seconds = time.perf_counter() - began
        self._outcome.gave_way |= shared.gave_way
        for index in ready if self._ranks.is_first else ():
            self._outcome.seconds[index] += seconds / len(ready)
            if not self._outcome.gave_way:
                self._compute(shared, index)

    def _compute(self, shared: SharedPass, index: int) -> None:
        measure, group = self._measures[index], shared.group.name
        is_whole = shared.group.examples < measure.model.spec.size
        with self._attempt(index, group):
            for name, value in measure.compute(shared):
                key = measure.key(name, group)
                self._record(key, value, measure.doubt_about(name, shared.group), is_whole)
                give_way()
        self._leave_gaps(measure, group, _NO_VALUE())

    @contextmanager
    def _attempt(self, index: int, group: str) -> Iterator[None]:
        began, measure = time.perf_counter(), self._measures[index]
        try:
            yield
        except GaveWay:
            self._outcome.gave_way = True
        except Exception as error:
            in_setup = isinstance(error, SetupError) and not is_out_of_memory(error)
            kind = type(error).__name__
            reason = _note_of(error, str(error) if in_setup else describe_error(error))
            self._outcome.failures.append(Failure(index, group, kind, reason, in_setup))
            if measure.strict:
                self._errors[index, group] = without_locals(error)
            self._leave_gaps(measure, group, reason)
        self._outcome.seconds[index] += time.perf_counter() - began

    def _leave_gaps(self, measure: AnyMeasure, group: str, reason: str) -> None:
        measurement = self._outcome.measurement
        for key in measure.keys(group):
            if key not in measurement.values:
                measurement.values[key], measurement.notes[key] = None, reason

    def _record(self, key: str, value: Any, doubt: str | None, is_whole: bool) -> None:
        self._on_activity(key)
        if isinstance(value, Info):
            self._outcome.others.append(value)
            return
        try:
            if isinstance(value, Mapping):
                columns = {str(name): [*map(_rounded, column)] for name, column in value.items()}
                self._outcome.others.append(Curve(self._step, key, columns))
                return
            number = as_number(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise SetupError(
                f"{key!r} must be one number, or a mapping of columns of numbers ({error})."
            ) from error
        measurement = self._outcome.measurement
        note = Note(doubt and UNCONFIRMED(doubt=doubt), getattr(value, "note", None))
        note = without_more_examples(note) if note and is_whole else note
        measurement.values[key] = number if math.isfinite(number) else None
        if note or not math.isfinite(number):
            measurement.notes[key] = note or _NOT_A_NUMBER(value=number)


def _note_of(error: Exception, text: str) -> str:
    """Returns the note for a gap. An error that was raised with a note passes on its remedy."""
    if error.args and isinstance(own := error.args[0], Note) and own:
        kind = own.reasons[0].kind
        return NoteKind(kind.code, "{error}", kind.remedy)(error=text)
    return OUT_OF_MEMORY(error=text) if is_out_of_memory(error) else text


def as_number(value: Any) -> float:
    """Converts a Python or NumPy number, or a tensor with one element. Text is no number."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{value!r} is text")
    return float(value.item() if hasattr(value, "item") else value)


def _rounded(value: Any) -> float | None:
    number = as_number(value)
    return float(f"{number:.{_CURVE_DIGITS}g}") if math.isfinite(number) else None
