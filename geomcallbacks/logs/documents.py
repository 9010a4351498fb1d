"""Hugging Face's ``trainer_state.json``, a JSON list of records, and JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any

from geomcallbacks.errors import SetupError

from .rows import Cell, Log, Row


def read_json(path: str, text: str) -> Log:
    lines = text.split("\n")
    if _is_record(next(line for line in lines if line.strip())):
        return _from_lines(path, lines)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise SetupError(f"{path} is not valid JSON: {error}. Was it cut short?") from error
    state = document if isinstance(document, dict) else {"log_history": document}
    if not isinstance(records := state.get("log_history"), list):
        raise SetupError(
            f"{path} is no list of records, and lacks the log_history of a trainer_state.json."
        )
    rows = [Row(n, dict(_cells(record))) for n, record in enumerate(records, 1)]
    planned = state.get("max_steps")
    horizon = int(planned) if isinstance(planned, int | float) and 0 < planned < 2**63 else None
    return Log(path, rows, "record", horizon)


def _is_record(line: str) -> bool:
    try:
        found = json.loads(line)
    except json.JSONDecodeError:
        return False
    return isinstance(found, dict) and "log_history" not in found


def _from_lines(path: str, lines: list[str]) -> Log:
    log = Log(path, [])
    for number, line in enumerate(lines, 1):
        try:
            log.rows += [Row(number, dict(_cells(json.loads(line))))] if line.strip() else []
        except json.JSONDecodeError as error:
            if number < len(lines):
                raise SetupError(f"Line {number} of {path} is not JSON: {error.msg}.") from error
            log.remarks.append(f"Line {number} is cut short, and is left out.")
    return log


def _cells(record: Any, prefix: str = "") -> Iterator[tuple[str, Cell]]:
    """Nested names are joined with slashes. Lists and truth values are no metrics."""
    for name, value in record.items() if isinstance(record, dict) else ():
        if isinstance(value, str):
            yield prefix + name, value
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield prefix + name, str(value) if isinstance(value, int) else value
        else:
            yield from _cells(value, f"{prefix}{name}/")
