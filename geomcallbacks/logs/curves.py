"""Turns rows into one value a step, across restarts, resumes and repeats, and thins them."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from geomcallbacks.detection.logged_losses import Points
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Measurement

from .rows import Floats, Indices, Log

_FEW_REPEATS = 0.1  # of the steps
_SAME_AXIS = 2  # another column's last step may be so many times this one's

# The detector's rules count readings, so they would take three noisy steps for an acquisition.
MOST_POINTS = 1000
_GROWTH, _WIDEST = 0.1, 0.005  # a gap, as a share of its step, and at most of the last step


class Series(NamedTuple):
    """Holds one group's values of a column, as they were written."""

    rows: Indices
    steps: Indices
    values: Floats

    def at(self, places: Indices | slice) -> "Series":
        return Series(self.rows[places], self.steps[places], self.values[places])

    def falls(self) -> Indices:
        """Returns the places at which the step goes back."""
        return np.flatnonzero(self.steps[1:] < self.steps[:-1]) + 1

    def repeats(self) -> bool:
        return bool((np.diff(np.sort(self.steps)) == 0).any())


Group = Mapping[str, Series]


class RepeatsError(SetupError):
    """Signals that a followed column has several values at many steps."""


class _Fall(NamedTuple):
    name: str
    row: int
    step: int
    earlier_row: int
    earlier_step: int


def runs_in(
    log: Log, group: Group, followed: Collection[str]
) -> Iterator[tuple[int, dict[str, Points], list[str]]]:
    """Yields the first row, the curves and the remarks of each run in one group's rows."""
    watched = [name for name in group if name in followed or "loss" in name]
    if _is_unsorted(group, [name for name in group if name in followed] or watched, watched):
        ordered = {n: each.at(each.steps.argsort(kind="stable")) for n, each in group.items()}
        curves = {name: _last_values(each) for name, each in ordered.items()}
        yield 0, curves, ["Its rows aren't in order, and are sorted by step."]
        return
    for start, end in itertools.pairwise([0, *_restarts(group, followed), len(log.places)]):
        own = {
            n: each.at(slice(*each.rows.searchsorted([start, end]))) for n, each in group.items()
        }
        resumes = _resumes(own, watched, followed)
        kept = {name: _surviving(each, resumes) for name, each in own.items() if len(each.rows)}
        remarks = [text for n in kept if n in followed for text in _on_repeats(log, n, kept[n])]
        curves = {name: _last_values(each) for name, each in kept.items() if len(each.rows)}
        yield start, curves, remarks + _on_resumes(log, resumes)


def _is_unsorted(group: Group, main: Collection[str], watched: Collection[str]) -> bool:
    """A resume repeats steps, unless it is the only one, and never goes back beyond the start."""
    falls = [(each, each.falls()) for each in map(group.__getitem__, main)]
    is_odd = any(len(at) > 1 or (each.steps[at] < each.steps[0]).any() for each, at in falls)
    return is_odd and not any(group[name].repeats() for name in watched)


def _falls(group: Group, names: Collection[str]) -> list[_Fall]:
    found = []
    for name in filter(names.__contains__, group):
        (rows, steps, _), at = group[name], group[name].falls()
        columns = (each.tolist() for each in (rows[at], steps[at], rows[at - 1], steps[at - 1]))
        found += [_Fall(name, *each) for each in zip(*columns, strict=True)]
    return sorted(found, key=lambda fall: fall.row)


def _restarts(group: Group, followed: Collection[str]) -> Iterator[int]:
    """Yields the rows at which a followed column has gone back to its first step."""
    start = 0
    for fall in _falls(group, followed):
        rows, steps, _ = group[fall.name]
        if fall.earlier_row >= start and fall.step <= steps[rows.searchsorted(start)]:
            # Other columns may have started again some rows before this one.
            span = [fall.earlier_row, fall.row]
            between = (each.at(slice(*each.rows.searchsorted(span))) for each in group.values())
            late = (x.rows[x.steps >= fall.earlier_step].max(initial=0) for x in between)
            yield (start := int(max(late)) + 1)


def _resumes(group: Group, watched: Collection[str], followed: Collection[str]) -> list[_Fall]:
    """Returns where the step goes back, but not where a further column only follows suit."""
    found: list[_Fall] = []
    for fall in _falls(group, set(watched)):
        is_known = found and found[-1].row > fall.earlier_row and found[-1].step <= fall.step
        if not is_known and (fall.name in followed or fall.step > group[fall.name].steps[0]):
            found.append(fall)
    return found


def _surviving(series: Series, resumes: list[_Fall]) -> Series:
    """Drops the values that a later row, or a resume, has gone back beyond."""
    if not (resumes or len(series.falls())):
        return series
    limits = np.append(series.steps[1:] + 1, np.iinfo(np.int64).max)
    for resume in resumes:
        before = series.rows.searchsorted(resume.row) - 1
        # TensorBoard's tags may count different things, such as epochs and batches.
        if before >= 0 and series.steps[before] <= _SAME_AXIS * (resume.earlier_step + 1):
            limits[before] = min(limits[before], resume.step)
    return series.at(np.flatnonzero(series.steps < np.minimum.accumulate(limits[::-1])[::-1]))


def _last_values(series: Series) -> Points:
    is_last = np.append(series.steps[1:] != series.steps[:-1], True)
    _, steps, values = series if is_last.all() else series.at(np.flatnonzero(is_last))
    return Points(steps, values)


def _on_repeats(log: Log, name: str, series: Series) -> list[str]:
    _, steps, values = series
    differs = (steps[1:] == steps[:-1]) & (values[1:] != values[:-1]) & ~np.isnan(values[1:])
    if not len(repeated := np.unique(steps[1:][differs])):
        return []
    shown = ", ".join(map(str, repeated[:5])) + ", ..." * (len(repeated) > 5)
    if len(repeated) > max(1, _FEW_REPEATS * len(np.unique(steps))):
        raise RepeatsError(f"{log.path} has several values of {name!r} at the steps {shown}.")
    return [f"{name!r} has several values at step {shown}. The last counts."]


def _on_resumes(log: Log, resumes: list[_Fall]) -> list[str]:
    first = "; ".join(f"from {x.earlier_step} to {x.step} at {log.at(x.row)}" for x in resumes[:3])
    more = f", and {len(resumes) - 3} more times" * (len(resumes) > 3)
    left_out = "What had been logged beyond that is left out."
    return [f"The step goes back {first}{more}, as after a resume. {left_out}"] * bool(resumes)


def thinned(steps: Indices) -> Indices:
    """Returns the places of under 300 of many rising steps: dense early, then even, and the last.

    Examples:
        >>> kept = thinned(np.arange(200_000)).tolist()
        >>> len(kept), kept[:3], kept[-2:]
        (276, [0, 1, 2], [199000, 199999])
    """
    if len(steps) <= MOST_POINTS:
        return np.arange(len(steps))
    kept, widest = [0], max(1, round(_WIDEST * steps[-1]))
    while kept[-1] < len(steps) - 1:
        step = int(steps[kept[-1]])
        due = math.ceil(min(step * (1 + _GROWTH), (step // widest + 1) * widest))
        kept.append(min(len(steps) - 1, max(kept[-1] + 1, int(steps.searchsorted(due)))))
    return np.array(kept)


def thinned_history(history: History) -> tuple[History, list[str]]:
    """Returns the history with its dense curves thinned, and their keys."""
    steps = {key: np.array([x.step for x in history.measurements(key)]) for key in history.keys()}  # noqa: SIM118
    kept = {
        key: {*own[thinned(own)].tolist()} for key, own in steps.items() if len(own) > MOST_POINTS
    }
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
