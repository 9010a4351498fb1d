"""One metric in every layer."""

import re
from dataclasses import replace

import numpy as np

from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import HEALTH, bare

from ..series import Series
from ..tables import DOUBT
from ..view import Run, choose, view_of
from .grids import heatmap, profile
from .sheet import Sheet


def plot_layers(
    run: Run, group: str | None = None, metric: str = "rankme_layers", *, grows: bool = True
) -> Sheet:
    """Draws a heatmap of layer × step, or a profile by layer if there is one step.

    Args:
        run: A ``History``, or the folder of a run.
        group: Defaults to the first.
        metric: Such as ``"rankme_layers"``, ``"probe_layers"`` or ``"pga_layers"``.
        grows: Whether many layers make the figure taller. If not, fewer of them are named.
    """
    view = view_of(run)
    remedy = "Add LayerwiseCollapse, LinearProbe or SubspacePGA."
    _, by_group = choose(view.catalog.layers, metric, "metric by layer", remedy)
    group, keys = choose(by_group, group, f"{metric} for")
    found = {layer: view.series(keys[layer]) for layer in reversed(keys)}  # the last on top
    rows, title = (
        {layer: series for layer, series in found.items() if len(series)},
        view.catalog.title(metric),
    )
    if not rows:
        raise SetupError(f"{metric} has no values for {group!r}.")
    if any(len(series) > 1 for series in rows.values()):
        is_signed = bare(metric) == "pga_layers"
        is_negative = any((series.values < 0).any() for series in rows.values())
        limits = (0.0, 1.0) if view.catalog.about(metric).highest == 1 and not is_negative else None
        if view.catalog.about(metric).panel == HEALTH:
            rows = _from_their_numbers(rows)
            rows, title = (rows, title) if limits else _in_decades(rows, title)
        sheet = heatmap(rows, title, limits=limits, signed=is_signed, grows=grows)
    else:
        sheet = profile(rows, title, joined=True)
    doubt = f" {DOUBT}" if any(series.doubted.any() for series in rows.values()) else ""
    sheet.entitle(group + doubt, view.catalog.rows_of(metric))
    return sheet


def _in_decades(rows: dict[str, Series], title: str) -> tuple[dict[str, Series], str]:
    """Takes logarithms of norms that span decades. Zero is drawn a decade below the rest."""
    values = np.concatenate([series.values for series in rows.values()])
    positive = values[values > 0]
    if not positive.size or positive.max() < 100 * positive.min():
        return rows, title
    least = positive.min() / 10
    logs = {k: replace(x, values=np.log10(np.maximum(x.values, least))) for k, x in rows.items()}
    return logs, f"log10 {title}"


def _from_their_numbers(rows: dict[str, Series]) -> dict[str, Series]:
    """Begins long names at their block's number, which a cut in the middle would hide."""
    short = {re.sub(r"^\D{12,}\.(?=\d+\.)", "", name): series for name, series in rows.items()}
    return short if len(short) == len(rows) else rows
