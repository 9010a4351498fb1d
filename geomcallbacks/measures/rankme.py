"""How many directions one layer uses, and how its spectrum decays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import LayerCollector, SharedPass
from geomcallbacks.functional import Estimate, Spectrum, fit_power_law, top_direction_share
from geomcallbacks.functional.rank import SpectrumForm, is_centered
from geomcallbacks.functional.spread import row_sums, spread_of_sums
from geomcallbacks.functional.tensors import on_cpu
from geomcallbacks.model import Activation, Group, Layer, Site
from geomcallbacks.model.task import TargetKind

from .base import BaseMeasure
from .collectors import LayerSpectrum

_CURVE_POINTS = 24

Role = Literal["layer", "embedding", "scores"]
"""Scores keep their sizes, and the others are normalised."""


@dataclass(eq=False, kw_only=True)
class RankMe(BaseMeasure):
    """Measures how many directions one layer uses: its RankMe, α-ReQ and spread.

    It also records the signs of life by which ``PhaseDetector`` tells a degenerate model: the
    normalised ``spread`` of the layer, that of the output or embedding, and its NaN and zeros.

    Args:
        layer: A name, glob or module type. Defaults to the last block, or the head's input.
        spectrum: The form of ``rankme/<group>``: of the uncentred ``"singular"`` values, or of
            the ``"covariance"`` eigenvalues. ``rankme_covariance/<group>`` is always the latter.
    """

    layer: Layer | None = None
    spectrum: SpectrumForm = "singular"

    def check_settings(self) -> None:
        is_centered(self.spectrum)

    def prepare(self) -> str:
        self._site = self.model.layers.headline(self.layer)
        if self.spectrum == "singular" and all(map(self._reads_tokens, self.groups.values())):
            self.collapses_in = "rankme_covariance"
        return self.describe_sites([self._site])

    def metric_names(self, group: Group) -> list[str]:
        spectral = ["rankme", "rankme_covariance", "alpha_req", "alpha_req_r2", "top_share"]
        return [*spectral, *self._spreads(group), "nan_share", "zero_share"]

    def collect(self, shared: SharedPass) -> None:
        shared.request(LayerSpectrum, self._site)
        for arguments in self._spreads(shared.group).values():
            shared.request(Spread, *arguments)

    def compute(self, shared: SharedPass) -> Readings:
        spreads = {k: shared.result(Spread, *x) for k, x in self._spreads(shared.group).items()}
        yield "nan_share", max(each.nan_share() for each in spreads.values())
        yield "zero_share", spreads["spread"].zero_share()
        yield from ((name, each.value()) for name, each in spreads.items())
        layer = shared.result(LayerSpectrum, self._site)
        yield "rankme", layer.rankme(self.spectrum)
        yield "rankme_covariance", layer.rankme("covariance")
        centered = layer.spectrum(centered=True)
        fit = fit_power_law(centered)
        yield "alpha_req", fit.alpha
        yield "alpha_req_r2", fit.r_squared
        yield "top_share", top_direction_share(centered)
        if len(centered.resolved):
            yield "eigenspectrum", _thinned(centered) | {"fit_ranks": list(fit.ranks)}

    def _reads_tokens(self, group: Group) -> bool:
        """Returns whether the rows are tokens, whose large mean keeps the uncentred rank low."""
        has_several = group.targets is not None and group.targets.shape[1] > 1
        is_at_tokens = self.model.pool(self._site) in ("answer", "prompt", "last")
        return group.kind is TargetKind.CLASSES and has_several and is_at_tokens

    def _spreads(self, group: Group) -> dict[str, tuple[Site, Role]]:
        """Returns the layers whose spread is taken. Logits for each token are too wide for it."""
        found: dict[str, tuple[Site, Role]] = {"spread": (self._site, "layer")}
        if group.kind is None and (embedding := self.model.layers.embedding()):
            return found | {"embedding_spread": (embedding, "embedding")}
        output = self.model.layers.output()
        return found | ({"output_spread": (output, "scores")} if output and output.is_flat else {})


@dataclass(eq=False)
class Spread(LayerCollector):
    """Collects the spread of a layer's rows, and the shares that are not finite or zero."""

    role: Role

    may_round = True

    def read(self, activation: Activation) -> None:
        rows = activation.rows(self.model.pool(self.site))
        sums = row_sums(rows, each=self.role != "scores" and rows.shape[1] > 1)
        lost, zeros = (~rows.isfinite()).any(1).sum(), (rows == 0).all(1).sum()
        self.parts[activation.batch.index, len(self.parts)] = *sums, lost, zeros

    def value(self) -> Estimate:
        return spread_of_sums(*self._sums[:-2])

    def nan_share(self) -> float:
        return float(self._sums[-2] / self._sums[0])

    def zero_share(self) -> float:
        return float(self._sums[-1] / self._sums[0])

    @cached_property
    def _sums(self) -> list[Tensor]:
        columns = zip(*self.in_order(), strict=True)
        return [torch.stack(on_cpu(each)).sum(0) for each in columns]


def _thinned(spectrum: Spectrum) -> dict[str, list[float]]:
    """Returns the covariance eigenvalues at log-spaced ranks, which is all that a figure shows."""
    ranks = np.unique(np.geomspace(1, len(spectrum.resolved), _CURVE_POINTS).round().astype(int))
    eigenvalues = spectrum.resolved[ranks - 1].square() / (spectrum.rows - 1)
    return {"rank": ranks.tolist(), "eigenvalue": eigenvalues.tolist()}
