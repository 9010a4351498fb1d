"""One group's forecasts, and the alarms that follow from them."""

import dataclasses
import math
from collections.abc import Mapping

from ..settings import BEHAVIOR, Criterion
from .features import Evidence
from .model import Calibration, Forecaster
from .prediction import Forecast

ALARM_KINDS = ("precursor", "stalled", "stall_withdrawn")

TURNED = 0.25
"""The probability at which a stall is withdrawn."""
# Larger models grok far later than the corpus's small ones, so the probability is too low for them.
WAIT_FOR_GROKKING = 0.75  # of the horizon
_MEMORIZED, _NEAR_CHANCE = 0.95, 0.25


class Alarms:
    """Raises ``precursor`` once, and ``stalled`` whenever no stall stands.

    Attributes:
        is_stalled: Whether a stall was raised, and not withdrawn since.
    """

    def __init__(self, levels: Calibration) -> None:
        self.is_stalled = False
        self._levels = levels
        self._announced = False
        self._previous: float | None = None

    def check(
        self, probability: float | None, spent: float, is_met: bool, may_grok: bool = False
    ) -> list[str]:
        """Returns the alarms that a forecast raises.

        ``spent`` is the share of the horizon. ``is_met`` says that a streak is under way.
        """
        previous, self._previous = self._previous, probability
        if probability is None:
            return []
        kinds = ["stall_withdrawn"] if self.is_stalled and probability >= TURNED else []
        if not is_met and not self._announced and probability >= self._levels.precursor:
            kinds.append("precursor")
        # Stopping a run that would have succeeded is the costlier mistake, so it takes two
        # forecasts, and lower ones early on, when a late jump looks like no jump.
        level = self._levels.stalled * spent
        hopeless = previous is not None and max(previous, probability) <= level
        waits = is_met or (may_grok and spent < WAIT_FOR_GROKKING)
        if hopeless and not waits and not self.is_stalled:
            kinds.append("stalled")
        for kind in kinds:
            self.note(kind)
        return kinds

    def note(self, kind: str) -> None:
        """Takes account of an alarm, wherever it was raised."""
        if kind == "precursor":
            self._announced = True
        else:
            self.is_stalled = kind == "stalled"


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
        """Forecasts, or abstains. ``met_at`` starts a streak that is still too short."""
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
        """Returns the message of an alarm that this forecast raised."""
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
