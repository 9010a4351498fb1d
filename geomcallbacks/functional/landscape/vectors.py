"""Arithmetic on vectors as long as a model, where one float32 sum would lose digits."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..precision import as_float64

Product = Callable[[Tensor], Tensor]
"""A symmetric matrix times a vector. The result is new, and may be modified."""

CHUNK = 2**20


def inner(rows: Tensor, vector: Tensor) -> Tensor:
    """``rows @ vector`` in float64, on the device where it can be."""
    parts = zip(rows.split(CHUNK, -1), vector.split(CHUNK), strict=True)
    return as_float64(torch.stack([left @ right for left, right in parts])).sum(0)


def norm(vector: Tensor) -> float:
    return float(inner(vector, vector).sqrt())


def project_out(vector: Tensor, rows: Tensor) -> Tensor:
    """Remove, in place, the parts along orthonormal ``rows``. Returns how large they were."""
    overlaps = inner(rows, vector)
    if len(rows):
        vector.addmv_(rows.T, overlaps.to(vector), alpha=-1)
    return overlaps


def recombine(rows: Tensor, coefficients: Tensor) -> None:
    """Overwrite the first rows with ``coefficients @ rows``, without a second copy of them."""
    for part in rows.split(CHUNK, -1):
        part[: len(coefficients)] = coefficients.to(part) @ part


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(like).random_(2, generator=generator).mul_(2).sub_(1)
