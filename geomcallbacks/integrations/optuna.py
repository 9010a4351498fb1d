"""An Optuna pruner that asks the forecast whether a trial can still win."""

import math

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from geomcallbacks.detection.forecast.model import ForecasterLike, as_forecaster
from geomcallbacks.detection.forecast.outlook import Outlook
from geomcallbacks.detection.settings import BEHAVIOR, Criterion, Mode

__all__ = ["ForecastPruner"]


class ForecastPruner(optuna.pruners.BasePruner):
    """Prunes a trial that is unlikely to beat the best finished one by its last step.

    A trial that breaks a constraint doesn't count as finished.

    It reads what the trial gives to ``trial.report``, in the study's direction. "Unlikely" is
    relative to how the best trial itself looked at the same step, so that a sweep whose runs all
    gain late isn't pruned for it. A trial that reports NaN is pruned.

    Args:
        horizon: The last step that a trial reports.
        ratio: A trial is pruned when its chance is below this share of the best one's at that
            step. Lower is more careful.
        n_startup_trials: Nothing is pruned until this many trials have finished.
        n_warmup_steps: No trial is pruned before this step.
        forecaster: A file from ``geomcallbacks backtest --fit``, in place of the bundled one.
    """

    def __init__(
        self,
        horizon: int,
        *,
        ratio: float = 0.4,
        n_startup_trials: int = 1,
        n_warmup_steps: int = 0,
        forecaster: ForecasterLike = None,
    ) -> None:
        if not (isinstance(horizon, int | np.integer) and horizon > 0):
            raise ValueError(f"horizon must be a trial's last step, such as 100, not {horizon!r}.")
        if not 0 < ratio < 1:
            raise ValueError(f"ratio must be between 0 and 1, not {ratio!r}.")
        self.horizon, self.ratio = int(horizon), ratio
        self.n_startup_trials, self.n_warmup_steps = n_startup_trials, n_warmup_steps
        self._forecaster = as_forecaster(forecaster)

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step
        finished = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        rivals = [each for each in finished if _curve(each) and _is_feasible(each)]
        too_soon = len(rivals) < max(self.n_startup_trials, 1)
        if step is None or too_soon or not self.n_warmup_steps <= step < self.horizon:
            return False
        if math.isnan(trial.intermediate_values[step]):
            return True
        mode: Mode = "max" if study.direction == optuna.study.StudyDirection.MAXIMIZE else "min"
        leader = (max if mode == "max" else min)(rivals, key=_result)
        criterion = Criterion(patience=1, mode=mode, target=_result(leader))
        if any(criterion.is_met(value, 0) for value in _curve(trial).values()):
            return False
        own, leaders = (self._chance(each, step, criterion) for each in (trial, leader))
        return own is not None and leaders is not None and own < self.ratio * leaders

    def _chance(self, trial: FrozenTrial, step: int, criterion: Criterion) -> float | None:
        """Returns the chance of meeting the criterion, as it looked at this step."""
        outlook = Outlook("trial", criterion, self._forecaster)
        known = {at: value for at, value in _curve(trial).items() if at <= step}
        for at, value in known.items():
            outlook.observe(at, {BEHAVIOR: value})
        return outlook.forecast(max(known, default=0), self.horizon, 0, None).probability


def _curve(trial: FrozenTrial) -> dict[int, float]:
    reported = sorted(trial.intermediate_values.items())
    return {step: value for step, value in reported if math.isfinite(value)}


def _is_feasible(trial: FrozenTrial) -> bool:
    """Whether a trial keeps its constraints. Optuna 4 has only a sampler's, ``None`` on error."""
    if hasattr(trial, "constraints"):
        return all(excess <= 0 for excess in trial.constraints.values())
    found = trial.system_attrs.get("constraints", ())
    return found is not None and all(excess <= 0 for excess in found)


def _result(trial: FrozenTrial) -> float:
    """Returns a trial's value if it reported that one, and else the last that it reported."""
    values = list(_curve(trial).values())
    return trial.value if trial.value in values else values[-1]
