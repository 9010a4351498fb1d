"""The developmental stages of an LLC curve: stretches of change between extrema and plateaus."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .gaussian_process import Floats, smoothed_slope

_FEWEST_POINTS = 8
_BINS, _GRID = 100, 400
_SIGMAS = 3.5
_VALLEY = 1 / 3  # between two stages, the speed falls below this share of the slower one's
_FLAT = 0.15  # a plateau reaches this far up the valley's sides
_SLOWEST = 0.04  # of the fastest stage's speed
_REFIT_GROWTH = 1.1  # of the step; less log time than this hardly changes the answer
_SAME_BOUNDARY = 1.25  # live estimates within this factor are one boundary


@dataclass(frozen=True)
class Stage:
    """A stretch of steps between two boundaries, with the curve's change over it."""

    start: int
    end: int
    change: float
    """The value at its end minus the value at its start."""


def stage_boundaries(steps: Iterable[int], values: Iterable[float | None]) -> list[int]:
    """The steps at which a curve's slope in log time is about zero, between two stages.

    A stage is a rise or fall that stands clear of the noise. A flat start or end bounds nothing.

    Examples:
        >>> steps = np.geomspace(10, 10_000, 61).round().astype(int)
        >>> stage_boundaries(steps, -np.log(steps / 1000) ** 2)
        [1000]
    """
    t, y = _known(steps, values)
    if len(np.unique(t)) < _FEWEST_POINTS or np.ptp(y) <= 1e-9 * np.abs(y).max():
        return []
    x = np.log(t)
    grid = np.linspace(x.min(), x.max(), _GRID)
    slope, doubt = smoothed_slope(*_binned(x, y), grid)
    peaks = _stage_peaks(slope, doubt)
    middles = [grid[_plateau(slope, a, b)].mean() for a, b in itertools.pairwise(peaks)]
    return sorted({int(t[np.abs(x - middle).argmin()]) for middle in middles})


def stages(steps: Iterable[int], values: Iterable[float | None]) -> list[Stage]:
    """The stretches between ``stage_boundaries``, each with its change in value."""
    t, y = _known(steps, values)
    edges = [int(t[0]), *stage_boundaries(t.tolist(), y), int(t[-1])] if len(t) else []
    return [Stage(a, b, _level(t, y, b) - _level(t, y, a)) for a, b in itertools.pairwise(edges)]


def _known(steps: Iterable[int], values: Iterable[float | None]) -> tuple[Floats, Floats]:
    """In order, without gaps, and without step 0, which has no place in log time."""
    t, y = np.array(list(steps), float), np.array(list(values), float)
    if len(t) != len(y):
        raise ValueError(f"There are {len(y)} values for {len(t)} steps. Fill gaps with None.")
    kept = np.flatnonzero((t > 0) & np.isfinite(y))
    kept = kept[t[kept].argsort(kind="stable")]
    return t[kept], y[kept]


def _level(t: Floats, y: Floats, step: int) -> float:
    return float(np.median(y[np.abs(np.log(t / step)) <= 0.05]))


def _binned(x: Floats, y: Floats) -> tuple[Floats, Floats, Floats]:
    """Means over equal stretches of log time, which bound the cost of any number of points."""
    bins = np.unique(((x - x.min()) / np.ptp(x) * _BINS).round(), return_inverse=True)[1]
    counts = np.bincount(bins).astype(float)
    return np.bincount(bins, x) / counts, np.bincount(bins, y) / counts, counts


def _stage_peaks(slope: Floats, doubt: Floats) -> list[int]:
    """Where each stage is fastest."""
    speed = np.abs(slope)
    moving = (speed > _SIGMAS * doubt) & (speed > _SLOWEST * speed.max())
    clear = np.pad(np.where(moving, speed, 0), 1)
    peaks: list[int] = []
    for peak in np.flatnonzero(
        moving & (clear[1:-1] >= np.maximum(clear[:-2], clear[2:]))
    ).tolist():
        if not peaks or _are_apart(slope, doubt, peaks[-1], peak):
            peaks.append(peak)
        elif speed[peak] > speed[peaks[-1]]:
            peaks[-1] = peak
    return peaks


def _are_apart(slope: Floats, doubt: Floats, a: int, b: int) -> bool:
    if slope[a] * slope[b] < 0:
        return True
    onward = np.sign(slope[a]) * slope
    valley, slower = a + int(onward[a:b].argmin()), min(onward[a], onward[b])
    return onward[valley] < min(_VALLEY * slower, slower - _SIGMAS * doubt[valley])


def _plateau(slope: Floats, a: int, b: int) -> list[int]:
    """The first and last point of the flat stretch between two peaks."""
    speed = np.abs(slope[a : b + 1])
    flat = np.flatnonzero(speed <= speed.min() + _FLAT * (min(speed[0], speed[-1]) - speed.min()))
    return [a + flat[0], a + flat[-1]]


class StageTracker:
    """Reports each boundary once, when the stage after it has clearly begun."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._values: list[float] = []
        self._reported = self._examined = 0
        self._candidates: list[Stage] = []

    def add(self, step: int, value: float) -> list[Stage]:
        """The stages whose end has just become known."""
        self._steps.append(step)
        self._values.append(value)
        if step < _REFIT_GROWTH * self._examined:
            return []
        before, self._examined = self._candidates, step
        self._candidates = stages(self._steps, self._values)[:-1]
        ended = []
        for stage in self._candidates:
            seen_twice = any(_is_near(stage.end, earlier.end) for earlier in before)
            if seen_twice and stage.end > _SAME_BOUNDARY * self._reported:
                self._reported = stage.end
                ended.append(stage)
        return ended


def _is_near(a: int, b: int) -> bool:
    return max(a, b) <= _SAME_BOUNDARY * min(a, b)
