"""From what the user gives to views with names."""

import posixpath
from collections.abc import Iterable, Mapping, Sequence

from geomcallbacks.credentials import redacted
from geomcallbacks.errors import SetupError
from geomcallbacks.history import Curve, History, Measurement, topics
from geomcallbacks.history.files import FILE_NAME

from .view import Run, RunView, view_of

Runs = Run | Iterable[Run] | Mapping[str, Run]

_NAMED_BY_FOLDER = (FILE_NAME, "metrics.csv", "trainer_state.json", "summary.csv", "results.csv")


def views_of(runs: Runs) -> dict[str, RunView]:
    """Opens runs by name. Those that a mapping doesn't name are named after their folders."""
    if isinstance(runs, Mapping):
        named = [([str(name)], view_of(run)) for name, run in runs.items()]
    else:
        given = [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else runs
        named = [(_folder(view.history), view) for view in map(view_of, given)]
    if not named:
        raise SetupError("There are no runs to show. Give at least one.")
    named = [each for path, view in named for each in _models(path, view) or [(path, view)]]
    names = _told_apart([path for path, _ in named])
    return dict(zip(names, (view for _, view in named), strict=True))


def _folder(history: History) -> list[str]:
    if history.path is None:
        return [f"run {history.run[:8]}"]
    folder, name = posixpath.split(path := redacted(history.path))
    parts = (folder if name in _NAMED_BY_FOLDER else path).split("/")
    return parts + [each.data["run"] for each in history.info(topics.READING) if each.data["run"]]


def _models(path: list[str], view: RunView) -> list[tuple[list[str], RunView]]:
    """Models that were analysed with no steps are only numbered. They are no course of training."""
    models = view.history.info(topics.MODEL)
    is_numbered = [model.step for model in models] == list(range(len(models)))
    # The call that last added a model says how all of them are meant.
    if len(models) < 2 or models[-1].data.get("in_training", not is_numbered):
        return []
    records = [entry for entry in view.history.entries if isinstance(entry, Measurement | Curve)]
    return [
        (
            [*path, *str(model.data["name"]).split("/")],
            RunView(History(entry for entry in records if entry.step == model.step)),
        )
        for model in models
    ]


def _told_apart(paths: Sequence[list[str]]) -> list[str]:
    """Names runs by the fewest trailing parts that differ, and never by version_N alone."""
    least = 2 if any(parts[-1].startswith("version_") for parts in paths) else 1
    for depth in range(least, max(least, *map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{parts[-1]} ({number})" for number, parts in enumerate(paths, 1)]
