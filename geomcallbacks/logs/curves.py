"""Turns rows into one value a step, across restarts, resumes and repeats, and thins them."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Measurement

from .rows import Log, Row

Curves = dict[str, dict[int, float]]
"""By column and step."""

_FEW_REPEATS = 0.1  # of the steps
_SAME_AXIS = 2  # another column's last step may be so many times this one's

# The detector's rules count readings, so they would take three noisy steps for an acquisition.
MOST_POINTS = 1000
_GROWTH, _WIDEST = 0.1, 0.005  # a gap, as a share of its step, and at most of the last step


class StepRow(NamedTuple):
    step: int
    row: Row


def rows_with_steps(log: Log, column: str, followed: Collection[str]) -> list[StepRow]:
    """Returns the rows that have a step. The others must hold nothing that is followed."""
    found = []
    for row in log.rows:
        step = row.cells.get(column)
        if isinstance(step, float) and step >= -1 and step.is_integer():
            found.append(StepRow(int(step), row))
        elif any(name in row.cells for name in followed):
            has = "nothing" if step is None else repr(step)
            raise SetupError(
                f"{log.at(row.place).capitalize()} of {log.path} has {has} in the column "
                f"{column!r}, and no whole step. Mend it, or name another column with --step."
            )
    steps = [each.step for each in found]
    if steps and steps[0] > steps[-1] and steps == sorted(steps, reverse=True):
        log.remarks.append("Its rows run backwards.")
        return found[::-1]
    return found


def grouping_column(rows: Sequence[StepRow], followed: Collection[str]) -> str | None:
    """Returns the one column of text that tells apart the rows of each step, if steps repeat."""
    for name in followed:
        own = [each for each in rows if name in each.row.cells]
        if len({each.step for each in own}) == len(own):
            continue
        fitting = [c for c in _label_columns(own) if _tells_apart(own, c)]
        return fitting[0] if len(fitting) == 1 else None
    return None


def _label_columns(rows: Sequence[StepRow]) -> list[str]:
    texts = (name for name, cell in rows[0].row.cells.items() if isinstance(cell, str))
    return [n for n in texts if 1 < len({e.row.cells.get(n) for e in rows}) <= len(rows) / 2]


def _tells_apart(rows: Sequence[StepRow], column: str) -> bool:
    return len({(each.step, each.row.cells.get(column)) for each in rows}) == len(rows)


def split_at_restarts(
    log: Log, rows: Sequence[StepRow], followed: Collection[str]
) -> Iterator[tuple[int, list[StepRow]]]:
    """Yields the first place and the rows of each run in a log.

    A run begins where a followed column goes back to its first step.
    """
    first: dict[str, int] = {}
    last: dict[str, StepRow] = {}
    current: list[StepRow] = []
    for each in rows:
        for name in (name for name in followed if name in each.row.cells):
            if name in last and each.step < last[name].step:
                _require_one_axis(log, last[name], each)
                if each.step <= first[name]:
                    # Other columns may have started again some rows before this one.
                    cut = _restart_index(current, last[name])
                    yield current[0].row.place, current[:cut]
                    first, last, current = {}, {}, current[cut:]
            first.setdefault(name, each.step)
            last[name] = each
        current.append(each)
    yield current[0].row.place if current else 0, current


def _restart_index(rows: Sequence[StepRow], after: StepRow) -> int:
    index = len(rows)
    while rows[index - 1] is not after and rows[index - 1].step < after.step:
        index -= 1
    return index


def _require_one_axis(log: Log, before: StepRow, now: StepRow) -> None:
    earlier, later = (each.row.cells.get("epoch") for each in (before, now))
    if isinstance(earlier, float) and isinstance(later, float) and later > earlier:
        raise SetupError(
            f"At {log.at(now.row.place)} of {log.path} the step goes back while the epoch goes on. "
            "Name a column that counts through the whole run with --step."
        )


def curves_of(log: Log, rows: Sequence[StepRow], followed: Collection[str]) -> Curves:
    """Returns each column's values by step.

    A step that goes back is a resume, and drops what had been logged from there on.
    """
    curves: Curves = defaultdict(dict)
    repeats: Counter[tuple[str, int]] = Counter()
    resumes: list[str] = []
    watched = {name for name in log.columns() if "loss" in name} | {*followed}
    for step, (place, cells) in rows:
        for name in watched.intersection(cells):
            curve = curves[name]
            latest = next(reversed(curve), step)
            if step < latest and (name in followed or step > next(iter(curve))):
                resumes.append(f"from {latest} to {step} at {log.at(place)}")
                _drop_from(step, latest, curves)
        for name, value in cells.items():
            if not isinstance(value, str):
                curve = curves[name]
                if name in followed and curve.get(step, value) != value and not math.isnan(value):
                    repeats[name, step] += 1
                _cut(curve, step)
                curve[step] = value
            elif name in followed:
                raise SetupError(
                    f"{log.at(place).capitalize()} of {log.path} has {value!r} for {name!r}, "
                    "not a number."
                )
    _check_repeats(log, repeats, curves, rows)
    _check_resumes(log, resumes, rows, followed)
    return {name: curve for name, curve in curves.items() if curve}


def _drop_from(step: int, latest: int, curves: Curves) -> None:
    """Drops the values from ``step`` on, except in curves that count something else.

    TensorBoard's tags may count different things, such as epochs and batches.
    """
    for curve in curves.values():
        if next(reversed(curve), 0) <= _SAME_AXIS * (latest + 1):
            _cut(curve, step)


def _cut(curve: dict[int, float], step: int) -> None:
    while curve and next(reversed(curve)) >= step:
        curve.popitem()


def _check_repeats(
    log: Log, repeats: Counter[tuple[str, int]], curves: Curves, rows: Sequence[StepRow]
) -> None:
    for name, pairs in itertools.groupby(sorted(repeats), key=lambda pair: pair[0]):
        steps = [step for _, step in pairs]
        shown = ", ".join(map(str, steps[:5])) + ", ..." * (len(steps) > 5)
        if len(steps) <= max(1, _FEW_REPEATS * len(curves[name])):
            log.remarks.append(f"{name!r} has several values at step {shown}. The last counts.")
            continue
        labels = _label_columns([each for each in rows if name in each.row.cells])
        raise SetupError(
            f"{log.path} has several values of {name!r} at the steps {shown}. Name the columns "
            f"that tell them apart, as in --group-by {' '.join(labels) or 'COLUMN'}, or a "
            "finer one with --step."
        )


def _check_resumes(
    log: Log, resumes: Sequence[str], rows: Sequence[StepRow], followed: Collection[str]
) -> None:
    if not resumes:
        return
    records = [(name, each.step) for each in rows for name in followed if name in each.row.cells]
    if len(resumes) > 1 and len(set(records)) == len(records):  # a resume would repeat some
        raise SetupError(
            f"The rows of {log.path} aren't in order: the step goes back {resumes[0]}, and again "
            "later. Sort them by step."
        )
    more = f", and {len(resumes) - 3} more times" * (len(resumes) > 3)
    log.remarks.append(
        f"The step goes back {'; '.join(resumes[:3])}{more}, as after a resume. What had been "
        "logged beyond that is left out."
    )


def thinned_steps(steps: Sequence[int]) -> Sequence[int]:
    """Keeps under 300 of many rising steps: dense early, then evenly spaced, and the last.

    Examples:
        >>> kept = thinned_steps(range(200_000))
        >>> len(kept), kept[:3], kept[-2:]
        (276, [0, 1, 2], [199000, 199999])
    """
    if len(steps) <= MOST_POINTS:
        return steps
    kept, due, widest = [], -math.inf, max(1, round(_WIDEST * steps[-1]))
    for step in steps[:-1]:
        if step >= due:
            kept.append(step)
            due = min(step * (1 + _GROWTH), (step // widest + 1) * widest)
    return [*kept, steps[-1]]


def thinned_history(history: History) -> tuple[History, list[str]]:
    """Returns the history with its dense curves thinned, and their keys."""
    steps = {key: [each.step for each in history.measurements(key)] for key in history.keys()}  # noqa: SIM118
    kept = {key: set(thinned_steps(own)) for key, own in steps.items() if len(own) > MOST_POINTS}
    if not kept:
        return history, []
    found = History(run=history.run)
    found.path = history.path
    for entry in history.entries:
        if not isinstance(entry, Measurement):
            found.add(entry)
        elif values := {
            k: v for k, v in entry.values.items() if entry.step in kept.get(k, [entry.step])
        }:
            found.add(dataclasses.replace(entry, values=values))
    return found, list(kept)
