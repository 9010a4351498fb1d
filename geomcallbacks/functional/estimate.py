"""A number that can say why it shouldn't be trusted."""

import math


class Estimate(float):
    """A float with a ``note``, which is ``None`` unless the value is in doubt.

    Examples:
        >>> Estimate(2.0) + 1
        3.0
        >>> Estimate.gap("no rows")
        Estimate(nan, note='no rows')
    """

    note: str | None

    def __new__(cls, value: float, *notes: str | None) -> "Estimate":
        estimate = super().__new__(cls, value)
        estimate.note = "; ".join(note for note in notes if note) or None
        return estimate

    @classmethod
    def gap(cls, reason: str) -> "Estimate":
        """No value (NaN), and why."""
        return cls(math.nan, reason)

    def __repr__(self) -> str:
        number = float.__repr__(self)
        return f"Estimate({number}, note={self.note!r})" if self.note else number
