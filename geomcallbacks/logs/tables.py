"""CSV files, whatever separates their cells and stands above their header."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator

from geomcallbacks.errors import SetupError

from .rows import STEP_NAMES, Log, Row

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_HEADER_WITHIN = 100  # rows

_ALIKE_ROWS = 6

Lines = Iterator[tuple[int, list[str]]]


def read_table(path: str, text: str, step: str | None) -> Log:
    """The header is the first row that names a step, and any later one that does."""
    names = {step.lower()} if step else set(STEP_NAMES)
    try:
        first, separator = _find_header(path, text, names, step)
        log = Log(path, [])
        if separator != ",":
            log.remarks.append(f"Its cells are separated by {_SEPARATORS[separator]}.")
        _add_rows(log, (each for each in _lines(text, separator) if each[0] >= first), names, text)
    except csv.Error as error:
        raise SetupError(f"{path} is not a CSV file ({error}).") from error
    if not log.rows:
        raise SetupError(f"{path} has no rows below its header.")
    return log


def _lines(text: str, separator: str) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader if any(cells))


def _is_header(cells: list[str], names: Collection[str]) -> bool:
    return any(cell.strip(" \t#\ufeff\xa0").lower() in names for cell in cells)


def _find_header(path: str, text: str, names: Collection[str], step: str | None) -> tuple[int, str]:
    """Its line and its separator. A title may name a step too, but has fewer cells."""
    tops = {
        mark: list(itertools.islice(_lines(text, mark), _HEADER_WITHIN)) for mark in _SEPARATORS
    }
    for mark, lines in tops.items():
        for (line, cells), (_, below) in itertools.pairwise([*lines, (0, [])]):
            width, needed = (sum(map(bool, each)) for each in (cells, below))
            if _is_header(cells, names) and width >= max(2, needed):
                return line, mark
    for mark in ",;\t":  # a row with too many cells is named later
        for line, cells in tops[mark]:
            if len(cells) > 1 and _is_header(cells, names):
                return line, mark
    rows = (cells for mark in ",;\t" for _, cells in tops[mark])
    widest = max(rows, key=len, default=[])
    raise no_step_column(path, step, [cell.strip() for cell in widest])


def no_step_column(path: str, step: str | None, columns: list[str]) -> SetupError:
    return SetupError(
        f"{path} has no column {step or 'step'!r}. Name the steps' column with --step. "
        f"The columns: {', '.join(columns)[:1000]}."
    )


def _add_rows(log: Log, lines: Lines, names: Collection[str], text: str) -> None:
    header: list[str] = []
    cells: list[str] = []
    for line, cells in lines:
        # Few rows begin with a word, and only those can be a header.
        if not header or (not cells[0][:1].isdigit() and _is_header(cells, names)):
            header = _header(log, line, cells)
        elif any(map(str.strip, cells[len(header) :])):
            raise SetupError(
                f"Line {line} of {log.path} has {len(cells)} cells for {len(header)} columns."
            )
        else:
            pairs = zip(header, cells, strict=False)
            log.rows.append(Row(line, {name: cell for name, cell in pairs if cell and name}))
    if not text.endswith("\n") and (len(cells) < len(header) or _ends_early(log.rows, header[-1])):
        log.remarks.append(f"Line {log.rows.pop().place} is cut short, and is left out.")


def _ends_early(rows: list[Row], column: str) -> bool:
    """Whether the last cell is half a number, or lacks decimals that all before it have."""
    *earlier, last = ["", *(str(row.cells.get(column, "")) for row in rows[-_ALIKE_ROWS:])]
    decimals = {len(cell.partition(".")[2]) for cell in earlier[1:]}
    is_fixed = len(rows) >= _ALIKE_ROWS and len(decimals) == 1 and min(decimals) > 2
    lacks_some = is_fixed and last[:1].isdigit() and len(last.partition(".")[2]) < min(decimals)
    return lacks_some or bool(re.fullmatch(r"-?[\d.]+(\.|e[-+]?)", last))


def _header(log: Log, line: int, cells: list[str]) -> list[str]:
    header = [cell.strip().lstrip("#\ufeff ") for cell in cells]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise SetupError(f"Line {line} of {log.path} names {twice[0]!r} twice. Rename one column.")
    return header
