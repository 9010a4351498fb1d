"""Binding the measures to a model, and leaving out those that can't run on it."""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn

from geomcallbacks.errors import (
    NotApplicableError,
    SetupError,
    UnmeasurableError,
    describe_error,
    is_meant_to_end_the_run,
    is_out_of_memory,
)
from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.model import BoundModel, HeldOut, Host
from geomcallbacks.model.data.drawn import common_examples, halved
from geomcallbacks.model.rehearsal import rehearsed

from .adapter import Loop
from .examples import ExampleSource
from .measure import AnyMeasure
from .observer import Observer
from .run import Run
from .schedules import Schedule

T = TypeVar("T")
_NO_ROOM = "It ran out of memory as it was set up. Lower HeldOut(batch_size=...)."


def must_raise(error: Exception, observers: Iterable[Observer], loop: Loop) -> bool:
    """Whether an error ends the run: only if the user asked for that, or gave a wrong argument."""
    if not loop.has_own_work or is_meant_to_end_the_run(error):
        return True
    is_mistake = isinstance(error, SetupError) and not isinstance(error, UnmeasurableError)
    return any(each.strict or (is_mistake and each.has_arguments) for each in observers)


class BoundMeasures:
    """Holds the measures that have something to measure on the host's model.

    Attributes:
        active: Their bound copies.
        owners: For each key, the index of the active one that records it.
        inferred: For each held-out set, what was found out about it and its measures.
        has_suite: Whether some are the suite's, which measure whatever the model allows.
        left_out: For each reason, the labels of those that can't run without harm to training.
    """

    def __init__(self, measures: Sequence[AnyMeasure], run: Run) -> None:
        self._measures, self._run = _standing(measures), run
        self.has_suite = any(measure.is_default for measure in measures)
        self.examples = ExampleSource(run.loop.is_training)
        self._memories: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self.active: list[AnyMeasure] = []
        self.owners: dict[str, int] = {}
        self.inferred: list[dict[str, str]] = []
        self.left_out: dict[str, list[str]] = {}

    def bind(self, host: Host) -> None:
        """Binds them all. Those with equal ``HeldOut``s share a ``BoundModel``, and so a pass."""
        self.release()
        models: dict[Hashable, BoundModel | UnmeasurableError] = {}
        facts: dict[Hashable, dict[str, str]] = {}
        for measure, lender in self._measures:
            spec = lender.held_out or HeldOut()
            if (identity := spec.identity()) not in models:
                try:
                    models[identity] = bound = self._model(spec, host)
                    facts[identity] = bound.describe()
                except Exception as error:
                    models[identity] = self._excuse(error, lender)
            if isinstance(model := models[identity], UnmeasurableError):
                self._leave_out(measure, model)
                continue
            schedule = (lender if measure.every is None else measure).schedule
            facts[identity][measure.label] = self._enrol(measure, model, schedule)
        self.inferred = list(facts.values())

    def examples_wanted(self) -> int:
        """Returns the most that a measure wants of the loop's validation data."""
        specs = (lender.held_out or HeldOut() for _, lender in self._measures)
        return max((x.size for x in specs if x.data is None and x.groups is None), default=0)

    def give_up(self, reason: str) -> None:
        self.left_out[reason] = [measure.label for measure, _ in self._measures]

    def release(self) -> None:
        """Lets go of the model. The examples are kept for the next one."""
        self.active.clear()
        self.owners.clear()
        self.left_out.clear()
        for measure, _ in self._measures:
            measure.bound = None

    def feeds_output(self, module: nn.Module | None) -> bool | None:
        """Returns whether a layer has a part in the output. ``None`` if the model wasn't run."""
        models = {measure.model for measure in self.active}
        return any(model.layers.feeds_output(module) for model in models) if models else None

    def unconfirmed(self) -> dict[str, str]:
        """Returns what nothing has confirmed about each key."""
        return {key: doubt for each in self.active for key, doubt in each.unconfirmed.items()}

    def _model(self, spec: HeldOut, host: Host) -> BoundModel:
        """Rehearses the model, on ever smaller micro-batches if memory is short."""
        host.require_supported()
        if (found := self._if_memory_allows(partial(self.examples.draw, spec, host))) is None:
            raise UnmeasurableError("Its examples don't fit in memory. Lower HeldOut(size=...).")
        examples = whole = common_examples(found, spec.size, host.ranks)
        while not (model := self._if_memory_allows(partial(rehearsed, host, spec, examples))):
            if (smaller := halved(examples)) is examples:
                raise UnmeasurableError(
                    "It runs out of memory even on one held-out example. Leave some memory free, "
                    "or run `geomcallbacks analyze` on checkpoints."
                )
            examples = smaller
        model.was_halved = examples is not whole
        return model

    def _enrol(self, measure: AnyMeasure, model: BoundModel, schedule: Schedule) -> str:
        """Makes a measure active if it can be, and returns what to print about it."""
        bind = partial(measure.bind, model, self._run.history, self._memories[id(measure)])
        try:
            bound = measure.bound = self._if_memory_allows(bind)
        except NotApplicableError as error:
            if measure.required:
                raise
            return f"idle. {error}"
        except Exception as error:
            self._leave_out(measure, self._excuse(error, measure))
            return "left out"
        if bound is None:
            self._leave_out(measure, UnmeasurableError(_NO_ROOM))
            return "left out"
        bound.schedule = schedule
        for part in bound.parts():
            self._activate(part)
        return bound.description

    def _activate(self, bound: AnyMeasure) -> None:
        index = len(self.active)
        for key in (key for group in bound.groups for key in bound.keys(group)):
            if (owner := self.owners.setdefault(key, index)) != index:
                raise SetupError(
                    f"{self.active[owner].label} and {bound.label} would both record {key!r}. Give "
                    f"one a prefix, as in {type(bound).__name__}(..., name='second')."
                )
        self.active.append(bound)

    def _excuse(self, error: Exception, measure: AnyMeasure) -> UnmeasurableError:
        """Returns why a measure is left out, without the error's tensors, unless it must raise."""
        if must_raise(error, [measure], self._run.loop):
            raise error
        unforeseen = f"Setting up failed with {describe_error(error)}. strict=True shows where."
        return UnmeasurableError(str(error) if isinstance(error, SetupError) else unforeseen)

    def _leave_out(self, measure: AnyMeasure, error: UnmeasurableError) -> None:
        if measure.strict:
            raise error
        self.left_out.setdefault(str(error), []).append(measure.label)

    def _if_memory_allows(self, action: Callable[[], T]) -> T | None:
        """Returns ``None`` on all ranks if one runs out of memory. If one fails, all raise."""
        result, failure = None, None
        try:
            result = action()
        except Exception as error:
            failure = None if is_out_of_memory(error) else error
        own = (result is not None, failure and describe_error(failure))
        outcomes = self._run.ranks.all_gather(own)
        if failure:
            raise failure
        for reason in (reason for _, reason in outcomes if reason):
            raise UnmeasurableError(f"It failed on another rank with {reason}")
        if all(has_result for has_result, _ in outcomes):
            return result
        del result
        gc.collect()
        return None


def _standing(measures: Sequence[AnyMeasure]) -> list[tuple[AnyMeasure, AnyMeasure]]:
    """Drops the suite's measures that the user's own replace.

    Each of the rest comes with the one that lends it data and a schedule: mostly itself.
    """
    replaced = {id(a): a for a in measures for b in measures if _replaces(b, a)}
    found = []
    for measure in (each for each in measures if id(each) not in replaced):
        lenders = (each for each in replaced.values() if _replaces(measure, each))
        found.append((measure, next(lenders, measure) if _is_bare(measure) else measure))
    return found


def _replaces(given: AnyMeasure, default: AnyMeasure) -> bool:
    if given.is_default or not default.is_default or type(given) is not type(default):
        return False
    # One with a prefix or with groups of its own records other keys, so both can run.
    return not given.name and (_is_bare(given) or bool(_groups(given) & _groups(default)))


def _is_bare(measure: AnyMeasure) -> bool:
    return (measure.held_out or HeldOut()).identity() == HeldOut().identity()


def _groups(measure: AnyMeasure) -> set[str]:
    spec = measure.held_out or HeldOut()
    return set(spec.groups or [spec.data if isinstance(spec.data, str) else DEFAULT_GROUP])
