"""Reads the rows of a CSV file, whatever its separator."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from geomcallbacks.errors import SetupError

from .rows import ROW, STEP_NAMES, Log, Rows

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_ALIKE_ROWS = 6

Lines = Iterator[tuple[int, list[str]]]


class Header(NamedTuple):
    """Says where a table begins.

    Attributes:
        names: A row that has one of these is a header too.
        is_sure: Whether it names the steps, with a number below that.
    """

    line: int
    separator: str
    names: Collection[str]
    is_sure: bool


def find_header(top: Sequence[str], step: str | None) -> Header | None:
    """Returns the first row that names a step, or else the widest. A title has fewer cells."""
    names = {step.lower()} if step and step != ROW else {*STEP_NAMES}
    tops = {mark: list(_lines(top, mark)) for mark in _SEPARATORS}
    for mark, lines in tops.items():
        for (line, cells), (_, below) in itertools.pairwise([*lines, (0, [])]):
            width, needed = (sum(map(bool, each)) for each in (cells, below))
            if _is_header(cells, names) and width >= max(2, needed):
                steps = (
                    x for cell, x in zip(cells, below, strict=False) if _is_header([cell], names)
                )
                is_sure = not any(map(_is_number, cells)) and any(map(_is_number, steps))
                return Header(line, mark, names, is_sure)
    rows = [(line, mark, cells) for mark in ",;\t" for line, cells in tops[mark] if cells[1:]]
    named = [row for row in rows if _is_header(row[2], names)]  # too many cells are named later
    rows = named[:1] or rows or [(line, ",", cells) for line, cells in tops[","]]
    if not rows:
        return None
    line, mark, cells = max(rows, key=lambda row: len(row[2]))
    return Header(line, mark, names, step == ROW and not any(map(_is_number, cells)))


def table_rows(log: Log, text: Iterable[str], header: Header, is_ended: bool) -> Rows:
    """Yields the rows below the header. ``is_ended`` says whether the last line has its end."""
    if header.separator != ",":
        log.remarks.append(f"Its cells are separated by {_SEPARATORS[header.separator]}.")
    names: list[str] = []
    recent: deque[list[str]] = deque(maxlen=_ALIKE_ROWS)
    held = None
    for line, cells in _lines(text, header.separator):
        if line < header.line:
            continue
        # Few rows begin with a word, and only those can be a header.
        if not names or (not cells[0][:1].isdigit() and _is_header(cells, header.names)):
            names = _column_names(log, line, cells)
            continue
        if len(cells) > len(names) and any(map(str.strip, cells[len(names) :])):
            raise SetupError(
                f"Line {line} of {log.path} has {len(cells)} cells for {len(names)} columns."
            )
        if held:
            yield held
        held = line, [pair for pair in zip(names, cells, strict=False) if all(pair)]
        recent.append(cells)
    if held and not is_ended and _is_cut(recent, len(names)):
        log.remarks.append(f"Line {held[0]} is cut short, and is left out.")
    elif held:
        yield held


def _lines(text: Iterable[str], separator: str) -> Lines:
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if any(cells))


def _is_header(cells: list[str], names: Collection[str]) -> bool:
    return any(cell.strip(" \t#\ufeff\xa0").lower() in names for cell in cells)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?\d[\d.,\s']*([eE][-+]?\d+)?\s*", cell))


def _is_cut(rows: Sequence[list[str]], width: int) -> bool:
    """Tells whether the last row lacks cells or the usual decimals, or ends in half a number."""
    *earlier, last = ("".join(cells[width - 1 : width]) for cells in rows)
    decimals = {len(cell.partition(".")[2]) for cell in earlier}
    is_fixed = len(rows) >= _ALIKE_ROWS and len(decimals) == 1 and min(decimals) > 2
    lacks_some = is_fixed and last[:1].isdigit() and len(last.partition(".")[2]) < min(decimals)
    return len(rows[-1]) < width or lacks_some or bool(re.fullmatch(r"-?[\d.]+(\.|e[-+]?)", last))


def _column_names(log: Log, line: int, cells: list[str]) -> list[str]:
    header = [cell.strip().lstrip("#\ufeff ") for cell in cells]
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise SetupError(f"Line {line} of {log.path} names {twice[0]!r} twice. Rename one column.")
    return header
