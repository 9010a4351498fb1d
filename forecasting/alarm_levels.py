"""Alarm levels from their error rates over whole runs: an alarm has many looks at each."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from geomcallbacks.detection.forecast.model import Calibration
from geomcallbacks.detection.forecast.outlook import Alarms
from geomcallbacks.detection.forecast.scoring import TaskForecasts, score

WRONG_PRECURSORS, STALLED_SUCCESSES = 0.09, 0.025

_PRECURSOR = (0.85, 0.86, 0.87, 0.88, 0.89, 0.9, 0.91, 0.92, 0.94, 0.97)
_STALLED = (0.1, 0.08, 0.07, 0.06, 0.05, 0.045, 0.04, 0.035, 0.03, 0.02)


def with_alarms(said: TaskForecasts, levels: Calibration) -> TaskForecasts:
    """Returns the forecasts with the first alarms that these levels would have raised."""
    alarms, task = Alarms(levels), said.task
    steps, values = task.behavior
    first: dict[str, int] = {}
    for forecast in said.forecasts:
        is_met = task.criterion.is_met(
            values[bisect.bisect_left(steps, forecast.step)], task.chance
        )
        for kind in alarms.check(forecast.probability, forecast.step / task.horizon, is_met):
            first.setdefault(kind, forecast.step)
    return replace(said, precursor=first.get("precursor"), stalled=first.get("stalled"))


def boldest_levels(left_out: Sequence[TaskForecasts]) -> Calibration:
    """Returns the most eager levels that keep within the two risks."""
    tried = [Calibration(*pair) for pair in zip(_PRECURSOR, _STALLED, strict=True)]
    scores = [(each, score(with_alarms(said, each) for said in left_out)) for each in tried]
    precursors = (each.precursor for each, s in scores if 1 - s.precision <= WRONG_PRECURSORS)
    stalls = (each.stalled for each, s in scores if s.false_stalls <= STALLED_SUCCESSES)
    return Calibration(next(precursors, _PRECURSOR[-1]), next(stalls, _STALLED[-1]))
