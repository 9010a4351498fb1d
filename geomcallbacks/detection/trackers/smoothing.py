"""A noisy series, read as it arrives."""

import statistics
from collections import deque
from typing import NamedTuple

_NOISE_WINDOW = 20
# For independent normal noise, the mean distance from a running median of three, in σ.
_RESIDUAL_PER_SIGMA = 0.56


class Point(NamedTuple):
    step: int
    value: float


class RunningMedian:
    """The median of each three neighbours. It drops spikes, and leaves a monotone run as it is."""

    def __init__(self) -> None:
        self._recent: deque[Point] = deque(maxlen=3)
        self._residuals: deque[float] = deque(maxlen=_NOISE_WINDOW)

    def add(self, point: Point) -> Point | None:
        """The smoothed point before this one. The very first point stands as it is."""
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
