"""Padding that a model handles in code of its own, told from the batch and what it does with it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..data.batches import Leaf, leaves_of
from ..data.targets import IGNORE, are_zero_or_one
from ..objective import MicroBatch
from .tracing import Trace

Reader = Callable[[Any], Tensor]


def padding_in(
    batch: MicroBatch, axes: Mapping[Leaf, int], trace: Trace
) -> Iterator[tuple[Leaf, Reader]]:
    """Masks, lengths and pad tokens. Each must mark one run of real positions in each example."""
    origins = [site.origin for site in trace.sites.values()]
    used = frozenset().union(*(origin.leaves for origin in origins))
    streams = frozenset().union(*(origin.stream for origin in origins))
    leaves = {
        leaf: tensor.movedim(axes.get(leaf, 0), 0)
        for leaf, tensor in leaves_of(batch.data)
        if tensor.layout == torch.strided and tensor.shape[axes.get(leaf, 0)] == batch.examples
    }
    for leaf, tensor in leaves.items():
        read = partial(_examples_first, leaf, axes.get(leaf, 0))
        if leaf in streams and tensor.ndim == 2 and not tensor.is_floating_point():
            for token in _pad_tokens(leaf, tensor, batch.targets, trace):
                if _is_padding(tensor != token) and (tensor != token).sum(1).unique().numel() > 1:
                    yield leaf, partial(_is_not, read, token)
        elif leaf in used - streams and tensor.ndim == 2 and are_zero_or_one(tensor):
            if _is_padding(_is_real(read, batch.data)):
                yield leaf, partial(_is_real, read)
        elif leaf not in streams and tensor.ndim == 1 and not tensor.is_floating_point():
            for other in (each for each in leaves if each in streams and leaves[each].ndim > 1):
                if _are_lengths(tensor, leaves[other]):
                    sequences = partial(_examples_first, other, axes.get(other, 0))
                    yield other, partial(_is_within, read, sequences)


def _pad_tokens(leaf: Leaf, tokens: Tensor, targets: Tensor | None, trace: Trace) -> list[int]:
    """Those that the model looks for, and one that ends sequences and is never scored."""
    found = sorted(token for compared, token in trace.flow.compared if compared == leaf)
    if targets is not None and targets.shape == tokens.shape:
        last = int(tokens[:, -1].mode().values)
        is_repeated = ((tokens == last).sum(1) > 1).any()
        found += [last] if is_repeated and (targets[tokens == last] == IGNORE).all() else []
    return found


def _is_padding(real: Tensor) -> bool:
    steps = real.int().diff(dim=1)
    return bool(real.any(1).all() and ((steps <= 0).all() or (steps >= 0).all()))


def _are_lengths(lengths: Tensor, sequences: Tensor) -> bool:
    """Whether the sequences hold one value throughout from there on, and not just before."""
    if lengths.min() < 1 or lengths.max() > sequences.shape[1]:
        return False
    places = torch.arange(sequences.shape[1], device=sequences.device)
    ends = lengths.to(sequences.device)[:, None]
    beyond, final = sequences[places >= ends], sequences[places == ends - 1]
    if not len(beyond) or beyond.unique().numel() > 1:
        return False
    return bool((final != beyond[0]).reshape(len(final), -1).any(1).float().mean() > 0.5)


def _examples_first(leaf: Leaf, axis: int, data: Any) -> Tensor:
    return leaf(data).movedim(axis, 0)


def _is_not(read: Reader, token: int, data: Any) -> Tensor:
    return read(data) != token


def _is_real(read: Reader, data: Any) -> Tensor:
    """Whichever value the side without padding has."""
    mask = read(data)
    return mask == mask[0, 0].where((mask[:, 0] == mask[0, 0]).all(), mask[0, -1])


def _is_within(lengths: Reader, sequences: Reader, data: Any) -> Tensor:
    like = sequences(data)
    return torch.arange(like.shape[1], device=like.device) < lengths(data).to(like.device)[:, None]
