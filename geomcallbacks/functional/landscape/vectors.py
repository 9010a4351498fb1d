"""Arithmetic on vectors as long as a model, where one float32 sum would lose digits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..tensors import as_float64

Product = Callable[[Tensor], Tensor]
"""A symmetric matrix times a vector. The result is new, and may be modified."""

CHUNK = 2**20
_SEEDS_APART = 2_654_435_761  # the CPU's generator reads only 32 bits


@dataclass(frozen=True)
class Space:
    """Computes with vectors that are sliced over processes, all of which make the same calls.

    Attributes:
        total: Adds a tensor up over the ``slices`` processes, each of which holds one slice.
    """

    total: Callable[[Tensor], Tensor] = lambda partial: partial
    index: int = 0
    slices: int = 1

    def size(self, like: Tensor) -> int:
        return int(self.total(torch.tensor(like.shape[-1])))

    def inner(self, rows: Tensor, vector: Tensor) -> Tensor:
        """Returns ``rows @ vector`` in float64, on the device where it can be."""
        parts = zip(rows.split(CHUNK, -1), vector.split(CHUNK), strict=True)
        return self.total(as_float64(torch.stack([left @ right for left, right in parts])).sum(0))

    def norm(self, vector: Tensor) -> float:
        return float(self.inner(vector, vector).sqrt())

    def project_out(self, vector: Tensor, rows: Tensor) -> Tensor:
        """Removes the parts along orthonormal ``rows`` in place, and returns their sizes."""
        if not len(rows):
            return rows.new_zeros(0)
        overlaps = self.inner(rows, vector)
        vector.addmv_(rows.T, overlaps.to(vector), alpha=-1)
        return overlaps

    def generator(self, seed: int, device: torch.device) -> torch.Generator:
        """Returns a generator that draws other numbers for each slice."""
        return torch.Generator(device).manual_seed(seed + self.index * _SEEDS_APART)


WHOLE = Space()


def recombine(rows: Tensor, coefficients: Tensor) -> None:
    """Overwrites the first rows with ``coefficients @ rows``, without a second copy of them."""
    for part in rows.split(CHUNK, -1):
        part[: len(coefficients)] = coefficients.to(part) @ part


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(like).random_(2, generator=generator).mul_(2).sub_(1)
