"""The local learning coefficient, with the chains behind its latest value."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from geomcallbacks.history import Curve
from geomcallbacks.history.metrics import sibling

from ..view import Run, RunView, choose, view_of
from ..wording import step
from .parts import draw_series, line_style, set_ticks, step_axis, value_axis
from .sheet import HEIGHT, WIDTH, Sheet
from .spectra import column
from .style import BLUE, FONT_SIZE, MUTED

_MOST_NAMED_STAGES = 8


def plot_llc(
    run: Run, group: str | None = None, metric: str = "llc", *, chains: bool = True
) -> Sheet:
    """Draws the LLC within two standard errors, its stages, and its chains' latest traces.

    Args:
        run: A ``History``, or the folder of a run.
        group: Defaults to the first.
        metric: Needed only for a callback with a ``name``, as in ``"name/llc"``.
        chains: Whether to add the panel of traces.
    """
    view = view_of(run)
    keys = view.catalog.scalars.get(metric, {})
    group, key = choose(keys, group, f"{metric} for a group", "Add LLC.")
    traces = view.history.curves(f"{sibling(metric, 'llc_traces')}/{group}") if chains else []
    sheet = Sheet(WIDTH, HEIGHT + (1.75 if traces else 0))
    sheet.entitle(group, "LLC ± 2 standard errors")
    axes = sheet.panel(0.72, 0.36, WIDTH - 0.92, HEIGHT - 0.84)
    _draw_estimates(axes, view, key, f"{sibling(metric, 'llc_stderr')}/{group}")
    if metric == "llc":  # the one that the detector follows
        _draw_stages(axes, view, group)
    if traces:
        remark = f"each chain at step {step(traces[-1].step)}"
        sheet.write(WIDTH - 0.2, HEIGHT + 0.08, remark, color=MUTED, ha="right")
        _draw_traces(sheet.panel(0.72, HEIGHT + 0.22, WIDTH - 0.92, 1.05), traces[-1])
    return sheet


def _draw_estimates(axes: Axes, view: RunView, key: str, error_key: str) -> None:
    series, errors = view.series(key).thinned(), view.series(error_key)
    by_step = dict(zip(errors.steps, errors.values, strict=True))
    reach = 2 * np.array([by_step.get(at, np.nan) for at in series.steps])
    low, high = series.values - reach, series.values + reach
    if len(series) > 1:
        axes.fill_between(series.steps, low, high, color=BLUE, alpha=0.2, linewidth=0)
    else:
        axes.vlines(series.steps, low, high, color=BLUE, clip_on=False)
    draw_series(axes, series, BLUE)
    step_axis(axes, series.steps.tolist() or [0])
    value_axis(axes, "LLC")


def _draw_stages(axes: Axes, view: RunView, group: str) -> None:
    found = [e.step for e in view.events if e.group == group and e.kind == "stage_boundary"]
    for boundary in found:
        axes.axvline(boundary, color=MUTED, linestyle="--", linewidth=0.9)
    if not 0 < len(found) < _MOST_NAMED_STAGES:
        return
    scale = axes.xaxis.get_transform()
    first, last = axes.get_xlim()
    edges = scale.transform(np.array([first, *found, last], float))
    edges = (edges - edges[0]) / (edges[-1] - edges[0])
    axes.margins(y=0.15)
    for stage, (start, end) in enumerate(pairwise(edges), 1):
        name = f"stage {stage}" if end - start > 0.16 else str(stage)
        style: dict[str, Any] = {"ha": "center", "va": "top", "color": MUTED, "size": FONT_SIZE - 1}
        axes.text((start + end) / 2, 0.99, name, transform=axes.transAxes, **style)


def _draw_traces(axes: Axes, traces: Curve) -> None:
    draws = column(traces, "draw")
    chains = [column(traces, name) for name in traces.columns if name.startswith("chain")]
    for index, chain in enumerate(chains):
        axes.plot(draws[: len(chain)], chain[: len(draws)], color=line_style(index)[0], lw=0.8)
    set_ticks(axes.xaxis)
    axes.set_xlabel("draw")
    value_axis(axes, "excess loss")
