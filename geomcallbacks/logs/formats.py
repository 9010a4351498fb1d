"""Reads the rows of a CSV file, a JSON file or TensorBoard's events."""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from geomcallbacks.errors import SetupError

from .columns import no_step_column
from .rows import STEP_NAMES, Cell, Log, Row, parse_numbers

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_HEADER_WITHIN = 100  # rows
_ALIKE_ROWS = 6

Lines = Iterator[tuple[int, list[str]]]


def read_log(path: str, step: str | None) -> Log:
    place = Path(path)
    if place.is_dir() or "tfevents" in place.name:
        return _read_events(place)
    try:
        text = place.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text ({error.reason}). Save it as that.") from error
    if not (start := text.lstrip()[:1]):
        raise SetupError(f"{path} has no rows.")
    suffix = place.suffix.lower()
    is_json = suffix in (".json", ".jsonl") or (suffix not in (".csv", ".tsv") and start in "{[")
    return parse_numbers(_read_json(path, text) if is_json else _read_table(path, text, step))


def _read_table(path: str, text: str, step: str | None) -> Log:
    """Reads a CSV file. A header is the first row that names a step, or any later one that does."""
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
    """Returns the header's line and separator. A title may name a step too, but has fewer cells."""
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


def _add_rows(log: Log, lines: Lines, names: Collection[str], text: str) -> None:
    header: list[str] = []
    cells: list[str] = []
    for line, cells in lines:
        # Few rows begin with a word, and only those can be a header.
        if not header or (not cells[0][:1].isdigit() and _is_header(cells, names)):
            header = _column_names(log, line, cells)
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
    """Tells whether the last cell is half a number, or lacks decimals that all before it have."""
    *earlier, last = ["", *(str(row.cells.get(column, "")) for row in rows[-_ALIKE_ROWS:])]
    decimals = {len(cell.partition(".")[2]) for cell in earlier[1:]}
    is_fixed = len(rows) >= _ALIKE_ROWS and len(decimals) == 1 and min(decimals) > 2
    lacks_some = is_fixed and last[:1].isdigit() and len(last.partition(".")[2]) < min(decimals)
    return lacks_some or bool(re.fullmatch(r"-?[\d.]+(\.|e[-+]?)", last))


def _column_names(log: Log, line: int, cells: list[str]) -> list[str]:
    header = [cell.strip().lstrip("#\ufeff ") for cell in cells]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise SetupError(f"Line {line} of {log.path} names {twice[0]!r} twice. Rename one column.")
    return header


def _read_json(path: str, text: str) -> Log:
    """Reads Hugging Face's ``trainer_state.json``, a list of records, or JSON Lines."""
    lines = text.split("\n")
    if _is_record(next(line for line in lines if line.strip())):
        return _read_json_lines(path, lines)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise SetupError(f"{path} is not valid JSON: {error}. Was it cut short?") from error
    state = document if isinstance(document, dict) else {"log_history": document}
    if not isinstance(records := state.get("log_history"), list):
        raise SetupError(
            f"{path} is no list of records, and lacks the log_history of a trainer_state.json."
        )
    rows = [Row(n, dict(_flatten(record))) for n, record in enumerate(records, 1)]
    planned = state.get("max_steps")
    horizon = int(planned) if isinstance(planned, int | float) and 0 < planned < 2**63 else None
    return Log(path, rows, "record", horizon)


def _is_record(line: str) -> bool:
    try:
        found = json.loads(line)
    except json.JSONDecodeError:
        return False
    return isinstance(found, dict) and "log_history" not in found


def _read_json_lines(path: str, lines: list[str]) -> Log:
    log = Log(path, [])
    for number, line in enumerate(lines, 1):
        try:
            log.rows += [Row(number, dict(_flatten(json.loads(line))))] if line.strip() else []
        except json.JSONDecodeError as error:
            if number < len(lines):
                raise SetupError(f"Line {number} of {path} is not JSON: {error.msg}.") from error
            log.remarks.append(f"Line {number} is cut short, and is left out.")
    return log


def _flatten(record: Any, prefix: str = "") -> Iterator[tuple[str, Cell]]:
    """Yields a record's texts and numbers, with nested names joined by slashes."""
    for name, value in record.items() if isinstance(record, dict) else ():
        if isinstance(value, str):
            yield prefix + name, value
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield prefix + name, str(value) if isinstance(value, int) else value
        else:
            yield from _flatten(value, f"{prefix}{name}/")


def _read_events(path: Path) -> Log:
    """Reads one file, or all those in a folder in the order in which they were begun."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    def begun(file: Path) -> float:
        # A name has the time to a second, and then a host and counts that don't sort.
        return next((event.wall_time for event in LegacyEventFileLoader(str(file)).Load()), 0)

    rows: list[Row] = []
    scalars = set()  # only a tag's first value need say what it is
    for file in [path] if path.is_file() else sorted(sorted(path.glob("*tfevents*")), key=begun):
        for event in LegacyEventFileLoader(str(file)).Load():
            found = {}
            for value in event.summary.value:
                if value.metadata.plugin_data.plugin_name == "scalars":
                    scalars.add(value.tag)
                if value.HasField("simple_value"):
                    found[value.tag] = value.simple_value
                elif value.tag in scalars and value.HasField("tensor"):  # as TensorFlow writes them
                    found[value.tag] = float(make_ndarray(value.tensor).item())
            if found:
                rows.append(Row(len(rows) + 1, found | {"global_step": float(event.step)}))
    if not rows:
        raise SetupError(f"{path} holds no TensorBoard scalars.")
    return Log(str(path), rows, "event")
