"""The spectra of the representations and of the Hessian, as they change over training."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, SymLogNorm

from geomcallbacks.history import Curve
from geomcallbacks.history.metrics import sibling

from ..series import Floats
from ..tables import DOUBT
from ..view import Run, RunView, choose, view_of
from ..wording import number, step
from .parts import color_bar, log_ticks, set_ticks, value_axis
from .sheet import HEIGHT, WIDTH, Sheet
from .style import BLUE, SEQUENTIAL, VERMILION

_MOST_CURVES = 8
_DENSITY_RANGE = 1e-7  # below this share of the peak, there is only the tail of the kernel


def plot_spectrum(run: Run, group: str | None = None, metric: str = "eigenspectrum") -> Sheet:
    """Draws the covariance eigenvalues at several steps, and the power law fitted to the last.

    Args:
        run: A ``History``, or the folder of a run.
        group: Defaults to the first.
        metric: Needed only for a callback with a ``name``, as in ``"name/eigenspectrum"``.
    """
    view = view_of(run)
    group, curves = curves_of(view, metric, group, "Add RankMe.")
    sheet, axes = _draw_curves(curves, "rank", "eigenvalue")
    remark = _draw_fit(axes, view, f"{sibling(metric, 'alpha_req')}/{group}", curves[-1])
    axes.set_xscale("log")
    set_ticks(axes.xaxis, log_ticks(*axes.get_xlim()))
    axes.set_xlabel("rank of the eigenvalue")
    value_axis(axes, "covariance eigenvalue", log=True)
    sheet.entitle(group, remark)
    return sheet


def plot_hessian(run: Run, group: str | None = None, metric: str = "hessian_density") -> Sheet:
    """Draws the density of the Hessian's eigenvalues at several steps.

    Args:
        run: A ``History``, or the folder of a run.
        group: Defaults to the first.
        metric: Needed only for a callback with a ``name``, as in ``"name/hessian_density"``.
    """
    view = view_of(run)
    group, curves = curves_of(view, metric, group, "Add HessianSpectrum.")
    sheet, axes = _draw_curves(curves, "eigenvalue", "density")
    if (peak := axes.dataLim.y1) > 0:
        axes.set_ylim(peak * _DENSITY_RANGE, peak * 3)
    value_axis(axes, "density", log=peak > 0)
    set_ticks(axes.xaxis)
    axes.set_xlabel("Hessian eigenvalue")
    top = _value_at(view, f"{sibling(metric, 'hessian_top')}/{group}", curves[-1].step)
    sheet.entitle(group, f"top {top[1]} at step {step(curves[-1].step)}" if top else "")
    return sheet


def curves_of(
    view: RunView, metric: str, group: str | None, remedy: str
) -> tuple[str, list[Curve]]:
    group, key = choose(view.catalog.curves.get(metric, {}), group, f"{metric} for a group", remedy)
    return group, view.history.curves(key)


def column(curve: Curve, name: str) -> Floats:
    return np.array(curve.columns.get(name, []), float)


def _draw_curves(curves: Sequence[Curve], across: str, up: str) -> tuple[Sheet, Axes]:
    """Draws the curves, the earlier ones lighter."""
    shown = _spread(curves)
    sheet = Sheet()
    axes = sheet.panel(0.72, 0.36, WIDTH - (1.54 if len(shown) > 1 else 0.92), HEIGHT - 0.84)
    first, last = shown[0].step, shown[-1].step
    least = next((curve.step for curve in shown if curve.step > 0), 1)
    palette = ListedColormap(colormaps[SEQUENTIAL](np.linspace(0.9, 0, 64)))
    colors = ScalarMappable(SymLogNorm(least, 0.25, first, max(last, first + 1)), palette)
    for curve in shown:
        color = colors.to_rgba(np.array([curve.step]))[0] if len(shown) > 1 else BLUE
        width = 1.8 if curve is shown[-1] else 1.0
        axes.plot(column(curve, across), column(curve, up), "-", color=color, linewidth=width)
    if len(shown) > 1:
        ticks = [0] * (first <= 0) + (log_ticks(least, last) if last > least else [last])
        color_bar(sheet.panel(WIDTH - 0.74, 0.36, 0.1, HEIGHT - 0.84), colors, "step", ticks)
    return sheet, axes


def _spread(curves: Sequence[Curve]) -> list[Curve]:
    """Picks the first curve, and others evenly in log steps up to the last."""
    if len(curves) <= _MOST_CURVES:
        return list(curves)
    positions = np.log1p([max(curve.step, 0) for curve in curves])
    wanted = np.linspace(positions[1], positions[-1], _MOST_CURVES - 1)
    nearest = np.abs(positions - wanted[:, None]).argmin(axis=1)
    return [curves[index] for index in sorted({0, *nearest, len(curves) - 1})]


def _draw_fit(axes: Axes, view: RunView, alpha_key: str, curve: Curve) -> str:
    """Draws the recorded slope, through the weighted middle of the ranks that were fitted."""
    alpha, ends = _value_at(view, alpha_key, curve.step), column(curve, "fit_ranks")
    if alpha is None or len(ends) != 2:
        return f"no α at step {step(curve.step)}"
    ranks, eigenvalues = column(curve, "rank"), column(curve, "eigenvalue")
    inside = (ranks >= ends[0]) & (ranks <= ends[1]) & (eigenvalues > 0)
    if inside.any():  # log-spaced ranks weigh in as the fit's 1/rank does
        offset = np.mean(np.log(eigenvalues[inside]) + alpha[0] * np.log(ranks[inside]))
        fit = np.exp(offset - alpha[0] * np.log(ends))
        axes.plot(ends, fit, "--", color=VERMILION, linewidth=1.8)
    return f"α = {alpha[1]} at step {step(curve.step)}"


def _value_at(view: RunView, key: str, at: int) -> tuple[float, str] | None:
    last = view.history.last(key)
    if last is None or last[0] != at:
        return None
    return last[1], number(last[1]) + (f" {DOUBT}" if at in view.history.notes(key) else "")
