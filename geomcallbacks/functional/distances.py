"""Ranked cosine distances between rows, in a form that makes Spearman's ρ a dot product."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize


class DistanceRanks:
    """Ranks the distances of all pairs among a fixed number of rows.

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
        """Centred and of unit length, or NaN if all distances are the same."""
        unit = normalize(rows, dim=1, eps=torch.finfo(rows.dtype).tiny)
        distances = (unit @ unit.T).flatten().index_select(0, self._pairs).neg_()
        ranks = _ranks_on_cpu(distances) if distances.is_cpu else _ranks_on_device(distances)
        ranks -= (len(ranks) - 1) / 2
        return ranks.div_(ranks.norm())


def _ranks_on_cpu(values: Tensor) -> Tensor:
    """The ranks of values in [-1, 1], from 0, with ties averaged.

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
    """The same, without waiting for the host."""
    ordered = values.sort().values
    below, through = (torch.searchsorted(ordered, values, right=right) for right in (False, True))
    return (below + through - 1).to(values.dtype) / 2
