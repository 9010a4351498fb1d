"""Singular values of a matrix whose rows arrive in pieces."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .sketch import SKETCHED, sketched_values
from .tensors import NOT_FINITE, as_float64, on_cpu

# Even float64 activations are rarely better than a few float32 roundings.
_FINEST_RESOLUTION = 8 * torch.finfo(torch.float32).eps
# Eigenvalues of a float64 Gram matrix below this share of the largest are the solver's noise.
_GRAM_RESOLUTION = 8 * torch.finfo(torch.float64).eps
# This many singular values at that noise can move RankMe by about 1e-5.
_HARMLESS_UNRESOLVED = 16
_ROWS_AT_ONCE = 256  # at least, since folding a few costs as much
_GRAM_BAND = 128  # columns
_LARGEST_EXACT = 4096  # the shorter side; a decomposition's cost grows with its cube
_SKETCHED_ROWS_PER_COLUMN = 4  # more rows than that take too much memory, and are folded
_ENTRIES_TOGETHER = 2**25


@dataclass(frozen=True)
class Spectrum:
    """Holds singular values (float64, descending) and what is needed to judge them."""

    values: Tensor
    rows: int
    columns: int
    centered: bool
    noise: float
    """Rounding the entries could by itself produce singular values up to this size."""
    note: str | None = None
    """It goes on whatever is computed from all the values."""

    @property
    def resolved(self) -> Tensor:
        """The singular values that stand above rounding noise."""
        return self.values[: int((self.values.numpy() > self.noise).sum())]


@dataclass(frozen=True)
class _Moments:
    count: int
    mean: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "_Moments":
        mean = rows.mean(0)
        return cls(len(rows), mean, _gram(rows - mean))

    def __add__(self, other: "_Moments") -> "_Moments":
        # Chan's update: unlike raw second moments, it survives a mean far larger than the spread.
        count = self.count + other.count
        shift = other.mean - self.mean
        scatter = (self.scatter + other.scatter).addr_(
            shift, shift, alpha=self.count * other.count / count
        )
        return _Moments(count, self.mean + shift * (other.count / count), scatter)

    def gram(self, centered: bool) -> Tensor:
        if centered:
            return self.scatter
        return self.scatter.addr(self.mean, self.mean, alpha=self.count)


class SpectrumAccumulator:
    """Collects rows, and folds them into moments once they outnumber the columns.

    Memory is therefore of the order of the width squared, however many rows are added.

    Examples:
        >>> accumulator = SpectrumAccumulator()
        >>> accumulator.add(torch.tensor([[3.0, 0.0]]))
        >>> accumulator.add(torch.tensor([[0.0, 4.0]]))
        >>> accumulator.spectrum(centered=False).values
        tensor([4., 3.], dtype=torch.float64)
    """

    def __init__(self) -> None:
        self._pending: list[Tensor] = []
        self._moments: _Moments | None = None
        self._resolution, self._error = _FINEST_RESOLUTION, 0.0
        self._spectra: dict[bool, Spectrum | None] = {}  # None if a row isn't finite

    def add(self, rows: Tensor) -> None:
        """Adds a ``(rows, columns)`` matrix, which must not be modified afterwards."""
        if rows.ndim != 2:
            raise ValueError(
                f"Expected a (rows, columns) matrix, got shape {tuple(rows.shape)}. "
                "Pool or flatten the other axes first."
            )
        if rows.is_floating_point():
            self._resolution = max(self._resolution, torch.finfo(rows.dtype).eps)
        is_wide = rows.shape[1] > _LARGEST_EXACT and self._moments is None
        kept = max(_ROWS_AT_ONCE, rows.shape[1] * (_SKETCHED_ROWS_PER_COLUMN if is_wide else 1))
        if sum(map(len, self._pending)) > kept:
            self._fold()
        if rows.numel():
            self._pending.append(rows.detach())
        self._spectra.clear()

    def set_error(self, error: float) -> None:
        """Sets the entries' measured error, in place of what their dtype suggests."""
        self._error = error
        for centered, found in self._spectra.items():
            self._spectra[centered] = found and replace(found, noise=error * self._noise_norm())

    def state(self) -> dict[str, Any]:
        """Returns what was added, for another accumulator to ``merge``."""
        moments = self._moments and vars(self._moments)
        return {"pending": self._pending, "moments": moments, "resolution": self._resolution}

    def merge(self, state: dict[str, Any]) -> None:
        device = self._device()
        for rows in state["pending"]:
            self.add(rows.to(device))
        if found := state["moments"]:
            mean, scatter = (found[name].to(device) for name in ("mean", "scatter"))
            self._absorb(_Moments(found["count"], mean, scatter))
        self._resolution = max(self._resolution, state["resolution"])
        self._spectra.clear()

    def spectrum(self, centered: bool) -> Spectrum:
        """Returns the singular values, decomposed at most once for each centring."""
        if self._moments is None and not self._pending:
            raise ValueError("There are no rows to decompose.")
        self.decompose_together([self], centered)
        if (found := self._spectra[centered]) is None:
            raise ValueError(NOT_FINITE(what="The activations"))
        return found

    @classmethod
    def decompose_together(cls, layers: Sequence["SpectrumAccumulator"], centered: bool) -> None:
        """Prepares each layer's ``spectrum``. Those of one shape wait for the device together."""
        alike = defaultdict(list)
        for layer in layers:
            if centered not in layer._spectra and (layer._moments or layer._pending):
                alike[layer._shape(), layer._device(), layer._moments is None].append(layer)
        for (shape, _, has_rows), similar in alike.items():
            if has_rows and min(shape) > _LARGEST_EXACT:
                for layer in similar:
                    layer._sketch()
                continue
            size = max(1, _ENTRIES_TOGETHER // (math.prod(shape) if has_rows else shape[1] ** 2))
            for start in range(0, len(similar), size):
                cls._decompose(similar[start : start + size], centered)

    @staticmethod
    def _decompose(layers: Sequence["SpectrumAccumulator"], centered: bool) -> None:
        grams, energies = zip(*(layer._gram_and_energy(centered) for layer in layers), strict=True)
        found = torch.linalg.eigvalsh(torch.stack(grams).nan_to_num_(0, 0, 0)).flip(1)
        found = found.where(found > _GRAM_RESOLUTION * found[:, :1], 0).sqrt()
        found, energy = on_cpu([found, torch.stack(energies)])
        # Squaring costs half the digits, which matters only when many values are tiny.
        is_coarse = (found == 0).sum(1).gt(_HARMLESS_UNRESOLVED) & energy.isfinite()
        again = is_coarse.numpy().nonzero()[0].tolist()
        if again and layers[0]._moments is None:
            matrices = torch.stack([layers[index]._tall(centered)[0] for index in again])
            found[again] = torch.linalg.svdvals(matrices).cpu()
        for layer, values, total in zip(layers, found, energy.numpy(), strict=True):
            layer._keep(values, total, centered)

    def _fold(self) -> None:
        if self._pending:
            self._absorb(_Moments.of(as_float64(torch.cat(self._pending))))
            self._pending = []

    def _absorb(self, moments: _Moments) -> None:
        self._moments = moments if self._moments is None else self._moments + moments

    def _device(self) -> torch.device | None:
        own = [self._moments.mean] if self._moments else self._pending
        return own[0].device if own else None

    def _shape(self) -> tuple[int, int]:
        if self._moments is None:
            return sum(map(len, self._pending)), self._pending[0].shape[1]
        self._fold()
        return self._moments.count, len(self._moments.mean)

    def _tall(self, centered: bool) -> tuple[Tensor, Tensor]:
        """Returns the rows or their transpose, and the sum of their squares before centring."""
        matrix = as_float64(torch.cat(self._pending))
        energy = torch.linalg.vector_norm(matrix).square()
        matrix = matrix - matrix.mean(0) if centered else matrix
        return matrix if len(matrix) >= matrix.shape[1] else matrix.T, energy

    def _gram_and_energy(self, centered: bool) -> tuple[Tensor, Tensor]:
        if (moments := self._moments) is None:
            tall, energy = self._tall(centered)
            return _gram(tall), energy
        energy = moments.scatter.trace() + moments.count * moments.mean.square().sum()
        return moments.gram(centered), energy

    def _sketch(self) -> None:
        energy = float(sum(as_float64(part).square().sum() for part in self._pending))
        if not math.isfinite(energy):
            self._spectra = {True: None, False: None}
            return
        scale = math.sqrt(energy / math.prod(self._shape())) or 1  # or float32 could overflow
        for centered, values in sketched_values(torch.cat(self._pending).float() / scale).items():
            self._keep(values * scale, energy, centered, SKETCHED())

    def _keep(self, values: Tensor, energy: float, centered: bool, note: str | None = None) -> None:
        rows, columns = self._shape()
        error = self._error or self._resolution * math.sqrt(energy / (rows * columns))
        spectrum = Spectrum(values, rows, columns, centered, error * self._noise_norm(), note)
        self._spectra[centered] = spectrum if math.isfinite(energy) else None

    def _noise_norm(self) -> float:
        """Returns the norm of a random matrix of this shape, with entries of size 1."""
        return sum(map(math.sqrt, self._shape()))


def _gram(matrix: Tensor) -> Tensor:
    """Returns ``matrix.T @ matrix`` for little more than half the work, since it is symmetric."""
    width = matrix.shape[1]
    gram = matrix.new_empty(width, width)
    for start in range(0, width, _GRAM_BAND):
        band = slice(start, start + _GRAM_BAND)
        product = matrix[:, band].T @ matrix[:, start:]
        gram[band, start:], gram[start:, band] = product, product.T
    return gram


def spectrum_of(z: Tensor | Spectrum, *, centered: bool) -> Spectrum:
    """Decomposes a ``(rows, columns)`` matrix once, for several measures to take instead of it.

    The ``"singular"`` form of RankMe needs ``centered=False``, and all the others ``True``.
    """
    if isinstance(z, Spectrum):
        if z.centered != centered:
            raise ValueError(f"This measure needs spectrum_of(z, centered={centered}).")
        return z
    accumulator = SpectrumAccumulator()
    accumulator.add(torch.as_tensor(z))
    return accumulator.spectrum(centered)
