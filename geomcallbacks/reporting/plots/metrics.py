"""Any scalar or curve, whether or not it has a figure of its own."""

from collections.abc import Mapping

import numpy as np

from geomcallbacks.errors import SetupError

from ..series import Series
from ..tables import DOUBT
from ..view import Run, RunView, choose, view_of
from ..wording import step
from . import lettering
from .grids import heatmap, profile
from .parts import (
    Legend,
    draw_series,
    line_key,
    line_marks,
    line_style,
    marked_key,
    set_ticks,
    step_axis,
    value_axis,
)
from .sheet import HEIGHT, WIDTH, Sheet
from .style import LINES

_LOG_RANGE = 200  # values that span more than this factor get a log axis
_MOST_COLUMNS = 14


def plot_metric(run: Run, metric: str) -> Sheet:
    """Draws one metric for all groups: lines for a few, a heatmap for many, dots for one step.

    Args:
        run: A ``History``, or the folder of a run.
        metric: A key without its group, such as ``"alpha_req"``.
    """
    view = view_of(run)
    _, keys = choose(view.catalog.scalars, metric, "metric")
    found = {group or metric: view.series(key) for group, key in keys.items()}
    rows = {name: series for name, series in found.items() if len(series)}
    title, is_forecast = view.catalog.title(metric), metric == "forecast_probability"
    if not rows:
        raise SetupError(f"{metric} has no values.")
    if all(len(series) == 1 for series in rows.values()):
        sheet = profile(rows, lettering.fitted(title, 40), joined=False)
    elif len(rows) <= len(LINES):
        sheet = lines(rows, title)
        if is_forecast:
            sheet.axes[0].set_ylim(-0.04, 1.04)
    else:
        marked = {f"{n} {DOUBT}" if s.doubted.any() else n: s for n, s in rows.items()}
        sheet = heatmap(marked, title, limits=(0, 1) if is_forecast else None)
    sheet.entitle(title, next(iter(keys)) if len(keys) == 1 else "")
    return sheet


def lines(rows: Mapping[str, Series], label: str, *, named: bool | None = None) -> Sheet:
    """Draws series as lines. There is a legend if ``named``, and by default for several."""
    entries = [marked_key(name, index) for index, name in enumerate(rows)]
    key = Legend(entries if (len(rows) > 1 if named is None else named) else (), WIDTH)
    sheet = Sheet(WIDTH, HEIGHT + key.height)
    axes = sheet.panel(0.68, 0.36, WIDTH - 0.88, HEIGHT - 0.84)
    for index, series in enumerate(rows.values()):
        color, dashes = line_style(index)
        marks = line_marks(index, len(rows)) if len(rows) > 1 else {}
        draw_series(axes, series, color, linestyle=dashes, **marks)
    steps = np.unique(np.concatenate([series.steps for series in rows.values()]))
    step_axis(axes, steps.tolist() or [0])
    values = np.concatenate([series.values for series in rows.values()])
    known = values[np.isfinite(values)]
    is_wide = known.size > 0 and known.max() > 1 and 0 < known.min() < known.max() / _LOG_RANGE
    value_axis(axes, label, log=bool(is_wide))
    key.draw(sheet)
    return sheet


def plot_together(view: RunView, group: str, keys: Mapping[str, str], label: str) -> Sheet:
    """Draws related metrics of one group, under the names that are given."""
    sheet = lines({name: view.series(key) for name, key in keys.items()}, label, named=True)
    sheet.entitle(group)
    return sheet


def plot_curve(view: RunView, metric: str, group: str) -> Sheet:
    """Draws the latest curve of a kind that has no figure of its own, against its first column."""
    curve = view.history.curves(view.catalog.curves[metric][group])[-1]
    (across, positions), *others = curve.columns.items() or [("", [])]
    columns = {name: values for name, values in others if len(values) == len(positions)}
    if not columns:
        across, positions, columns = "index", [*range(len(positions))], {across: positions}
    shown = list(columns.items())[:_MOST_COLUMNS]
    key = Legend([line_key(name, *line_style(i)) for i, (name, _) in enumerate(shown)], WIDTH)
    sheet = Sheet(WIDTH, HEIGHT + key.height)
    axes = sheet.panel(0.68, 0.36, WIDTH - 0.88, HEIGHT - 0.84)
    for index, (_, values) in enumerate(shown):
        color, dashes = line_style(index)
        axes.plot(np.array(positions, float), np.array(values, float), color=color, ls=dashes)
    set_ticks(axes.xaxis)
    axes.set_xlabel(lettering.fitted(across, 40))
    value_axis(axes, metric)
    sheet.entitle(group or metric, f"at step {step(curve.step)}")
    key.draw(sheet)
    return sheet
