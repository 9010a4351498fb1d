"""Taking one step's measurements, for all the callbacks that are due."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from geomcallbacks.console import Console, describe_error
from geomcallbacks.errors import SetupError
from geomcallbacks.history import Curve, Entry, Measurement
from geomcallbacks.measures.shared_pass import SharedPass
from geomcallbacks.model.bound import Subject
from geomcallbacks.model.ranks import Ranks

if TYPE_CHECKING:
    from geomcallbacks.measures.base import MeasuringCallback

Columns = Mapping[str, Sequence[float]]
Reading = tuple[str, float | Columns]
"""A key with a number, which may be an ``Estimate``, or with the columns of a curve."""

_CURVE_DIGITS = 5


class MeasurementError(RuntimeError):
    """A callback with ``strict=True`` failed to measure."""


@dataclass(frozen=True)
class Failure:
    callback: str
    group: str
    reason: str
    in_setup: bool


@dataclass
class Outcome:
    measurement: Measurement
    curves: list[Curve] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By callback. A shared pass is split evenly among those that used it."""

    @property
    def entries(self) -> list[Entry]:
        return [*self.curves, self.measurement]


class Measurer:
    """All ranks collect. The first one computes, and sends the outcome to the others."""

    def __init__(self, due: Sequence["MeasuringCallback"], step: int, ranks: Ranks) -> None:
        self._errors: list[Exception] = []
        self._outcome = Outcome(Measurement(step, {}))
        self._due, self._step, self._ranks = due, step, ranks

    def measure(self) -> Outcome:
        # Callbacks with long work of their own go alone, so that their time is told apart.
        cohorts: dict[tuple[Subject, str], list[MeasuringCallback]] = defaultdict(list)
        for callback in self._due:
            cohorts[callback.subject, callback.cohort].append(callback)
        for (subject, _), callbacks in cohorts.items():
            with subject.using_buffers(self._shared_buffers(subject)):
                for group in subject.groups.values():
                    self._measure_group(SharedPass(subject, group, self._step), callbacks)
        return self._ranks.from_first(self._outcome)

    def report(self, outcome: Outcome, console: Console, first: bool) -> None:
        """Raise for a mistake in the setup or a strict callback's failure. Warn of the rest."""
        strict = {callback.label for callback in self._due if callback.strict}
        for failure in outcome.failures:
            text = (
                f"{failure.callback} failed on group {failure.group!r} at step {self._step}: "
                f"{failure.reason}"
            )
            if first and failure.in_setup:
                raise SetupError(text)
            if failure.callback in strict:
                raise MeasurementError(text) from next(iter(self._errors), None)
            console.warn_once(
                (failure.callback, failure.reason.partition(":")[0]),
                f"{text}\nSuch failures leave gaps, with their reasons in "
                "history.notes(key). Pass strict=True to raise instead.",
            )

    def _shared_buffers(self, subject: Subject) -> dict[str, Tensor] | None:
        """BatchNorm's statistics differ by rank, and the first rank's are those that get saved."""
        return None if self._ranks.size == 1 else self._ranks.from_first(subject.buffers())

    def _measure_group(self, shared: SharedPass, callbacks: list["MeasuringCallback"]) -> None:
        ready = []
        for callback in callbacks:
            if shared.group.name in callback.groups:
                with self._attempt(callback, shared):
                    callback.request(shared)
                    ready.append(callback)
        began = time.perf_counter()
        shared.run(self._ranks)
        seconds = time.perf_counter() - began
        for callback in ready if self._ranks.is_first else ():
            self._outcome.seconds[callback.label] += seconds / len(ready)
            with self._attempt(callback, shared):
                for key, value in callback.measure(shared):
                    self._record(callback.prefixed(key), value)

    @contextmanager
    def _attempt(self, callback: "MeasuringCallback", shared: SharedPass) -> Iterator[None]:
        began, group = time.perf_counter(), shared.group.name
        try:
            yield
        except Exception as error:
            in_setup = isinstance(error, SetupError)
            reason = str(error) if in_setup else describe_error(error)
            self._outcome.failures.append(Failure(callback.label, group, reason, in_setup))
            if callback.strict:  # otherwise its traceback would keep tensors alive
                self._errors.append(error)
            measurement = self._outcome.measurement
            for key in map(callback.prefixed, callback.keys(group)):
                if key not in measurement.values:
                    measurement.values[key], measurement.notes[key] = None, reason
        self._outcome.seconds[callback.label] += time.perf_counter() - began

    def _record(self, key: str, value: float | Columns) -> None:
        if isinstance(value, Mapping):
            columns = {name: list(map(_rounded, column)) for name, column in value.items()}
            self._outcome.curves.append(Curve(self._step, key, columns))
            return
        measurement, note = self._outcome.measurement, getattr(value, "note", None)
        measurement.values[key] = float(value) if math.isfinite(value) else None
        if note or not math.isfinite(value):
            measurement.notes[key] = note or f"the value is {float(value)}"


def _rounded(value: float) -> float | None:
    return float(f"{value:.{_CURVE_DIGITS}g}") if math.isfinite(value) else None
