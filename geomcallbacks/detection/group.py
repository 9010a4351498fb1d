"""One group's readings in, its events and forecasts out."""

from collections.abc import Collection, Iterator, Mapping

from geomcallbacks.history import Event

from .acquisition import AcquisitionTracker
from .dips import DipTracker, Turn
from .forecast import Forecast, Forecaster
from .forecast.outlook import Outlook
from .phases import has_gap
from .settings import BEHAVIOR, CHANCE, LLC, SIGNAL, Criterion, Wiring, finite
from .smoothing import Point
from .stages import StageTracker

_VERBS = {"collapse": "fell", "relapse": "fell again", "recovery": "rose", "compression": "eased"}

Finding = tuple[str, int, str]
"""An event's kind, step and message."""


class GroupDetector:
    """What it says at a step depends on nothing after that step."""

    def __init__(
        self, group: str, wiring: Wiring, criterion: Criterion, forecaster: Forecaster
    ) -> None:
        self.group = group
        self.outlook = Outlook(group, criterion, forecaster)
        self._criterion, self._chance = criterion, wiring.chance
        self._signal_name = wiring.keys.get(SIGNAL, SIGNAL).removesuffix(f"/{group}")
        self._dips = DipTracker()
        self._stages = StageTracker()
        self._acquisition = AcquisitionTracker(criterion)
        self._has_behavior = False
        self._recovered_at: int | None = None
        self._forecast_at: int | None = None

    def update(
        self, step: int, readings: Mapping[str, float | None], horizon: int | None, forecasts: bool
    ) -> tuple[list[Event], Forecast | None]:
        """Take the readings of one step, by role. Missing and non-finite ones are skipped."""
        known = finite(readings)
        self._chance = known.get(CHANCE, self._chance)
        found, forecast = list(self._find(step, known, forecasts)), None
        if self._acquisition.step is None:
            self.outlook.observe(step, known)
            if forecasts and BEHAVIOR in known and step != self._forecast_at:
                self._forecast_at = step
                met_at = next(iter(self._acquisition.streak), None)
                forecast = self.outlook.forecast(step, horizon, self._chance, met_at)
                found += self._alarms(forecast, horizon, met_at is not None)
        return [Event(kind, self.group, at, step, text) for kind, at, text in found], forecast

    def forget(self, roles: Collection[str]) -> None:
        """Their next readings aren't on the scale of the earlier ones."""
        if SIGNAL in roles:
            self._dips = DipTracker()
        if LLC in roles:
            self._stages = StageTracker()
        if BEHAVIOR in roles and self._acquisition.step is None:
            self._acquisition = AcquisitionTracker(self._criterion)
        self.outlook.evidence.forget(roles)

    def _find(self, step: int, known: Mapping[str, float], forecasts: bool) -> Iterator[Finding]:
        acquisition = self._acquisition
        self._has_behavior |= BEHAVIOR in known
        if SIGNAL in known:
            performing = acquisition.holds if self._has_behavior else None
            if turn := self._dips.add(Point(step, known[SIGNAL]), performing=performing):
                if turn.kind != "compression":
                    self._recovered_at = turn.reached.step if turn.kind == "recovery" else None
                yield turn.kind, turn.reached.step, self._describe(turn)
        for stage in self._stages.add(step, known[LLC]) if LLC in known else ():
            text = f"the LLC changed by {stage.change:+.3g} in the stage from step {stage.start}"
            yield "stage_boundary", stage.end, text
        if BEHAVIOR in known and acquisition.add(step, known[BEHAVIOR], self._chance):
            began = acquisition.streak[0]
            if forecasts and self.outlook.alarms.is_stalled:
                yield "stall_withdrawn", step, "it was acquired after all"
            yield "acquired", began, self._describe_acquisition(began)

    def _alarms(self, forecast: Forecast, horizon: int | None, is_met: bool) -> list[Finding]:
        spent = forecast.step / horizon if horizon else 0
        may_grok = self.outlook.may_grok(self._chance)
        return [
            (kind, forecast.step, self.outlook.describe(kind, forecast, horizon, self._chance))
            for kind in self.outlook.alarms.check(forecast.probability, spent, is_met, may_grok)
        ]

    def _describe(self, turn: Turn) -> str:
        return (
            f"{self._signal_name} {_VERBS[turn.kind]} from {turn.origin.value:.3g} at step "
            f"{turn.origin.step} to {turn.reached.value:.3g} at step {turn.reached.step}"
        )

    def _describe_acquisition(self, step: int) -> str:
        side = "below" if self._criterion.mode == "min" else "above"
        text = f"at or {side} {self._criterion.level(self._chance):.3g}"
        if self._dips.peak is None:
            return text
        if self._recovered_at is not None and has_gap(self._recovered_at, step):
            return f"{text}; hard: {step - self._recovered_at} steps after the recovery"
        return f"{text}; easy: no gap after a collapse"
