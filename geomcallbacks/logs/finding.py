"""Finds the logs that a path stands for."""

import re
from pathlib import Path

from geomcallbacks.errors import SetupError
from geomcallbacks.history.encoding import FORMAT
from geomcallbacks.history.files import FILE_NAME, find_runs

MLFLOW_LINE = re.compile(r"\d{12,14} \S+ -?\d+( .*)?")
"""Milliseconds, the value and the step."""

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def find_logs(path: str) -> list[str]:
    """Returns the path of each run in a file or folder, in the first format of which it has any."""
    place = Path(path)
    if "://" not in path and not place.is_dir():
        return [path]
    if histories := find_runs(path):
        return histories
    if "://" in path:
        return [path]
    found = (
        set(place.rglob("vis_data/scalars.json"))
        or {file.parent for file in place.rglob("*tfevents*")}
        or _latest_states(place)
        or {each for each in (place, *place.rglob("metrics")) if _is_of_metrics(each)}
        or set(place.rglob("metrics.csv"))
        or {file for kind in ("*.csv", "*.tsv", "*.jsonl") for file in place.rglob(kind)}
        or {file for kind in ("scalars.json", "*.log.json") for file in place.rglob(kind)}
        or {file for kind in ("log*.txt", "*.log") for file in place.rglob(kind)}
    )
    if not found:
        raise SetupError(
            f"There is no {FILE_NAME} under {path}, and no TensorBoard events, "
            "trainer_state.json, metrics of MLflow or DVCLive, CSV, JSON Lines or log.txt."
        )
    return sorted(map(str, found))


def metric_files(folder: Path) -> dict[str, Path]:
    """Returns the file of each metric, in the ``metrics`` folder of MLflow or DVCLive."""
    files = (x for x in sorted(folder.rglob("*")) if x.is_file() and not x.name.startswith("."))
    return {file.relative_to(folder).as_posix().removesuffix(".tsv"): file for file in files}


def _is_of_metrics(folder: Path) -> bool:
    folder = folder.resolve()
    if folder.name != "metrics" or not (files := list(metric_files(folder).values())):
        return False
    if folder.parent.name == "plots":
        return all(file.suffix == ".tsv" for file in files)
    with files[0].open("rb") as file:  # MLflow keeps a model's metrics in another form
        first = file.readline(200).decode("utf-8-sig", "replace").strip()
    return bool(MLFLOW_LINE.fullmatch(first)) and folder.parent.parent.name != "models"


def _latest_states(folder: Path) -> set[Path]:
    """Returns each run's latest ``trainer_state.json``, which holds all that the others do."""
    by_run: dict[Path, list[tuple[float, Path]]] = {}
    for file in folder.rglob("trainer_state.json"):
        numbered = _CHECKPOINT.fullmatch(file.parent.name)
        run, age = (file.parent.parent, int(numbered[1])) if numbered else (file.parent, 1e30)
        by_run.setdefault(run, []).append((age, file))
    return {max(states)[1] for states in by_run.values()}


def is_history(path: str) -> bool:
    """Tells whether ``History.load`` is the one to read it, or to say why it can't."""
    place = Path(path)
    if "://" in path or not place.exists() or place.name == FILE_NAME:
        return True
    if place.is_dir():
        return bool(find_runs(path))
    with place.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.readline(200)
