"""The same measure in several runs."""

from collections.abc import Mapping

import numpy as np

from ..runs import Runs, views_of
from ..series import Series
from ..view import RunView, choose
from .grids import profile
from .metrics import lines
from .parts import Legend, draw_series, line_style, marked_key, set_ticks, value_axis
from .sheet import HEIGHT, WIDTH, Sheet


def plot_comparison(
    runs: Runs, metric: str = "rankme", group: str | None = None, *, legend: bool = True
) -> Sheet:
    """Draws one metric of one group, with a line for each run.

    A metric by layer is shown at each run's last step, by relative depth.

    Args:
        runs: Histories or folders, or a mapping from names to them.
        metric: A key without its group, such as ``"heldout_accuracy"`` or ``"rankme_layers"``.
        group: Defaults to the first.
        legend: Whether to name the runs below the panel.
    """
    views = views_of(runs)
    _, groups = choose(groups_by_metric(views), metric, "metric")
    group, _ = choose(dict.fromkeys(groups), group, f"{metric} for")
    title = view_with(views, metric).catalog.title(metric)
    if any(metric in view.catalog.layers for view in views.values()):
        sheet = _by_depth(views, metric, group, legend)
    else:
        keys = {name: v.catalog.scalars.get(metric, {}).get(group) for name, v in views.items()}
        rows = {name: views[name].series(key) for name, key in keys.items()}
        if any(len(series) > 1 for series in rows.values()):
            sheet = lines(rows, title, named=legend)
        else:
            sheet = profile({n: s for n, s in rows.items() if len(s)}, title, joined=False)
    sheet.entitle(group or title)
    return sheet


def groups_by_metric(views: Mapping[str, RunView]) -> dict[str, list[str]]:
    found: dict[str, dict[str, None]] = {}
    for view in views.values():
        for metric, group in view.catalog.places.values():
            found.setdefault(metric, {})[group] = None
    return {metric: list(groups) for metric, groups in found.items()}


def view_with(views: Mapping[str, RunView], metric: str) -> RunView:
    return next(v for v in views.values() if metric in v.catalog.scalars | v.catalog.layers)


def runs_legend(names: list[str]) -> Sheet:
    """Draws one legend for comparisons that are drawn without."""
    key = _legend(names, 3 * WIDTH)
    sheet = Sheet(3 * WIDTH, key.height + 0.05)
    key.draw(sheet)
    return sheet


def _legend(names: list[str], width: float) -> Legend:
    return Legend([marked_key(name, i) for i, name in enumerate(names)], width)


def _by_depth(views: Mapping[str, RunView], metric: str, group: str, legend: bool) -> Sheet:
    key = _legend(list(views) if legend else [], WIDTH)
    sheet = Sheet(WIDTH, HEIGHT + key.height)
    axes = sheet.panel(0.68, 0.36, WIDTH - 0.88, HEIGHT - 0.84)
    for index, view in enumerate(views.values()):
        keys = view.catalog.layers.get(metric, {}).get(group, {}).values()
        layers = [series for series in map(view.series, keys) if len(series)]
        depths = np.arange(1.0, len(layers) + 1) / max(len(layers), 1)
        values = np.array([series.values[-1] for series in layers], float)
        doubted = np.array([series.doubted[-1] for series in layers], bool)
        color, dashes = line_style(index)
        # Smaller than those beneath, which then show around them.
        marks = {"marker": marked_key("", index).get_marker(), "ms": 8 - 5 * index / len(views)}
        draw_series(axes, Series(depths, values, doubted), color, ls=dashes, **marks)
    axes.set_xlim(0, 1.03)
    set_ticks(axes.xaxis)
    axes.set_xlabel("relative depth")
    value_axis(axes, view_with(views, metric).catalog.title(metric))
    key.draw(sheet)
    return sheet
