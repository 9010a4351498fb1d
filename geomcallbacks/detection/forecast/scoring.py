"""How good a set of forecasts was, given what came of each task."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..stages import Floats
from .finished import FinishedTask
from .prediction import Forecast

SHARES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
"""Probabilities are scored at these shares of the horizon, while the task is still open."""

_IN_TIME = 0.8  # of the acquisition's step
_BINS = 10


@dataclass(frozen=True)
class TaskForecasts:
    """What was forecast for a task, and the steps of its first alarms."""

    task: FinishedTask
    forecasts: Sequence[Forecast]
    precursor: int | None = None
    stalled: int | None = None

    def latest(self, step: float) -> Forecast | None:
        made = (each for each in reversed(self.forecasts) if each.probability is not None)
        return next((each for each in made if each.step <= step), None)

    def probabilities(self) -> list[float]:
        """Returns those at the scored moments. Having said nothing counts as one half."""
        found = (self.latest(step) for step in scored_steps(self.task))
        return [0.5 if each is None else float(each.probability or 0) for each in found]


@dataclass(frozen=True)
class Scores:
    """Holds a backtest's figures. NaN stands for one that no case bears on.

    Attributes:
        brier: The mean squared error of the probabilities.
        calibration_error: Their distance from the share that came true, over ten bins.
        precision: The share of precursors whose task was acquired.
        recall: The share of acquisitions with a precursor by 80% of their step.
        false_stalls: The share of acquisitions that a stall came before.
        steps_saved: The share of the other tasks' steps that came after a stall.
        coverage: The share of acquisitions inside the 80% interval given halfway to them.
        timing_error: The median factor by which that forecast's median missed.
        final_coverage: The share of final values inside the 80% intervals of the scored moments.
    """

    cases: int
    acquired: int
    precursors: int
    brier: float
    calibration_error: float
    precision: float
    recall: float
    false_stalls: float
    steps_saved: float
    coverage: float
    timing_error: float
    final_coverage: float


def is_scored(task: FinishedTask) -> bool:
    """Whether a task took over three readings, since nothing can be said in time otherwise."""
    return task.acquired is None or task.acquired not in task.behavior[0][:3]


def scored_steps(task: FinishedTask) -> list[float]:
    end = math.inf if task.acquired is None else task.acquired
    return [share * task.horizon for share in SHARES if share * task.horizon < end]


def outcomes(tasks: Iterable[FinishedTask]) -> Floats:
    """Returns, for each scored moment, whether its task was acquired."""
    return np.array([t.acquired is not None for t in tasks for _ in scored_steps(t)], float)


def score(cases: Iterable[TaskForecasts]) -> Scores:
    cases = [case for case in cases if is_scored(case.task)]
    parts: defaultdict[str, list[float]] = defaultdict(list)
    for case in cases:
        for name, value in _marks(case):
            parts[name].append(value)
    stated = np.array([each for case in cases for each in case.probabilities()])
    came = outcomes(case.task for case in cases)
    means = ("precision", "recall", "false_stalls", "steps_saved", "coverage", "final_coverage")
    return Scores(
        cases=len(cases),
        acquired=len(parts["recall"]),
        precursors=len(parts["precision"]),
        brier=mean((stated - came) ** 2),
        calibration_error=calibration_error(stated, came),
        timing_error=math.exp(np.median(parts["timing_error"] or [math.nan])),
        **{name: mean(parts[name]) for name in means},
    )


def calibration_error(stated: Floats, came: Floats) -> float:
    by_bin = np.bincount(np.minimum(_BINS * stated, _BINS - 1).astype(int), stated - came)
    return float(np.abs(by_bin).sum() / len(stated)) if len(stated) else math.nan


def mean(values: Sequence[float] | Floats) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def _marks(case: TaskForecasts) -> Iterable[tuple[str, float]]:
    task, at = case.task, case.task.acquired
    for forecast in filter(None, map(case.latest, scored_steps(task) if task.is_complete else ())):
        yield (
            "final_coverage",
            _holds(forecast.final_low, task.behavior[1][-1], forecast.final_high),
        )
    if case.precursor is not None and (at is None or case.precursor < at):
        yield "precision", at is not None
    if at is None:
        yield "steps_saved", 0 if case.stalled is None else 1 - case.stalled / task.horizon
        return
    yield "recall", case.precursor is not None and case.precursor <= _IN_TIME * at
    yield "false_stalls", case.stalled is not None and case.stalled < at
    if halfway := case.latest(at / 2):
        yield "coverage", _holds(halfway.low, at, halfway.high)
        yield "timing_error", abs(math.log(halfway.median / at)) if halfway.median else math.inf


def _holds(low: float | None, value: float, high: float | None) -> bool:
    return low is not None and high is not None and low <= value <= high
