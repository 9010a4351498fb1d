"""How far the weights have moved: in one step, since the last look, and since the start."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .weights import Floats, Weights, fetch


class Movement(NamedTuple):
    """Holds sums of squares for each parameter, estimated from its sample.

    Attributes:
        update: Of the latest step alone, if the weights were sampled before it.
        moved: How many of the sampled values aren't as they were at the start.
        checksum: The sum of the sampled values, relative to their norm.
    """

    size: Floats
    size_at_start: Floats
    since_start: Floats
    since_last: Floats
    update: Floats | None
    moved: Floats
    checksum: Floats


class Samples:
    """Keeps the sampled values of the start and of the last look, on the host.

    Attributes:
        start: By name. A weight that it lacks, or has in another size, starts now.
    """

    def __init__(self, weights: Weights, start: Mapping[str, Floats]) -> None:
        self._weights, self._last = weights, _fetched(weights.sample())
        now = np.split(self._last, np.cumsum(weights.sizes))
        self.start = {
            name: start[name] if len(start.get(name, ())) == len(values) > 0 else values
            for name, values in zip(weights.names, now, strict=False)
        }
        self._first = np.concatenate([np.zeros(0), *self.start.values()])

    def read(self, before: Sequence[Tensor] | None) -> Movement:
        """Compares the weights with the start, the last look, and a sample ``before`` the step."""
        weights, count = self._weights, len(self._last)
        both = _fetched([*weights.sample(), *(before or ())])
        now, last, first = both[:count], self._last, self._first
        self._last = now
        return Movement(
            weights.squares(now),
            weights.squares(first),
            weights.squares(_change(first, now)),
            weights.squares(_change(last, now)),
            weights.squares(_change(both[count:], now)) if before else None,
            weights.totals(now != first),
            weights.totals(now) / np.sqrt(weights.totals(now**2) + 1e-300),
        )


def _change(before: Floats, now: Floats) -> Floats:
    return np.where(now == before, 0, now - before)  # also where both are infinite


def _fetched(sampled: list[Tensor]) -> Floats:
    """Fetches and joins the values, rounded to float32 as the start is stored."""
    return np.concatenate([np.zeros(0), *fetch(sampled)]).astype(np.float32).astype(float)
