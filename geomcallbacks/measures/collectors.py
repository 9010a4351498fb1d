"""The collector behind every measure of a layer's spectrum."""

from typing import Any

from geomcallbacks.functional import Estimate, rankme
from geomcallbacks.functional.rank import SpectrumForm, is_centered
from geomcallbacks.functional.spectrum import Spectrum, SpectrumAccumulator
from geomcallbacks.model.activations.pooling import Activation
from geomcallbacks.model.activations.tracing import Site
from geomcallbacks.model.bound import Group, Subject

from .shared_pass import Collector


class LayerSpectrum(Collector):
    def __init__(self, subject: Subject, group: Group, site: Site) -> None:
        super().__init__(subject, group)
        self.sites = (site,)
        self._rows = SpectrumAccumulator()

    def read(self, activation: Activation) -> None:
        self._rows.add(activation.rows(self.subject.pool(activation.site)))

    def state(self) -> Any:
        return self._rows.state()

    def merge(self, state: Any) -> None:
        self._rows.merge(state)

    def spectrum(self, centered: bool) -> Spectrum:
        return self._rows.spectrum(centered)

    def rankme(self, form: SpectrumForm) -> Estimate:
        rank = rankme(self.spectrum(is_centered(form)), form)
        calls = self.sites[0].calls
        note = f"the layer runs {calls} times a pass, and all rows count" if calls > 1 else None
        return Estimate(rank, rank.note, note)
