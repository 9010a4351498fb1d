"""Any metric as a height: without a unit, and higher where the metric is better."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..settings import Mode
from ..stages import Floats

Kind = Literal["share", "loss", "free"]

_HEADROOM = 0.01  # keeps a perfect score at a finite height
_NEARLY_ZERO = 1e-6  # of the first loss
_LOWEST_SHARE = -0.5  # an R² that isn't learned yet, as against a log-likelihood


@dataclass(frozen=True)
class Scale:
    """Maps values to heights, in which equal gains are about equally hard.

    A ``share``, such as an accuracy or an R², gains by closing a part of its distance to 1, and a
    ``loss`` by losing a part of itself. A ``free`` metric has no known bound, and is measured by
    the range that it has covered.
    """

    kind: Kind
    origin: float
    unit: float

    @classmethod
    def of(cls, values: Floats, mode: Mode, chance: float) -> "Scale":
        """Chooses a scale from the values alone, so that the target can't shape the curve."""
        first, lowest, highest = float(values[0]), float(values.min()), float(values.max())
        if mode == "max" and _LOWEST_SHARE <= highest <= 1 + 1e-6 and chance < 1:
            return cls("share", chance, 1 - chance)
        if mode == "min" and lowest >= 0 and first > 0:
            return cls("loss", 0, first)
        covered = highest - lowest or abs(first) / 1000 or 1
        return cls("free", first, covered if mode == "max" else -covered)

    def contains(self, value: float) -> bool:
        return {"share": value <= 1 + 1e-6, "loss": value >= 0, "free": True}[self.kind]

    def height(self, values: ArrayLike) -> Floats:
        scaled = (np.asarray(values, float) - self.origin) / self.unit
        if self.kind == "share":
            return -np.log(_HEADROOM + np.maximum(1 - scaled, 0))
        return -np.log(_NEARLY_ZERO + np.maximum(scaled, 0)) if self.kind == "loss" else scaled

    def value(self, heights: Floats) -> Floats:
        """Inverts ``height``."""
        if self.kind == "free":
            return self.origin + self.unit * heights
        remaining = np.exp(-heights.clip(min=-50))
        if self.kind == "loss":
            return self.unit * np.maximum(remaining - _NEARLY_ZERO, 0)
        lowest = 0 if self.origin > 0 else -np.inf  # what has a chance level is no R²
        return np.maximum(1 - self.unit * np.maximum(remaining - _HEADROOM, 0), lowest)
