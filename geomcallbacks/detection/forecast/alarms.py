"""When a run of forecasts is worth an event."""

from .model import Calibration

ALARM_KINDS = ("precursor", "stalled", "stall_withdrawn")

TURNED = 0.25
"""The probability at which a stall is withdrawn."""
# Larger models grok far later than the corpus's small ones, so the probability is too low for them.
_WAIT_FOR_GROKKING = 0.75  # of the horizon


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
        """``spent`` is the share of the horizon. ``is_met`` says that a streak is under way."""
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
        waits = is_met or (may_grok and spent < _WAIT_FOR_GROKKING)
        if hopeless and not waits and not self.is_stalled:
            kinds.append("stalled")
        for kind in kinds:
            self.note(kind)
        return kinds

    def note(self, kind: str) -> None:
        """Take account of an alarm, wherever it was raised."""
        if kind == "precursor":
            self._announced = True
        else:
            self.is_stalled = kind == "stalled"
