"""Losses and gradients at several weight vectors, in one pass where the model allows it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from .differentiable import SavedBytes, unfused_attention
from .landscape import Landscape

# Batching saves the time spent between kernels, which on a CPU matters only for small tensors.
_BATCHED_BYTES_ON_CPU = 2**24
_BATCHED_BYTES = 2**30
_VECTORS_PER_CHAIN = 6


class ChainLosses:
    """Maps ``(chains, size)`` weights and a micro-batch's index to losses and gradients.

    They are scaled so that their average over the micro-batches is the group's mean loss.

    Attributes:
        batches: How many there are. Of a sharded model, each is one micro-batch for every rank.
        width: How many chains are worth running at once.
    """

    def __init__(self, landscape: Landscape) -> None:
        self._landscape = landscape
        self._parts = landscape.own_parts(landscape.whole)
        self.batches = len(self._parts)
        if not (weight := float(landscape.weights(landscape.whole).sum())) > 0:
            raise ValueError("The group has no targets to average the loss over.")
        self._scale = self.batches / weight
        places = {id(leaf): place for place, leaf in enumerate(landscape.leaves)}
        self._slots = [
            (module._parameters, name, places[id(parameter)])
            for module in landscape.model.root.modules()
            for name, parameter in module._parameters.items()
            if id(parameter) in places
        ]
        self.width, self._batches = 1, False

    @contextmanager
    def batching(self) -> Iterator[None]:
        """Runs the chains together within the block, if that is possible and worth it."""
        with ExitStack() as stack:
            if (width := self._affordable_width()) > 1:
                stack.enter_context(unfused_attention())  # the fused kind has no batched form
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "There is a performance drop")
                if self._batching_agrees():
                    self.width, self._batches = width, True
                else:
                    stack.close()
            yield

    def __call__(self, weights: Tensor, index: int) -> tuple[Tensor, Tensor]:
        if self._batches and not self._landscape.was_empty(index):
            try:
                return self._together(weights, index)
            except RuntimeError:  # this micro-batch takes a path that vmap can't follow
                self._batches = False
        return self._in_turn(weights, index)

    def at_center(self, index: int) -> Tensor:
        """Returns a micro-batch's loss at the weights of training, without a backward pass."""
        landscape = self._landscape
        loss = (
            landscape.batch(index).loss() if self._batches else landscape.loss(*self._parts[index])
        )
        return landscape.total(loss.total.detach()) * self._scale

    def _in_turn(self, weights: Tensor, index: int) -> tuple[Tensor, Tensor]:
        found = [self._landscape.loss_and_grad(self._parts[index], at=row) for row in weights]
        losses = self._landscape.total(torch.stack([loss.total for loss, _ in found]))
        gradients = found[0][1][None] if len(found) == 1 else torch.stack([g for _, g in found])
        return losses * self._scale, gradients.mul_(self._scale)

    def _together(self, weights: Tensor, index: int) -> tuple[Tensor, Tensor]:
        landscape = self._landscape
        batch, weights = landscape.batch(index), weights.detach().requires_grad_()

        def total(parts: list[Tensor]) -> Tensor:
            self._fill_slots(parts)
            return batch.loss().total

        parts = landscape.parts(weights)
        try:
            if len(weights) == 1:  # vmap itself costs as much as a small model
                losses = total([part[0] for part in parts])[None] * self._scale
            else:
                losses = torch.vmap(total)(parts) * self._scale
            [gradients] = torch.autograd.grad(losses.sum(), weights)
        finally:
            self._fill_slots(list(landscape.leaves))
        return losses.detach(), gradients

    def _fill_slots(self, tensors: list[Tensor]) -> None:
        for slots, name, place in self._slots:
            slots[name] = tensors[place]  # type: ignore[assignment]

    def _affordable_width(self) -> int:
        landscape = self._landscape
        budget = _BATCHED_BYTES_ON_CPU if landscape.device.type == "cpu" else _BATCHED_BYTES
        vectors = _VECTORS_PER_CHAIN * landscape.size * landscape.dtype.itemsize
        if landscape.gathering or 2 * vectors > budget:
            return 1
        saved = SavedBytes(())
        with saved:
            _graph = landscape.loss(0)
        return max(1, budget // (vectors + saved.total))

    def _batching_agrees(self) -> bool:
        """Checks the batched pass, which randomness, control flow or outside weights break."""
        center = self._landscape.center
        ripple = 1e-2 * torch.arange(len(center), device=center.device).sin()
        weights = torch.stack([center + ripple, center - ripple])
        expected = self._in_turn(weights.clone(), 0)
        try:
            found = self._together(weights, 0)
        except Exception:
            return False
        return all(
            bool((a - b).norm() <= 1e-3 * b.norm()) for a, b in zip(found, expected, strict=True)
        )
