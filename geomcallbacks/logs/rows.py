"""What every format is first read into."""

from dataclasses import dataclass, field
from typing import NamedTuple

Cell = float | str

STEP_NAMES = (
    *("trainer/global_step", "train/global_step", "global_step", "step", "_step"),
    *("steps", "current_steps", "iteration", "iter", "epoch", "epochs", "checkpoint"),
)
"""In order of preference."""


class Row(NamedTuple):
    place: int
    """Its line, or its number among the records."""
    cells: dict[str, Cell]
    """Without the empty ones. Text is whatever isn't a number."""


@dataclass
class Log:
    """One file's rows, in the order in which they were written.

    Attributes:
        unit: What a row's ``place`` counts.
        with_percent_signs: The columns in which some cells were divided by 100 for having one.
    """

    path: str
    rows: list[Row]
    unit: str = "line"
    horizon: int | None = None
    with_percent_signs: set[str] = field(default_factory=set)
    remarks: list[str] = field(default_factory=list)

    def columns(self) -> list[str]:
        found: dict[str, Cell] = {}
        for row in self.rows:
            found |= row.cells
        return list(found)

    def at(self, place: int) -> str:
        return f"{self.unit} {place}"
