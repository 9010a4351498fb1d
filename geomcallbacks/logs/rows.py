"""The table that every format is read into, and the numbers that its cells spell.

It is kept by column, in arrays: a million rows of dictionaries would take a gigabyte.
"""

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Cell = float | str
Rows = Iterable[tuple[int, Iterable[tuple[str, Cell]]]]
"""Each row's line, or its number among the records, with its named cells."""
Indices = NDArray[np.integer]
Floats = NDArray[np.float64]

STEP_NAMES = (
    *("trainer/global_step", "train/global_step", "global_step", "step", "_step"),
    *("steps", "current_steps", "iteration", "iter", "epoch", "epochs", "checkpoint"),
)
"""In order of preference."""
ROW = "row"
"""Stands for the rows' own numbers, where no column has that name."""

_MISSING = frozenset({"", "-", "--", "na", "n/a", "#n/a", "<na>", "none", "null"})
_WITH_COMMA = re.compile(r"[-+]?(\d{1,3}(\.\d{3})+|\d+),\d+([eE][-+]?\d+)?\s?%?")
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}([\s']\d{3})+([.,]\d+)?")
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d+)?") for mark in ",."}
_MOST_TEXTS = 50_000  # different ones in a column; the rest are all "..."


class Column(NamedTuple):
    """Holds a column's numbers and its texts, each with the indices of their rows."""

    rows: Indices
    values: Floats
    text_rows: Indices = np.zeros(0, int)
    codes: Indices = np.zeros(0, int)
    """The places of those cells among ``texts``."""
    texts: tuple[str, ...] = ()
    has_percent_signs: bool = False

    def only(self, is_kept: NDArray[np.bool_]) -> "Column":
        """Returns its cells in the rows of the log that are marked."""
        numbers, texts = is_kept[self.rows], is_kept[self.text_rows]
        kept = self.rows[numbers], self.values[numbers], self.text_rows[texts], self.codes[texts]
        return Column(*kept, self.texts, self.has_percent_signs)

    def by_row(self, count: int) -> Floats:
        """Returns a number for each row of the log, or NaN."""
        if len(self.rows) == count:
            return self.values
        found = np.full(count, np.nan)
        found[self.rows] = self.values
        return found


@dataclass
class Log:
    """Holds one file's rows, in the order in which they were written.

    Attributes:
        places: Each row's line, or whatever else ``unit`` says.
    """

    path: str
    unit: str = "line"
    horizon: int | None = None
    places: Indices = field(default_factory=lambda: np.zeros(0, int))
    columns: dict[str, Column] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def at(self, row: int | np.integer) -> str:
        return f"{self.unit} {self.places[row]}"


def as_log(path: str, read: Callable[[Log], Rows], decimal: str | None = None) -> Log:
    """Collects a reader's rows. It starts again once the file has shown its decimal mark."""
    log, places, parser = Log(path), array("q"), _Parser(decimal)
    columns: defaultdict[str, _Cells] = defaultdict(_Cells)
    for row, (place, cells) in enumerate(read(log)):
        places.append(place)
        for name, cell in cells:
            parser.add(columns[name], row, cell)
        if parser.has_commas and decimal != ",":
            return as_log(path, read, ",")
    if parser.has_thousands and parser.has_points and decimal is None:
        return as_log(path, read, ".")
    log.places = np.frombuffer(places, np.int64)
    log.columns = {n: each.column() for n, each in columns.items() if each.rows or each.codes}
    log.remarks += ["Its numbers have decimal commas."] * (decimal == ",")
    return log


class _Cells:
    def __init__(self) -> None:
        self.rows, self.text_rows, self.codes = array("i"), array("i"), array("i")
        self.values, self.texts, self.has_percent_signs = array("d"), dict[str, int](), False

    def add_text(self, row: int, text: str) -> None:
        text = text if text.isascii() else unicodedata.normalize("NFC", text)
        text = text if text in self.texts or len(self.texts) < _MOST_TEXTS else "..."
        self.text_rows.append(row)
        self.codes.append(self.texts.setdefault(text, len(self.texts)))

    def column(self) -> Column:
        rows, values = np.asarray(self.rows), np.asarray(self.values)
        text_rows, codes = np.asarray(self.text_rows), np.asarray(self.codes)
        return Column(rows, values, text_rows, codes, tuple(self.texts), self.has_percent_signs)


@dataclass
class _Parser:
    """Reads cells, and notes what they show of the decimal mark. Without one, 1,234 is text."""

    decimal: str | None
    has_points: bool = False
    has_commas: bool = False
    has_thousands: bool = False

    def add(self, column: _Cells, row: int, cell: Cell) -> None:
        value = self._parsed(cell) if isinstance(cell, str) else cell
        if isinstance(value, str) and value.endswith("%"):
            number = self._parsed(value[:-1])
            if isinstance(number, float):
                value, column.has_percent_signs = number / 100, True
        if isinstance(value, str):
            column.add_text(row, value)
        elif value is not None:
            column.rows.append(row)
            column.values.append(value)

    def _parsed(self, text: str) -> Cell | None:
        number = text = text.strip()
        if self.decimal == ",":
            if "." in text and not _THOUSANDS["."].fullmatch(text):
                return text
            number = text.replace(".", "").replace(",", ".")
        elif "," in text:
            is_grouped = bool(_THOUSANDS[","].fullmatch(text))
            self.has_thousands |= is_grouped
            self.has_commas |= not is_grouped and bool(_WITH_COMMA.fullmatch(text))
            number = text.replace(",", "") if is_grouped and self.decimal else text
        try:
            value = float(number)
        except ValueError:
            if _SPACED.fullmatch(text):
                return self._parsed(re.sub(r"[\s']", "", text))
            return None if text.lower() in _MISSING else text
        self.has_points = self.has_points or "." in text
        return text if "_" in text else value
