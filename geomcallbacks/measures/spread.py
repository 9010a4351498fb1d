"""Collecting the signs of life of a layer or an output."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from geomcallbacks.engine.shared_pass import LayerCollector
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.spread import row_sums, spread_of_sums
from geomcallbacks.functional.tensors import on_host
from geomcallbacks.model import Activation

Role = Literal["layer", "embedding", "scores"]
"""Scores keep their sizes, and the others are normalised."""


@dataclass(eq=False)
class Spread(LayerCollector):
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
        return [torch.stack(on_host(each)).sum(0) for each in columns]
