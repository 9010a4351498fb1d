"""Reads a log's runs as histories, and notes which columns and units were chosen."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from geomcallbacks.detection.logged_losses import Points, facts_about, with_facts
from geomcallbacks.detection.percent import is_accuracy, is_in_percent, remark_on
from geomcallbacks.detection.settings import BEHAVIOR, LLC, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Measurement, topics
from geomcallbacks.history.metrics import groups_of

from .axes import axis_of, grouping_column, groups_in, label_columns, stated_horizon, step_column
from .columns import describe_columns, guess_column, is_timms, logged_with_the_rate
from .curves import MOST_POINTS, RepeatsError, runs_in, thinned
from .finding import find_logs, is_history
from .formats import read_log
from .rows import ROW, STEP_NAMES, Column, Log

Curves = dict[str, Points]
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
        stated_horizon: What states the last step, and that step.
        in_percent: Whether the behaviour was divided by 100.
        remarks: Sentences on how it was read.
        restart: The one of them that says where it begins, if it follows another run in its file.
    """

    path: str
    history: History
    roles: Roles
    name: str | None = None
    stated_horizon: tuple[str, int] | None = None
    in_percent: bool = False
    remarks: Sequence[str] = ()
    restart: str | None = None

    @property
    def horizon(self) -> int | None:
        return self.stated_horizon[1] if self.stated_horizon else None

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
    shared, by_run = {}, defaultdict[str, dict[str, Column]](dict)
    for name, column in log.columns.items():
        if not (match := _WANDB_COLUMN.fullmatch(name)):
            shared[name] = column
        elif not (name.endswith(_WANDB_BAND) or match["metric"].lower() in STEP_NAMES):
            by_run[match["run"]][match["metric"]] = column
    return {run: replace(log, columns=shared | own) for run, own in by_run.items()} or {None: log}


def _with_training_named(log: Log) -> Log:
    """Gives the rows whose ``mode`` is ``train``, as in MMCV's logs, columns of their own."""
    if (mode := log.columns.get("mode")) is None or "train" not in mode.texts:
        return log
    is_training = np.zeros(len(log.places), bool)
    is_training[mode.text_rows] = mode.codes == mode.texts.index("train")
    columns: dict[str, Column] = {}
    for name, column in log.columns.items():
        parts = {f"train/{name}": column.only(is_training), name: column.only(~is_training)}
        is_split = all(len(each.rows) for each in parts.values()) and name not in STEP_NAMES
        columns |= parts if is_split else {name: column}
    return replace(log, columns=columns)


def _choose_roles(
    options: ReadOptions, columns: Sequence[str], of_training: Collection[str] = ()
) -> Roles:
    roles = {r: options.roles.get(r) or guess_column(r, columns, of_training) for r in _ROLES}
    if not options.roles.get(LOSS) and roles[BEHAVIOR] in (None, roles[LOSS]):
        roles[LOSS] = None
    return roles


def _runs_in(title: str | None, log: Log, options: ReadOptions) -> Iterator[LoggedRun]:
    log = log if options.groups else _with_training_named(log)
    step = step_column(log, options.step)
    columns = [name for name in log.columns if name != step]
    if unknown := [name for name in options.groups if name not in columns]:
        raise SetupError(f"{log.path} has no column {unknown[0]!r}. {describe_columns(columns)}")
    roles = _choose_roles(options, columns, logged_with_the_rate(log))
    followed = [c for c in columns if _is_of(roles[SIGNAL], c) or _is_of(roles[BEHAVIOR], c)]
    _require_numbers(log, followed)
    axis = axis_of(log, step, followed, is_chosen=bool(options.step))
    grouping = options.groups or [*filter(None, [grouping_column(log, axis, followed)])]
    said = [f"Its rows are grouped by {' and '.join(map(repr, grouping))}."] * bool(grouping)
    runs: defaultdict[int, tuple[Curves, dict[str, None]]] = defaultdict(lambda: ({}, {}))
    restarts: dict[int, str] = {}
    try:
        for label, group in groups_in(log, axis, grouping):
            for number, (row, own, remarks) in enumerate(runs_in(log, group, {*followed}), 1):
                runs[number][0].update(
                    {f"{n}/{label}" if grouping else n: x for n, x in own.items()}
                )
                runs[number][1].update(dict.fromkeys(remarks))
                if number > 1:
                    restarts.setdefault(number, f"The steps start again at {log.at(row)}.")
    except RepeatsError as error:
        labels = " ".join(label_columns(log, log.columns[followed[0]].rows)) or "COLUMN"
        raise SetupError(
            f"{error} Name the columns that tell them apart, as in --group-by {labels}, or a finer "
            f"one with --step, such as --step {ROW}."
        ) from None
    stated = stated_horizon(log, axis)
    for number, (curves, own_remarks) in runs.items():
        name = title if len(runs) == 1 else f"{title or ''} {number}".strip()
        remarks = [*log.remarks, *said, *filter(None, [restarts.get(number)]), *own_remarks]
        run = _to_run(replace(log, remarks=remarks), curves, axis.name, roles, options)
        yield replace(run, name=name, restart=restarts.get(number), stated_horizon=stated)


def _require_numbers(log: Log, followed: Collection[str]) -> None:
    for name in followed:
        if (column := log.columns[name]).texts and len(column.text_rows):
            raise SetupError(
                f"{log.at(column.text_rows[0]).capitalize()} of {log.path} has "
                f"{column.texts[column.codes[0]]!r} for {name!r}, not a number."
            )


def _to_run(log: Log, curves: Curves, step: str, roles: Roles, options: ReadOptions) -> LoggedRun:
    behaviors = [key for key in curves if _is_of(roles[BEHAVIOR], key)]
    in_percent = _to_shares(log, curves, roles[BEHAVIOR], behaviors, options.percent)
    losses = (curve.values for key, curve in curves.items() if _is_of(roles[LOSS], key))
    if not options.roles.get(LOSS) and not any(np.isfinite(each).any() for each in losses):
        roles = roles | {LOSS: None}
    said = [f"the steps from {step!r}"] * (log.unit != "event")
    said += [f"the {role} from {column!r}" for role, column in roles.items() if column]
    remarks = [f"Reading {', '.join(said) or 'no column'}.", *log.remarks]
    followed = [*(key for key in curves if _is_of(roles[SIGNAL], key)), *behaviors]
    if dense := [key for key in followed if len(curves[key].steps) > MOST_POINTS]:
        before, after = len(steps := curves[dense[0]].steps), len(thinned(steps))
        remarks.append(f"The {before:,} values of {dense[0]!r} are thinned to {after}.")
    history = _as_history(curves)
    history.path = log.path
    return LoggedRun(log.path, history, roles, in_percent=in_percent, remarks=remarks)


def _is_of(metric: str | None, key: str) -> bool:
    return metric is not None and (key == metric or bool(groups_of(metric, [key])))


def _to_shares(
    log: Log, curves: Curves, behavior: str | None, keys: Sequence[str], percent: bool | None
) -> bool:
    """Divides the behaviour by 100 if it is in percent, and says whether it is."""
    if behavior is None:
        return False
    finite = (x[np.isfinite(x)] for x in (curves[key].values for key in keys))
    largest = max((each.max(initial=0) for each in finite), default=0)
    if any(x.has_percent_signs for name, x in log.columns.items() if _is_of(behavior, name)):
        if is_accuracy(behavior) and largest > 1:
            raise SetupError(f"Only some values of {behavior!r} in {log.path} have a % sign.")
    elif percent or (
        percent is None and is_in_percent(behavior, [largest], is_timms(behavior, log.columns))
    ):
        curves |= {key: Points(curves[key].steps, curves[key].values / 100) for key in keys}
    else:
        return False
    log.remarks.append(remark_on(behavior))
    return True


def _as_history(curves: Curves) -> History:
    # Our step 0, on an axis of Lightning's that has step 1 at 0.
    if any(steps[0] == -1 for steps, _ in curves.values()):
        curves = {key: Points(steps + 1, values) for key, (steps, values) in curves.items()}
    rows: defaultdict[int, dict[str, float | None]] = defaultdict(dict)
    for key, (steps, values) in curves.items():
        kept = thinned(steps)
        for step, value in zip(steps[kept].tolist(), values[kept].tolist(), strict=True):
            rows[step][key] = value if math.isfinite(value) else None
    entries = (Measurement(step, rows[step]) for step in sorted(rows))
    return History(with_facts(entries, facts_about(curves)))
