"""The developmental stages of an LLC curve: stretches of change between extrema and plateaus."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_FEWEST_POINTS = 8
_BINS, _GRID = 100, 400
_SIGMAS = 3.5
_VALLEY = 1 / 3  # between two stages, the speed falls below this share of the slower one's
_FLAT = 0.15  # a plateau reaches this far up the valley's sides
_SLOWEST = 0.04  # of the fastest stage's speed
Floats = NDArray[np.float64]

_SHORTEST, _LONGEST = 0.04, 2.0  # length scales, as shares of the curve's span
_NOISE_RATIOS = np.geomspace(1e-7, 1e2, 37)


@dataclass(frozen=True)
class Stage:
    """A stretch of steps between two boundaries, with the curve's change over it."""

    start: int
    end: int
    change: float
    """The value at its end minus the value at its start."""


def stage_boundaries(steps: Iterable[int], values: Iterable[float | None]) -> list[int]:
    """Finds the steps at which a curve's slope in log time is about zero, between two stages.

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
    """Returns the stretches between ``stage_boundaries``, each with its change in value."""
    t, y = _known(steps, values)
    edges = [int(t[0]), *stage_boundaries(t.tolist(), y), int(t[-1])] if len(t) else []
    return [Stage(a, b, _level(t, y, b) - _level(t, y, a)) for a, b in itertools.pairwise(edges)]


def _known(steps: Iterable[int], values: Iterable[float | None]) -> tuple[Floats, Floats]:
    """Sorts the points, and drops gaps and step 0, which has no place in log time."""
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
    """Finds where each stage is fastest."""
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
    """Returns the first and last point of the flat stretch between two peaks."""
    speed = np.abs(slope[a : b + 1])
    flat = np.flatnonzero(speed <= speed.min() + _FLAT * (min(speed[0], speed[-1]) - speed.min()))
    return [a + flat[0], a + flat[-1]]


def smoothed_slope(x: Floats, y: Floats, counts: Floats, at: Floats) -> tuple[Floats, Floats]:
    """Returns the posterior mean and standard deviation of dy/dx at ``at``.

    ``y`` is a line plus a Matérn-5/2 process, and each value is the mean of ``counts`` noisy ones.
    The length scale and the noise are those of the highest marginal likelihood.
    """
    root = np.sqrt(counts)
    trend = np.polynomial.Polynomial.fit(x, y, 1, w=root)
    residual = root * (y - trend(x))
    fits = []
    # Any shorter, and the process could pass through the noise of a few points.
    shortest = max(_SHORTEST * np.ptp(x), 3 * np.median(np.diff(x)))
    for length in np.geomspace(shortest, _LONGEST * np.ptp(x), 10):
        kernel = _matern(x[:, None] - x, length)[0]
        spectrum, basis = np.linalg.eigh(root[:, None] * kernel * root)
        variances = spectrum.clip(0) + _NOISE_RATIOS[:, None]
        amplitudes = ((basis.T @ residual) ** 2 / variances).mean(1) + np.finfo(float).tiny
        costs = len(x) * np.log(amplitudes) + np.log(variances).sum(1)
        best = costs.argmin()
        fits.append((costs[best], length, basis, variances[best], amplitudes[best]))
    _, length, basis, variances, amplitude = min(fits, key=lambda fit: fit[0])

    cross = (_matern(at[:, None] - x, length)[1] * root) @ basis
    slope = trend.deriv()(at) + cross @ (basis.T @ residual / variances)
    unexplained = 5 / (3 * length**2) - (cross**2 / variances).sum(1)
    return slope, np.sqrt(amplitude * unexplained.clip(0))


def _matern(offsets: Floats, length: float) -> tuple[Floats, Floats]:
    """Returns the kernel, and its derivative in the offset."""
    r = np.sqrt(5) * np.abs(offsets) / length
    return (1 + r + r**2 / 3) * np.exp(-r), -5 * offsets / (3 * length**2) * (1 + r) * np.exp(-r)
