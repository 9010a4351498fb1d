"""Passes in training's own precision, and how far that moved them from float32."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations.pooling import Activation
from .activations.tracing import Site
from .bound import BoundModel
from .data.batches import plain
from .isolation.contexts import uses_tf32, without_tf32
from .names import device_of
from .objective import MicroBatch

_FEWEST_BATCHES = 3  # one is run twice, so with fewer there is nothing to gain
_FEWEST_ROWS, _MOST_ROWS = 8, 1024
_OF_VARIATION, _OF_LOSS = 0.05, 0.005


class Rounding(NamedTuple):
    """Holds the first micro-batch's errors, as root mean squares of a site's pooled entries."""

    errors: dict[Site, float]
    variations: dict[Site, float]
    """Between the rows."""
    loss_error: float
    """As a share of the loss."""

    @property
    def spares_loss(self) -> bool:
        return self.loss_error <= _OF_LOSS

    def spares(self, site: Site) -> bool:
        """Returns whether it is small beside what tells a site's rows apart."""
        return self.errors.get(site, math.inf) < _OF_VARIATION * self.variations.get(site, 0)


def is_worth_rounding(model: BoundModel, group: str) -> bool:
    """Returns whether training is faster than float32, and a pass in float32 can check on it."""
    real = {each.dtype for each in model.root.parameters() if each.is_floating_point()}
    is_faster = bool(model.autocast) or uses_tf32(model.root)
    has_choice = real == {torch.float32} and not model.needs.autocast
    return is_faster and has_choice and len(model.drawn[group]) >= _FEWEST_BATCHES


class RoundingWatch:
    """Sees a pass in training's precision, and repeats its first micro-batch in float32."""

    def __init__(self, model: BoundModel, sites: Sequence[Site], has_loss: bool) -> None:
        self._model, self._sites, self._has_loss = model, sites, has_loss
        self._device = device_of(model.root)
        self._rows: defaultdict[Site, list[Tensor]] = defaultdict(list)
        self._others: defaultdict[Site, list[Tensor]] = defaultdict(list)
        """Some later rows, since a micro-batch of one example shows no variation."""
        self._losses: list[Tensor] = []
        self._checksum = torch.zeros((), device=self._device)
        self._first: MicroBatch | None = None

    def autocast(self) -> AbstractContextManager[Any]:
        half = self._model.autocast
        return (
            torch.autocast(self._device.type, half, cache_enabled=False) if half else nullcontext()
        )

    def read(self, activation: Activation) -> None:
        self._checksum += activation.tensor.sum(dtype=torch.float32).to(self._device)
        site, is_first = activation.site, activation.batch.index == 0
        if is_first or sum(map(len, self._others[site])) < _FEWEST_ROWS:
            rows = activation.rows(self._model.pool(site))[:_MOST_ROWS]
            kept = self._rows if is_first else self._others
            kept[site].append(rows.to(self._device, torch.float32, copy=True))

    def score(self, batch: MicroBatch, output: Any) -> None:
        scores = batch.objective.forward.main(output)
        if scores is not None and scores.numel():  # masked ones may well be -inf
            self._checksum += plain(scores).detach().amax().to(self._device)
        if batch.index == 0:
            self._first = batch
            if self._has_loss and (batch.objective.loss or batch.targets is not None):
                self._losses.append(self._model.loss(batch).total.detach().to(self._device))

    def repeat_first(self) -> None:
        """Runs the first micro-batch in float32. Call at the end of the pass, while isolated."""
        if self._first is not None:
            with without_tf32(self._model.needs.older_cudnn_flag):
                batch = self._model.fresh_copy(self._first)
                self.score(batch, self._model.run(batch, self._sites, self.read))

    def is_finite(self) -> bool:
        return bool(self._checksum.isfinite())

    def rounding(self) -> Rounding:
        sizes = []
        for site, calls in self._rows.items():
            rough, exact = torch.cat(calls).chunk(2)
            variance = torch.cat([rough, *self._others[site]]).var(0, correction=0).mean()
            sizes += [(rough - exact).square().mean(), variance]
        rough, exact = self._losses or [self._checksum.new_ones(())] * 2
        *found, loss = torch.stack([*sizes, ((rough - exact) / exact).square()]).sqrt().tolist()
        errors, variations = (dict(zip(self._rows, found[n::2], strict=True)) for n in (0, 1))
        return Rounding(errors, variations, loss)
