"""How many directions one layer uses, and how its spectrum decays."""

from collections.abc import Iterator

import numpy as np
from typing_extensions import Unpack

from geomcallbacks.functional import fit_power_law, top_direction_share
from geomcallbacks.functional.rank import SpectrumForm, is_centered
from geomcallbacks.functional.spectrum import Spectrum
from geomcallbacks.model.activations.layers import Layer
from geomcallbacks.model.bound import Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.monitor.measuring import Reading

from .base import MeasuringCallback, Options, describe_sites
from .collectors import LayerSpectrum
from .shared_pass import SharedPass

_METRICS = ("rankme", "rankme_covariance", "alpha_req", "alpha_req_r2", "top_share")
_CURVE_POINTS = 24


class RankMe(MeasuringCallback):
    """RankMe, α-ReQ with the R² of its fit, and the top direction's share of the variance.

    Args:
        layer: A name, glob or module type. Defaults to the last block, or the head's input.
        spectrum: The form of ``rankme/<group>``: of the uncentred ``"singular"`` values, or of
            the ``"covariance"`` eigenvalues. ``rankme_covariance/<group>`` is always the latter.
    """

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        layer: Layer | None = None,
        spectrum: SpectrumForm = "singular",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, **options)
        is_centered(spectrum)
        self.layer, self.spectrum = layer, spectrum

    def prepare(self, subject: Subject) -> str:
        self._site = subject.layers.headline(self.layer)
        return describe_sites(subject, [self._site])

    def keys(self, group: str) -> list[str]:
        return [f"{metric}/{group}" for metric in _METRICS]

    def request(self, shared: SharedPass) -> None:
        shared.request(LayerSpectrum, self._site)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        layer, group = shared.result(LayerSpectrum, self._site), shared.group.name
        yield f"rankme/{group}", layer.rankme(self.spectrum)
        yield f"rankme_covariance/{group}", layer.rankme("covariance")
        centered = layer.spectrum(centered=True)
        fit = fit_power_law(centered)
        yield f"alpha_req/{group}", fit.alpha
        yield f"alpha_req_r2/{group}", fit.r_squared
        yield f"top_share/{group}", top_direction_share(centered)
        if len(centered.resolved):
            yield f"eigenspectrum/{group}", _thinned(centered) | {"fit_ranks": list(fit.ranks)}


def _thinned(spectrum: Spectrum) -> dict[str, list[float]]:
    """The covariance eigenvalues at log-spaced ranks, which is all that a figure shows."""
    ranks = np.unique(np.geomspace(1, len(spectrum.resolved), _CURVE_POINTS).round().astype(int))
    eigenvalues = spectrum.resolved[ranks - 1].square() / (spectrum.rows - 1)
    return {"rank": ranks.tolist(), "eigenvalue": eigenvalues.tolist()}
