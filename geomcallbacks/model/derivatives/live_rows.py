"""A linear layer whose second derivative skips the rows that can't affect the loss.

Padding, and in the last block every position without a target, are such rows. A zero gradient
doesn't prove it, since it is also zero at a minimum. But if it stays zero along a random
direction, it does along all. So the first product of a kept graph must be with a random vector.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

_WORTH_SKIPPING = 0.8  # the share of live rows above which gathering costs more than it saves


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, _LiveRows())
    rows = rows if bias is None else rows + bias
    return rows.view(*input.shape[:-1], len(weight))


class _LiveRows:
    def __init__(self) -> None:
        self._moving: Tensor | None = None
        self._live: Tensor | None = None
        self._count = 0

    def note_gradient(self, gradient: Tensor) -> None:
        self._moving, self._count = gradient.any(1), len(gradient)

    def note_its_change(self, change: Tensor) -> None:
        if self._moving is not None:
            live = (self._moving | change.any(1)).nonzero().flatten()
            self._live = live if len(live) < _WORTH_SKIPPING * self._count else None
            self._moving = None

    def gather(self, rows: Tensor) -> Tensor:
        return rows if self._live is None else rows.index_select(0, self._live)

    def scatter(self, rows: Tensor) -> Tensor:
        if self._live is None:
            return rows
        return rows.new_zeros(self._count, rows.shape[1]).index_copy_(0, self._live, rows)


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rows: _LiveRows) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.rows = rows
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, needed = ctx.rows, ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            rows.note_gradient(incoming)
            return *_LinearBackward.apply(incoming, x, weight, rows, needed), None
        rows.note_its_change(incoming)
        incoming = rows.gather(incoming)
        to_x = rows.scatter(incoming @ weight) if needed[0] else None
        return to_x, incoming.T @ rows.gather(x) if needed[1] else None, None


class _LinearBackward(Function):
    @staticmethod
    def forward(
        ctx: Any, incoming: Tensor, x: Tensor, weight: Tensor, rows: _LiveRows, needed: list[bool]
    ) -> tuple[Tensor | None, Tensor | None]:
        ctx.save_for_backward(incoming, x, weight)
        ctx.set_materialize_grads(False)
        ctx.rows, ctx.needed = rows, needed
        return incoming @ weight if needed[0] else None, incoming.T @ x if needed[1] else None

    @staticmethod
    def backward(
        ctx: Any, x_change: Tensor | None, weight_change: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        incoming, x, weight = ctx.saved_tensors
        rows, (x_needed, weight_needed) = ctx.rows, ctx.needed
        incoming = rows.gather(incoming)
        moved = to_x = to_weight = None
        if x_change is not None:
            x_change = rows.gather(x_change)
            moved = x_change @ weight.T
            to_weight = incoming.T @ x_change if weight_needed else None
        if weight_change is not None:
            factors = rows.gather(x), weight_change.T
            moved = torch.mm(*factors) if moved is None else moved.addmm_(*factors)
            to_x = rows.scatter(incoming @ weight_change) if x_needed else None
        return None if moved is None else rows.scatter(moved), to_x, to_weight, None, None
