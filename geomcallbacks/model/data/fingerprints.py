"""Telling whether two draws gave the same examples: on two ranks, or before and after a resume."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..parallel.ranks import Ranks
from .batches import fields_of, plain
from .sampling import Drawn

_MOST_COLUMNS = 4096
_ROUNDING = 1e-5  # another machine may compute the same examples to within this


def fingerprint(drawn: Sequence[Drawn]) -> float:
    """A number of about unit size. The examples' order and their split into batches don't count."""
    marks = torch.tensor(sorted(_marks(drawn)), dtype=torch.float64)
    return float(marks @ _weights(len(marks)) / marks.norm().clamp_min(1e-300))


def are_alike(one: float, other: float) -> bool:
    return math.isclose(one, other, abs_tol=_ROUNDING)


def common_examples(
    groups: Mapping[str, list[Drawn]], size: int, ranks: Ranks
) -> Mapping[str, list[Drawn]]:
    """The same on every rank. Where the data shards itself by rank, the shards are joined."""
    if ranks.size == 1:
        return groups
    marks = ranks.everyones({name: _marks(drawn) for name, drawn in groups.items()})
    if all(each == marks[0] for each in marks):
        return groups
    names = dict.fromkeys(name for each in marks for name in each)
    shares = {name: _shares([each.get(name, []) for each in marks], size) for name in names}
    own = {name: [*_rows(drawn, shares[name][ranks.rank])] for name, drawn in groups.items()}
    parts = ranks.everyones(own)
    return {name: [drawn for part in parts for drawn in part.get(name, [])] for name in names}


def _shares(marks: Sequence[list[float]], size: int) -> list[set[int]]:
    """By rank, the examples that it gives. They take turns, and skip what an earlier rank has."""
    offers: list[list[tuple[int, int]]] = []
    known: set[float] = set()
    for rank, own in enumerate(marks):
        offers.append([(rank, row) for row, mark in enumerate(own) if mark not in known])
        known.update(own)
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*offers)))
    chosen = list(itertools.islice(turns, size))
    return [{row for giver, row in chosen if giver == rank} for rank in range(len(marks))]


def _rows(drawn: Sequence[Drawn], wanted: set[int]) -> Iterator[Drawn]:
    first = 0
    for batch in drawn:
        rows = [row for row in range(batch.examples) if first + row in wanted]
        first += batch.examples
        if len(rows) == batch.examples or (rows and not batch.can_split):
            yield batch
        elif rows:
            yield batch.take(rows)


def _marks(drawn: Sequence[Drawn]) -> list[float]:
    """A number for each example."""
    marks = []
    for batch in drawn:
        total = torch.zeros(batch.examples, dtype=torch.float64)
        for place, column in enumerate(_columns(batch.data, batch.examples)):
            total += math.sqrt(2 + place) * column
        marks += total.tolist()
    return marks


def _columns(part: Any, count: int) -> Iterator[Tensor]:
    """What each part of a batch says of each example, or of all of them together."""
    if isinstance(part, Tensor):
        if part.layout == torch.strided and part.numel() and not part.is_complex():
            rows = plain(part).detach().reshape(count if part.shape[:1] == (count,) else 1, -1)
            rows = rows[:, :: math.ceil(rows.shape[1] / _MOST_COLUMNS)].cpu().double()
            yield (rows.nan_to_num(0.5, 2, -2) * _weights(rows.shape[1])).sum(1)
    elif (fields := fields_of(part)) is not None:
        for each in fields.values():
            yield from _columns(each, count)
    elif isinstance(part, list | tuple):
        if len(part) == count and all(isinstance(each, str) for each in part):
            yield torch.tensor([zlib.crc32(ascii(text).encode()) / 2**32 for text in part])
        for each in part:
            yield from _columns(each, count)


def _weights(count: int) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.float64).square().sin()
