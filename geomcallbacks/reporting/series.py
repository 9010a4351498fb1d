"""One key's records, as arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from geomcallbacks.history import History
from geomcallbacks.history.metrics import is_forecast

Floats = NDArray[np.float64]

_BINS = 300  # about the width of a panel in pixels


@dataclass(frozen=True)
class Series:
    """Holds values in order of step. A gap is NaN, and ``doubted`` marks those with a note."""

    steps: Floats
    values: Floats
    doubted: NDArray[np.bool_]

    @classmethod
    def of(cls, history: History, key: str | None) -> "Series":
        """Reads a key's records. They are empty if the history has no such key."""
        if key is None or key not in history:
            return cls(np.empty(0), np.empty(0), np.empty(0, bool))
        known, values = history.series(key)
        noted = history.notes(key)
        gaps = list(noted.keys() - known) if noted else []
        steps = np.array(known + gaps, float)
        numbers = np.array(values + [np.nan] * len(gaps), float)
        numbers[~np.isfinite(numbers)] = np.nan
        doubted = np.isin(steps, [] if is_forecast(key) else list(noted)) & ~np.isnan(numbers)
        return cls(steps, numbers, doubted).take(np.argsort(steps, kind="stable"))

    def __len__(self) -> int:
        return len(self.steps)

    def take(self, chosen: NDArray[np.intp] | NDArray[np.bool_]) -> "Series":
        return Series(self.steps[chosen], self.values[chosen], self.doubted[chosen])

    def thinned(self) -> "Series":
        """Keeps few enough points to draw: the extremes and a gap of each stretch of log steps."""
        if len(self) <= 3 * _BINS:
            return self
        position = np.log1p(self.steps.clip(0))
        starts = np.searchsorted(position, np.linspace(position[0], position[-1], _BINS))
        kept = {0, len(self) - 1}
        for start, end in zip(starts, [*starts[1:], len(self)], strict=True):
            part = self.values[start:end]
            if (gaps := np.isnan(part)).any():
                kept.add(start + gaps.argmax())
            if not gaps.all():
                kept.update((start + np.nanargmin(part), start + np.nanargmax(part)))
        return self.take(np.array(sorted(kept)))
