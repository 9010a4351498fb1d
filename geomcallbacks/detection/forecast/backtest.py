"""The forecast, run over finished tasks as it would have run live."""

import bisect
from collections.abc import Container

from ..group import GroupDetector
from ..settings import Wiring
from .finished import FinishedTask
from .model import Forecaster
from .scoring import Said, scored_steps


def replayed(task: FinishedTask, forecaster: Forecaster) -> Said:
    return _said(task, forecaster, set(task.behavior[0]))


def spot_checked(task: FinishedTask, forecaster: Forecaster) -> Said:
    """Only the forecasts whose probabilities are scored, which is far quicker, and no alarms."""
    steps = task.behavior[0]
    latest = {steps[max(bisect.bisect_right(steps, step) - 1, 0)] for step in scored_steps(task)}
    return Said(task, _said(task, forecaster, latest).forecasts)


def _said(task: FinishedTask, forecaster: Forecaster, steps: Container[int]) -> Said:
    detector = GroupDetector(task.group, Wiring({}, task.chance), task.criterion, forecaster)
    forecasts = []
    first: dict[str, int] = {}
    for step, readings in task.rows:
        events, forecast = detector.update(step, readings, task.horizon, step in steps)
        forecasts += [forecast] if forecast else []
        first = {event.kind: event.detected_at for event in events} | first
        if "acquired" in first:
            break
    return Said(task, forecasts, first.get("precursor"), first.get("stalled"))
