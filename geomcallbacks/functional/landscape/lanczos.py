"""The extreme eigenvalues of a symmetric operator, by Lanczos with thick restarts."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..tensors import NOT_FINITE
from .vectors import WHOLE, Product, Space, recombine

SPARE_VECTORS = 7
"""A basis needs at least this many vectors beyond those that are wanted."""

# Eigenvalues near zero lie in a dense bulk, so they are resolved against the largest one instead.
_FLOOR_OF_TOP, _FLOOR_OF_SMALLEST = 0.01, 0.1
_NOT_FINITE = replace(
    NOT_FINITE, text="The curvature contains NaN or infinity; has the model diverged?"
)


@dataclass(frozen=True)
class Search:
    """Holds what to find, and within which limits."""

    k: int
    smallest: bool
    tolerance: float
    max_products: int
    max_basis: int
    space: Space = WHOLE


@dataclass(frozen=True)
class Extremes:
    """Holds the extreme eigenpairs. An eigenvalue lies within each value's residual."""

    values: Tensor
    """The top k, descending, and then the smallest."""
    residuals: Tensor
    converged: Tensor
    vectors: Tensor
    """Of the top k."""
    asymmetry: float
    """How far the products were from those of a symmetric matrix, relative to its norm."""


def extreme_eigenpairs(
    product: Product, like: Tensor, search: Search, generator: torch.Generator, known: Tensor
) -> Extremes:
    """Finds the extreme eigenpairs orthogonal to the rows of ``known``, from a random start."""
    room = search.space.size(like) - len(known)
    k = min(search.k, room)
    basis = _Basis(like, min(search.max_basis, room), known, generator, search.space)
    for products in range(1, max(k, search.max_products) + 1):
        basis.extend(product)
        values, coordinates, residuals = basis.ritz()
        if len(values) < k:
            continue
        wanted = [*range(k), -1]
        floors = values.abs().max() * torch.tensor([_FLOOR_OF_TOP] * k + [_FLOOR_OF_SMALLEST])
        converged = residuals[wanted] <= search.tolerance * values[wanted].abs().maximum(floors)
        done = converged[: k + search.smallest].all() or len(values) == room
        if done or products >= search.max_products:
            break
        if len(values) == basis.capacity:
            spare = (basis.capacity - k) // 4
            kept = [*range(k + spare), *(range(-spare, 0) if search.smallest else ())]
            basis.restart(values[kept], coordinates[kept])
    asymmetry = basis.asymmetry / max(float(values.abs().max()), 1e-300)
    vectors = basis.combined(coordinates[:k])
    return Extremes(values[wanted], residuals[wanted], converged, vectors, asymmetry)


class _Basis:
    """Holds orthonormal rows V, with ``T = V A Vᵀ`` and the next direction."""

    def __init__(
        self, like: Tensor, capacity: int, known: Tensor, generator: torch.Generator, space: Space
    ) -> None:
        self.capacity, self.asymmetry = capacity, 0.0
        self._rows = like.new_empty(capacity, len(like))
        self._projected = torch.zeros(capacity + 1, capacity + 1, dtype=torch.float64)
        self._known, self._generator, self._space = known, generator, space
        self._count = self._first_coupled = 0
        self._next: Tensor | None = None

    def extend(self, product: Product) -> None:
        j, rows, projected = self._count, self._rows, self._projected
        rows[j] = self._random_direction() if self._next is None else self._next
        self._next = None
        self._count += 1
        image = product(rows[j])
        projected[j, j] = float(self._space.inner(rows[j], image))
        coupled = slice(self._first_coupled, j + 1)
        image.addmv_(rows[coupled].T, projected[j, coupled].to(image), alpha=-1)
        self._space.project_out(image, self._known)
        # In exact arithmetic nothing is left to remove, so this also checks the products.
        leftover = float(self._space.project_out(image, rows[: j + 1]).norm())
        length = self._space.norm(image)
        if not math.isfinite(length):
            raise ValueError(_NOT_FINITE())
        self.asymmetry = max(self.asymmetry, leftover)
        self._first_coupled = j
        if length > 10 * torch.finfo(image.dtype).eps * projected.abs().max():
            projected[j, j + 1] = projected[j + 1, j] = length
            self._next = image.div_(length)
            if leftover > length:
                self._next = self._orthonormalised(self._next)

    def ritz(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns T's eigenvalues, descending, their vectors as rows, and their residuals."""
        count = self._count
        values, columns = torch.linalg.eigh(self._projected[:count, :count])
        coordinates = columns.T.flip(0)
        return values.flip(0), coordinates, (coordinates @ self._projected[:count, count]).abs()

    def restart(self, values: Tensor, coordinates: Tensor) -> None:
        """Keeps only these Ritz pairs. The next direction stays, coupled to all of them."""
        kept, couplings = len(values), coordinates @ self._projected[: self._count, self._count]
        recombine(self._rows[: self._count], coordinates)
        self._projected.zero_()
        self._projected[:kept, :kept] = values.diag()
        self._projected[kept, :kept] = self._projected[:kept, kept] = couplings
        self._count, self._first_coupled = kept, 0

    def combined(self, coordinates: Tensor) -> Tensor:
        return coordinates.to(self._rows) @ self._rows[: self._count]

    def _random_direction(self) -> Tensor:
        direction = torch.empty_like(self._rows[0]).normal_(generator=self._generator)
        return self._orthonormalised(direction)

    def _orthonormalised(self, vector: Tensor) -> Tensor:
        for _ in range(2):
            self._space.project_out(vector, self._known)
            self._space.project_out(vector, self._rows[: self._count])
        return vector.div_(self._space.norm(vector))
