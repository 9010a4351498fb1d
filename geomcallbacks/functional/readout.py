"""The subspace that an unembedding reads, and random subspaces to compare it with."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from geomcallbacks.checks import is_count
from geomcallbacks.notes import NoteKind

from .tensors import as_float64, require_finite

Dimensions = int | Literal["auto"]

_PAPER_K = 100
_ROWS_AT_ONCE = 4096  # a whole vocabulary in float64 can take gigabytes
_RESOLUTION = 1e-6  # of the largest singular value; below it lies float32's rounding
_TIED = NoteKind(
    "tied_readout",
    "singular values {k} and {next} of the unembedding tie, so its top {k} is arbitrary",
    "Choose another k.",
)


def choose_k(k: Dimensions, vocabulary: int, width: int) -> int:
    """Returns a valid size for the readout subspace. ``"auto"`` is 100 wherever that is valid.

    Examples:
        >>> choose_k("auto", 50304, 512), choose_k("auto", 41, 128), choose_k("auto", 5000, 64)
        (100, 40, 32)
    """
    most = min(vocabulary, width - 1)
    if k == "auto":
        # A softmax ignores what all rows share, which leaves one direction fewer than classes.
        k = max(1, min(_PAPER_K, vocabulary - 1))
        k = k if k < width else width // 2
    if not is_count(k, 1) or int(k) > most:
        raise ValueError(
            f"k must be an integer below the width ({width}) and no larger than the vocabulary "
            f"({vocabulary}), not {k!r}. Pass one from 1 to {most}, or k='auto'."
        )
    return int(k)


@dataclass(frozen=True)
class Readout:
    """Holds the span of an unembedding's top right singular vectors."""

    basis: Tensor
    """``(width, k)``, orthonormal, in float64."""
    note: str | None

    @classmethod
    def of(cls, unembedding: "Tensor | Readout", k: Dimensions) -> "Readout":
        """Decomposes a ``(vocabulary, width)`` matrix. A ``Readout`` is returned as it is."""
        if isinstance(unembedding, Readout):
            return unembedding
        weight = torch.as_tensor(unembedding)
        if weight.ndim != 2:
            raise ValueError(
                f"The unembedding must be (vocabulary, width), not {tuple(weight.shape)}."
            )
        k = choose_k(k, *weight.shape)
        values, axes = _right_singular(weight)
        if (rank := int((values > _RESOLUTION * values[0]).sum())) < k:
            raise ValueError(
                f"The unembedding has rank {rank}, so it reads no {k} directions. Unless it is "
                "still at a zero initialisation, pass a smaller k."
            )
        tied = values[k - 1] - values[k] <= _RESOLUTION * values[0]
        return cls(axes[:, :k].contiguous(), _TIED(k=k, next=k + 1) if tied else None)


def _right_singular(weight: Tensor) -> tuple[Tensor, Tensor]:
    gram = as_float64(weight[:0]).new_zeros(weight.shape[1], weight.shape[1])
    for rows in map(as_float64, weight.split(_ROWS_AT_ONCE)):
        gram.addmm_(rows.T, rows)
    require_finite(gram.diagonal(), "The unembedding's weights")
    values, axes = torch.linalg.eigh(gram)
    return values.flip(0).clamp(min=0).sqrt(), axes.flip(1)


def random_subspaces(width: int, k: int, count: int = 100, seed: int = 0) -> Tensor:
    """Returns ``(count, width, k)`` orthonormal bases of uniformly random subspaces, on the CPU.

    Examples:
        >>> bases = random_subspaces(8, 3, count=5)
        >>> torch.allclose(bases.mT @ bases, torch.eye(3), atol=1e-6)
        True
    """
    # Offset, or a matrix that its user drew with the same seed could be one of the subspaces.
    generator = torch.Generator().manual_seed(seed + 0x5EED)
    bases = torch.randn(count, width, k, generator=generator, dtype=torch.float32, device="cpu")
    for basis in bases:
        basis.copy_(torch.linalg.qr(basis).Q)
    return bases
