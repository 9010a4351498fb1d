"""Fewer points of a curve that was logged at every step.

The detector's rules count readings, so they would take three noisy steps for an acquisition.
"""

import dataclasses
import math
from collections.abc import Sequence

from geomcallbacks.history import History, Measurement

MOST_POINTS = 1000

_GROWTH, _WIDEST = 0.1, 0.005  # a gap, as a share of its step, and at most of the last step


def thinned_steps(steps: Sequence[int]) -> Sequence[int]:
    """Under 300 of many rising steps: dense early, then evenly spaced, and the last.

    Examples:
        >>> kept = thinned_steps(range(200_000))
        >>> len(kept), kept[:3], kept[-2:]
        (276, [0, 1, 2], [199000, 199999])
    """
    if len(steps) <= MOST_POINTS:
        return steps
    kept, due, widest = [], -math.inf, max(1, round(_WIDEST * steps[-1]))
    for step in steps[:-1]:
        if step >= due:
            kept.append(step)
            due = min(step * (1 + _GROWTH), (step // widest + 1) * widest)
    return [*kept, steps[-1]]


def thinned_history(history: History) -> tuple[History, list[str]]:
    """With the keys that had too many points."""
    steps = {key: [each.step for each in history.measurements(key)] for key in history.keys()}  # noqa: SIM118
    kept = {key: set(thinned_steps(own)) for key, own in steps.items() if len(own) > MOST_POINTS}
    if not kept:
        return history, []
    found = History(run=history.run)
    found.path = history.path
    for entry in history.entries:
        if not isinstance(entry, Measurement):
            found.add(entry)
        elif values := {
            k: v for k, v in entry.values.items() if entry.step in kept.get(k, [entry.step])
        }:
            found.add(dataclasses.replace(entry, values=values))
    return found, list(kept)
