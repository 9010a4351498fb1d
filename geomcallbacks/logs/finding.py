"""Which files a path stands for, and the format of each."""

import re
from pathlib import Path

from geomcallbacks.errors import SetupError
from geomcallbacks.history.encoding import FORMAT
from geomcallbacks.history.files import FILE_NAME, find_runs

from .cells import parsed
from .documents import read_json
from .events import read_events
from .rows import Log
from .tables import read_table

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def find_logs(path: str) -> list[str]:
    """Every run that a file or folder holds, in the first format of which it has any."""
    place = Path(path)
    if "://" not in path and not place.is_dir():
        return [path]
    if histories := find_runs(path):
        return histories
    if "://" in path:
        return [path]
    found = (
        {file.parent for file in place.rglob("*tfevents*")}
        or _latest_states(place)
        or set(place.rglob("metrics.csv"))
        or {file for kind in ("*.csv", "*.tsv", "*.jsonl") for file in place.rglob(kind)}
    )
    if not found:
        raise SetupError(
            f"There is no {FILE_NAME} under {path}, and no TensorBoard events, "
            "trainer_state.json, CSV or JSON Lines."
        )
    return sorted(map(str, found))


def _latest_states(folder: Path) -> set[Path]:
    """Each checkpoint of a run has one, and the latest holds all that the others do."""
    by_run: dict[Path, list[tuple[float, Path]]] = {}
    for file in folder.rglob("trainer_state.json"):
        numbered = _CHECKPOINT.fullmatch(file.parent.name)
        run, age = (file.parent.parent, int(numbered[1])) if numbered else (file.parent, 1e30)
        by_run.setdefault(run, []).append((age, file))
    return {max(states)[1] for states in by_run.values()}


def is_history(path: str) -> bool:
    """Whether ``History.load`` is the one to read it, or to say why it can't."""
    place = Path(path)
    if "://" in path or not place.exists() or place.name == FILE_NAME:
        return True
    if place.is_dir():
        return bool(find_runs(path))
    with place.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.readline(200)


def read_log(path: str, step: str | None) -> Log:
    place = Path(path)
    if place.is_dir() or "tfevents" in place.name:
        return read_events(place)
    try:
        text = place.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 text ({error.reason}). Save it as that.") from error
    if not (start := text.lstrip()[:1]):
        raise SetupError(f"{path} has no rows.")
    suffix = place.suffix.lower()
    is_json = suffix in (".json", ".jsonl") or (suffix not in (".csv", ".tsv") and start in "{[")
    return parsed(read_json(path, text) if is_json else read_table(path, text, step))
