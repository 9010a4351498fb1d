"""Subspace PGA (Xu, arXiv 2605.17084): whether a layer's distances are organised for prediction."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from geomcallbacks.checks import is_count
from geomcallbacks.notes import NoteKind

from .estimate import MORE_ROWS, Estimate
from .readout import Dimensions, Readout, random_subspaces
from .spectrum import spectrum_of
from .tensors import as_float64

DETOUR_BELOW = -2.0
"""A z-score below this marks a detour. An unrelated readout gets there once in 40 times."""

_FEW_ROWS = 30
_FEW_SUBSPACES = 30
_SAME_DIRECTION = 1 - 1e-8
_CONTROL_SUBSPACES = 10
_SMALL_NULL = NoteKind("few_subspaces", "the null has only {count} subspaces", "Raise subspaces.")
_FEW_STATES = NoteKind("few_states", "from only {count} distinct states", MORE_ROWS)
_NO_ORDER = NoteKind(
    "no_order",
    "the distances have no order that differs between subspaces",
    "Read the layer's RankMe.",
)
_FLAT = NoteKind(
    "few_directions",
    "the {rows} states vary in {directions} directions, and removing {removed} must leave two",
    "Lower remove_components, or check whether the layer has collapsed.",
)


class Alignment(Estimate):
    """Holds a PGA z-score, with what it was made from.

    Attributes:
        readout: Spearman's ρ between the distances in the full space and in the readout subspace.
        null_mean, null_std: The same over the random subspaces.
        top_in_readout: The share of the first principal component's squared length that lies
            inside the readout subspace. For a random direction it is ``k / width``.
    """

    readout = null_mean = null_std = top_in_readout = math.nan

    @property
    def is_detour(self) -> bool:
        """Whether the readout keeps the distances clearly worse than a random subspace does."""
        return self < DETOUR_BELOW


@dataclass(frozen=True)
class Agreement:
    """Holds Spearman's ρ between two models' distances, in three kinds of subspace."""

    inside: Estimate
    outside: Estimate
    random: Estimate
    """In random subspaces as large as the readouts. Size alone moves ρ, so this is the control."""


def subspace_pga(
    hidden: Tensor,
    unembedding: Tensor | Readout,
    *,
    k: Dimensions = 100,
    remove_components: int = 1,
    subspaces: int | Tensor = 100,
    seed: int = 0,
) -> Alignment:
    """Returns how much better the readout subspace keeps a layer's distances than random ones do.

    ``z = (ρ_readout - mean ρ_random) / std ρ_random``, where each ρ is the Spearman correlation
    between pairwise cosine distances in the full space and in a subspace. Time and memory grow
    with the square of the rows; a few hundred are enough.

    Args:
        hidden: ``(rows, width)`` states. They are centred first.
        unembedding: ``(vocabulary, width)``. Its top ``k`` right singular vectors are the readout.
        k: Below the width and at most the unembedding's rank. ``"auto"`` picks a valid one.
        remove_components: How many top principal components are taken out of the states.
        subspaces: How many random subspaces to draw, or their ``(count, width, k)`` bases.
        seed: Fixes the random subspaces.

    Examples:
        >>> states = torch.randn(60, 32, generator=torch.Generator().manual_seed(0))
        >>> states[:, :8] *= 3
        >>> reads_the_spread, reads_the_rest = torch.eye(32)[:8], torch.eye(32)[-8:]
        >>> subspace_pga(states, reads_the_spread, k=8) > 3
        True
        >>> subspace_pga(states, reads_the_rest, k=8).is_detour
        True
    """
    hidden = _checked(hidden, unembedding, remove_components)
    readout = Readout.of(unembedding, k)
    bases = _null_bases(subspaces, readout, seed)
    if reason := _why_no_geometry(hidden, remove_components):
        return Alignment(math.nan, reason)
    states, top = _without_top_components(hidden, remove_components)
    basis, ranks = readout.basis.to(states), DistanceRanks(len(states), states.device)
    full = ranks(states)
    own = float(full @ ranks(states @ basis))
    null = torch.stack([full @ ranks(states @ b.to(states)) for b in bases.to(states.device)])
    mean, spread = float(null.mean()), float(null.std())
    if not (spread > 1e-12 and math.isfinite(own)):
        return Alignment(math.nan, _NO_ORDER())
    few = _SMALL_NULL(count=len(bases)) if len(bases) < _FEW_SUBSPACES else None
    result = Alignment((own - mean) / spread, readout.note, _sample_note(states), few)
    result.readout, result.null_mean, result.null_std = own, mean, spread
    result.top_in_readout = float((top @ basis).square().sum())
    return result


def readout_agreement(
    hidden: Tensor,
    unembedding: Tensor | Readout,
    other_hidden: Tensor,
    other_unembedding: Tensor | Readout,
    *,
    k: Dimensions = 100,
    remove_components: int = 1,
    seed: int = 0,
) -> Agreement:
    """Returns how far two models agree on distances, inside and outside their readouts.

    Row i of both ``hidden`` must be the same example. Widths and vocabularies may differ. The
    other arguments are those of ``subspace_pga``.
    """
    if len(hidden) != len(other_hidden):
        raise ValueError(
            f"The models have {len(hidden)} and {len(other_hidden)} rows. Give both the same "
            "examples, in the same order."
        )
    sides, notes = [], []
    for side, (rows, weight) in enumerate(
        [(hidden, unembedding), (other_hidden, other_unembedding)]
    ):
        rows, readout = _checked(rows, weight, remove_components), Readout.of(weight, k)
        if reason := _why_no_geometry(rows, remove_components):
            return Agreement(*[Estimate.gap(reason)] * 3)
        states, _ = _without_top_components(rows, remove_components)
        sides.append(_ranks_by_subspace(states, readout, 2 * seed + side))
        notes += [readout.note, _sample_note(states)]
    inside, outside, *random = (sides[0] * sides[1].to(sides[0])).sum(1).tolist()
    found = (inside, outside, sum(random) / len(random))
    return Agreement(*(Estimate(value, *notes) for value in found))


def _ranks_by_subspace(states: Tensor, readout: Readout, seed: int) -> Tensor:
    """Ranks the distances inside the readout, outside it, and in each random subspace."""
    basis, ranks = readout.basis.to(states), DistanceRanks(len(states), states.device)
    inside = states @ basis
    random = states @ _null_bases(_CONTROL_SUBSPACES, readout, seed).to(states)
    return torch.stack([ranks(part) for part in (inside, states - inside @ basis.T, *random)])


def _checked(hidden: Tensor, unembedding: Tensor | Readout, removed: int) -> Tensor:
    hidden = torch.as_tensor(hidden)
    is_readout = isinstance(unembedding, Readout)
    shape = (unembedding.basis.T if isinstance(unembedding, Readout) else unembedding).shape
    if hidden.ndim != 2 or hidden.shape[1:] != shape[1:]:
        described = f"reads {shape[1]} columns" if is_readout else f"has shape {tuple(shape)}"
        raise ValueError(
            f"The states have shape {tuple(hidden.shape)} and the unembedding {described}. They "
            "must be (rows, width) and (vocabulary, width): pool the states, or transpose."
        )
    if not is_count(removed, 0):
        raise ValueError(f"remove_components must be an integer of at least 0, not {removed!r}.")
    return hidden


def _null_bases(subspaces: int | Tensor, readout: Readout, seed: int) -> Tensor:
    width, k = readout.basis.shape
    if isinstance(subspaces, int):
        subspaces = random_subspaces(width, k, max(subspaces, 0), seed)
    bases = torch.as_tensor(subspaces)
    if bases.shape[1:] != (width, k) or len(bases) < 2:
        raise ValueError(
            f"subspaces must be a count of at least 2, or that many ({width}, {k}) bases; "
            f"these have shape {tuple(bases.shape)}."
        )
    return bases


def _why_no_geometry(hidden: Tensor, removed: int) -> str | None:
    # Along a single direction every cosine is ±1, and only rounding would order them.
    directions = len(spectrum_of(hidden, centered=True).resolved)
    if directions >= removed + 2:
        return None
    return _FLAT(rows=len(hidden), directions=directions, removed=removed)


def _without_top_components(hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the centred states without those components, and the first component."""
    states = as_float64(hidden)
    states = states - states.mean(0)
    wide = states.shape[0] < states.shape[1]
    vectors = torch.linalg.eigh(states @ states.T if wide else states.T @ states).eigenvectors
    axes = vectors[:, -max(count, 1) :]
    axes = normalize(states.T @ axes, dim=0, eps=torch.finfo(states.dtype).tiny) if wide else axes
    return states - states @ axes @ axes.T if count else states, axes[:, -1]


def _sample_note(states: Tensor) -> str | None:
    unit = normalize(states, dim=1, eps=torch.finfo(states.dtype).tiny)
    repeats = int((unit @ unit.T > _SAME_DIRECTION).tril(-1).any(1).sum())
    distinct = len(states) - repeats
    return _FEW_STATES(count=distinct) if distinct < _FEW_ROWS else None


class DistanceRanks:
    """Ranks the cosine distances of all pairs of rows, so that Spearman's ρ is a dot product.

    Examples:
        >>> rows = torch.tensor([[1.0, 0], [1, 1], [0, 1], [-2, 1]], dtype=torch.float64)
        >>> ranks = DistanceRanks(len(rows), rows.device)
        >>> round(float(ranks(rows) @ ranks(3 * rows)), 6)
        1.0
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        first, second = torch.triu_indices(rows, rows, offset=1, device=device)
        self._pairs = first * rows + second

    def __call__(self, rows: Tensor) -> Tensor:
        """Returns the ranks, centred and of unit length, or NaN if all distances are the same."""
        unit = normalize(rows, dim=1, eps=torch.finfo(rows.dtype).tiny)
        distances = (unit @ unit.T).flatten().index_select(0, self._pairs).neg_()
        ranks = _ranks_on_cpu(distances) if distances.is_cpu else _ranks_on_device(distances)
        ranks -= (len(ranks) - 1) / 2
        return ranks.div_(ranks.norm())


def _ranks_on_cpu(values: Tensor) -> Tensor:
    """Returns the ranks of values in [-1, 1], from 0, with ties averaged.

    NumPy sorts integers three times as fast as it finds an order, so each value goes into the
    high bits of one and its index into the low. A million values are still told apart to 1e-12.
    """
    count = len(values)
    places, index_bits = np.arange(count), count.bit_length()
    keys = (values.numpy() * 2.0 ** (62 - index_bits)).astype(np.int64)
    keys <<= index_bits
    keys |= places
    keys.sort()
    order = keys & (2**index_bits - 1)
    keys >>= index_bits
    ranks = np.empty(count)
    if (rises := keys[1:] != keys[:-1]).all():
        ranks[order] = places
    else:
        bounds = np.flatnonzero(np.r_[True, rises, True])
        ranks[order] = np.repeat((bounds[:-1] + bounds[1:] - 1) / 2, np.diff(bounds))
    return torch.from_numpy(ranks)


def _ranks_on_device(values: Tensor) -> Tensor:
    """Returns the same ranks as ``_ranks_on_cpu``, without waiting for the device."""
    ordered = values.sort().values
    below, through = (torch.searchsorted(ordered, values, right=right) for right in (False, True))
    return (below + through - 1).to(values.dtype) / 2
