"""Which layers collapse, how far, and when."""

import math
from collections.abc import Iterator

from typing_extensions import Unpack

from geomcallbacks.functional import Estimate, top_down_score
from geomcallbacks.functional.rank import SpectrumForm, is_centered
from geomcallbacks.model.activations.layers import Layers
from geomcallbacks.model.bound import Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.monitor.measuring import Reading

from .base import MeasuringCallback, Options, describe_sites
from .collectors import LayerSpectrum
from .shared_pass import SharedPass


class LayerwiseCollapse(MeasuringCallback):
    """RankMe of each layer, its lowest value so far with its step, and a top-down score.

    The score is +1 if deeper layers always kept less of their initial rank, and -1 if more.

    Args:
        layers: Names, globs or module types. Defaults to the repeated blocks.
        spectrum: As in ``RankMe``.
    """

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        layers: Layers | None = None,
        spectrum: SpectrumForm = "singular",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, **options)
        is_centered(spectrum)
        self.layers, self.spectrum = layers, spectrum

    def prepare(self, subject: Subject) -> str:
        self._sites = subject.layers.select(self.layers)
        return describe_sites(subject, self._sites)

    def keys(self, group: str) -> list[str]:
        metrics = ("rankme_layers", "rankme_floor", "rankme_floor_step")
        keys = [f"{metric}/{group}/{site.name}" for metric in metrics for site in self._sites]
        return [*keys, f"top_down/{group}"] if len(self._sites) > 1 else keys

    def request(self, shared: SharedPass) -> None:
        for site in self._sites:
            shared.request(LayerSpectrum, site)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        kept, errors = [], []
        for site in self._sites:
            where = f"{shared.group.name}/{site.name}"
            try:
                rank = shared.result(LayerSpectrum, site).rankme(self.spectrum)
            except Exception as error:  # the other layers show where the trouble begins
                errors.append(error)
                continue
            floor, floor_step = self._floor(where, rank, shared.step)
            yield f"rankme_layers/{where}", rank
            yield f"rankme_floor/{where}", floor
            yield f"rankme_floor_step/{where}", floor_step
            _, initial = self.history.first(self.prefixed(f"rankme_layers/{where}")) or (0, rank)
            kept.append(floor / initial)
        if errors:
            raise errors[0]
        if len(kept) > 1:
            yield f"top_down/{shared.group.name}", top_down_score(kept)

    def _floor(self, where: str, rank: Estimate, step: int) -> tuple[float, float]:
        floor = self.history.last(self.prefixed(f"rankme_floor/{where}"))
        floor_step = self.history.last(self.prefixed(f"rankme_floor_step/{where}"))
        if floor and floor_step and not rank < floor[1]:
            return floor[1], floor_step[1]
        return rank, rank if math.isnan(rank) else step
