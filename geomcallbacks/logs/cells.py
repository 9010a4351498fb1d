"""Numbers as loggers and spreadsheets write them."""

import re
from collections.abc import Iterable

from .rows import Cell, Log, Row

_MISSING = frozenset({"", "-", "--", "na", "n/a", "#n/a", "<na>", "none", "null"})
_WITH_COMMA = re.compile(r"[-+]?(\d{1,3}(\.\d{3})+|\d+),\d+([eE][-+]?\d+)?\s?%?")
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}([\s']\d{3})+([.,]\d+)?")
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d+)?") for mark in ",."}


def parsed(log: Log) -> Log:
    """With numbers in place of the texts that spell them, and without the empty cells."""
    texts = [cell for row in log.rows for cell in row.cells.values() if isinstance(cell, str)]
    decimal = _decimal_mark(texts)
    if decimal == ",":
        log.remarks.append("Its numbers have decimal commas.")
    rows = []
    for place, cells in log.rows:
        found = {}
        for name, cell in cells.items():
            value = _value(cell, decimal) if isinstance(cell, str) else cell
            has_sign = isinstance(value, str) and value.endswith("%")
            if has_sign and isinstance(number := _value(str(value)[:-1], decimal), float):
                value = number / 100
                log.with_percent_signs.add(name)
            if value is not None:
                found[name] = value
        rows.append(Row(place, found))
    log.rows = rows
    return log


def _decimal_mark(texts: Iterable[str]) -> str | None:
    """``None`` if nothing tells whether 1,234 is more or less than two."""
    has_points = False
    for text in texts:
        if "," in text:
            if _WITH_COMMA.fullmatch(text := text.strip()) and not _THOUSANDS[","].fullmatch(text):
                return ","
        elif not has_points and "." in text:
            has_points = isinstance(_value(text, None), float)
    return "." if has_points else None


def _value(text: str, decimal: str | None) -> Cell | None:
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
            return _value(re.sub(r"[\s']", "", text), decimal)
        return None if text.lower() in _MISSING else text
