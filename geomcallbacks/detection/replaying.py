"""The detector, run over what was recorded."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from geomcallbacks.errors import SetupError
from geomcallbacks.history import Entry, History, Info, Measurement, topics
from geomcallbacks.history.metrics import SCORES, STAND_INS, groups_of

from .detector import Detector
from .forecast.ahead import Curve
from .forecast.model import Forecaster, ForecasterLike, as_forecaster
from .logged_losses import Points, facts_about, with_facts, with_jumps
from .plan import Plan
from .references import Run, as_runs, facts_of
from .settings import (
    BEHAVIOR,
    CONTEXT,
    LOSS,
    OF_TRAINING,
    SIGNAL,
    Criterion,
    Mode,
    Target,
    Wiring,
    wire,
)

Series = Iterable[float | None]

_DEFAULTS = {SIGNAL: ("rankme",), BEHAVIOR: SCORES}
_EVIDENCE = (
    *(topics.BASELINE, topics.WEIGHTS, topics.JUMP, topics.STILL, topics.LOSSES),
    *(topics.REFERENCES, topics.SCHEDULE),
)
_MOST_LISTED, _LAST_STEP = 100, 2**53


def replay(
    steps: Iterable[int] | History,
    signal: Series | str | None = None,
    behavior: Series | str | Mapping[str, str] | None = None,
    *,
    loss: Series | str | None = None,
    extra: Mapping[str, Series] | None = None,
    target: Target | None = None,
    threshold: float | None = None,
    chance: Literal["auto"] | float | Mapping[str, float] = "auto",
    patience: int | None = None,
    mode: Mode | None = None,
    horizon: float | None = None,
    forecaster: ForecasterLike = None,
    group: str = "val",
    reference: Run | Sequence[Run] | Sequence[Curve] | None = None,
) -> Detector:
    """Finds the events and forecasts of a recorded run, as the live detector would have.

    It returns the detector: see its ``events`` and ``forecasts``.
    What it says at a step depends on nothing after that step.

    Args:
        steps: The steps of the series, in order. Or a ``History``: ``signal``, ``behavior`` and
            ``loss`` then name metrics, and whatever is left out is as it was in the live run.
            With no setting changed, what another forecaster said in that run stands.
        signal: RankMe at each step. In any series, ``None`` and NaN are gaps.
        behavior: The accuracy, loss or other metric that is to reach the target.
        loss: The held-out loss at each step.
        extra: Further series, by the name of their metric, such as ``"probe_accuracy"``.
            ``"train_loss"`` and ``"learning_rate"`` show spikes, and inform the forecast.
            Those that neither events nor the forecaster depend on are ignored.
        target, threshold, chance, patience, mode, forecaster: As in ``PhaseDetector``.
        horizon: The last step of training. Without one, the forecast abstains.
        group: The name that the events of plain series carry.
        reference: Earlier runs of the same task: histories or their paths, or a list of pairs of
            steps and the behaviour's values.

    Examples:
        >>> steps = range(0, 1000, 100)
        >>> rank = [20, 12, 5, 3, 3, 8, 12, 14, 15, 15]
        >>> accuracy = [0, 0, 0, 0, 0, 0.1, 0.3, 0.7, 0.9, 1]
        >>> [(event.kind, event.step) for event in replay(steps, rank, accuracy).events]
        [('collapse', 100), ('recovery', 500), ('acquired', 700)]
    """
    settings, model = (threshold, patience, mode, target), as_forecaster(forecaster)
    last = int(horizon) if horizon is not None and horizon <= _LAST_STEP else None
    if isinstance(steps, History):
        stored, plan = plan_of(steps), plan_of(steps, signal, behavior, chance, loss)
        plan = dataclasses.replace(plan, criterion=plan.criterion.changed(*settings)).in_shares(
            steps
        )
        as_it_ran = plan == stored and (forecaster is None or model.identity == plan.forecaster)
        if as_it_ran and horizon is None and reference is None:
            return _run(plan, model, steps.entries)
        plan = plan if horizon is None else dataclasses.replace(plan, horizon=last)
        return _run(plan, model, filter(_is_evidence, with_jumps(steps)), reference)
    if isinstance(signal, str) or isinstance(behavior, str | Mapping) or isinstance(loss, str):
        raise TypeError("Names of metrics need a History. With steps, pass the values themselves.")
    roles = {STAND_INS.get(name, name): values for name, values in (extra or {}).items()}
    read = {k: x for k, x in roles.items() if k in (*model.sources, *CONTEXT, *OF_TRAINING)}
    series = {**read, SIGNAL: signal, BEHAVIOR: behavior, LOSS: loss}
    columns = {role: list(values) for role, values in series.items() if values is not None}
    level = chance.get(group, 0.0) if isinstance(chance, Mapping) else chance
    wiring = Wiring({role: role for role in columns}, 0.0 if level == "auto" else float(level))
    plan = Plan({group: wiring}, Criterion().changed(*settings), last)
    rows = list(_rows(list(steps), columns))
    curves = {
        name: Points.of({row.step: x for row in rows if (x := row.values.get(name)) is not None})
        for name in OF_TRAINING
    }
    return _run(plan, model, with_facts(rows, facts_about(curves)), reference)


def plan_of(
    history: History,
    signal: Any = None,
    behavior: Any = None,
    chance: Any = "auto",
    loss: Any = None,
) -> Plan:
    """Returns the live detector's latest plan, or the default one, with any of these changed."""
    stored = history.info(topics.DETECTOR)
    plan = Plan.from_data(stored[-1].data) if stored else Plan({}, Criterion(), None)
    if stored and (signal, behavior, chance, loss) == (None, None, "auto", None):
        return plan
    keys = history.keys()

    def has(name: str) -> bool:
        return name in history or bool(groups_of(name, keys))

    for name in (signal, behavior, loss):
        if isinstance(name, str) and not has(name):
            listed = ", ".join(keys[:_MOST_LISTED]) + (", ..." if len(keys) > _MOST_LISTED else "")
            raise SetupError(f"There is no metric or column {name!r}. There are: {listed}.")
    usual = {role: next(filter(has, names), None) for role, names in _DEFAULTS.items()}
    names = stored[-1].data["names"] if stored else usual
    signal, behavior = signal or names.get(SIGNAL), behavior or names.get(BEHAVIOR)
    plan = dataclasses.replace(plan, wirings=wire(keys, signal, behavior, chance, loss))
    doubts = history.info(topics.UNCONFIRMED)
    return plan.without(doubts[-1].data["keys"] if doubts else ())


def _is_evidence(entry: Entry) -> bool:
    return isinstance(entry, Measurement) or getattr(entry, "topic", None) in _EVIDENCE


def _run(
    plan: Plan, forecaster: Forecaster, entries: Iterable[Any], reference: Any = None
) -> Detector:
    detector = Detector(plan, forecaster)
    if reference is not None:  # in the place of any that the run had
        detector.feed(Info(0, topics.REFERENCES, facts_of(as_runs(reference), plan.wirings)))
        entries = (x for x in entries if getattr(x, "topic", None) != topics.REFERENCES)
    for entry in entries:
        detector.feed(entry)
    return detector


def _rows(steps: list[int], columns: Mapping[str, list[float | None]]) -> Iterable[Measurement]:
    for role, values in columns.items():
        if len(values) != len(steps):
            raise SetupError(
                f"{role} has {len(values)} values for {len(steps)} steps. Fill gaps with None."
            )
    for index, step in enumerate(steps):
        if not step <= _LAST_STEP or step < (steps[index - 1] if index else 0):
            raise SetupError(
                f"Steps must be between 0 and 2^53 and never go back, but number {index + 1} is "
                f"{step}. Sort the series by step."
            )
        row = {role: values[index] for role, values in columns.items()}
        yield Measurement(int(step), {k: v if v is None else float(v) for k, v in row.items()})
