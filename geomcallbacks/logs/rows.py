"""The rows that every format is read into, and the numbers that their cells spell."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

Cell = float | str

STEP_NAMES = (
    *("trainer/global_step", "train/global_step", "global_step", "step", "_step"),
    *("steps", "current_steps", "iteration", "iter", "epoch", "epochs", "checkpoint"),
)
"""In order of preference."""
_MISSING = frozenset({"", "-", "--", "na", "n/a", "#n/a", "<na>", "none", "null"})
_WITH_COMMA = re.compile(r"[-+]?(\d{1,3}(\.\d{3})+|\d+),\d+([eE][-+]?\d+)?\s?%?")
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}([\s']\d{3})+([.,]\d+)?")
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d+)?") for mark in ",."}


class Row(NamedTuple):
    place: int
    """Its line, or its number among the records."""
    cells: dict[str, Cell]
    """Without the empty ones. Text is whatever isn't a number."""


@dataclass
class Log:
    """Holds one file's rows, in the order in which they were written.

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


def parse_numbers(log: Log) -> Log:
    """Replaces the texts that spell numbers by those numbers, and drops the empty cells."""
    texts = [cell for row in log.rows for cell in row.cells.values() if isinstance(cell, str)]
    decimal = _decimal_mark(texts)
    if decimal == ",":
        log.remarks.append("Its numbers have decimal commas.")
    rows = []
    for place, cells in log.rows:
        found = {}
        for name, cell in cells.items():
            value = _parse_cell(cell, decimal) if isinstance(cell, str) else cell
            has_sign = isinstance(value, str) and value.endswith("%")
            if has_sign and isinstance(number := _parse_cell(str(value)[:-1], decimal), float):
                value = number / 100
                log.with_percent_signs.add(name)
            if value is not None:
                found[name] = value
        rows.append(Row(place, found))
    log.rows = rows
    return log


def _decimal_mark(texts: Iterable[str]) -> str | None:
    """Returns the decimal mark, or ``None`` if nothing tells how to read 1,234."""
    has_points = False
    for text in texts:
        if "," in text:
            if _WITH_COMMA.fullmatch(text := text.strip()) and not _THOUSANDS[","].fullmatch(text):
                return ","
        elif not has_points and "." in text:
            has_points = isinstance(_parse_cell(text, None), float)
    return "." if has_points else None


def _parse_cell(text: str, decimal: str | None) -> Cell | None:
    number = text = text.strip()
    if decimal == ",":
        grouped = _THOUSANDS["."].fullmatch(text)
        if "." in text and not grouped:
            return text
        number = text.replace(".", "").replace(",", ".")
    elif decimal and "," in text and _THOUSANDS[","].fullmatch(text):
        number = text.replace(",", "")
    try:
        return float(number) if "_" not in number else text
    except ValueError:
        if _SPACED.fullmatch(text):
            return _parse_cell(re.sub(r"[\s']", "", text), decimal)
        return None if text.lower() in _MISSING else text
