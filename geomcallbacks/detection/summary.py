"""Where each group of a run stands."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from geomcallbacks.history import Event, History, topics

from .forecast import Forecast, forecast_key
from .phases import is_stalled, phase_changes, real_gap, with_compressions_ended
from .plan import Plan
from .replaying import plan_of, replay
from .settings import BEHAVIOR, SIGNAL


@dataclass(frozen=True)
class GroupSummary:
    """A group's longest dip before it was acquired, and what came of it. Steps may be ``None``.

    Attributes:
        phase: ``initial``, ``collapsed``, ``recovering``, ``acquired``, ``compressing`` or
            ``degenerate``.
        floor: The lowest value of the dip. There is none without a collapse.
        stalled: Whether a stall was raised, and not withdrawn since.
        keys: The history keys of its ``signal``, ``behavior``, ``loss`` and ``chance``.
        at_target: Whether the last reading met the criterion, be it confirmed or not.
        phases: Each phase so far, after the step at which it began.
        forecast: The latest one, unless the task is acquired.
    """

    group: str
    phase: str
    keys: dict[str, str]
    events: list[Event]
    floor: float | None
    floor_step: int | None
    collapse: int | None
    recovery: int | None
    acquired: int | None
    stalled: bool
    forecast: Forecast | None
    horizon: int | None = None
    at_target: bool = False
    phases: Sequence[tuple[int, str]] = ()

    @property
    def gap(self) -> int | None:
        """The steps by which the recovery came before the acquisition."""
        if self.acquired is None or self.recovery is None:
            return None
        return self.acquired - self.recovery

    @property
    def difficulty(self) -> str | None:
        """Says ``hard`` if geometry turned well before the acquisition, and else ``easy``."""
        if self.acquired is None:
            return None
        return "hard" if real_gap(self.events, self.acquired) else "easy"


def summarize(history: History) -> list[GroupSummary]:
    """Sums up each group of a run: its longest dip, its floor and its acquisition.

    It goes by the events that were found live or, if the run had no detector, by a replay.
    """
    events = history.events if history.info(topics.DETECTOR) else replay(history).events
    by_group = defaultdict(list)
    for event in events:
        by_group[event.group].append(event)
    plan = plan_of(history)
    return [
        summarize_group(history, group, plan, by_group[group])
        for group, wiring in plan.wirings.items()
        if wiring.is_in(history)
    ]


def summarize_group(
    history: History, group: str, plan: Plan, events: Sequence[Event]
) -> GroupSummary:
    def steps_of(*kinds: str) -> list[int]:
        return [event.step for event in events if event.kind in kinds]

    wiring = plan.wirings[group]
    acquired = min(steps_of("acquired"), default=None)
    key = wiring.keys.get(SIGNAL, "")
    points = list(zip(*history.series(key), strict=True)) if key in history else []
    end = acquired if acquired is not None else max((step for step, _ in points), default=0)
    dips = [
        (fall, min((rise for rise in steps_of("recovery") if rise > fall), default=None))
        for fall in steps_of("collapse", "relapse")
        if fall <= end
    ]
    collapse, recovery = max(dips, key=lambda dip: (dip[1] or end) - dip[0], default=(None, None))
    inside = [
        (value, step)
        for step, value in points
        if collapse is not None and collapse <= step <= (recovery or end)
    ]
    changes = [info.step for info in history.info(topics.BASELINE) if key in info.data["reasons"]]
    until = min((step for step in changes if step >= (collapse or 0)), default=math.inf)
    floor, floor_step = min((point for point in inside if point[1] <= until), default=(None, None))
    phases = with_compressions_ended(phase_changes(events), points, acquired)
    score = history.last(wiring.keys.get(BEHAVIOR, ""))
    level = score[1] / (100 if wiring.in_percent else 1) if score else math.nan
    return GroupSummary(
        group=group,
        phase=phases[-1][1],
        keys=wiring.keys,
        events=list(events),
        floor=floor,
        floor_step=floor_step,
        collapse=collapse,
        recovery=recovery,
        acquired=acquired,
        stalled=acquired is None and is_stalled(events),
        forecast=_latest_forecast(history, group) if acquired is None else None,
        horizon=plan.horizon,
        at_target=plan.criterion.for_group(group).is_met(level, wiring.chance_in(history)),
        phases=phases,
    )


def _latest_forecast(history: History, group: str) -> Forecast | None:
    entries = history.measurements(forecast_key("probability", group))
    return Forecast.stored_in(entries[-1], group) if entries else None
