"""The LLC over a grid of step sizes and localizations, to find where it is insensitive to both."""

import math
import os
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING

from geomcallbacks.functional import LearningCoefficient

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Sweep:
    """Holds a ``LearningCoefficient`` in each of ``estimates[step_size, localization]``."""

    step_sizes: list[float]
    localizations: list[float]
    estimates: dict[tuple[float, float], LearningCoefficient]
    nbeta: float

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws each setting's chains, and beside each row the LLC against the step size."""
        from matplotlib.figure import Figure

        rows, columns = len(self.localizations), len(self.step_sizes) + 1
        figure = Figure((2.2 * columns, 1.7 * rows + 0.5), layout="constrained")
        grid = figure.subplots(rows, columns, sharex="col", sharey="row", squeeze=False)
        for row, localization in zip(grid, self.localizations, strict=True):
            row[0].set_ylabel(f"γ = {localization:g}\nnβ (L − L*)")
            for axes, step_size in zip(row, self.step_sizes, strict=False):
                self._draw_chains(axes, self.estimates[step_size, localization])
            self._draw_estimates(row[-1], localization)
            self._clip_spikes(row[0], localization)
        for axes in grid[-1][:-1]:
            axes.set_xlabel("step")
        grid[-1][-1].set_xlabel("step size ε")
        figure.suptitle("Grey: burn-in. Hollow: the estimate has a note.", fontsize=9)
        if path is not None:
            figure.savefig(path, dpi=90)
        return figure

    def _draw_chains(self, axes: "Axes", found: LearningCoefficient) -> None:
        survivors = found.traces[found.traces.isfinite().all(1)]
        if len(survivors):
            axes.plot((self.nbeta * survivors).T.numpy(), linewidth=0.5)
        axes.axvspan(0, found.burn_in, color="0.92", zorder=0)
        axes.set_xlim(0, found.traces.shape[1])
        result = f"{found.value:.3g} ± {found.stderr:.2g}" if len(survivors) else "diverged"
        axes.set_title(f"ε = {found.step_size:.2g}: {result}", fontsize=9)

    def _clip_spikes(self, axes: "Axes", localization: float) -> None:
        """Limits a row's axis, which an unstable chain would otherwise flatten."""
        values = [abs(self.estimates[size, localization].value) for size in self.step_sizes]
        if finite := [value for value in values if value > 0]:
            limit, (low, high) = 4 * statistics.median(finite), axes.get_ylim()
            if high > 2 * limit:
                lowest = min(0.0, axes.dataLim.ymin)
                axes.set_ylim(max(low, lowest - limit / 20), limit)

    def _draw_estimates(self, axes: "Axes", localization: float) -> None:
        found = [self.estimates[step_size, localization] for step_size in self.step_sizes]
        axes.plot(self.step_sizes, [each.value for each in found], color="0.6", linewidth=1)
        for each in found:
            if math.isfinite(each.value):
                face = "white" if each.value.note else "black"
                axes.errorbar(each.step_size, each.value, each.stderr, fmt="ko", mfc=face, ms=4)
        axes.set_xscale("log")
        axes.set_xlim(min(self.step_sizes) / 2, max(self.step_sizes) * 2)
        axes.set_title("LLC", fontsize=9)
