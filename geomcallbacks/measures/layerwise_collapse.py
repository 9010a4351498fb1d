"""Which layers collapse, how far, and when."""

import math
from contextlib import suppress
from dataclasses import dataclass

from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.functional import Estimate, top_down_score
from geomcallbacks.functional.rank import SpectrumForm, is_centered
from geomcallbacks.model import Group, Layers

from .base import BaseMeasure
from .collectors import LayerSpectrum

_METRICS = ("rankme_layers", "rankme_floor", "rankme_floor_step")


@dataclass(eq=False, kw_only=True)
class LayerwiseCollapse(BaseMeasure):
    """Measures each layer's RankMe, its lowest value so far, and whether deeper ones fell more.

    The score is +1 if deeper layers always kept less of their initial rank, and -1 if more.

    Args:
        layers: Names, globs or module types. Defaults to the repeated blocks.
        spectrum: As in ``RankMe``.
    """

    layers: Layers | None = None
    spectrum: SpectrumForm = "singular"

    def check_settings(self) -> None:
        is_centered(self.spectrum)

    def prepare(self) -> str:
        self._sites = self.model.layers.select(self.layers)
        return self.describe_sites(self._sites)

    def metric_names(self, group: Group) -> list[str]:
        names = [f"{metric}/{site.name}" for metric in _METRICS for site in self._sites]
        return [*names, "top_down"] if len(self._sites) > 1 else names

    def collect(self, shared: SharedPass) -> None:
        for site in self._sites:
            shared.request(LayerSpectrum, site)

    def compute(self, shared: SharedPass) -> Readings:
        with suppress(RuntimeError):  # each layer then tries alone, and has its own error
            LayerSpectrum.decompose_together(
                shared.results(LayerSpectrum), is_centered(self.spectrum)
            )
        kept, errors = [], []
        for site in self._sites:
            try:
                rank = shared.result(LayerSpectrum, site).rankme(self.spectrum)
            except Exception as error:  # the other layers show where the trouble begins
                errors.append(error)
                continue
            names = [f"{metric}/{site.name}" for metric in _METRICS]
            rank_key, *floor_keys = (self.key(name, shared.group.name) for name in names)
            floor, floor_step = self._floor(floor_keys, rank, shared.step)
            yield from zip(names, (rank, floor, floor_step), strict=True)
            _, initial = self.history.baseline(rank_key) or (0, rank)
            kept.append(floor / initial if initial else 1.0)
        if errors:
            raise errors[0]
        if len(kept) > 1:
            yield "top_down", top_down_score(kept)

    def _floor(self, keys: list[str], rank: Estimate, step: int) -> tuple[float, float]:
        floor, floor_step = map(self.history.last_comparable, keys)
        if floor and floor_step and not rank < floor[1]:
            return floor[1], floor_step[1]
        return rank, rank if math.isnan(rank) else step
