"""Axes, lines, legends and colour bars, as all figures draw them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from ..series import Floats, Series
from . import lettering
from .sheet import Sheet, style_axes
from .style import DASHES, FONT_SIZE, INK, LINES, MUTED

_NAME_CELLS = 26
_ROW_PITCH = 0.135  # inches that a row's label needs
_LEGEND_ROW = 0.2
_SHAPES = "os^Dv"


def compact(value: float, _position: object = None) -> str:
    """Writes a number in few characters.

    Examples:
        >>> [compact(value) for value in (0, 0.25, 1500, 2e6, 1e-5)]
        ['0', '0.25', '1.5k', '2M', '1e-5']
    """
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1e3 * unit:
            return f"{value / unit:.6g}{suffix}"
    return f"{value:.6g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def step_axis(axes: Axes, steps: Sequence[float], until: float | None = None) -> None:
    """Makes the axis logarithmic, but for a short linear stretch that has room for step 0."""
    first, last = steps[0], max(steps[-1], until or 0, steps[0] + 1)
    least = next((step for step in steps if step > 0), 1)
    axes.set_xscale("symlog", linthresh=least, linscale=0.25)
    axes.set_xlim(first, last)
    set_ticks(axes.xaxis, [0] * (first <= 0) + log_ticks(least, last))
    axes.set_xlabel("step (log scale)")


def log_ticks(low: float, high: float, most: int = 6) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for multiples in ((1,), (1, 3), (1, 2, 5)):
        ticks = [m * 10.0**p for p in powers for m in multiples if low <= m * 10.0**p <= high]
        if len(ticks) >= 3:
            return ticks[:: math.ceil(len(ticks) / most)]
    even = MaxNLocator(3, integer=low >= 1).tick_values(low, high)
    return [tick for tick in even if low <= tick <= high]


def set_ticks(axis: Axis, ticks: Sequence[float] | None = None) -> None:
    """Sets these ticks, or a few round ones."""
    round_ones = MaxNLocator(4, steps=[1, 2, 2.5, 5, 10])
    axis.set_major_locator(round_ones if ticks is None else FixedLocator(ticks))
    axis.set_major_formatter(FuncFormatter(compact))
    axis.set_minor_locator(NullLocator())


def value_axis(axes: Axes, label: str, color: str = MUTED, log: bool = False) -> None:
    """Labels the axis of values, once the data is drawn."""
    if log:
        axes.set_yscale("log")
    set_ticks(axes.yaxis, log_ticks(*axes.get_ylim(), most=5) if log else None)
    axes.set_ylabel(lettering.fitted(label, 30), color=color)
    axes.tick_params(axis="y", labelcolor=color)


def twin(axes: Axes) -> Axes:
    other = axes.twinx()
    style_axes(other)
    other.spines["right"].set_visible(True)
    return other


def draw_series(axes: Axes, series: Series, color: str, **style: Any) -> None:
    """Draws a line that breaks at gaps. Values in doubt get hollow dots."""
    series = series.thinned()
    style = {"color": color, "lw": 1.6, "marker": "", **style}
    if places := style.pop("places", None):
        _mark_along(axes, series, places, style)
        style["marker"] = ""
    axes.plot(series.steps, series.values, **style)
    known = np.pad(np.isfinite(series.values), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    for chosen, face in ((alone, color), (series.doubted, "white")):
        if chosen.any():
            part = series.take(chosen)
            axes.plot(
                part.steps, part.values, "o", ms=3, mew=0.7, mec=color, mfc=face, clip_on=False
            )


def _mark_along(axes: Axes, series: Series, places: Sequence[float], style: dict[str, Any]) -> None:
    """Marks the measurements nearest to these shares of a line's length, on a logarithmic axis."""
    if len(series := series.take(series.steps > 0)):
        along = np.log(series.steps)
        chosen = along[0] + (along[-1] - along[0]) * np.array(places)
        marked = series.take(np.unique(np.abs(along - chosen[:, None]).argmin(axis=1)))
        style = style | {"linestyle": "", "zorder": 3}
        axes.plot(marked.steps, marked.values, **style)


def line_style(index: int) -> tuple[str, str]:
    """Returns a colour and a dash pattern."""
    return LINES[index % len(LINES)], DASHES[index // len(LINES) % len(DASHES)]


def line_marks(index: int, count: int) -> dict[str, Any]:
    """Places each line's marks elsewhere, so that one that lies under another still shows."""
    spacing = max(0.2, 0.03 * count)  # of the line's length
    places = np.arange(spacing * (index + 0.5) / count, 1, spacing).tolist()
    return {"marker": _SHAPES[index % len(_SHAPES)], "ms": 5, "mew": 0, "places": places}


def marked_key(label: str, index: int) -> Line2D:
    return line_key(label, *line_style(index), marker=_SHAPES[index % len(_SHAPES)], ms=5, mew=0)


def line_key(label: str, color: str, dashes: str = "-", **style: Any) -> Line2D:
    return Line2D([], [], color=color, linestyle=dashes, label=label, **style)  # type: ignore[arg-type]


def doubt_key() -> Line2D:
    return line_key("in doubt", MUTED, "", marker="o", ms=3.5, mfc="white", mew=0.7)


class Legend:
    """Entries along an edge of a sheet, which must leave ``height`` inches for them."""

    def __init__(self, entries: Iterable[Artist], width: float) -> None:
        self._entries = list(entries)
        self._labels = lettering.told_apart([str(e.get_label()) for e in self._entries], 40)
        widths = [lettering.inches(label) * 0.92 + 0.42 for label in self._labels]
        fitting = (n for n in range(len(widths), 1, -1) if _width_in_columns(widths, n) <= width)
        self._columns = next(fitting, 1)
        rows = math.ceil(len(widths) / self._columns)
        self.height = rows * _LEGEND_ROW + 0.05 if rows else 0.0

    def draw(self, sheet: Sheet, on_top: bool = False) -> None:
        if self._entries:
            sheet.legend(
                self._entries,
                self._labels,
                loc="upper center" if on_top else "lower center",
                ncols=self._columns,
                frameon=False,
                fontsize=FONT_SIZE - 0.5,
                labelcolor=INK,
                handlelength=1.6,
                handletextpad=0.5,
                columnspacing=1.2,
                borderaxespad=0.2,
            )


def _width_in_columns(widths: Sequence[float], columns: int) -> float:
    return sum(part.max() for part in np.array_split(widths, columns))


class RowLabels:
    """Names down the left of a panel, top first. Where not all fit, every so many are shown."""

    def __init__(self, names: Sequence[str], cells: int = _NAME_CELLS) -> None:
        self._names = lettering.told_apart(names, cells)
        self.width = max(map(lettering.inches, self._names), default=0) + 0.18

    def draw(self, sheet: Sheet, axes: Axes) -> None:
        rows = len(self._names)
        axes.set_ylim(rows - 0.5, -0.5)
        axes.set_yticks([])
        box, (across, down) = axes.get_position(), sheet.get_size_inches()
        pitch, top = box.height * down / rows, (1 - box.y1) * down
        stride = math.ceil(_ROW_PITCH / pitch)
        for row in range(0, rows, stride):
            where = box.x0 * across - 0.06, top + (row + 0.5) * pitch
            sheet.write(*where, self._names[row], ha="right", size=FONT_SIZE - 0.5)


def color_bar(
    axes: Axes, colors: ScalarMappable, label: str, ticks: Sequence[float] | None = None
) -> None:
    """Draws a colour bar, more cheaply than Matplotlib's own, which is a mesh."""
    low, high = colors.get_clim()
    ramp = colors.get_cmap()(np.linspace(0, 1, 64))[:, None]
    paint(axes, ramp[::-1])
    if ticks is None:
        even = MaxNLocator(4).tick_values(low, high)
        ticks = [tick for tick in even if low <= tick <= high]
    axes.set(xticks=[], ylim=(0, 1))
    axes.yaxis.tick_right()
    axes.yaxis.set_label_position("right")
    axes.set_yticks(np.asarray(colors.norm(np.array(ticks, float))), [*map(compact, ticks)])
    axes.set_ylabel(lettering.fitted(label, 28))
    axes.spines[:].set_visible(False)


def paint(axes: Axes, colors: Floats) -> None:
    """Fills a panel with rows × columns × RGBA, whatever its scales."""
    axes.set_autoscale_on(False)
    axes.imshow(
        colors,
        extent=(0, 1, 0, 1),
        transform=axes.transAxes,
        aspect="auto",
        origin="upper",
        interpolation="none",
    )
