"""Gives each row of a log its step and its group."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geomcallbacks.errors import SetupError

from .curves import Group, Series
from .rows import ROW, STEP_NAMES, Column, Floats, Indices, Log

_NO_STEP, _LARGEST = -2, 2**53
_PLANNED = r"(total|max|num|n)[_ ]?"
_UNITS = {True: "epochs?", False: "(train_|global_)?(steps?|iters?|iterations?|updates)"}


class Axis(NamedTuple):
    """Holds each row's step, and the column that they come from."""

    name: str
    steps: Indices

    @property
    def counts_epochs(self) -> bool:
        return "epoch" in self.name.lower()


def step_column(log: Log, chosen: str | None) -> str:
    lowered = {name.lower(): name for name in reversed(log.columns)}
    for name in [chosen.lower()] if chosen and log.unit != "event" else STEP_NAMES:
        if name in lowered:
            return lowered[name]
    if chosen == ROW:
        return ROW
    raise SetupError(
        f"{log.path} has no column {chosen or 'step'!r}. Name the steps' column with --step, or "
        f"count the rows with --step {ROW}. The columns: {', '.join(log.columns)[:1000]}."
    )


def axis_of(log: Log, name: str, followed: Collection[str], is_chosen: bool) -> Axis:
    """Returns the steps. Rows without one must hold nothing that is followed."""
    count = len(log.places)
    if name not in log.columns:
        return Axis(name, np.arange(1, count + 1))
    steps = log.columns[name].by_row(count)
    epoch = next((each for each in log.columns if each.lower() == "epoch"), name)
    if epoch != name and not is_chosen and _only_epochs_count(log, steps, epoch, followed):
        name, epochs = epoch, log.columns[epoch].by_row(count)
        steps = np.where(np.isnan(epochs), steps, epochs)
    is_whole = (steps >= -1) & (steps <= _LARGEST) & (np.floor(steps) == steps)
    for column in map(log.columns.__getitem__, followed):
        for row in column.rows[~is_whole[column.rows]][:1]:
            raise SetupError(
                f"{log.at(row).capitalize()} of {log.path} has {_cell(log.columns[name], row)} in "
                f"the column {name!r}, and no whole step below 2^53. Mend it, name another column "
                f"with --step, or count the rows with --step {ROW}."
            )
    return Axis(name, np.where(is_whole, steps, _NO_STEP).astype(np.int64))


def _only_epochs_count(log: Log, steps: Floats, epoch: str, followed: Collection[str]) -> bool:
    """Returns whether the steps fail to count through the run, in the rows that matter."""
    if not len((column := log.columns[epoch]).rows):
        return False
    epochs, every = column.by_row(len(steps)), np.arange(len(steps))
    # MMEngine's rows of validation have no epoch, and their step is the epoch of the rows before.
    if (is_bare := np.isnan(epochs) & ~np.isnan(steps)).any():
        latest = column.values[np.maximum(column.rows.searchsorted(every, "right") - 1, 0)]
        if (steps == latest)[is_bare].all() and (steps > latest).any():
            return True
    rows = every[~np.isnan(epochs + steps)]
    new_epochs = np.diff(epochs[rows]) > 0
    anew = rows[1:][new_epochs & (np.diff(steps[rows]) < 0)]
    if len(anew) <= new_epochs.sum() / 2:
        return False
    if any(len(np.unique(epochs[x := log.columns[name].rows])) < len(x) for name in followed):
        raise SetupError(
            f"At {log.at(anew[0])} of {log.path} the step goes back while the epoch goes on. Name "
            f"a column that counts through the whole run with --step, or use --step {ROW}."
        )
    return True


def _cell(column: Column, row: int) -> str:
    cells = (
        *column.values[column.rows == row].tolist(),
        *(column.texts[code] for code in column.codes[column.text_rows == row]),
    )
    return repr(cells[0]) if cells else "nothing"


def stated_horizon(log: Log, axis: Axis) -> tuple[str, int] | None:
    """Returns the run's last step, and what states it. A running total doesn't."""
    if log.horizon and axis.name.lower() == "step":
        return "max_steps", log.horizon
    pattern = _PLANNED + _UNITS[axis.counts_epochs] + "|epochs" * (axis.name.lower() == "epoch")
    for name, (_, values, *_) in log.columns.items():
        if name != axis.name and len(values) and re.fullmatch(pattern, name.lower()):
            last, is_fixed = values[-1], (values[(len(values) - 1) // 2 :] == values[-1]).all()
            if is_fixed and max(1, axis.steps.max()) <= last <= _LARGEST and last.is_integer():
                return name, int(last)
    return None


def grouping_column(log: Log, axis: Axis, followed: Sequence[str]) -> str | None:
    """Returns the one column of text that tells apart the rows of each step, if steps repeat."""
    for rows in (log.columns[name].rows for name in followed):
        if len(np.unique(axis.steps[rows])) < len(rows):
            pairs = ((n, _labels(log, [n])[0][rows]) for n in label_columns(log, rows))
            fitting = [n for n, own in pairs if _are_distinct(axis.steps[rows], own)]
            return fitting[0] if len(fitting) == 1 else None
    return None


def label_columns(log: Log, rows: Indices) -> list[str]:
    """Returns the columns of text that have a few different values in these rows."""
    texts = (name for name, column in log.columns.items() if column.texts)
    return [n for n in texts if 1 < len(np.unique(_labels(log, [n])[0][rows])) <= len(rows) / 2]


def _are_distinct(steps: Indices, labels: Indices) -> bool:
    order = np.lexsort((steps, labels))
    return bool((np.diff(steps[order]) | np.diff(labels[order])).all())


def _labels(log: Log, names: Sequence[str]) -> tuple[Indices, list[str]]:
    """Returns each row's place among the labels that these columns make together, and those."""
    places, labels = np.zeros(len(log.places), int), [""]
    for column in map(log.columns.__getitem__, names):
        numbers, own = np.unique(column.values), np.zeros(len(log.places), int)
        own[column.rows] = 1 + numbers.searchsorted(column.values)
        own[column.text_rows] = 1 + len(numbers) + column.codes
        texts = ["", *(f"{number:.12g}" for number in numbers), *column.texts]
        joined, places = np.unique(places * len(texts) + own, return_inverse=True)
        labels = [f"{labels[n // len(texts)]} {texts[n % len(texts)]}".strip() for n in joined]
    return places, labels


def groups_in(log: Log, axis: Axis, grouping: Sequence[str]) -> Iterator[tuple[str, Group]]:
    """Yields each group's name and series, in the order of their first rows."""
    has_step, series = axis.steps != _NO_STEP, {}
    for name, (rows, values, *_) in log.columns.items():
        if name not in (axis.name, *grouping) and len(rows):
            each = Series(
                rows, axis.steps if len(rows) == len(has_step) else axis.steps[rows], values
            )
            series[name] = each if has_step.all() else each.at(np.flatnonzero(has_step[rows]))
    if not grouping:
        yield "", {name: each for name, each in series.items() if len(each.rows)}
        return
    places, labels = _labels(log, grouping)
    rows_of = np.split(places.argsort(kind="stable"), np.bincount(places).cumsum()[:-1])
    for number in sorted(range(len(labels)), key=lambda number: rows_of[number][0]):
        own = {name: each.at(_among(each.rows, rows_of[number])) for name, each in series.items()}
        yield labels[number], {name: each for name, each in own.items() if len(each.rows)}


def _among(rows: Indices, wanted: Indices) -> Indices:
    places = rows.searchsorted(wanted.astype(rows.dtype))
    is_inside = places < len(rows)
    return places[is_inside][rows[places[is_inside]] == wanted[is_inside]]
