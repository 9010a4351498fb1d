"""From rows in the order of writing to one value a step: restarts, resumes and repeats."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from geomcallbacks.errors import SetupError

from .rows import Log, Row

Curves = dict[str, dict[int, float]]
"""By column and step."""

_FEW_REPEATS = 0.1  # of the steps
_SAME_AXIS = 2  # another column's last step may be so many times this one's


class Stepped(NamedTuple):
    step: int
    row: Row


def stepped(log: Log, column: str, followed: Collection[str]) -> list[Stepped]:
    """The rows that have a step. Others, such as comments, must hold nothing that is followed."""
    found = []
    for row in log.rows:
        step = row.cells.get(column)
        if isinstance(step, float) and step >= -1 and step.is_integer():
            found.append(Stepped(int(step), row))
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


def grouping_column(rows: Sequence[Stepped], followed: Collection[str]) -> str | None:
    """The one column of text that tells apart the rows of each step, if steps repeat."""
    for name in followed:
        own = [each for each in rows if name in each.row.cells]
        if len({each.step for each in own}) == len(own):
            continue
        fitting = [c for c in _labelling(own) if _tells_apart(own, c)]
        return fitting[0] if len(fitting) == 1 else None
    return None


def _labelling(rows: Sequence[Stepped]) -> list[str]:
    texts = (name for name, cell in rows[0].row.cells.items() if isinstance(cell, str))
    return [n for n in texts if 1 < len({e.row.cells.get(n) for e in rows}) <= len(rows) / 2]


def _tells_apart(rows: Sequence[Stepped], column: str) -> bool:
    return len({(each.step, each.row.cells.get(column)) for each in rows}) == len(rows)


def attempts(
    log: Log, rows: Sequence[Stepped], followed: Collection[str]
) -> Iterator[tuple[int, list[Stepped]]]:
    """Each with its first place. A followed column that goes back to its start begins another."""
    first: dict[str, int] = {}
    last: dict[str, Stepped] = {}
    current: list[Stepped] = []
    for each in rows:
        for name in (name for name in followed if name in each.row.cells):
            if name in last and each.step < last[name].step:
                _require_one_axis(log, last[name], each)
                if each.step <= first[name]:
                    # Other columns may have started again some rows before this one.
                    cut = _latest_drop(current, last[name])
                    yield current[0].row.place, current[:cut]
                    first, last, current = {}, {}, current[cut:]
            first.setdefault(name, each.step)
            last[name] = each
        current.append(each)
    yield current[0].row.place if current else 0, current


def _latest_drop(rows: Sequence[Stepped], after: Stepped) -> int:
    index = len(rows)
    while rows[index - 1] is not after and rows[index - 1].step < after.step:
        index -= 1
    return index


def _require_one_axis(log: Log, before: Stepped, now: Stepped) -> None:
    earlier, later = (each.row.cells.get("epoch") for each in (before, now))
    if isinstance(earlier, float) and isinstance(later, float) and later > earlier:
        raise SetupError(
            f"At {log.at(now.row.place)} of {log.path} the step goes back while the epoch goes on. "
            "Name a column that counts through the whole run with --step."
        )


def curves_of(log: Log, rows: Sequence[Stepped], followed: Collection[str]) -> Curves:
    """A step that goes back is a resume, and drops what had been logged from there on."""
    curves: Curves = defaultdict(dict)
    repeats: Counter[tuple[str, int]] = Counter()
    resumes: list[str] = []
    telling = {name for name in log.columns() if "loss" in name} | {*followed}
    for step, (place, cells) in rows:
        for name in telling.intersection(cells):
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
    _judge_repeats(log, repeats, curves, rows)
    _judge_resumes(log, resumes, rows, followed)
    return {name: curve for name, curve in curves.items() if curve}


def _drop_from(step: int, latest: int, curves: Curves) -> None:
    """TensorBoard's tags may count different things, such as epochs and batches."""
    for curve in curves.values():
        if next(reversed(curve), 0) <= _SAME_AXIS * (latest + 1):
            _cut(curve, step)


def _cut(curve: dict[int, float], step: int) -> None:
    while curve and next(reversed(curve)) >= step:
        curve.popitem()


def _judge_repeats(
    log: Log, repeats: Counter[tuple[str, int]], curves: Curves, rows: Sequence[Stepped]
) -> None:
    for name, pairs in itertools.groupby(sorted(repeats), key=lambda pair: pair[0]):
        steps = [step for _, step in pairs]
        shown = ", ".join(map(str, steps[:5])) + ", ..." * (len(steps) > 5)
        if len(steps) <= max(1, _FEW_REPEATS * len(curves[name])):
            log.remarks.append(f"{name!r} has several values at step {shown}. The last counts.")
            continue
        labels = _labelling([each for each in rows if name in each.row.cells])
        raise SetupError(
            f"{log.path} has several values of {name!r} at the steps {shown}. Name the columns "
            f"that tell them apart, as in --group-by {' '.join(labels) or 'COLUMN'}, or a "
            "finer one with --step."
        )


def _judge_resumes(
    log: Log, resumes: Sequence[str], rows: Sequence[Stepped], followed: Collection[str]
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
