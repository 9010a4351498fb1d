"""Where attention heads look: at the previous token, or at what followed this one before."""

from typing import NamedTuple

import torch
from torch import Tensor


class Attended(NamedTuple):
    """Holds each head's attention to some keys, summed over the queries that have any."""

    total: Tensor
    queries: Tensor

    @property
    def score(self) -> Tensor:
        """The mean for each head, from 0 to 1. NaN without queries."""
        return self.total / self.queries


def previous_token(weights: Tensor, real: Tensor | None = None) -> Attended:
    """Returns the attention from each position to the one before it.

    Args:
        weights: ``(examples, heads, queries, keys)`` of self-attention.
        real: ``(examples, positions)``, false for padding.

    Examples:
        >>> previous_token(torch.ones(3).diag(-1)[None, None]).score
        tensor([1.])
    """
    real = _or_all(real, weights)
    counted = real[:, 1:] & real[:, :-1]
    # Not a product: a padded query's weights may be NaN.
    attended = weights.diagonal(-1, -2, -1).float().where(counted[:, None], 0)
    return Attended(attended.sum((0, 2)), counted.sum())


def prefix_matching(weights: Tensor, tokens: Tensor, real: Tensor | None = None) -> Attended:
    """Returns each head's induction score.

    In ``A B … A``, it is the attention from the last A to B, summed over all earlier A.

    Args:
        weights: ``(examples, heads, queries, keys)`` of self-attention.
        tokens: ``(examples, positions)`` ids.
        real: ``(examples, positions)``, false for padding.

    Examples:
        >>> prefix_matching(even_attention(torch.ones(1, 4)), torch.tensor([[7, 8, 9, 7]])).score
        tensor([0.2500])
    """
    real = _or_all(real, weights)
    earlier = ((tokens[:, :, None] == tokens[:, None]) & real[:, :, None] & real[:, None]).tril(-1)
    # The last key is never an earlier one, so nothing wraps around.
    wanted = earlier.roll(1, -1) & real[:, None]
    attended = weights.where(wanted[:, None], 0).sum(-1, dtype=torch.float32)
    return Attended(attended.sum((0, 2)), wanted.any(-1).sum())


def even_attention(real: Tensor) -> Tensor:
    """Returns the weights of one causal head that treats all real positions so far alike."""
    visible = real[:, None].expand(-1, real.shape[1], -1).float().tril()
    return (visible / visible.sum(-1, keepdim=True).clamp(min=1))[:, None]


def repeated_tokens(vocabulary: int, length: int, count: int = 64, seed: int = 0) -> Tensor:
    """Returns ``(count, length)`` random tokens that start over halfway, to test for induction.

    Examples:
        >>> tokens = repeated_tokens(100, length=6, count=2)
        >>> torch.equal(tokens[:, :3], tokens[:, 3:])
        True
    """
    if vocabulary < 2 or length < 4:
        raise ValueError(
            f"vocabulary must be at least 2 and length at least 4, not {vocabulary} and {length}."
        )
    generator = torch.Generator().manual_seed(seed)
    period = (length + 1) // 2
    # Distinct where possible, so that each token has one right continuation.
    first = torch.ones(count, vocabulary).multinomial(
        period, period > vocabulary, generator=generator
    )
    return first.repeat(1, 2)[:, :length]


def _or_all(real: Tensor | None, weights: Tensor) -> Tensor:
    if weights.ndim != 4 or weights.shape[2] != weights.shape[3]:
        raise ValueError(
            f"weights must be (examples, heads, positions, positions), not {tuple(weights.shape)}."
        )
    return torch.ones_like(weights[:, 0, 0], dtype=torch.bool) if real is None else real != 0
