"""An operator's trace and spectral density from random probes (stochastic Lanczos quadrature)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .vectors import Product, Space, random_signs

_GRID_POINTS = 100
# Gauss quadrature with n nodes integrates a Gaussian of width range / n to better than 1%.
_NARROWEST = 1 / 50


@dataclass(frozen=True)
class Probe:
    """Holds weighted points that stand for the eigenvalues, as one random vector sees them."""

    nodes: Tensor
    weights: Tensor
    """They add up to about the number of eigenvalues."""

    @property
    def trace(self) -> float:
        return float(self.nodes @ self.weights)


@dataclass(frozen=True)
class Density:
    """Holds the eigenvalues' density, smoothed by a Gaussian of standard deviation ``width``."""

    eigenvalue: Tensor
    density: Tensor
    stderr: Tensor
    width: float


def probe(
    product: Product, known: Tensor, steps: int, generator: torch.Generator, space: Space
) -> Probe:
    """Probes the space orthogonal to the rows of ``known``. One step is Hutchinson's estimator.

    Only three vectors are kept: quadrature doesn't need the basis to stay orthogonal.
    """
    vector = random_signs(known[0], generator)
    space.project_out(vector, known)
    mass, previous = space.norm(vector) ** 2, None
    matrix = torch.zeros(steps + 1, steps + 1, dtype=torch.float64)
    length, taken, noise = math.sqrt(mass), 0, 100 * torch.finfo(vector.dtype).eps
    if length <= noise * math.sqrt(space.size(vector)):  # the known rows span everything
        return Probe(matrix[0, :0], matrix[0, :0])
    while taken < steps and length > noise * matrix.abs().max():
        image = product(vector.div_(length))
        matrix[taken, taken] = diagonal = float(space.inner(vector, image))
        image.sub_(vector, alpha=diagonal)
        if previous is not None:
            image.sub_(previous, alpha=length)
        space.project_out(image, known)
        previous, vector, length, taken = vector, image, space.norm(image), taken + 1
        matrix[taken, taken - 1] = length
    nodes, vectors = torch.linalg.eigh(matrix[:taken, :taken])
    return Probe(nodes, mass * vectors[0].square())


def smoothed_density(probes: list[Probe], known: Tensor, size: int, steps: int) -> Density:
    """Returns the density. Each ``known`` eigenvalue counts once, and the probes share the rest."""
    points = torch.cat([known, *(each.nodes for each in probes)])
    low, high = float(points.min()), float(points.max())
    span = max(high - low, 1e-3 * max(abs(low), abs(high))) or 1.0
    width = span * max(_NARROWEST, 1 / steps)
    grid = torch.linspace(low - 4 * width, high + 4 * width, _GRID_POINTS, dtype=torch.float64)

    def bumps(centers: Tensor) -> Tensor:
        exponents = ((grid[:, None] - centers) / width).square() / -2
        return exponents.exp() / (width * math.sqrt(2 * math.pi) * size)

    samples = torch.stack([bumps(each.nodes) @ each.weights for each in probes])
    stderr = samples.std(0) / math.sqrt(len(probes))
    return Density(grid, samples.mean(0) + bumps(known).sum(1), stderr, width)
