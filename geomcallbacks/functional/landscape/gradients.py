"""How many directions a set of gradients spans."""

import torch
from torch import Tensor

from geomcallbacks.notes import NoteKind

from ..estimate import MORE_EXAMPLES, Estimate
from ..rank import effective_rank
from ..tensors import as_float64, require_finite
from .vectors import WHOLE, Space

_COLUMNS_AT_ONCE = 2**13
_ONE_BATCH = NoteKind(
    "one_batch",
    "a covariance needs at least two batches",
    "Lower HeldOut's batch_size.",
    inline=True,
)
_FEW_EXAMPLES = NoteKind(
    "few_gradients", "rank is capped by the sample count ({count} examples)", MORE_EXAMPLES
)
_FEW_BATCHES = NoteKind(
    "few_batches",
    "rank is capped by the sample count ({count} batches)",
    "Lower HeldOut's batch_size, or use more examples.",
)
_ZERO = NoteKind(
    "zero_gradients",
    "the gradients are all zero",
    "Check whether the model has died, or fits the data exactly.",
)
_SAME = NoteKind(
    "same_gradients",
    "the gradients are all the same",
    "Check that the examples differ, and that the model hasn't died.",
)


def gradient_rank(gradients: Tensor, *, space: Space = WHOLE) -> Estimate:
    """Returns the effective rank of examples' gradients, which are the rows of ``G``.

    It is ``exp`` of the entropy of the eigenvalues of ``G Gᵀ``, divided by their sum.

    Args:
        gradients: ``(examples, weights)``, one example's gradient in each row.
        space: For rows that are sliced over several processes.

    Examples:
        >>> round(gradient_rank(torch.eye(3).repeat(4, 1)), 3)
        3.0
    """
    return _rank(gradients, None, "examples", space)


def gradient_covariance_rank(
    gradients: Tensor, weights: Tensor | None = None, *, space: Space = WHOLE
) -> Estimate:
    """Returns the effective rank of the covariance of batches' mean gradients.

    Args:
        gradients: ``(batches, weights)``, one batch's gradient in each row.
        weights: How many targets each batch's mean is over, if they differ.

    Examples:
        >>> round(gradient_covariance_rank(torch.eye(3).repeat(4, 1)), 3)
        2.0
    """
    if len(gradients) < 2:
        return Estimate.gap(_ONE_BATCH())
    weights = torch.ones(len(gradients)) if weights is None else weights
    return _rank(gradients, (weights / weights.sum()).to(gradients.device), "batches", space)


class CountSketch:
    """Maps vectors to ``width`` numbers, and keeps their inner products on average.

    Every entry gets a random sign, and every block of ``width`` entries a random rotation. An
    inner product's error is then about ``1 / √width`` of the product of the lengths.
    """

    def __init__(
        self, size: int, width: int, generator: torch.Generator, device: torch.device
    ) -> None:
        signs = torch.empty(size, dtype=torch.int8).random_(2, generator=generator)
        self._signs = signs.mul_(2).sub_(1).to(device).split(width)
        self._shifts = torch.randint(width, (len(self._signs),), generator=generator).tolist()
        self._width = width

    def __call__(self, vector: Tensor) -> Tensor:
        twice = vector.new_zeros(2 * self._width)
        blocks = vector.split(self._width)
        for block, signs, shift in zip(blocks, self._signs, self._shifts, strict=True):
            twice[shift : shift + len(block)].addcmul_(block, signs)
        return twice.view(2, -1).sum(0)


def _rank(gradients: Tensor, shares: Tensor | None, rows: str, space: Space) -> Estimate:
    """Returns the rows' effective rank. With ``shares``, they are centred and weighted by them."""
    if gradients.ndim != 2 or not len(gradients) * (columns := space.size(gradients)):
        raise ValueError(f"Expected a ({rows}, weights) matrix, got {tuple(gradients.shape)}.")
    gradients = gradients.detach()
    ends = torch.stack(gradients.aminmax()) if gradients.numel() else gradients.new_zeros(1)
    largest = space.total(ends.abs().max())
    require_finite(largest, "The gradients")
    if largest == 0:
        return Estimate.gap(_ZERO())
    tall = space.slices == 1 and len(gradients) > columns
    gram = space.total(_gram(gradients, largest, shares, tall))
    eigenvalues = torch.linalg.eigvalsh(gram).clamp(min=0)
    if eigenvalues.sum() <= 1e-12:  # of the largest entry squared: only rounding is left
        return Estimate.gap(_SAME())
    rank, most = effective_rank(eigenvalues.cpu()), len(gradients) - (shares is not None)
    capped = most < columns and rank > most / 2
    kind = _FEW_EXAMPLES if shares is None else _FEW_BATCHES
    return Estimate(rank, kind(count=len(gradients)) if capped else None)


def _gram(gradients: Tensor, scale: Tensor, shares: Tensor | None, tall: bool) -> Tensor:
    """Returns the Gram matrix of the rows, or of the columns if ``tall``, in float64."""
    total = torch.zeros(())
    for part in gradients.split(gradients.shape[1] if tall else _COLUMNS_AT_ONCE, 1):
        part = part.to(torch.promote_types(part.dtype, torch.float32)) / scale
        if shares is not None:
            part = (part - shares.to(part) @ part) * shares.to(part).sqrt()[:, None]
        total = total + as_float64(part.T @ part if tall else part @ part.T)
    return total
