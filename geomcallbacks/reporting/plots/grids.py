"""Many named series in one panel: a heatmap by step, or a profile where there is one step."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from numpy.typing import NDArray

from ..series import Floats, Series
from .parts import RowLabels, color_bar, paint, set_ticks, step_axis
from .sheet import HEIGHT, WIDTH, Sheet
from .style import BLUE, DIVERGING, MISSING, RULE, SEQUENTIAL

_COLUMNS = 240  # of the image
_ROW, _TALLEST = 0.14, 3.6  # inches
_TOP, _BOTTOM = 0.36, 0.48
_NAME_CELLS = 18


def heatmap(
    rows: Mapping[str, Series],
    label: str,
    *,
    limits: tuple[float, float] | None = None,
    signed: bool = False,
    grows: bool = True,
) -> Sheet:
    """Draws rows by step. Each cell has the nearest measurement's value, and gaps are grey."""
    steps = np.unique(np.concatenate([series.steps for series in rows.values()]))
    sheet, axes, labels = _frame(list(rows), right=0.82, grows=grows)
    step_axis(axes, steps.tolist())
    scale = axes.xaxis.get_transform()
    positions = scale.transform(steps)
    left, right = scale.transform(np.array(axes.get_xlim()))
    nearest = steps[_nearest(positions, np.linspace(left, right, _COLUMNS))]
    grid = np.array([_sample(series, nearest) for series in rows.values()])
    palette = colormaps[DIVERGING if signed else SEQUENTIAL].with_extremes(bad=MISSING)
    colors = ScalarMappable(Normalize(*(limits or _limits(grid, signed))), palette)
    labels.draw(sheet, axes)
    paint(axes, colors.to_rgba(np.ma.masked_invalid(grid)))
    height = sheet.get_figheight() - _TOP - _BOTTOM
    color_bar(sheet.panel(WIDTH - 0.74, _TOP, 0.1, height), colors, label)
    return sheet


def profile(rows: Mapping[str, Series], label: str, *, joined: bool) -> Sheet:
    """Draws the last value of each row."""
    sheet, axes, labels = _frame(list(rows), right=0.2)
    values = np.array([series.values[-1] for series in rows.values()])
    doubted = np.array([series.doubted[-1] for series in rows.values()])
    axes.axvline(0, color=RULE, linewidth=0.8)
    axes.plot(values, range(len(rows)), "o-" if joined else "o", color=BLUE, ms=4, lw=1.3)
    axes.plot(values[doubted], np.flatnonzero(doubted), "o", color=BLUE, mfc="white", ms=4)
    labels.draw(sheet, axes)
    set_ticks(axes.xaxis)
    axes.set_xlabel(label)
    return sheet


def _frame(names: list[str], right: float, grows: bool = True) -> tuple[Sheet, Axes, RowLabels]:
    labels = RowLabels(names, _NAME_CELLS)
    height = min(max(len(names) * _ROW * grows, HEIGHT - _TOP - _BOTTOM), _TALLEST)
    sheet = Sheet(WIDTH, _TOP + height + _BOTTOM)
    return sheet, sheet.panel(labels.width, _TOP, WIDTH - labels.width - right, height), labels


def _nearest(known: Floats, wanted: Floats) -> NDArray[np.intp]:
    return np.searchsorted((known[1:] + known[:-1]) / 2, wanted)


def _sample(series: Series, steps: Floats) -> Floats:
    """Samples a series, with NaN beyond its ends, as where forecasts stop at an acquisition."""
    inside = (steps >= series.steps[0]) & (steps <= series.steps[-1])
    return np.where(inside, series.values[_nearest(series.steps, steps)], np.nan)


def _limits(grid: Floats, signed: bool) -> tuple[float, float]:
    known = grid[np.isfinite(grid)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 1.0)
    if signed:
        reach = max(-low, high) or 1.0
        return -reach, reach
    return (low, high) if high - low > 1e-9 * abs(high) else (low - 0.5, high + 0.5)
