"""The collectors behind SubspacePGA: a sample of a layer's rows, and the readout subspace."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geomcallbacks.functional.readout import Readout
from geomcallbacks.model.activations.pooling import Activation
from geomcallbacks.model.activations.tracing import Site
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.ranks import Ranks
from geomcallbacks.model.unembedding import Unembedding

from .shared_pass import Collector


class RowSample(Collector):
    """At most ``cap`` pooled rows: the same ones at every layer, step and world size.

    Each row draws a lot that depends only on its place in the data, and the lowest lots stay.
    """

    def __init__(self, subject: Subject, group: Group, site: Site, cap: int) -> None:
        super().__init__(subject, group)
        self.sites = (site,)
        self._cap = cap
        self._calls: Counter[int] = Counter()
        self._parts: list[tuple[Tensor, Tensor]] = []

    def read(self, activation: Activation) -> None:
        rows, index = activation.rows(self.subject.pool(activation.site)), activation.batch.index
        self._calls[index] += 1
        rng = np.random.default_rng([self.subject.spec.seed, index, self._calls[index]])
        self._parts.append((torch.from_numpy(rng.random(len(rows))), rows))
        if sum(len(lots) for lots, _ in self._parts) > 2 * self._cap:
            self._trim()

    def state(self) -> Any:
        return self._parts

    def merge(self, state: Any) -> None:
        self._parts += state

    def rows(self) -> Tensor:
        self._trim()
        return self._parts[0][1]

    def _trim(self) -> None:
        device = self._parts[0][1].device
        lots, kept = torch.cat([lots for lots, _ in self._parts]).sort()
        rows = torch.cat([rows.to(device) for _, rows in self._parts])
        self._parts = [(lots[: self._cap], rows[kept[: self._cap]])]


class ReadoutSubspace(Collector):
    """Every rank takes part in reading the unembedding, and the first one decomposes it."""

    needs_forward = False

    def __init__(self, subject: Subject, group: Group, unembedding: Unembedding, k: int) -> None:
        super().__init__(subject, group)
        self._unembedding, self._k = unembedding, k

    def finish(self, ranks: Ranks) -> None:
        with self.subject.isolated():
            self._matrix = self._unembedding.matrix()

    def state(self) -> Any:
        return None

    def merge(self, state: Any) -> None:
        """All ranks read the same matrix."""

    @cached_property
    def readout(self) -> Readout:
        return Readout.of(self._matrix, self._k)
