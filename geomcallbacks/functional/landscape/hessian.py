"""The spectrum of a Hessian that is known only by its products with vectors."""

import dataclasses
import math
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from geomcallbacks.checks import is_count, is_within, require, require_count
from geomcallbacks.notes import NoteKind

from ..estimate import Estimate
from .lanczos import SPARE_VECTORS, Extremes, Search, extreme_eigenpairs
from .quadrature import Density, Probe, probe, smoothed_density
from .vectors import WHOLE, Product, Space, recombine

_LARGEST_BASIS = 64
_QUADRATURE_STEPS = 24
_NOTABLE_ASYMMETRY = 1e-3
_UNCONVERGED = NoteKind(
    "lanczos_unconverged",
    "Lanczos has not converged (residual {residual:.2g})",
    "Raise max_products.",
    inline=True,
)
_ASYMMETRIC = NoteKind(
    "asymmetric",
    "the products are off from a symmetric matrix by {share:.1g} of the largest eigenvalue: the "
    "model computes in low precision, or its backward is not a true gradient",
    "Run the model in float32, or choose other parameters.",
)


@dataclass(frozen=True)
class Eigenspectrum:
    """Holds the result of ``hessian_spectrum``. What wasn't asked for is ``None``."""

    top: list[Estimate]
    smallest: Estimate | None
    trace: Estimate | None
    trace_stderr: float | None
    density: Density | None
    vectors: Tensor
    """The top eigenvectors, as rows."""


def hessian_spectrum(
    product: Product,
    like: Tensor,
    *,
    k: int = 5,
    smallest: bool = True,
    trace_probes: int = 16,
    density_probes: int = 3,
    tolerance: float = 1e-3,
    max_products: int = 150,
    memory_gb: float = 1.0,
    seed: int = 0,
    space: Space = WHOLE,
) -> Eigenspectrum:
    """Returns the top eigenvalues, the smallest, the trace and the density of a symmetric operator.

    The other arguments are those of the ``HessianSpectrum`` callback.

    Args:
        product: Multiplies the operator with a vector.
        like: A vector of the size, dtype and device that ``product`` takes.
        memory_gb: The most that the Lanczos basis may take, though it has at least k + 7 vectors.
        space: For vectors that are sliced over several processes.

    Examples:
        >>> diagonal = torch.arange(-2.0, 98.0)
        >>> found = hessian_spectrum(lambda vector: diagonal * vector, diagonal, k=2)
        >>> [round(value) for value in (*found.top, found.smallest)]
        [97, 96, -2]
    """
    check_settings(k, trace_probes, density_probes, tolerance, max_products, memory_gb)
    if like.ndim != 1 or k > (size := space.size(like)):
        raise ValueError(f"k={k} needs a flat vector of at least k weights, not {like.shape}.")
    product = _with_own_result(product)
    affordable = int(memory_gb * 2**30 * space.slices / (size * like.itemsize))
    basis = max(k + SPARE_VECTORS, min(affordable, max(_LARGEST_BASIS, 3 * k)))
    search = Search(k, smallest, tolerance, max_products, basis, space)
    generator = space.generator(seed, like.device)
    found = extreme_eigenpairs(product, like, search, generator, like.new_empty(0, len(like)))

    def take(count: int, steps: int) -> list[Probe]:
        # The top directions are known, and leaving them out removes most of the probes' variance.
        return [probe(product, found.vectors, steps, generator, space) for _ in range(count)]

    deep = take(density_probes, _QUADRATURE_STEPS)
    for _ in range(k):
        if not _shows_larger(deep, found, tolerance):
            break
        again = dataclasses.replace(search, smallest=False)
        found = _merged(found, extreme_eigenpairs(product, like, again, generator, found.vectors))
        deep = take(density_probes, _QUADRATURE_STEPS)

    top, values = found.values[:k], _estimates(found)
    trace = stderr = density = None
    if trace_probes:
        samples = [each.trace for each in deep + take(trace_probes - len(deep), 1)]
        trace = Estimate(float(top.sum()) + statistics.mean(samples), _asymmetry_note(found))
        stderr = statistics.stdev(samples) / math.sqrt(len(samples))
    if deep:
        density = smoothed_density(deep, top, size, _QUADRATURE_STEPS)
    least = values[-1] if smallest else None
    return Eigenspectrum(values[:k], least, trace, stderr, density, found.vectors)


def check_settings(
    k: object,
    trace_probes: object,
    density_probes: object,
    tolerance: object,
    max_products: object,
    memory_gb: object,
) -> None:
    require_count("k", k)
    for name, count in (("trace_probes", trace_probes), ("density_probes", density_probes)):
        holds = is_count(count, 0) and count != 1
        require(name, count, holds, "0, or at least 2 so that it has a standard error")
    require("tolerance", tolerance, is_within(tolerance, 1e-300, 1), "between 0 and 1")
    require_count("max_products", max_products)
    require("memory_gb", memory_gb, is_within(memory_gb, 0), "a number of GiB")


def _with_own_result(product: Product) -> Product:
    def multiply(vector: Tensor) -> Tensor:
        image = product(vector).detach()
        return image.clone() if image.data_ptr() == vector.data_ptr() else image

    return multiply


def _shows_larger(probes: list[Probe], found: Extremes, tolerance: float) -> bool:
    """Returns whether the probes show a copy of a top eigenvalue, which Lanczos finds once."""
    if not found.converged[:-1].all():
        return False
    last = found.values[-2]
    margin = tolerance * max(last.abs(), 0.01 * found.values.abs().max())
    return any(bool((each.nodes > last + margin).any()) for each in probes)


def _merged(first: Extremes, second: Extremes) -> Extremes:
    """Returns the top k of both, with the first's smallest."""
    k = len(first.vectors)
    order = torch.cat([first.values[:-1], second.values[:-1]]).argsort(descending=True)[:k]
    vectors = first.vectors
    recombine(vectors, torch.eye(k)[order.clamp(max=k - 1)])
    for place, source in enumerate(order.tolist()):
        if source >= k:
            vectors[place] = second.vectors[source - k]

    def chosen(ours: Tensor, theirs: Tensor) -> Tensor:
        return torch.cat([torch.cat([ours[:-1], theirs[:-1]])[order], ours[-1:]])

    return Extremes(
        chosen(first.values, second.values),
        chosen(first.residuals, second.residuals),
        chosen(first.converged, second.converged),
        vectors,
        max(first.asymmetry, second.asymmetry),
    )


def _estimates(found: Extremes) -> list[Estimate]:
    return [
        Estimate(
            value, None if converged else _UNCONVERGED(residual=residual), _asymmetry_note(found)
        )
        for value, residual, converged in zip(
            found.values.tolist(), found.residuals.tolist(), found.converged.tolist(), strict=True
        )
    ]


def _asymmetry_note(found: Extremes) -> str | None:
    if found.asymmetry <= _NOTABLE_ASYMMETRY:
        return None
    return _ASYMMETRIC(share=found.asymmetry)
