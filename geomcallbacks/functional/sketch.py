"""Estimated singular values of a matrix too large to decompose.

The leading ones come from subspace iteration. The density of the rest comes from Lanczos
quadrature (Ubaru, Chen and Saad, 2017), and its quantiles stand in for them.
"""

import torch
from torch import Tensor

from geomcallbacks.interrupts import give_way
from geomcallbacks.notes import NoteKind

from .tensors import as_float64

SKETCHED = NoteKind(
    "sketched",
    "estimated from a sketch of a wide layer, to about 1%",
    "None, if 1% is close enough.",
)

_LEADING, _ITERATIONS = 256, 3
_PROBES, _NODES = 32, 40


def sketched_values(rows: Tensor) -> dict[bool, Tensor]:
    """Returns descending float64 singular values on the CPU, by whether the rows are centred."""
    generator = torch.Generator().manual_seed(0)
    mean = rows.mean(0, dtype=torch.float32)
    centered = rows.float() - mean
    # The rows are `centered + outer(left, right)`.
    left, right = torch.ones_like(centered[:, 0]), mean
    if len(centered) < len(mean):
        centered, left, right = centered.T, right, left
    basis = _leading_basis(centered, torch.stack([right, left @ centered], 1), generator)
    along = centered @ basis
    # The basis holds the mean's direction, so what is left is the same for both centrings.
    rest = _quantiles(centered.addmm_(along, basis.T, alpha=-1), basis, generator)
    leading = {True: along, False: along.addr(left, right @ basis)}
    return {
        key: torch.cat([torch.linalg.svdvals(each.cpu().double()), rest]).sort(descending=True)[0]
        for key, each in leading.items()
    }


def _leading_basis(matrix: Tensor, held: Tensor, generator: torch.Generator) -> Tensor:
    basis = torch.randn(matrix.shape[1], _LEADING, generator=generator).to(matrix.device)
    for _ in range(_ITERATIONS):
        give_way()
        basis = torch.linalg.qr(matrix.T @ torch.linalg.qr(matrix @ basis)[0])[0]
    return torch.linalg.qr(torch.cat([basis, held], 1))[0]


def _quantiles(matrix: Tensor, basis: Tensor, generator: torch.Generator) -> Tensor:
    """Estimates the singular values outside the basis, with their exact sum of squares."""
    count, size = len(basis) - basis.shape[1], torch.linalg.vector_norm(matrix, dim=1).norm()
    if not size:
        return torch.zeros(count, dtype=torch.float64)
    # In float32, the squares' rounding would give each unused direction a small value.
    matrix, basis = as_float64(matrix).div_(float(size)), as_float64(basis)
    probes = torch.randn(_PROBES, len(basis), generator=generator).to(matrix)
    found = _tridiagonal(matrix, probes - probes @ basis @ basis.T)
    eigenvalues, vectors = torch.linalg.eigh(found)
    nodes, order = eigenvalues.flatten().clamp_min(0).sort()
    below = vectors[:, 0].square().flatten()[order].cumsum(0) / _PROBES
    levels = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    squares = nodes[torch.searchsorted(below, levels).clamp_max(len(nodes) - 1)]
    return (squares / (squares.sum() or 1)).sqrt() * float(size)


def _tridiagonal(matrix: Tensor, probes: Tensor) -> Tensor:
    """Runs Lanczos on ``matrix.T @ matrix``, and returns ``(probes, nodes, nodes)`` on the CPU."""
    vector, previous = probes / probes.norm(dim=1, keepdim=True), torch.zeros_like(probes)
    diagonal, beside = [], [probes.new_zeros(len(probes), 1)]
    for _ in range(_NODES):
        give_way()
        image = vector @ matrix.T @ matrix - beside[-1] * previous
        diagonal.append((image * vector).sum(1, keepdim=True))
        image -= diagonal[-1] * vector
        beside.append(image.norm(dim=1, keepdim=True))
        previous, vector = vector, image / beside[-1].clamp_min(1e-30)
    lower = torch.cat(diagonal, 1).diag_embed() + torch.cat(beside[1:-1], 1).diag_embed(-1)
    return lower.cpu()
