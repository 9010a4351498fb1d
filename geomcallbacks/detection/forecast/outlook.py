"""One group's forecasts, and the alarms that follow from them."""

import dataclasses
import math
from collections.abc import Mapping

from ..settings import BEHAVIOR, Criterion
from .alarms import Alarms
from .features import Evidence
from .model import Forecaster
from .prediction import Forecast

_MEMORIZED, _NEAR_CHANCE = 0.95, 0.25


class Outlook:
    def __init__(self, group: str, criterion: Criterion, forecaster: Forecaster) -> None:
        self.alarms = Alarms(forecaster.calibration)
        self._group, self._criterion, self._forecaster = group, criterion, forecaster
        self.evidence = Evidence(forecaster.sources)
        self._latest: dict[str, float] = {}

    def observe(self, step: int, readings: Mapping[str, float]) -> None:
        self.evidence.add(step, readings)
        self._latest.update(readings)

    def may_grok(self, chance: float) -> bool:
        """Whether the training examples are memorised, and the held-out ones still near chance."""
        memorized = self._latest.get("train_accuracy", 0) >= _MEMORIZED
        near_chance = self._latest[BEHAVIOR] < chance + _NEAR_CHANCE * (1 - chance)
        return memorized and near_chance and self._criterion.mode == "max"

    def forecast(
        self, step: int, horizon: int | None, chance: float, met_at: int | None
    ) -> Forecast:
        """``met_at`` is the start of a streak that meets the criterion, but is still too short."""
        group, criterion = self._group, self._criterion
        if horizon is None:
            return Forecast(group, step, reason="the run has no known last step")
        if step >= horizon:
            return Forecast(group, step, reason="the horizon has been reached")
        if chance >= 1 and criterion.target is None:
            return Forecast(group, step, reason="guessing is always right on these examples")
        if (situation := self.evidence.situation(criterion.mode, chance)) is None:
            return Forecast(group, step, reason="too few measurements so far")
        level, patience = criterion.level(chance), criterion.patience
        made = self._forecaster.forecast(group, step, horizon, situation, level, patience)
        if met_at is None or made.probability is None:
            return made
        return dataclasses.replace(made, low=met_at, median=met_at)

    def describe(self, kind: str, forecast: Forecast, horizon: int | None, chance: float) -> str:
        """The message of an alarm that this forecast raised."""
        assert forecast.probability is not None
        rounded = math.ceil if kind == "stalled" else round
        percent = min(99, max(1, rounded(100 * forecast.probability)))
        level = self._criterion.level(chance)
        odds = f"{percent}% likely to be acquired by step {horizon}, with a target of {level:.4g}"
        if kind == "stalled":
            spread = f"80%: {forecast.final_low:.3g} to {forecast.final_high:.3g}"
            return f"at most {odds}; heading for {forecast.final_median:.3g} ({spread})"
        when = f"around step {forecast.median:.0f} (80%: {forecast.low:.0f} to {forecast.high:.0f})"
        return f"{odds}; {when}" if kind == "precursor" else f"now {odds}"
