"""Curves that were logged elsewhere, as a History: TensorBoard folders and CSV files."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from geomcallbacks.history import History, Measurement
from geomcallbacks.history.files import find_runs

Record = tuple[int, str, float]
"""A step, a column and its value."""

_STEP_COLUMNS = ("trainer/global_step", "global_step", "step", "_step")
_WANDB_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+)", re.DOTALL)
_WANDB_BAND = ("__MIN", "__MAX")


def read_recording(path: str, step_column: str | None, run: str | None) -> History:
    """A history, else TensorBoard events, else a CSV file: the first that ``path`` is or holds."""
    place = Path(path)
    if "://" in path or place.suffix == ".jsonl" or not place.exists():
        return History.load(path)
    if place.is_file():
        is_events = "tfevents" in place.name
        return _as_history(_from_events(place) if is_events else _from_csv(place, step_column, run))
    if find_runs(path):
        return History.load(path)
    if folders := sorted({file.parent for file in place.rglob("*tfevents*")}):
        return _as_history(_from_events(place if place in folders else _only(folders, place)))
    if tables := sorted(place.rglob("metrics.csv")):
        return _as_history(_from_csv(_only(tables, place), step_column, run))
    raise ValueError(f"{path} holds no geometry.jsonl, TensorBoard events or metrics.csv.")


def find_recordings(path: str) -> list[str]:
    """Every run that a file or folder holds: its histories, else its events, else its CSV files."""
    place = Path(path)
    if "://" not in path and not place.is_dir():
        return [path]
    if histories := find_runs(path):
        return histories
    folders = {file.parent for file in place.rglob("*tfevents*")}
    if found := folders or set(place.rglob("metrics.csv")) or set(place.rglob("*.csv")):
        return sorted(map(str, found))
    raise ValueError(f"{path} holds no geometry.jsonl, TensorBoard events or CSV files.")


def _only(found: list[Path], folder: Path) -> Path:
    if len(found) > 1:
        listed = "\n  ".join(map(str, found[:20]))
        raise ValueError(f"{folder} holds {len(found)} runs. Choose one:\n  {listed}")
    return found[0]


def _as_history(records: Iterable[Record]) -> History:
    """Of several values at one step, as after a resume, the one logged last counts."""
    rows: defaultdict[int, dict[str, float | None]] = defaultdict(dict)
    for step, key, value in records:
        rows[step][key] = value if math.isfinite(value) else None
    shift = 1 if -1 in rows else 0  # our step 0, on an axis of Lightning's that has step 1 at 0
    return History(Measurement(step + shift, rows[step]) for step in sorted(rows))


def _from_events(path: Path) -> Iterator[Record]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(path), size_guidance={"scalars": 0, "images": 1}).Reload()
    for tag in events.Tags()["scalars"]:
        yield from ((scalar.step, tag, scalar.value) for scalar in events.Scalars(tag))


def _from_csv(path: Path, step_column: str | None, run: str | None) -> list[Record]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a UTF-8 CSV file ({error}). Save it as one.") from error
    if len(rows) < 2:
        raise ValueError(f"{path} has no rows below its header.")
    header = [name.strip() for name in rows[0][1]]
    if len(header) == 1 and re.search("[;\t]", header[0]):
        raise ValueError(
            f"{path} isn't separated by commas. Save it with commas and decimal points."
        )
    at = _step_index(header, step_column)
    keys = _keys(header, at, run)
    cells: defaultdict[str, list[tuple[int, int, str]]] = defaultdict(list)
    for line, row in rows[1:]:
        if len(row) > len(header) and any(map(str.strip, row[len(header) :])):
            raise ValueError(
                f"Line {line} of {path} has {len(row)} cells for {len(header)} columns."
            )
        step = _number(row[at]) if at < len(row) else None
        if step is None or not math.isfinite(step) or step < -1:
            raise ValueError(f"Line {line} of {path} has no step in the column {header[at]!r}.")
        for index, key in keys.items():
            if index < len(row) and row[index].strip():
                cells[key].append((line, int(step), row[index]))
    return [record for key, column in cells.items() for record in _numbers(key, column, path)]


def _step_index(header: list[str], chosen: str | None) -> int:
    lowered = [name.lower() for name in header]
    for name in [chosen.lower()] if chosen else _STEP_COLUMNS:
        if name in lowered:
            return lowered.index(name)
    raise ValueError(
        f"There is no column {chosen or 'step'!r}. Name the steps' column with --step. "
        f"The columns: {', '.join(header)}."
    )


def _keys(header: list[str], step_index: int, run: str | None) -> dict[int, str]:
    """By column. A W&B export names its columns ``<run> - <metric>``, and adds a band to each."""
    names = {
        index: name
        for index, name in enumerate(header)
        if name and index != step_index and not name.endswith(_WANDB_BAND)
    }
    if len(set(names.values())) < len(names):
        raise ValueError(f"Two columns have the same name. The columns: {', '.join(header)}.")
    matches = {i: match for i, name in names.items() if (match := _WANDB_COLUMN.fullmatch(name))}
    runs = list(dict.fromkeys(match["run"] for match in matches.values()))
    if run not in runs and (run or len(runs) > 1):
        raise ValueError(
            f"Choose a run with --run: {', '.join(map(repr, runs)) or 'the file names none'}. "
            f"The columns: {', '.join(names.values())}."
        )
    own = {
        index: match["metric"] for index, match in matches.items() if run in (None, match["run"])
    }
    return {index: name for index, name in names.items() if index not in matches} | own


def _numbers(key: str, column: list[tuple[int, int, str]], path: Path) -> list[Record]:
    """A column of text is no metric. One of numbers with a stray word in it is a mistake."""
    parsed = [(line, step, text, _number(text)) for line, step, text in column]
    found = [(step, key, value) for _, step, _, value in parsed if value is not None]
    for line, _, text, value in parsed if found else ():
        if value is None:
            raise ValueError(f"Line {line} of {path} has {text!r} for {key!r}, not a number.")
    return found


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
