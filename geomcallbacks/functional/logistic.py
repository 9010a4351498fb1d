"""Multinomial logistic regression by preconditioned Newton-CG."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_NEWTON_STEPS = 60
_CG_STEPS = 100
_HALVINGS = 30
_NEGLIGIBLE = -28.0  # a log-probability; smaller ones lead to denormal numbers, which are slow
# Newton's decrement per row at which to stop. It bounds the distance from the one optimum, so
# the starting point doesn't show in the predictions.
_TOLERANCE = 1e-7


def fit_logistic(x: Tensor, y: Tensor, penalty: Tensor, start: Tensor) -> tuple[Tensor, bool]:
    """Minimise the summed cross-entropy of ``x @ w`` plus ``½ Σ penalty · w²``.

    Args:
        x: ``(rows, features)``. The solver is fastest when the features are uncorrelated.
        y: ``(rows,)`` class indices.
        penalty: ``(features, 1)``.
        start: ``(features, classes)`` weights to start from, if they beat zero.

    Returns:
        The weights, and whether they converged.
    """
    # Inside, classes run down and rows across: products of that shape are several times faster.
    truth, penalty = one_hot(y, start.shape[1]).T.to(x.dtype), penalty.T
    across = x.T.contiguous()
    # Newton's direction needs few digits. The gradient, which decides where it ends, keeps all.
    rough, rough_across, rough_penalty = x.float(), across.float(), penalty.float()
    squares = rough.square()

    def evaluate(w: Tensor) -> tuple[float, Tensor, Tensor]:
        log_p = (w @ across).log_softmax(0)
        return float((penalty * w.square()).sum() / 2 - log_p.gather(0, y[None]).sum()), w, log_p

    warm = (start - start.mean(1, keepdim=True)).T.contiguous()
    loss, w, log_p = min(map(evaluate, (warm, torch.zeros_like(warm))), key=lambda found: found[0])
    for _ in range(_NEWTON_STEPS):
        p = log_p.clamp(min=_NEGLIGIBLE).exp()
        gradient = (p - truth) @ x + penalty * w
        p = p.float()

        def hessian_times(v: Tensor, p: Tensor = p) -> Tensor:
            change = (v @ rough_across).mul_(p)
            change.addcmul_(p, change.sum(0), value=-1)
            return (change @ rough).addcmul_(rough_penalty, v)

        diagonal = (p * (1 - p)) @ squares + rough_penalty
        step = _conjugate_gradient(hessian_times, gradient.float(), diagonal).to(x.dtype)
        decrement = _dot(gradient, step)
        if decrement < _TOLERANCE * len(x):
            return (w - step).T, True
        for halvings in range(_HALVINGS):
            length = 0.5**halvings
            if (tried := evaluate(w - length * step))[0] < loss - 1e-4 * length * decrement:
                break
        loss, w, log_p = tried
    return w.T, False


def _conjugate_gradient(times: Callable[[Tensor], Tensor], b: Tensor, diagonal: Tensor) -> Tensor:
    """Solve ``times(x) = b`` until the residual has shrunk about threefold."""
    inverse = 1 / diagonal
    shares = inverse / inverse.sum(0)

    def precondition(v: Tensor) -> Tensor:
        # Adding the same to all classes changes no prediction. Such flat directions slow CG down.
        scaled = v * inverse
        return scaled.addcmul_(shares, scaled.sum(0), value=-1)

    x, residual, direction = torch.zeros_like(b), b.clone(), precondition(b)
    size = initial = _dot(residual, direction)
    for _ in range(_CG_STEPS):
        if size <= 0.1 * initial:
            break
        product = times(direction)
        if (curvature := _dot(direction, product)) <= 0:  # rounding, along a flat direction
            return x if x.any() else direction
        length = size / curvature
        x.add_(direction, alpha=length)
        residual.sub_(product, alpha=length)
        scaled = precondition(residual)
        size, previous = _dot(residual, scaled), size
        direction = scaled.add_(direction, alpha=size / previous)
    return x


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())
