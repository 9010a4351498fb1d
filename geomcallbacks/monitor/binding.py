"""Binding the measures to a model."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from geomcallbacks.errors import (
    NotApplicableError,
    SetupError,
    UnmeasurableError,
    describe_error,
    is_meant_to_end_the_run,
)
from geomcallbacks.history import History
from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.measures.base import BaseMeasure
from geomcallbacks.measures.schedules import Schedule
from geomcallbacks.model import BoundModel, HeldOut
from geomcallbacks.model.data.held_out import is_the_loops
from geomcallbacks.model.data.sampling import draw

from .host import Examples, Host
from .replacing import standing

_NO_ROOM = "It runs out of memory as it is set up. Lower HeldOut(batch_size=...)."


class BoundMeasures:
    """The measures that have something to measure on the host's model.

    Attributes:
        active: Their bound copies.
        owners: The one behind each key.
        inferred: For each held-out set, what was found out about it and its measures.
        has_suite: Whether some are the suite's, which measure whatever the model allows.
        left_out: By the reason, the labels of those that can't run without harm to training.
    """

    def __init__(self, measures: Sequence[BaseMeasure]) -> None:
        self._measures = standing(measures)
        self.has_suite = any(measure.is_default for measure in measures)
        self._examples: dict[Hashable, Examples] = {}
        self._memories: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self.active: list[BaseMeasure] = []
        self.owners: dict[str, BaseMeasure] = {}
        self.inferred: list[dict[str, str]] = []
        self.left_out: dict[str, list[str]] = {}

    def bind(self, host: Host, history: History) -> None:
        """Measures with equal ``HeldOut``s share one ``BoundModel``, and so one pass."""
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
                    models[identity] = _excused(error, lender, host)
            if isinstance(model := models[identity], UnmeasurableError):
                self._leave_out(measure, model)
                continue
            schedule = (lender if measure.every is None else measure).schedule
            facts[identity][measure.label] = self._enrol(measure, model, host, history, schedule)
        self.inferred = list(facts.values())

    def examples_wanted(self) -> int:
        """Returns the most that a measure wants of the loop's validation data."""
        specs = (lender.held_out or HeldOut() for _, lender in self._measures)
        return max((x.size for x in specs if x.data is None and x.groups is None), default=0)

    def give_up(self, reason: str) -> None:
        self.left_out[reason] = [measure.label for measure, _ in self._measures]

    def release(self) -> None:
        """Let go of the model. The examples are kept for the next one."""
        self.active.clear()
        self.owners.clear()
        self.left_out.clear()
        for measure, _ in self._measures:
            measure.bound = None

    def unconfirmed(self) -> dict[str, str]:
        """By key, what nothing has confirmed about it."""
        return {key: doubt for each in self.active for key, doubt in each.unconfirmed.items()}

    def describe(self) -> str:
        width = max((len(name) for facts in self.inferred for name in facts), default=0)
        lines = [f"  {k:<{width}}  {v}" for facts in self.inferred for k, v in facts.items()]
        return "\n".join(["geomcallbacks measures:", *lines])

    def declared(self) -> dict[str, Any] | None:
        """What a report needs to know of metrics that aren't in the registry."""
        own = [measure for measure in self.active if measure.titles]
        titles = {m.prefixed(name): title for m in own for name, title in m.titles.items()}
        groups = dict.fromkeys(group for measure in own for group in measure.groups)
        return {"titles": titles, "groups": list(groups)} if own else None

    def _model(self, spec: HeldOut, host: Host) -> BoundModel:
        if (identity := spec.identity()) not in self._examples:
            self._examples[identity] = host.drawn(partial(_own_examples, spec))
        return host.bind(spec, self._examples[identity])

    def _enrol(
        self,
        measure: BaseMeasure,
        model: BoundModel,
        host: Host,
        history: History,
        schedule: Schedule,
    ) -> str:
        bind = partial(measure.bind, model, history, self._memories[id(measure)])
        try:
            bound = measure.bound = host.if_memory_allows(bind)
        except NotApplicableError as error:
            if measure.required:
                raise
            return f"idle. {error}"
        except Exception as error:
            self._leave_out(measure, _excused(error, measure, host))
            return "left out"
        if bound is None:
            self._leave_out(measure, UnmeasurableError(_NO_ROOM))
            return "left out"
        bound.schedule = schedule
        for part in bound.parts():
            self._claim_keys(part)
            self.active.append(part)
        return bound.description

    def _leave_out(self, measure: BaseMeasure, error: UnmeasurableError) -> None:
        if measure.strict:
            raise error
        self.left_out.setdefault(str(error), []).append(measure.label)

    def _claim_keys(self, bound: BaseMeasure) -> None:
        for key in (key for group in bound.groups for key in bound.keys(group)):
            if (owner := self.owners.setdefault(key, bound)) is not bound:
                raise SetupError(
                    f"{owner.label} and {bound.label} would both record {key!r}. Give one "
                    f"a prefix, as in {type(bound).__name__}(..., name='second')."
                )


def _excused(error: Exception, measure: BaseMeasure, host: Host) -> UnmeasurableError:
    """Returns why a measure is left out, without the error's tensors, unless it has to raise."""
    is_mistake = isinstance(error, SetupError) and not isinstance(error, UnmeasurableError)
    is_fatal = measure.strict or not host.is_spared or is_meant_to_end_the_run(error)
    if is_fatal or (is_mistake and measure.has_arguments):
        raise error
    unforeseen = f"Setting up failed with {describe_error(error)}. strict=True shows where."
    return UnmeasurableError(str(error) if isinstance(error, SetupError) else unforeseen)


def _own_examples(spec: HeldOut) -> Examples:
    """Those that the host isn't to give."""
    sources = spec.groups or {DEFAULT_GROUP: spec.data}
    return {name: draw(each, spec) for name, each in sources.items() if not is_the_loops(each)}
