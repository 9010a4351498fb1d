"""Reads a log's runs as histories, and notes which columns and units were chosen."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from geomcallbacks.detection.logged_losses import facts_about, with_facts
from geomcallbacks.detection.percent import is_accuracy, is_in_percent, remark_on
from geomcallbacks.detection.settings import BEHAVIOR, LLC, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Measurement, topics
from geomcallbacks.history.metrics import groups_of

from .columns import describe_columns, guess_column, is_timms, step_column
from .curves import (
    MOST_POINTS,
    Curves,
    StepRow,
    curves_of,
    grouping_column,
    rows_with_steps,
    split_at_restarts,
    thinned_steps,
)
from .finding import find_logs, is_history
from .formats import read_log
from .rows import STEP_NAMES, Log, Row

Roles = dict[str, str | None]

_ROLES = (SIGNAL, BEHAVIOR, LOSS)
_WANDB_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+)", re.DOTALL)
_WANDB_BAND = ("__MIN", "__MAX")


@dataclass(frozen=True)
class ReadOptions:
    """Holds what the user has said of a log. The rest is worked out."""

    roles: Mapping[str, str | None] = field(default_factory=dict)
    step: str | None = None
    run: str | None = None
    groups: Sequence[str] = ()
    percent: bool | None = None


@dataclass(frozen=True)
class LoggedRun:
    """Holds one run of a log.

    Attributes:
        name: Among the runs of its file, if there are several.
        roles: The metric of each. In a history, ``None`` is as it was in the live run.
        in_percent: Whether the behaviour was divided by 100.
        remarks: Sentences on how it was read.
        restart: The one of them that says where it begins, if it follows another run in its file.
    """

    path: str
    history: History
    roles: Roles
    name: str | None = None
    horizon: int | None = None
    in_percent: bool = False
    remarks: Sequence[str] = ()
    restart: str | None = None

    @property
    def title(self) -> str:
        return f"{self.path} ({self.name})" if self.name else self.path

    @property
    def has_roles(self) -> bool:
        is_followed = self.history.info(topics.DETECTOR) or groups_of(LLC, self.history.keys())
        return bool(self.roles[SIGNAL] or self.roles[BEHAVIOR] or is_followed)

    @property
    def has_losses(self) -> bool:
        return bool(self.history.info(topics.LOSSES))


def read_run(path: str, options: ReadOptions) -> LoggedRun:
    """Reads the one run that a file or folder stands for."""
    has_own = is_history(path) or any(Path(path).glob("*tfevents*"))
    if len(paths := [path] if has_own else find_logs(path)) > 1:
        shown = "\n  ".join(paths[:20])
        raise SetupError(f"{path} holds {len(paths)} runs. Choose one:\n  {shown}")
    first, *others = runs = read_runs(paths[0], options)
    if others:
        why = " ".join(run.restart for run in others if run.restart)
        names = ", ".join(repr(run.name) for run in runs)
        raise SetupError(f"{path} holds several runs. {why} Choose one with --run: {names}.")
    return first


def read_runs(path: str, options: ReadOptions) -> list[LoggedRun]:
    """Reads the runs at one of ``find_logs``'s paths, since a file may hold several."""
    if is_history(path):
        history = History.load(path)
        roles = _choose_roles(options, () if history.info(topics.DETECTOR) else history.keys())
        return [LoggedRun(history.path or path, history, roles)]
    logs = _split_wandb_export(read_log(path, options.step))
    if options.run in logs:
        logs = {options.run: logs[options.run]}
    found = [each for name, log in logs.items() for each in _runs_in(name, log, options)]
    if options.run is None:
        return found
    if not (chosen := [each for each in found if each.name == options.run]):
        names = ", ".join(repr(each.name) for each in found if each.name) or "it names none"
        raise SetupError(f"{path} has no run {options.run!r}. Choose one with --run: {names}.")
    return chosen


def _split_wandb_export(log: Log) -> dict[str | None, Log]:
    """Returns a log for each run of a W&B chart, whose columns are named ``<run> - <metric>``."""
    columns = [name for name in log.columns() if not name.endswith(_WANDB_BAND)]
    matches = {name: match for name in columns if (match := _WANDB_COLUMN.fullmatch(name))}
    found: dict[str | None, Log] = {}
    for run in dict.fromkeys(match["run"] for match in matches.values()):
        own = {name: match["metric"] for name, match in matches.items() if match["run"] == run}
        own = {name: new for name, new in own.items() if new.lower() not in STEP_NAMES}
        names = {name: name for name in columns if name not in matches} | own
        rows = [
            Row(n, {names[k]: v for k, v in cells.items() if k in names}) for n, cells in log.rows
        ]
        signs = {names[name] for name in log.with_percent_signs if name in names}
        found[run] = replace(log, rows=rows, with_percent_signs=signs, remarks=[*log.remarks])
    return found or {None: log}


def _choose_roles(options: ReadOptions, columns: Sequence[str]) -> Roles:
    roles = {r: options.roles.get(r) or guess_column(r, columns) for r in _ROLES}
    if not options.roles.get(LOSS) and roles[BEHAVIOR] in (None, roles[LOSS]):
        roles[LOSS] = None
    return roles


def _runs_in(title: str | None, log: Log, options: ReadOptions) -> Iterator[LoggedRun]:
    columns = log.columns()
    step = step_column(log, columns, options.step)
    columns.remove(step)
    if unknown := [name for name in options.groups if name not in columns]:
        raise SetupError(f"{log.path} has no column {unknown[0]!r}. {describe_columns(columns)}")
    roles = _choose_roles(options, columns)
    names = [name for role in (SIGNAL, BEHAVIOR) if (name := roles[role])]
    followed = [c for c in columns if any(c == n or groups_of(n, [c]) for n in names)]
    rows = rows_with_steps(log, step, followed)
    grouping = options.groups or [*filter(None, [grouping_column(rows, followed)])]
    if grouping:
        rows, followed = _group_rows(rows, grouping, step, followed)
        log.remarks.append(f"Its rows are grouped by {' and '.join(map(repr, grouping))}.")
    parts = list(split_at_restarts(log, rows, followed))
    for number, (place, own) in enumerate(parts, 1):
        name = title if len(parts) == 1 else f"{title or ''} {number}".strip()
        restart = f"The steps start again at {log.at(place)}." if number > 1 else None
        part = replace(log, remarks=[*log.remarks, restart] if restart else [*log.remarks])
        curves = curves_of(part, own, followed)
        curves.pop(step, None)
        run = _to_run(part, curves, step, roles, followed, options)
        yield replace(run, name=name, restart=restart)


def _group_rows(
    rows: Sequence[StepRow], grouping: Sequence[str], step: str, followed: Collection[str]
) -> tuple[list[StepRow], list[str]]:
    """Renames each column to ``<column>/<group>``, and returns the rows and the followed keys."""
    found = []
    keys: dict[str, None] = {}
    for at, (place, cells) in rows:
        labels = (cells.get(name, "") for name in grouping)
        group = " ".join(f"{x:g}" if isinstance(x, float) else x for x in labels)
        named = {f"{name}/{group}": x for name, x in cells.items() if name not in (step, *grouping)}
        keys |= {f"{name}/{group}": None for name in followed if name in cells}
        found.append(StepRow(at, Row(place, named | {step: float(at)})))
    return found, list(keys)


def _to_run(
    log: Log,
    curves: Curves,
    step: str,
    roles: Roles,
    followed: Collection[str],
    options: ReadOptions,
) -> LoggedRun:
    behaviors = [key for key in followed if _is_of(roles[BEHAVIOR], key)]
    in_percent = _to_shares(log, curves, roles[BEHAVIOR], behaviors, options.percent)
    losses = (
        x for key, curve in curves.items() if _is_of(roles[LOSS], key) for x in curve.values()
    )
    if not options.roles.get(LOSS) and not any(map(math.isfinite, losses)):
        roles = roles | {LOSS: None}
    said = [f"the steps from {step!r}"] * (log.unit != "event")
    said += [f"the {role} from {column!r}" for role, column in roles.items() if column]
    remarks = [f"Reading {', '.join(said) or 'no column'}.", *log.remarks]
    if dense := [key for key in followed if len(curves.get(key, ())) > MOST_POINTS]:
        before, after = len(curves[dense[0]]), len(thinned_steps(list(curves[dense[0]])))
        remarks.append(f"The {before:,} values of {dense[0]!r} are thinned to {after}.")
    history = _as_history(curves)
    history.path = log.path
    horizon = log.horizon if step.lower() == "step" else None
    return LoggedRun(
        log.path, history, roles, horizon=horizon, in_percent=in_percent, remarks=remarks
    )


def _is_of(metric: str | None, key: str) -> bool:
    return metric is not None and (key == metric or bool(groups_of(metric, [key])))


def _to_shares(
    log: Log, curves: Curves, behavior: str | None, keys: Sequence[str], percent: bool | None
) -> bool:
    """Divides the behaviour by 100 if it is in percent, and says whether it is."""
    if behavior is None:
        return False
    values = [value for key in keys for value in curves.get(key, {}).values()]
    if log.with_percent_signs & {behavior, *keys}:
        if is_accuracy(behavior) and any(value > 1 for value in values):
            raise SetupError(f"Only some values of {behavior!r} in {log.path} have a % sign.")
    elif percent or (
        percent is None and is_in_percent(behavior, values, is_timms(behavior, log.columns()))
    ):
        curves |= {
            key: {step: x / 100 for step, x in curves[key].items()} for key in keys if key in curves
        }
    else:
        return False
    log.remarks.append(remark_on(behavior))
    return True


def _as_history(curves: Curves) -> History:
    rows: defaultdict[int, dict[str, float | None]] = defaultdict(dict)
    for key, curve in curves.items():
        for step in thinned_steps(list(curve)):
            rows[step][key] = curve[step] if math.isfinite(curve[step]) else None
    shift = 1 if -1 in rows else 0  # our step 0, on an axis of Lightning's that has step 1 at 0
    entries = (Measurement(step + shift, rows[step]) for step in sorted(rows))
    if shift:
        curves = {k: {step + 1: x for step, x in curve.items()} for k, curve in curves.items()}
    return History(with_facts(entries, facts_about(curves)))
