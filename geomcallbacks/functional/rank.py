"""How many directions a representation uses."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from geomcallbacks.notes import NoteKind

from .estimate import MORE_ROWS, Estimate
from .spectrum import Spectrum, spectrum_of

SpectrumForm = Literal["singular", "covariance"]

CAPPED = NoteKind(
    "rank_capped",
    "rank is capped by the sample count ({rows} rows for {columns} columns)",
    MORE_ROWS,
)
_NOISY = NoteKind(
    "rounding_noise",
    "rounding noise may inflate the rank ({rank:.3g} without it)",
    "Read the lower rank that it gives, or keep weights in float32.",
)
_ONE_LAYER = NoteKind("one_layer", "a top-down score needs at least two layers", "Add layers.")


def is_centered(spectrum: SpectrumForm) -> bool:
    """Returns whether this form of RankMe subtracts the mean row."""
    if spectrum not in ("singular", "covariance"):
        raise ValueError(f"spectrum must be 'singular' or 'covariance', not {spectrum!r}.")
    return spectrum == "covariance"


def effective_rank(weights: Tensor) -> float:
    """Returns ``exp`` of the entropy of non-negative weights on the CPU, divided by their sum."""
    return math.exp(torch.special.entr(weights / weights.sum()).detach().numpy().sum())


def rankme(z: Tensor | Spectrum, spectrum: SpectrumForm = "singular") -> Estimate:
    """Returns RankMe: the effective number of directions that representations use.

    It is ``exp(-Σ pᵢ log pᵢ)``, where ``p`` is a spectrum divided by its sum.

    Args:
        z: ``(rows, columns)`` representations, one row per example or token.
        spectrum: ``"singular"`` takes the singular values of the uncentred matrix, with no
            epsilon. ``"covariance"`` takes the eigenvalues of its covariance, and reads far lower.

    It is 0 if the rows use no direction: they are all zero or, when centred, all the same.

    Examples:
        >>> round(rankme(torch.eye(4)), 6)
        4.0
        >>> round(rankme(torch.eye(4), spectrum="covariance"), 6)
        3.0
    """
    centered = is_centered(spectrum)
    found = spectrum_of(z, centered=centered)
    if not len(found.resolved):
        return Estimate(0.0)
    power = 2 if centered else 1
    rank = effective_rank(found.values**power)
    without_noise = effective_rank(found.resolved**power)
    notes = [found.note]
    fills_its_rows = len(found.resolved) >= found.rows - centered and rank > found.rows / 10
    if found.rows < found.columns and fills_its_rows:
        notes.append(CAPPED(rows=found.rows, columns=found.columns))
    if rank > 1.05 * without_noise:
        notes.append(_NOISY(rank=without_noise))
    return Estimate(rank, *notes)


def noise_in_rank(spectrum: Spectrum, error: float) -> float:
    """Returns the share of singular RankMe that independent errors of this size explain."""
    squares = spectrum.values.square() - error**2 * max(spectrum.rows, spectrum.columns)
    return 1 - effective_rank(squares.clamp_min(0).sqrt()) / effective_rank(spectrum.values)


def top_down_score(kept: Sequence[float]) -> Estimate:
    """Scores whether deeper layers collapse further: +1 if they always do, -1 if they never do.

    Over all pairs of layers, the share in which the deeper one kept less of its rank, minus the
    share in which it kept more (Kendall's τ, negated).

    Args:
        kept: Each layer's floor divided by its initial rank, from the first layer to the last.

    Examples:
        >>> top_down_score([0.9, 0.5, 0.2])
        1.0
    """
    pairs = list(itertools.combinations(kept, 2))
    if not pairs:
        return Estimate.gap(_ONE_LAYER())
    return Estimate(sum((deep < early) - (deep > early) for early, deep in pairs) / len(pairs))
