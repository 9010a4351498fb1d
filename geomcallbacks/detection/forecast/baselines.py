"""Simple forecasts to hold ours against. Each learns its odds from the other folds of tasks."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from ..stages import Floats
from .features import FEWEST_POINTS
from .finished import FinishedTask
from .scoring import outcomes, scored_steps

_EXPONENTS = np.array([-2, -1.5, -1, -0.7, -0.5, -0.3, -0.1, 0.1, 0.3, 0.5, 1, 2])
_FITTED_PART = 0.2  # the curve is fitted from this share of the current step on


def time_alone(task: FinishedTask, step: float) -> list[float]:
    return [1, math.log(step / task.horizon), step / task.horizon]


def extrapolation(task: FinishedTask, step: float) -> list[float]:
    """Returns the time, and how far a fitted ``a + b tᶜ`` passes the target by the horizon."""
    steps, values = map(np.array, task.behavior)
    known = np.flatnonzero((steps > 0) & (steps <= step))
    if len(known) < FEWEST_POINTS:
        return [*time_alone(task, step), 0, 0]
    late = known[min(steps[known].searchsorted(_FITTED_PART * step), max(len(known) - 4, 0)) :]
    powers = (np.append(steps[late], task.horizon) / step) ** _EXPONENTS[:, None]
    powers -= powers[:, :-1].mean(1, keepdims=True)
    centered = values[late] - values[late].mean()
    overlap, size = powers[:, :-1] @ centered, np.square(powers[:, :-1]).sum(1)
    best = (overlap**2 / size).argmax() if len(late) > 2 else np.abs(_EXPONENTS).argmin()
    final = values[late].mean() + overlap[best] / size[best] * powers[best, -1]
    level = task.criterion.level(task.chance)
    lead = (final - level) / (level - values[0] or 1)
    return [*time_alone(task, step), math.asinh(lead / 0.03) / 3, math.tanh(lead)]


BASELINES = {"time alone": time_alone, "a fitted curve": extrapolation}


def left_out_probabilities(
    describe: Callable[[FinishedTask, float], list[float]],
    tasks: Sequence[FinishedTask],
    folds: Sequence[Hashable],
) -> Floats:
    """Predicts each scored moment by a logistic regression on the tasks of the other folds."""
    rows = np.array([describe(task, step) for task in tasks for step in scored_steps(task)])
    owners = np.array([f for task, f in zip(tasks, folds, strict=True) for _ in scored_steps(task)])
    came, found = outcomes(tasks), np.zeros(len(rows))
    for fold in np.unique(owners):
        own = owners == fold
        found[own] = expit(rows[own] @ _logistic(rows[~own], came[~own]))
    return found


def _logistic(rows: Floats, came: Floats) -> Floats:
    signed = rows * (2 * came - 1)[:, None]

    def cost(weights: Floats) -> tuple[float, Floats]:
        margins = signed @ weights
        return weights @ weights / 2 - log_expit(margins).sum(), weights - expit(-margins) @ signed

    return minimize(cost, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B").x
