"""LiDAR (Thilak et al., arXiv 2312.04000): the rank of what augmentation leaves alone."""

import torch
from torch import Tensor

from geomcallbacks.notes import NoteKind

from .estimate import Estimate
from .rank import CAPPED, effective_rank
from .tensors import as_float64, require_finite

_RIDGE = 1e-4  # of the mean variance, so that the scale of the embeddings doesn't matter
_CLEAR = 2.0
_NO_VARIATION = 1e-12  # of the mean square: float32's rounding
_NOISE = NoteKind(
    "alike_examples",
    "examples hardly differ by more than their views, so it counts noise",
    "Use more views or a weaker augment, or check whether the layer has collapsed.",
)
_SAME_VIEWS = NoteKind(
    "same_views", "the views of an example are all the same", "Check that augment is random."
)


def lidar(views: Tensor) -> Estimate:
    """Returns the effective rank of the variance between examples, relative to their views'.

    Args:
        views: ``(examples, views, columns)`` embeddings.

    Examples:
        >>> shifts = torch.cat([torch.eye(3), -torch.eye(3)])
        >>> round(lidar(5 * shifts[[0, 1, 3, 4], None] + shifts), 6)
        2.0
    """
    return lidar_of_moments(*view_moments(views), views.shape[1])


def view_moments(views: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each example's mean, and the sum of their covariances, which adds up over batches."""
    if views.ndim != 3 or views.shape[1] < 2:
        raise ValueError(
            f"Expected (examples, views, columns) with two views or more, got {tuple(views.shape)}."
        )
    views = as_float64(views)
    means = views.mean(1)
    deviations = (views - means[:, None]).flatten(0, 1)
    return means, deviations.T @ deviations / (views.shape[1] - 1)


def lidar_of_moments(means: Tensor, scatter: Tensor, views: int) -> Estimate:
    require_finite(scatter, "The activations")
    (examples, columns), centered = means.shape, means - means.mean(0)
    between, within = centered.T @ centered / max(1, examples - 1), scatter / examples
    rounding = _NO_VARIATION * means.square().sum() / examples
    if between.trace() <= rounding:
        return Estimate(0.0)
    ridge = _RIDGE * (between + within).trace() / columns
    root = torch.linalg.cholesky(within + ridge * torch.eye(columns).to(within))
    whitened = torch.linalg.solve_triangular(root, centered.T, upper=False)
    ratios = torch.linalg.svdvals(whitened).square() / max(1, examples - 1)
    # A mean of so many views has this much of their variance, even if all examples are alike.
    is_noise = ratios.sum() < _CLEAR * (ratios > _RIDGE).sum() / views
    return Estimate(
        effective_rank(ratios.cpu()),
        _NOISE() if is_noise else None,
        CAPPED(rows=examples, columns=columns) if examples <= columns else None,
        _SAME_VIEWS() if within.trace() <= rounding else None,
    )
