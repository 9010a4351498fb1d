"""A forecaster, adapted to someone's own runs wherever left-out ones show that this helps."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from geomcallbacks.errors import SetupError

from .backtest import replayed, spot_checked
from .forecast.examples import examples_of
from .forecast.finished import FinishedTask
from .forecast.fit import Effort, ExampleTable, fit
from .forecast.model import Forecaster
from .forecast.scoring import TaskForecasts, is_scored, outcomes, score

FEWEST_RUNS = 8

_EFFORT = Effort(steps=60, rate=1e-3, pull=3, batch=128)
_FOLDS, _INNER_FOLDS = 5, 3
_MOMENTS, _MOST_MOMENTS = 40, 20_000
_CLEAR_GAIN = 2.0  # standard errors


@dataclass(frozen=True)
class Adaptation:
    """The forecaster to use, and what the whole procedure said about runs that it hadn't seen."""

    forecaster: Forecaster
    is_changed: bool
    left_out: list[TaskForecasts]


def adapt(start: Forecaster, tasks: Sequence[FinishedTask]) -> Adaptation:
    """Whether to adapt is itself a choice, so it is made anew without each fold that is scored."""
    fitter = _Fitter(start, tasks)
    runs = list(dict.fromkeys(task.run for task in tasks))
    left_out = []
    for fold in _dealt(runs, _FOLDS):
        chosen = fitter.best([run for run in runs if run not in fold])
        left_out += [replayed(task, chosen) for task in tasks if task.run in fold]
    is_worse = score(left_out).brier > score(spot_checked(task, start) for task in tasks).brier
    chosen = start if is_worse else fitter.best(runs)
    return Adaptation(chosen, chosen is not start, left_out)


class _Fitter:
    def __init__(self, start: Forecaster, tasks: Sequence[FinishedTask]) -> None:
        # A run that was stopped when it succeeded would teach that success comes at the horizon.
        complete = [task for task in tasks if task.is_complete]
        rng, moments = np.random.default_rng(0), min(_MOMENTS, 2 + _MOST_MOMENTS // len(tasks))
        found = [(t.run, e) for t in complete for e in examples_of(t, start.sources, moments, rng)]
        self._runs = [run for run, _ in found]
        if (count := len(set(self._runs))) < FEWEST_RUNS:
            raise SetupError(
                f"Fitting takes {FEWEST_RUNS} runs that reached their last step with three "
                f"readings or more, and there are {count}. Add runs, or leave out --fit."
            )
        self._table = ExampleTable.of([example for _, example in found])
        self._start, self._tasks = start, [task for task in tasks if is_scored(task)]
        self._errors_before = {task: _squared_error(task, start) for task in self._tasks}

    def best(self, runs: Sequence[str]) -> Forecaster:
        if len({task.run for task in self._tasks if task.run in runs}) < _INNER_FOLDS:
            return self._start
        gains: defaultdict[str, float] = defaultdict(float)
        for fold in _dealt(runs, _INNER_FOLDS):
            fitted = self._fitted([run for run in runs if run not in fold])
            for task in (task for task in self._tasks if task.run in fold):
                gains[task.run] += self._errors_before[task] - _squared_error(task, fitted)
        by_run = np.array(list(gains.values()))
        if by_run.mean() <= _CLEAR_GAIN * by_run.std(ddof=1) / len(by_run) ** 0.5:
            return self._start
        about = f"Adapted to {len(runs)} runs from {self._start.identity}."
        return dataclasses.replace(self._fitted(runs), about=about)

    def _fitted(self, runs: Sequence[str]) -> Forecaster:
        rows = Counter(run for run in self._runs if run in runs)
        weights = np.array([1 / rows[run] if run in rows else 0 for run in self._runs])
        if not rows:
            return self._start
        return fit(self._start, self._table, weights, _EFFORT, anchored=True)


def _squared_error(task: FinishedTask, forecaster: Forecaster) -> float:
    stated = spot_checked(task, forecaster).probabilities()
    return float(np.square(stated - outcomes([task])).sum())


def _dealt(runs: Sequence[str], folds: int) -> list[Sequence[str]]:
    return [runs[first::folds] for first in range(folds)]
