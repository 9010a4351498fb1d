"""Linear centred kernel alignment (CKA), without the bias of a small sample."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from geomcallbacks.notes import NoteKind

from .estimate import Estimate
from .tensors import NOT_FINITE

Floats = NDArray[np.float64]

_FEWEST_ROWS = 8
_FEW_ROWS = NoteKind("cka_few_rows", "only {rows} rows", "Give it more examples, if there are any.")
_CONSTANT = NoteKind(
    "cka_constant", "the rows are all the same, now or at the start", "Read the layer's spread."
)


def cka(a: Tensor, b: Tensor) -> Estimate:
    """Returns the linear CKA of two representations of the same rows.

    It is 1 if they differ only by a rotation and a scale, and about 0 if they are unrelated. The
    HSIC is the unbiased one of Song et al. (2012), so the value holds for few rows too.

    Examples:
        >>> import torch
        >>> rows = torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
        >>> round(cka(rows, 3 * rows.flip(1) + 1), 6)
        1.0
    """
    first, second = (similarities(each.detach().cpu().double().numpy()) for each in (a, b))
    return alignment(first, second, len(a))


def similarities(rows: Floats) -> Floats:
    """Returns the U-centred Gram matrix above its diagonal, scaled to a largest entry of 1."""
    if not np.isfinite(rows).all():
        raise ValueError(NOT_FINITE(what="The activations"))
    rows, count = rows - rows.mean(0), max(len(rows), 3)
    np.fill_diagonal(gram := rows @ rows.T, 0)
    sums = gram.sum(0) / (count - 2)
    upper = (gram + sums.sum() / (count - 1) - sums - sums[:, None])[np.triu_indices(len(rows), 1)]
    return upper / np.abs(upper).max() if upper.any() else upper


def alignment(a: Floats, b: Floats, rows: int) -> Estimate:
    """Returns the CKA of two results of ``similarities``."""
    if rows < _FEWEST_ROWS:
        return Estimate.gap(_FEW_ROWS(rows=rows))
    if not (a.any() and b.any()):
        return Estimate.gap(_CONSTANT())
    return Estimate(min(1.0, float(a @ b / np.sqrt((a @ a) * (b @ b)))))
