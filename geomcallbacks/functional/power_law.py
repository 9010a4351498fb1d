"""α-ReQ: how fast the covariance spectrum decays."""

from dataclasses import dataclass

import torch
from torch import Tensor

from geomcallbacks.notes import NoteKind

from .estimate import Estimate
from .spectrum import Spectrum, spectrum_of

_FIRST_RANK, _LAST_RANK = 12, 100
_FULL_LENGTH = 127  # shorter spectra scale the range down, away from their ragged end
_FEWEST_POINTS = 4
_GOOD_FIT = 0.9
POOR_FIT = NoteKind(
    "poor_fit", "poor power-law fit (R² = {r2:.2f})", "Read the eigenspectrum, and not α."
)
_TOO_SMALL = NoteKind(
    "few_eigenvalues",
    "a {rows} x {columns} matrix has too few eigenvalues for a power law",
    "Use more rows or a wider layer, whichever is the smaller.",
)
_UNRESOLVED = NoteKind(
    "unresolved_eigenvalues",
    "only {found} eigenvalues stand above rounding noise, and the fit needs {needed}",
    "Read its RankMe: it uses too few directions for a slope, as a narrow or untrained layer may.",
)


@dataclass(frozen=True)
class PowerLawFit:
    """Holds a fit of ``eigenvalue ∝ rank ** -alpha`` over ``ranks`` (first and last, from 1)."""

    alpha: Estimate
    r_squared: Estimate
    ranks: tuple[int, int]


def fit_power_law(z: Tensor | Spectrum) -> PowerLawFit:
    """Regresses log covariance eigenvalue on log rank, with an intercept and weights 1/rank.

    The fit covers ranks 12 to 100. With fewer than 127 eigenvalues both ends shrink in proportion.
    """
    found = spectrum_of(z, centered=True)
    scale = min(1.0, min(found.rows - 1, found.columns) / _FULL_LENGTH)
    first, last = max(2, round(_FIRST_RANK * scale)), round(_LAST_RANK * scale)
    if reason := _why_unfit(found, first, last):
        return PowerLawFit(Estimate.gap(reason), Estimate.gap(reason), (first, last))

    ranks = torch.arange(first, last + 1, dtype=torch.float64)
    weights = (1 / ranks) / (1 / ranks).sum()
    x, y = ranks.log(), 2 * found.values[first - 1 : last].log()
    x, y = x - weights @ x, y - weights @ y
    slope = (weights @ (x * y)) / (weights @ x.square())
    variance = float(weights @ y.square())
    residual = float(weights @ (y - slope * x).square())
    r_squared = 1 - residual / variance if variance > 1e-12 else 1.0  # flat is a power law too
    note = POOR_FIT(r2=r_squared) if r_squared < _GOOD_FIT else None
    return PowerLawFit(Estimate(-float(slope), note), Estimate(r_squared), (first, last))


def _why_unfit(found: Spectrum, first: int, last: int) -> str | None:
    if last - first + 1 < _FEWEST_POINTS:
        return _TOO_SMALL(rows=found.rows, columns=found.columns)
    if len(found.resolved) < last:
        return _UNRESOLVED(found=len(found.resolved), needed=last)
    return None


def alpha_req(z: Tensor | Spectrum) -> Estimate:
    """Returns α-ReQ: how fast the covariance eigenvalues of ``(rows, columns)`` features decay.

    It is the exponent that ``fit_power_law`` finds.

    Examples:
        >>> half = torch.diag(torch.arange(1.0, 201.0) ** -0.5)
        >>> round(alpha_req(torch.cat([half, -half])), 4)
        1.0
    """
    return fit_power_law(z).alpha
