"""Collapse, recovery, relapse and compression of one signal."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

_NOISE_WINDOW = 20
# For independent normal noise, the mean distance from a running median of three, in σ.
_RESIDUAL_PER_SIGMA = 0.56
Shape = Literal["steady", "collapsed", "recovered", "compressing"]
Excuse = Callable[["Point", "Point"], str | None]
"""Why the fall from one point to another does no harm, if it doesn't."""

_FALL = 0.3  # of the peak
_REGAINED = 0.25  # of the fall
_LEAST_RISE, _AMPLE_RISE = 0.2, 0.5  # of the floor
_COMPRESSION = 0.1  # of the peak
_SIGMAS = 4.0  # about the range of smoothed noise
_ABRUPT = 3  # measurements
_PARDONED = 4  # smoothed points
_SUSTAINED = {"collapse": 1, "relapse": 2, "recovery": 2, "compression": 3}  # smoothed points


class Point(NamedTuple):
    step: int
    value: float


class RunningMedian:
    """The median of each three neighbours. It drops spikes, and leaves a monotone run as it is."""

    def __init__(self) -> None:
        self._recent: deque[Point] = deque(maxlen=3)
        self._residuals: deque[float] = deque(maxlen=_NOISE_WINDOW)

    def add(self, point: Point) -> Point | None:
        """Returns the smoothed point before this one. The very first point stands as it is."""
        self._recent.append(point)
        if len(self._recent) < 3:
            return point if len(self._recent) == 1 else None
        middle = self._recent[1]
        median = statistics.median(each.value for each in self._recent)
        size = max(abs(median), abs(middle.value))
        self._residuals.append(abs(middle.value - median) / size if size else 0.0)
        return Point(middle.step, median)

    @property
    def noise(self) -> float:
        """The recent scatter, relative to the level. One spike or turning point doesn't count."""
        if len(self._residuals) < 2:
            return 0.0
        typical = (sum(self._residuals) - max(self._residuals)) / (len(self._residuals) - 1)
        return typical / _RESIDUAL_PER_SIGMA


@dataclass(frozen=True)
class Turn:
    """A change of shape: the signal went from ``origin`` to ``reached``."""

    kind: str
    origin: Point
    reached: Point
    excuse: str | None = None
    """Why a fall does no harm."""


class DipTracker:
    """Follows a signal through any number of dips.

    Attributes:
        peak: The highest smoothed point before the latest fall, or since the latest recovery.
        floor: The lowest smoothed point of the latest dip.
    """

    def __init__(self) -> None:
        self.shape: Shape = "steady"
        self.peak: Point | None = None
        self.floor: Point | None = None
        self._smoothed = RunningMedian()
        self._since_peak: list[float] = []
        self._streak: list[Turn] = []
        self._is_pardoned = False

    def add(
        self, point: Point, performing: bool | None, why_harmless: Excuse, judged: int
    ) -> Turn | None:
        """Returns the turn that this point confirms.

        Args:
            performing: Whether the task is acquired and still held, or ``None`` if unknown.
            judged: A fall after this step waits, since the task may yet show it to be harmless.
        """
        smoothed = self._smoothed.add(point)
        if smoothed is None:
            return None
        if self.shape == "collapsed":
            turn = self._rise(smoothed) or self._pardon(smoothed, why_harmless)
        else:
            turn = self._fall(smoothed, performing, why_harmless)
        if turn is None or (self._streak and self._streak[0].kind != turn.kind):
            self._streak = []
        if turn is None:
            return None
        self._streak.append(turn)
        is_pardon = self.shape == "collapsed" and turn.kind == "compression"
        waits = len(self._streak) < (_PARDONED if is_pardon else _SUSTAINED[turn.kind])
        waits |= turn.kind == "collapse" and self._streak[0].reached.step > judged
        return None if waits else self._confirm(smoothed)

    def _rise(self, point: Point) -> Turn | None:
        assert self.peak and self.floor
        if point.value < self.floor.value:
            self.floor = point
        floor = self.floor.value
        needed = _REGAINED * (self.peak.value - floor)
        if floor > 0:
            needed = max(min(needed, _AMPLE_RISE * floor), _LEAST_RISE * floor)
        if point.value - floor >= max(needed, self._margin(self.floor, point)):
            return Turn("recovery", self.floor, point)
        return None

    def _pardon(self, point: Point, why_harmless: Excuse) -> Turn | None:
        """Calls it compression if the signal stays low while the model does well."""
        assert self.peak
        excuse = None if self._is_pardoned else why_harmless(self.peak, point)
        return Turn("compression", self.peak, point, excuse) if excuse else None

    def _fall(self, point: Point, performing: bool | None, why_harmless: Excuse) -> Turn | None:
        if self.peak is None or point.value >= self.peak.value:
            self.peak, self._since_peak = point, []
        self._since_peak.append(point.value)
        peak, fall = self.peak.value, self.peak.value - point.value
        if fall <= self._margin(self.peak, point):
            return None
        before = self._since_peak[-1 - _ABRUPT :]
        abrupt = len(self._since_peak) > 1 and max(before) - point.value >= _FALL * abs(max(before))
        excuse = why_harmless(self.peak, point)
        if fall >= _FALL * abs(peak) and not excuse:
            if self.floor is None and (abrupt or not performing):
                return Turn("collapse", self.peak, point)
            undone = self.floor is not None and fall >= (peak - self.floor.value) / 2
            if abrupt or performing is False or (undone and not performing):
                return Turn("relapse" if self.floor else "collapse", self.peak, point)
        settled = performing or (performing is None and self.shape == "recovered")
        least = _COMPRESSION if settled else _FALL if excuse else math.inf
        if self.shape != "compressing" and fall >= least * abs(peak):
            return Turn("compression", self.peak, point, excuse)
        return None

    def _margin(self, a: Point, b: Point) -> float:
        return _SIGMAS * self._smoothed.noise * (abs(a.value) + abs(b.value)) / 2

    def _confirm(self, latest: Point) -> Turn:
        turn, self._streak = self._streak[0], []
        self._is_pardoned = turn.kind == "compression" and self.shape == "collapsed"
        if turn.kind == "recovery":
            self.shape, self.peak, self._since_peak = "recovered", latest, [latest.value]
        elif turn.kind == "compression":
            self.shape = "collapsed" if self._is_pardoned else "compressing"
        else:
            self.shape, self.floor = "collapsed", min(turn.reached, latest, key=lambda p: p.value)
        return turn
