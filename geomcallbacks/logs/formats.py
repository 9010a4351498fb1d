"""Tells a log's format, and reads those that need little: JSON, TensorBoard, MLflow and DVCLive."""

import csv
import heapq
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from geomcallbacks.errors import SetupError

from .finding import MLFLOW_LINE, metric_files
from .printed import printed_rows
from .rows import Cell, Log, Rows, as_log
from .tables import find_header, table_rows

_TOP = 100  # lines, among which a table's header is
_LONGEST_LIST = 16
_NO_LOGS = {
    rb"\x1f\x8b|BZh9|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it",
    rb"PK\x03\x04": "is a workbook, a checkpoint or an archive. Save its table as CSV",
    rb"SQLite format|PAR1|\x93NUMPY|\x89HDF|\x80[\x02-\x05]": "is binary. Save its table as CSV",
    rb":W&B": "is W&B's own record. Export the run's charts as CSV",
    rb"version https://git-lfs": "is only a pointer to the file. Fetch that with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "is a web page. Download the raw file",
}


def read_log(path: str, step: str | None) -> Log:
    place = Path(path)
    try:
        log = as_log(path, _reader_of(place, step))
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text ({error.reason}). Save it as that.") from error
    except csv.Error as error:
        raise SetupError(f"{path} is not a CSV file ({error}).") from error
    if not log.columns:
        raise SetupError(
            f"{path} has no rows: neither a table, nor records, nor lines that name a step and a "
            "value, as `step:50 val_loss:3.5` does."
        )
    return log


def _reader_of(place: Path, step: str | None) -> Callable[[Log], Rows]:
    if "tfevents" in place.name or any(place.glob("*tfevents*")):
        return partial(_event_rows, place)
    if place.is_dir():
        return partial(_metric_rows, metric_files(place))
    with place.open("rb") as file:
        start = file.read(64)
        file.seek(-min(1, len(start)), 2)
        is_ended = file.read() in b"\r\n"
    for mark, cause in _NO_LOGS.items():
        if re.match(mark, start):
            raise SetupError(f"{place} {cause}.")
    top, suffix = list(itertools.islice(_lines(place), _TOP)), place.suffix.lower()
    first, is_table = next(filter(str.strip, top), ""), suffix in (".csv", ".tsv")
    if MLFLOW_LINE.fullmatch(first.strip()):
        return partial(_metric_rows, {place.name: place})
    if not is_table and _is_record(first):
        return lambda log: _json_line_rows(log, _lines(place))
    if first and (suffix in (".json", ".jsonl") or re.match(r"\s*(\{|\[\s*\{?)\s*(\"|$)", first)):
        return partial(_json_rows, place)
    if (header := find_header(top, step)) and (is_table or header.is_sure):
        return lambda log: table_rows(log, _lines(place), header, is_ended)
    return lambda log: printed_rows(log, _lines(place), step)


def _lines(place: Path) -> Iterator[str]:
    with place.open(encoding="utf-8-sig") as file:
        yield from file


def _json_rows(place: Path, log: Log) -> Rows:
    """Reads Hugging Face's ``trainer_state.json``, a list of records, or a list for each metric."""
    try:
        document = json.loads(place.read_text(encoding="utf-8-sig"), parse_int=float)
    except json.JSONDecodeError as error:
        raise SetupError(f"{place} is not valid JSON: {error}. Was it cut short?") from error
    state = document if isinstance(document, dict) else {"log_history": document}
    records = state.get("log_history")
    if records is None and _are_columns(state):
        records = [dict(zip(state, row, strict=True)) for row in zip(*state.values(), strict=True)]
    if not isinstance(records, list):
        raise SetupError(
            f"{place} is no list of records, and lacks the log_history of a trainer_state.json."
        )
    planned, log.unit = state.get("max_steps"), "record"
    log.horizon = int(planned) if isinstance(planned, float) and 0 < planned < 2**53 else None
    return enumerate(map(_cells, records), 1)


def _are_columns(document: dict[str, Any]) -> bool:
    lengths = {len(each) if isinstance(each, list) else 0 for each in document.values()}
    return len(lengths) == 1 and lengths != {0}


def _is_record(line: str) -> bool:
    try:
        found = json.loads(line)
    except json.JSONDecodeError:
        return False
    return isinstance(found, dict) and not ("log_history" in found or _are_columns(found))


def _json_line_rows(log: Log, lines: Iterable[str]) -> Rows:
    decode = json.JSONDecoder(parse_int=float).decode
    for number, line in enumerate(lines, 1):
        try:
            yield number, _cells(decode(line)) if line.strip() else ()
        except json.JSONDecodeError as error:
            if line.endswith("\n"):
                raise SetupError(
                    f"Line {number} of {log.path} is not JSON: {error.msg}."
                ) from error
            log.remarks.append(f"Line {number} is cut short, and is left out.")


def _cells(record: Any, prefix: str = "") -> Iterator[tuple[str, Cell]]:
    """Yields a record's texts and numbers. Nested names are joined by slashes."""
    for name, value in record.items() if isinstance(record, dict) else ():
        if isinstance(value, str | float):
            yield prefix + name, value
        elif isinstance(value, list) and len(value) <= _LONGEST_LIST:
            # COCO's evaluation gives twelve numbers, of which the first is the AP.
            is_first_named = len(value) == 1 or "coco_eval" in name
            places = (
                f"{name}[{n}]" if n or not is_first_named else name for n in range(len(value))
            )
            yield from _cells(dict(zip(places, value, strict=True)), prefix)
        else:
            yield from _cells(value, f"{prefix}{name}/")


def _metric_rows(files: dict[str, Path], log: Log) -> Rows:
    """Joins a file for each metric, as MLflow and DVCLive keep them, by time or else by step."""

    def records(name: str, file: Path) -> Iterator[tuple[float, list[tuple[str, Cell]]]]:
        lines = enumerate(_lines(file), 1)
        # DVCLive has a header, which ends in the step and the metric.
        header = next(lines, (0, ""))[1].split() if file.suffix == ".tsv" else None
        for number, line in lines:
            if not line.endswith("\n"):
                log.remarks.append(f"Line {number} of {name!r} is cut short, and is left out.")
            elif (
                cells := line.rstrip("\n").split("\t") if header and line.strip() else line.split()
            ):
                try:
                    step, value = cells[-2:] if header else (cells[2], cells[1])
                    yield float(cells[0]), [("step", step), (name, value)]
                except (ValueError, IndexError):
                    raise SetupError(f"Line {number} of {file} is no step and value.") from None

    log.unit = "record"
    merged = heapq.merge(*itertools.starmap(records, files.items()), key=lambda pair: pair[0])
    return enumerate((cells for _, cells in merged), 1)


def _event_rows(place: Path, log: Log) -> Rows:
    """Reads one file, or all those in a folder in the order in which they were begun."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    def begun(file: Path) -> float:
        # A name has the time to a second, and then a host and counts that don't sort.
        return next((event.wall_time for event in LegacyEventFileLoader(str(file)).Load()), 0)

    log.unit, count = "event", 0
    scalars = set()  # only a tag's first value need say what it is
    for file in [place] if place.is_file() else sorted(sorted(place.glob("*tfevents*")), key=begun):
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
                yield (count := count + 1), (found | {"global_step": float(event.step)}).items()
    if not count:
        raise SetupError(f"{place} holds no TensorBoard scalars.")
