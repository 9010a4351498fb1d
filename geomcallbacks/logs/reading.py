"""A log as the detector's input: its runs, their columns and units, and what was made of them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from geomcallbacks.detection.percent import is_accuracy, is_in_percent, remark_on
from geomcallbacks.detection.settings import BEHAVIOR, LLC, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Measurement, topics
from geomcallbacks.history.metrics import groups_of

from . import timeline
from .columns import guess, is_timms, listed
from .finding import find_logs, is_history, read_log
from .rows import STEP_NAMES, Log, Row
from .tables import no_step_column
from .thinning import MOST_POINTS, thinned_steps
from .timeline import Curves, Stepped

Roles = dict[str, str | None]

_ROLES = (SIGNAL, BEHAVIOR, LOSS)
_WANDB_COLUMN = re.compile(r"(?P<run>.+) - (?P<metric>.+)", re.DOTALL)
_WANDB_BAND = ("__MIN", "__MAX")


@dataclass(frozen=True)
class Choices:
    """What the user has said of a log. The rest is worked out."""

    roles: Mapping[str, str | None] = field(default_factory=dict)
    step: str | None = None
    run: str | None = None
    groups: Sequence[str] = ()
    percent: bool | None = None


@dataclass(frozen=True)
class Reading:
    """One run.

    Attributes:
        name: Among the runs of its file, if there are several.
        roles: The metric of each. In a history, ``None`` is as it was in the live run.
        in_percent: Whether the behaviour was divided by 100.
        remarks: Sentences on how it was read.
    """

    path: str
    history: History
    roles: Roles
    name: str | None = None
    horizon: int | None = None
    in_percent: bool = False
    remarks: Sequence[str] = ()

    @property
    def title(self) -> str:
        return f"{self.path} ({self.name})" if self.name else self.path

    @property
    def has_roles(self) -> bool:
        is_followed = self.history.info(topics.DETECTOR) or groups_of(LLC, self.history.keys())
        return bool(self.roles[SIGNAL] or self.roles[BEHAVIOR] or is_followed)


def read_run(path: str, choices: Choices) -> Reading:
    """The one run that a file or folder stands for."""
    has_own = is_history(path) or any(Path(path).glob("*tfevents*"))
    if len(paths := [path] if has_own else find_logs(path)) > 1:
        shown = "\n  ".join(paths[:20])
        raise SetupError(f"{path} holds {len(paths)} runs. Choose one:\n  {shown}")
    first, *others = runs = read_runs(paths[0], choices)
    if others:
        why = " ".join(remark for run in others for remark in run.remarks if "again" in remark)
        names = ", ".join(repr(run.name) for run in runs)
        raise SetupError(f"{path} holds several runs. {why} Choose one with --run: {names}.")
    return first


def read_runs(path: str, choices: Choices) -> list[Reading]:
    """Those of one of ``find_logs``'s paths: a file may hold several."""
    if is_history(path):
        history = History.load(path)
        is_planned = bool(history.info(topics.DETECTOR))
        roles = _roles(choices, () if is_planned else history.keys(), guesses=not is_planned)
        return [Reading(history.path or path, history, roles)]
    logs = _wandb_runs(read_log(path, choices.step))
    if choices.run in logs:
        logs = {choices.run: logs[choices.run]}
    found = [each for name, log in logs.items() for each in _attempts(name, log, choices)]
    if choices.run is None:
        return found
    if not (chosen := [each for each in found if each.name == choices.run]):
        names = ", ".join(repr(each.name) for each in found if each.name) or "it names none"
        raise SetupError(f"{path} has no run {choices.run!r}. Choose one with --run: {names}.")
    return chosen


def _wandb_runs(log: Log) -> dict[str | None, Log]:
    """An export of a chart names its columns ``<run> - <metric>``, and adds a band to each."""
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


def _roles(choices: Choices, columns: Sequence[str], guesses: bool = True) -> Roles:
    roles = {r: choices.roles.get(r) or (guess(r, columns) if guesses else None) for r in _ROLES}
    if not choices.roles.get(LOSS) and roles[BEHAVIOR] in (None, roles[LOSS]):
        roles[LOSS] = None
    return roles


def _step_column(log: Log, columns: Sequence[str], chosen: str | None) -> str:
    lowered = {name.lower(): name for name in reversed(columns)}
    for name in [chosen.lower()] if chosen and log.unit != "event" else STEP_NAMES:
        if name in lowered:
            return lowered[name]
    raise no_step_column(log.path, chosen, list(columns))


def _attempts(run: str | None, log: Log, choices: Choices) -> Iterator[Reading]:
    columns = log.columns()
    step = _step_column(log, columns, choices.step)
    columns.remove(step)
    if unknown := [name for name in choices.groups if name not in columns]:
        raise SetupError(f"{log.path} has no column {unknown[0]!r}. {listed(columns)}")
    roles = _roles(choices, columns)
    names = [name for role in (SIGNAL, BEHAVIOR) if (name := roles[role])]
    followed = [c for c in columns if any(c == n or groups_of(n, [c]) for n in names)]
    rows = timeline.stepped(log, step, followed)
    grouping = choices.groups or [*filter(None, [timeline.grouping_column(rows, followed)])]
    if grouping:
        rows, followed = _grouped(rows, grouping, step, followed)
        log.remarks.append(f"Its rows are grouped by {' and '.join(map(repr, grouping))}.")
    attempts = list(timeline.attempts(log, rows, followed))
    for number, (place, own) in enumerate(attempts, 1):
        name = run if len(attempts) == 1 else f"{run or ''} {number}".strip()
        part = replace(log, remarks=[*log.remarks])
        if number > 1:
            part.remarks.append(f"The steps start again at {log.at(place)}.")
        curves = timeline.curves_of(part, own, followed)
        curves.pop(step, None)
        yield _reading(name, part, curves, step, roles, followed, choices)


def _grouped(
    rows: Sequence[Stepped], grouping: Sequence[str], step: str, followed: Collection[str]
) -> tuple[list[Stepped], list[str]]:
    """With ``<column>/<group>`` for each column, as in our own keys."""
    found = []
    keys: dict[str, None] = {}
    for at, (place, cells) in rows:
        labels = (cells.get(name, "") for name in grouping)
        group = " ".join(f"{x:g}" if isinstance(x, float) else x for x in labels)
        named = {f"{name}/{group}": x for name, x in cells.items() if name not in (step, *grouping)}
        keys |= {f"{name}/{group}": None for name in followed if name in cells}
        found.append(Stepped(at, Row(place, named | {step: float(at)})))
    return found, list(keys)


def _reading(
    name: str | None,
    log: Log,
    curves: Curves,
    step: str,
    roles: Roles,
    followed: Collection[str],
    choices: Choices,
) -> Reading:
    behaviors = [key for key in followed if _is_of(roles[BEHAVIOR], key)]
    in_percent = _to_shares(log, curves, roles[BEHAVIOR], behaviors, choices.percent)
    losses = (
        x for key, curve in curves.items() if _is_of(roles[LOSS], key) for x in curve.values()
    )
    if not choices.roles.get(LOSS) and not any(map(math.isfinite, losses)):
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
    return Reading(log.path, history, roles, name, horizon, in_percent, remarks)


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
    return History(Measurement(step + shift, rows[step]) for step in sorted(rows))
