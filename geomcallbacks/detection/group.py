"""One group's readings in, its events and forecasts out."""

import bisect
import re
from collections.abc import Collection, Iterator, Mapping

from geomcallbacks.history import Event

from .forecast import Forecast, Forecaster
from .forecast.outlook import Outlook
from .kinds import EventKind
from .phases import real_gap
from .settings import BEHAVIOR, CHANCE, SIGNAL, Criterion, Wiring, finite
from .trackers.dips import DipTracker, Point, Turn
from .trackers.progress import AcquisitionTracker, ProgressTracker
from .trackers.vitals import VitalsTracker

_VERBS = {"collapse": "fell", "relapse": "fell again", "recovery": "rose", "compression": "eased"}
_FIRST_STEPS, _FIRST_SHARE = 30, 0.05  # of the horizon
_FIRST_SCORE = 0.25  # of the horizon; a behaviour that hasn't come by then isn't waited for
_SPLITS = {"", "epoch", "eval", "step", "test", "train", "val", "valid", "validation"}
_IS_DEAD = "The model no longer tells inputs apart, and is unlikely to again. Stop, and check"
_CAUSES = {
    "nan": "the learning rate, the precision and the data",
    "constant": "the learning rate and the weight decay",
    "aligned": "the learning rate, and what keeps the embeddings apart",
}
_PRECURSOR = "The forecast came to expect acquisition in time."
_STALLED = "The forecast gave up on it for this run."
_WITHDRAWN = "The evidence turned, and the forecast took that back."

Finding = tuple[str, int, str]
"""An event's kind, step and message."""


def _is_rankme(name: str) -> bool:
    """Whether 1 is the signal's least value, as it needn't be for a variant of RankMe.

    Examples:
        >>> [_is_rankme(name) for name in ("val/RankMe", "rankme_val", "rankme_normalized")]
        [True, True, False]
    """
    words = set(re.split(r"[\W_]", name.rpartition("/")[2].lower()))
    return name == SIGNAL or words - _SPLITS == {"rankme"}


class GroupDetector:
    """Finds one group's phases and forecasts. What it says at a step depends on nothing later."""

    kinds = (
        EventKind("collapse", SIGNAL, marker=("v", "white")),
        EventKind("recovery", SIGNAL, marker=("^", "white")),
        EventKind("relapse", SIGNAL, marker=("v", "white")),
        EventKind("compression", SIGNAL, marker=("s", "white")),
        EventKind("degenerate", SIGNAL, marker=("o", "#1c2430"), is_problem=True),
        EventKind("precursor", BEHAVIOR, _PRECURSOR, ("D", "#d55e00"), "◆"),
        EventKind("acquired", BEHAVIOR, marker=("*", "white"), glyph="★"),
        EventKind("stalled", BEHAVIOR, _STALLED, ("X", "white"), "✕", is_problem=True),
        EventKind("stall_withdrawn", BEHAVIOR, _WITHDRAWN, ("P", "white"), "✚"),
    )

    def __init__(
        self, group: str, wiring: Wiring, criterion: Criterion, forecaster: Forecaster
    ) -> None:
        self.group = group
        self.outlook = Outlook(group, criterion, forecaster)
        self._criterion, self._chance = criterion, wiring.chance
        self._signal_name = wiring.keys.get(SIGNAL, SIGNAL).removesuffix(f"/{group}")
        self._dips = DipTracker()
        self._reads_rank = _is_rankme(self._signal_name)
        self._vitals = VitalsTracker(self._reads_rank)
        self._progress = ProgressTracker(criterion)
        self._acquisition = AcquisitionTracker(criterion)
        self._awaits_behavior, self._scored_at = BEHAVIOR in wiring.keys, -1
        self._recorded: list[Point] = []
        self._fell_at = 0
        self._turns: list[Event] = []
        self._forecast_at: int | None = None

    @property
    def streak(self) -> list[int]:
        """The steps of the latest readings that met the criterion, up to those that confirm it."""
        return self._acquisition.streak

    def update(
        self, step: int, readings: Mapping[str, float | None], horizon: int | None, forecasts: bool
    ) -> tuple[list[Event], Forecast | None]:
        """Takes the readings of one step, by role. Missing and non-finite ones are skipped."""
        known = finite(readings)
        self._chance = known.get(CHANCE, self._chance)
        found, forecast = list(self._find(step, known, horizon, forecasts)), None
        if self._acquisition.step is None:
            symptom = self._vitals.latest
            self.outlook.observe(step, known)
            if forecasts and BEHAVIOR in known and step != self._forecast_at:
                self._forecast_at = step
                met_at = next(iter(self._acquisition.streak), None)
                forecast = self.outlook.forecast(step, horizon, self._chance, met_at)
                found += self._alarms(forecast, horizon, met_at is not None)
            elif forecasts and symptom and symptom.kind == "nan" and step != self._forecast_at:
                self._forecast_at = step
                forecast = Forecast(self.group, step, reason="the model has diverged")
        return [Event(kind, self.group, at, step, text) for kind, at, text in found], forecast

    def forget(self, roles: Collection[str]) -> None:
        """Drops the past of these roles, whose next readings are on a new scale."""
        if SIGNAL in roles:
            self._dips, self._vitals = DipTracker(), VitalsTracker(self._reads_rank)
        if {SIGNAL, BEHAVIOR} & set(roles):
            self._progress = ProgressTracker(self._criterion)
        if BEHAVIOR in roles and self._acquisition.step is None:
            self._acquisition = AcquisitionTracker(self._criterion)
        self.outlook.forget(roles)

    def _find(
        self, step: int, known: Mapping[str, float], horizon: int | None, forecasts: bool
    ) -> Iterator[Finding]:
        acquisition = self._acquisition
        self._scored_at = step if BEHAVIOR in known else self._scored_at
        self._progress.add(step, known, self._chance)
        yield from self._geometry(step, known, horizon)
        if BEHAVIOR in known and acquisition.add(step, known[BEHAVIOR], self._chance):
            began = acquisition.streak[0]
            if forecasts and self.outlook.alarms.is_stalled:
                yield "stall_withdrawn", step, "it was acquired after all"
            yield "acquired", began, self._describe_acquisition(began)

    def _geometry(
        self, step: int, known: Mapping[str, float], horizon: int | None
    ) -> Iterator[Finding]:
        vitals, turn = self._vitals, None
        spent = step / horizon if horizon else 0
        has_changed = vitals.add(step, known, self._progress.at_chance, spent)
        if SIGNAL in known:
            performing = self._acquisition.holds if self._scored_at >= 0 else None
            point = Point(step, known[SIGNAL])
            self._recorded.append(point)
            turn = self._dips.add(point, performing, self._why_harmless, self._judged(step, spent))
        # The rank of what is left of a dead layer may rise, and means nothing.
        if turn and (vitals.symptom is None or turn.kind in ("collapse", "relapse")):
            if turn.kind in ("collapse", "relapse"):
                self._fell_at = turn.reached.step
            self._turns.append(Event(turn.kind, self.group, turn.reached.step, step, ""))
            yield turn.kind, turn.reached.step, self._describe(turn)
        if has_changed and (symptom := vitals.symptom):
            yield "degenerate", symptom.step, f"{symptom.text}. {_IS_DEAD} {_CAUSES[symptom.kind]}"
        elif has_changed and not (turn and turn.kind == "recovery"):
            yield "recovery", step, "the model tells inputs apart again"

    def _judged(self, step: int, spent: float) -> int:
        """Returns the step up to which a fall has had its chance to show that it is harmless."""
        if step < _FIRST_STEPS and 0 < spent < _FIRST_SHARE:
            return -1
        is_still_to_come = self._awaits_behavior and 0 < spent < _FIRST_SCORE
        return self._scored_at if self._scored_at >= 0 or is_still_to_come else step

    def _why_harmless(self, peak: Point, now: Point) -> str | None:
        """Says why a fall does no harm, unless an acquisition has ended the collapse by itself."""
        since = self._acquisition.step or next(iter(self._acquisition.streak), None)
        is_collapsed = self._dips.shape == "collapsed"
        if is_collapsed and since is not None and since >= self._fell_at:
            return None
        return self._progress.why_harmless(peak, now, self._vitals.narrowing, is_collapsed)

    def _alarms(self, forecast: Forecast, horizon: int | None, is_met: bool) -> list[Finding]:
        return [
            (kind, forecast.step, self.outlook.describe(kind, forecast, horizon, self._chance))
            for kind in self.outlook.alarms.check(forecast, horizon, is_met)
        ]

    def _describe(self, turn: Turn) -> str:
        origin, reached = self._as_recorded(turn.origin), self._as_recorded(turn.reached)
        if turn.kind == "recovery":  # from the floor that the figures mark
            dip = self._recorded[self._place(self._fell_at) : self._place(turn.reached.step) + 1]
            origin = min(dip, key=lambda point: point.value, default=origin)
        change = (
            f"{self._signal_name} {_VERBS[turn.kind]} from {origin.value:.3g} at step "
            f"{origin.step} to {reached.value:.3g} at step {reached.step}"
        )
        if turn.kind == "recovery":
            return change
        if turn.kind == "compression":
            return f"{change}, while {turn.excuse}" if turn.excuse else change
        if symptom := self._vitals.latest:
            return f"{change}, and {symptom.text}. The model may be dying"
        return f"{change}. {self._progress.describe()}"

    def _as_recorded(self, smoothed: Point) -> Point:
        """Returns the reading that a running median took: its own, or else a neighbour."""
        place = self._place(smoothed.step)
        around = self._recorded[max(0, place - 1) : place + 2]
        alike = (point for point in around if point.value == smoothed.value)
        return min(alike, key=lambda point: abs(point.step - smoothed.step), default=smoothed)

    def _place(self, step: int) -> int:
        return bisect.bisect_left(self._recorded, step, key=lambda point: point.step)

    def _describe_acquisition(self, step: int) -> str:
        side = "below" if self._criterion.mode == "min" else "above"
        text = f"at or {side} {self._criterion.level(self._chance):.3g}"
        if self._dips.peak is None:
            return text
        if gap := real_gap(self._turns, step):
            return f"{text}; hard: {gap} steps after the recovery"
        if any(turn.kind == "collapse" for turn in self._turns):
            return f"{text}; easy: it came with no long wait after the collapse"
        return f"{text}; easy: no collapse came before it"
