"""Multinomial logistic regressions, fitted together by preconditioned L-BFGS.

Classes run down and rows across, since products of that shape are several times faster.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomcallbacks.interrupts import give_way

_STEPS_A_ROUND, _ROUNDS = 4, 120  # the host reads which fits are done once a round
_MEMORY = 8
_AXES = 48
_TOLERANCE = 1e-4  # of the loss of a row: what a further step is expected to gain
_NEGLIGIBLE = -28.0  # a log-probability; smaller ones lead to denormal numbers, which are slow


class LogisticFits:
    """Fits regressions of one shape, by their summed cross-entropy plus ``l2 / 2 · |w|²``.

    Args:
        x: ``(fits, features, rows)``, centred.
        y: ``(fits, rows)`` class indices. Every class occurs.

    Attributes:
        converged: By fit, after ``solve``.
    """

    def __init__(self, x: Tensor, y: Tensor, classes: int, l2: float) -> None:
        self._x, self._y, self._l2, self.converged = x, y[:, None], l2, [False] * len(x)
        self._axes = _leading_axes(x)
        along = (self._axes @ x).square_()
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_()
        rest = (lengths - along.sum(1, keepdim=True)) / max(1, x.shape[1] - along.shape[1])
        # By row: its squares along those axes, the mean along the others, and the intercept's 1.
        self._squares = torch.cat([along, rest.clamp_min(0), torch.ones_like(rest)], 1).mT
        self._w = x.new_zeros(len(x), classes, x.shape[1] + 1)  # the last is the intercept
        self._minus_ones = x.new_full(self._y.shape, -1)
        counts = x.new_zeros(len(x), classes).scatter_add_(1, y, x.new_ones(y.shape))
        self._w[..., -1] = counts.log()
        self._moves = self._turns = x.new_zeros(len(x), 0, self._w[0].numel())
        self._loss, self._gradient, self._errors = self._evaluate(self._w)

    def logits(self, x: Tensor) -> Tensor:
        """Returns ``(fits, classes, rows)`` logits for ``(fits, features, rows)``."""
        return (self._w[..., :-1].contiguous() @ x).add_(self._w[..., -1:])

    def advance(self) -> Tensor:
        """Takes one round of steps, and returns for each fit whether it has converged."""
        inverse, length = self._inverse_curvature(), torch.ones_like(self._loss)
        for _ in range(_STEPS_A_ROUND):
            direction = self._direction(inverse)
            slope, move = direction @ self._gradient.mT, direction * -length
            tried = self._w + move.view_as(self._w)
            loss, gradient, self._errors = self._evaluate(tried)
            self._moves = torch.cat([self._moves[:, 1 - _MEMORY :], move], 1)
            self._turns = torch.cat([self._turns[:, 1 - _MEMORY :], gradient - self._gradient], 1)
            # A step that overshot is taken back. What it showed of the curvature is kept.
            is_better = loss <= self._loss
            self._w = tried.where(is_better, self._w)
            self._loss = loss.where(is_better, self._loss)
            self._gradient = gradient.where(is_better, self._gradient)
            length = (length / 2).where(~is_better, 1)
        return slope.flatten() < _TOLERANCE * self._x.shape[2]

    def _evaluate(self, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the loss, the flat gradient and the probabilities minus the labels."""
        weights = w[..., :-1].contiguous()
        logits = (weights @ self._x).add_(w[..., -1:])
        logits.sub_(logits.amax(1, keepdim=True))
        own = logits.gather(1, self._y)
        odds = logits.clamp_(min=_NEGLIGIBLE).exp_()
        totals = odds.sum(1, keepdim=True)
        errors = odds.div_(totals).scatter_add_(1, self._y, self._minus_ones)
        loss = self._l2 / 2 * weights.square().sum((1, 2), keepdim=True)
        loss += totals.log_().sub_(own).sum(2, keepdim=True)
        parts = (errors @ self._x.mT).add_(weights, alpha=self._l2), errors.sum(2, keepdim=True)
        return loss, torch.cat(parts, 2).flatten(1)[:, None], errors

    def _inverse_curvature(self) -> Tensor:
        """Returns one over the curvature, for each class and each column of the squares."""
        size = self._errors.abs()  # p or 1 - p
        curvature = (size * (1 - size)) @ self._squares
        curvature[..., :-1] += self._l2
        return 1 / (curvature + 1e-6)

    def _precondition(self, vectors: Tensor, inverse: Tensor) -> Tensor:
        """Applies the inverse curvature to ``(fits, count, size)`` flat vectors."""
        shaped, inverse = vectors.unflatten(2, self._w.shape[1:]), inverse[:, None]
        weights, rest = shaped[..., :-1], inverse[..., -2:-1]
        along = (weights.flatten(1, 2) @ self._axes.mT).view(*weights.shape[:-1], -1)
        along = _scaled(along, inverse[..., :-2]).sub_(_scaled(along, rest))
        scaled = (along.flatten(1, 2) @ self._axes).view_as(weights).add_(_scaled(weights, rest))
        return torch.cat([scaled, _scaled(shaped[..., -1:], inverse[..., -1:])], 3).flatten(2)

    def _direction(self, inverse: Tensor) -> Tensor:
        """Returns the L-BFGS direction, with the two loops as two triangular systems."""
        moves, turns, gradient = self._moves, self._turns, self._gradient
        if not moves.shape[1]:
            return self._precondition(gradient, inverse)
        bends = moves @ turns.mT
        own = bends.diagonal(dim1=1, dim2=2)
        is_bent = (own > 1e-20)[:, None]
        last = own[:, -1:, None].clone()
        own.copy_(own.where(is_bent[:, 0], 1e30))  # such a pair then counts for nothing
        shares = torch.linalg.solve_triangular(
            bends.mT, gradient @ moves.mT, upper=False, left=False
        )
        both = self._precondition(torch.cat([gradient - shares @ turns, turns[:, -1:]], 1), inverse)
        scale = last / (both[:, 1:] @ turns[:, -1:].mT)
        vector = both[:, :1] * scale.where(scale > 0, 1)
        lacking = shares * own[:, None] * is_bent - vector @ turns.mT
        return (
            vector + torch.linalg.solve_triangular(bends, lacking, upper=True, left=False) @ moves
        )


def solve(batches: Sequence[LogisticFits]) -> None:
    """Runs the fits until they converge, and waits for the device only once a round."""
    for _ in range(_ROUNDS):
        give_way()
        if not (running := [fits for fits in batches if not all(fits.converged)]):
            return
        found = [fits.advance() for fits in running]
        are_done = iter(torch.cat([each.to(found[0].device) for each in found]).tolist())
        for fits in running:
            fits.converged = [next(are_done) or before for before in fits.converged]


def _scaled(vector: Tensor, inverse: Tensor) -> Tensor:
    """Scales a vector, less what all classes share, which changes no prediction and is slow."""
    scaled = vector * inverse
    shared = scaled.sum(-2, keepdim=True).div_(inverse.sum(-2, keepdim=True))
    return scaled.addcmul_(inverse, shared, value=-1)


def _leading_axes(x: Tensor) -> Tensor:
    """Returns nearly principal ``(fits, axes, features)``, by one step of subspace iteration."""
    if x.device.type == "mps":  # which lacks qr, and in most releases eigh
        return _leading_axes(x.cpu()).to(x.device)
    count = min(_AXES, *x.shape[1:])
    sample = x[..., :: max(1, x.shape[2] // count)][..., :count].mT
    basis = torch.linalg.qr(((sample @ x) @ x.mT).mT)[0].mT
    along = basis @ x
    # A shift moves no axis. Without it, eigh can fail on a layer whose units have nearly all died.
    shift = torch.eye(count, dtype=x.dtype, device=x.device)
    return torch.linalg.eigh(along @ along.mT + shift)[1].mT @ basis
