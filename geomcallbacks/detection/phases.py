"""The phase that a group's events put it in."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from geomcallbacks.history import Event

FIRST_PHASE = "initial"

_RISEN = 0.2  # of the lowest value, at two measurements in a row
_PHASE_AFTER = {
    "collapse": "collapsed",
    "relapse": "collapsed",
    "recovery": "recovering",
    "acquired": "acquired",
    "compression": "compressing",
    "degenerate": "degenerate",
}


def real_gap(events: Iterable[Event], acquired: int) -> int | None:
    """Returns the steps from a group's first recovery to its acquisition, if the task was hard.

    They do if they are more than twice those before the collapse, or a third of all so far.
    """
    steps = {event.kind: event.step for event in reversed(list(events))}
    if "collapse" not in steps or "recovery" not in steps:
        return None
    gap = acquired - steps["recovery"]
    return gap if gap > min(2 * steps["collapse"], acquired / 3) else None


def is_stalled(events: Iterable[Event]) -> bool:
    """Whether, among one group's events, a stall still stands."""
    said = [e.kind for e in events if e.kind in ("stalled", "stall_withdrawn", "acquired")]
    return said[-1:] == ["stalled"]


def phase_changes(events: Iterable[Event]) -> list[tuple[int, str]]:
    """Returns the step at which each phase began. A recovery leaves a task acquired."""
    changes, acquired = [(0, FIRST_PHASE)], False
    for event in sorted(events, key=lambda event: event.step):
        acquired |= event.kind == "acquired"
        if changes[-1][1] == "degenerate" and event.kind not in ("recovery", "acquired"):
            continue
        phase = _PHASE_AFTER.get(
            "acquired" if acquired and event.kind == "recovery" else event.kind
        )
        if phase and phase != changes[-1][1]:
            changes.append((event.step, phase))
    return changes


def with_compressions_ended(
    changes: Sequence[tuple[int, str]], signal: Sequence[tuple[int, float]], acquired: int | None
) -> list[tuple[int, str]]:
    """Ends each compression at its lowest point, if the signal has clearly risen from there."""
    found = []
    for (start, phase), (end, _) in itertools.pairwise([*changes, (math.inf, "")]):
        found.append((int(start), phase))
        inside = (point for point in signal if start <= point[0] <= end)
        if phase == "compressing" and (low := _turning_point(inside)) is not None:
            is_acquired = acquired is not None and acquired <= low
            found.append((low, "acquired" if is_acquired else FIRST_PHASE))
    return found


def _turning_point(points: Iterable[tuple[int, float]]) -> int | None:
    lowest, above = (0, math.inf), 0
    for point in points:
        lowest = min(lowest, point, key=lambda each: each[1])
        above = above + 1 if point[1] - lowest[1] > _RISEN * abs(lowest[1]) else 0
        if above == 2:
            return lowest[0]
    return None


def events_by_group(groups: Iterable[str], events: Iterable[Event]) -> dict[str, list[Event]]:
    found = defaultdict(list)
    for event in events:
        found[event.group].append(event)
    return {group: found[group] for group in groups}


def describe_phases(by_group: Mapping[str, Sequence[Event]]) -> str:
    """Names one group's phase, or says how many are acquired and where most others are."""
    phases = {group: phase_changes(events)[-1][1] for group, events in by_group.items()}
    if len(phases) == 1:
        return next(iter(phases.values()))
    acquired = {g for g, events in by_group.items() if any(e.kind == "acquired" for e in events)}
    others = Counter(phase for group, phase in phases.items() if group not in acquired)
    counts = [("acquired", len(acquired)), *others.most_common(1)]
    return " ".join(f"{count}/{len(phases)} {phase}" for phase, count in counts if count)
