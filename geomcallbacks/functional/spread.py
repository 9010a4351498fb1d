"""Whether a representation still tells its inputs apart."""

import torch
from torch import Tensor

from .estimate import Estimate
from .tensors import NOT_FINITE, as_float64


def spread(z: Tensor) -> Estimate:
    """Returns the standard deviation of ``(rows, columns)`` embeddings, each scaled to length 1.

    It is summed in squares over the columns, so it is 1 for directions that cancel out, and 0 if
    all rows point one way or are zero.

    Examples:
        >>> round(spread(torch.tensor([[3.0, 0], [-1, 0]])), 6), spread(torch.ones(4, 4))
        (1.0, 0.0)
    """
    return spread_of_sums(*row_sums(z, each=True))


def row_sums(z: Tensor, each: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the count, the rows' sum, their squares' sum and a scale, which batches add up.

    With ``each``, every row is first scaled to length 1.
    """
    rows = as_float64(z)
    if each:
        rows = rows / rows.norm(dim=1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    count, squares = rows.new_full((), len(rows)), rows.square().sum()
    return count, rows.sum(0), squares, count if each else squares


def spread_of_sums(count: Tensor, total: Tensor, squares: Tensor, scale: Tensor) -> Estimate:
    if not squares.isfinite():
        return Estimate.gap(NOT_FINITE(what="the activations"))
    share = float((squares - total.square().sum() / count) / scale) if scale else 0.0
    return Estimate(max(0.0, round(share, 14)) ** 0.5)
