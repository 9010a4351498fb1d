"""What ridge regression reads from a representation, scored on left-out rows in closed form."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import one_hot

from .estimate import Estimate
from .precision import as_float64, require_finite
from .probe import few_rows_note, principal_axes

_PENALTY_PER_ROW = 0.1


@dataclass(frozen=True)
class RidgeReadout:
    """``r2`` and ``accuracy`` are leave-one-out. ``alignment`` is linear CKA with the targets."""

    r2: Estimate
    accuracy: Estimate | None
    alignment: Estimate


def ridge_readout(z: Tensor, y: Tensor) -> RidgeReadout:
    """From standardised ``(rows, columns)`` features to one-hot classes, or to real targets."""
    z, real = as_float64(z), y.is_floating_point()
    require_finite(z, "The activations")
    y = y.to(z.device)
    y = (y.reshape(len(y), -1) if real else one_hot(y.unique(return_inverse=True)[1])).to(z)
    if not (y != y[0]).any():
        same = Estimate.gap("the targets are all the same")
        return RidgeReadout(same, None if real else same, same)
    z = (z - z.mean(0)) / z.std(0).clamp(min=1e-6)
    centered = y - y.mean(0)
    variances, axes = principal_axes(z)
    z = z @ axes
    shrunk = z / (variances + _PENALTY_PER_ROW * len(z))
    leverage = (z * shrunk).sum(1, keepdim=True) + 1 / len(z)
    covariance = z.T @ centered
    errors = (centered - shrunk @ covariance) / (1 - leverage)
    hits = (y - errors).argmax(1) == y.argmax(1)
    alignment = covariance.square().sum() / (variances.norm() * (centered.T @ centered).norm())
    note = few_rows_note(len(z))
    return RidgeReadout(
        Estimate(float(1 - errors.square().sum() / centered.square().sum()), note),
        None if real else Estimate(float(hits.double().mean()), note),
        Estimate(float(alignment), note),
    )
