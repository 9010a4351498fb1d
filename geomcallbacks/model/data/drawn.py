"""The drawn examples: splitting their batches, and comparing two draws, as on two ranks."""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..parallel.ranks import Ranks
from .batches import Leaf, can_split, fields_of, plain, take

_MOST_COLUMNS = 4096
_ROUNDING = 1e-5  # another machine may compute the same examples to within this


@dataclass(frozen=True, eq=False)
class DrawnBatch:
    """Holds a collated micro-batch between measurements.

    Attributes:
        axes: The examples' axis, of the tensors where it isn't the first.
        larger: In a group's first, what the user's collator makes of it with one more example.
        is_indivisible: Whether its ``examples`` are sequences that belong together, as pairs do.
        is_transferred: Whether it has been through the loop's batch-transfer hooks.
    """

    data: Any
    examples: int
    axes: Mapping[Leaf, int] = field(default_factory=dict)
    larger: Any = None
    is_indivisible: bool = False
    is_transferred: bool = False

    @cached_property
    def can_split(self) -> bool:
        return not self.is_indivisible and can_split(self.data, self.examples, self.axes)

    def take(self, rows: Sequence[int]) -> "DrawnBatch":
        data = take(self.data, list(rows), self.examples, self.axes)
        return replace(self, data=data, examples=len(rows), larger=None)

    def split(self, size: int, most: int | None = None) -> list["DrawnBatch"]:
        """Returns its first examples in parts of this size, or itself if that could break it."""
        count = min(self.examples, most or self.examples)
        if self.examples <= min(size, count) or not self.can_split:
            return [self]
        return [self.take(rows) for rows in chunks_of(range(count), size)]

    def with_first_again(self) -> "DrawnBatch | None":
        if self.larger is not None:
            return replace(self, data=self.larger, examples=self.examples + 1)
        return self.take([*range(self.examples), 0]) if self.can_split else None


def halved(groups: Mapping[str, list[DrawnBatch]]) -> Mapping[str, list[DrawnBatch]]:
    """Returns the same examples in smaller micro-batches, or ``groups`` if none can be split."""
    sizes = [each.examples for drawn in groups.values() for each in drawn if each.can_split]
    if max(sizes, default=1) == 1:
        return groups
    size = math.ceil(max(sizes) / 2)
    return {name: [x for each in drawn for x in each.split(size)] for name, drawn in groups.items()}


def largest_batch(groups: Mapping[str, list[DrawnBatch]]) -> int:
    return max((each.examples for drawn in groups.values() for each in drawn), default=0)


def chunks_of(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def fingerprint(drawn: Sequence[DrawnBatch]) -> float:
    """Returns a checksum of about unit size, whatever the examples' order and batches."""
    checksums = torch.tensor(sorted(_checksums(drawn)), dtype=torch.float64)
    return float(checksums @ _weights(len(checksums)) / checksums.norm().clamp_min(1e-300))


def are_alike(one: float, other: float) -> bool:
    return math.isclose(one, other, abs_tol=_ROUNDING)


def common_examples(
    groups: Mapping[str, list[DrawnBatch]], size: int, ranks: Ranks
) -> Mapping[str, list[DrawnBatch]]:
    """Returns the same examples on every rank. Data that shards itself by rank is joined."""
    if ranks.size == 1:
        return groups
    checksums = ranks.all_gather({name: _checksums(drawn) for name, drawn in groups.items()})
    if all(each == checksums[0] for each in checksums):
        return groups
    names = dict.fromkeys(name for each in checksums for name in each)
    shares = {name: _shares([each.get(name, []) for each in checksums], size) for name in names}
    own = {name: [*_rows(drawn, shares[name][ranks.rank])] for name, drawn in groups.items()}
    parts = ranks.all_gather(own)
    return {name: [drawn for part in parts for drawn in part.get(name, [])] for name in names}


def _shares(checksums: Sequence[list[float]], size: int) -> list[set[int]]:
    """Returns each rank's rows. Ranks take turns, and skip what an earlier one has."""
    offers: list[list[tuple[int, int]]] = []
    known: set[float] = set()
    for rank, own in enumerate(checksums):
        offers.append([(rank, row) for row, checksum in enumerate(own) if checksum not in known])
        known.update(own)
    turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*offers)))
    chosen = list(itertools.islice(turns, size))
    return [{row for giver, row in chosen if giver == rank} for rank in range(len(checksums))]


def _rows(drawn: Sequence[DrawnBatch], wanted: set[int]) -> Iterator[DrawnBatch]:
    first = 0
    for batch in drawn:
        rows = [row for row in range(batch.examples) if first + row in wanted]
        first += batch.examples
        if len(rows) == batch.examples or (rows and not batch.can_split):
            yield batch
        elif rows:
            yield batch.take(rows)


def _checksums(drawn: Sequence[DrawnBatch]) -> list[float]:
    """Returns a checksum for each example."""
    checksums = []
    for batch in drawn:
        total = torch.zeros(batch.examples, dtype=torch.float64)
        for place, column in enumerate(_columns(batch.data, batch.examples)):
            total += math.sqrt(2 + place) * column
        checksums += total.tolist()
    return checksums


def _columns(part: Any, count: int) -> Iterator[Tensor]:
    """Yields a checksum of each part of a batch: for each example, or for all together."""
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
