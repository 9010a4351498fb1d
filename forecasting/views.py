"""One series as the different metrics that a user might follow, so that all are forecast well."""

from collections.abc import Callable, Iterator

from numpy.random import Generator

from geomcallbacks.detection.forecast.finished import FinishedTask
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, Criterion

from .corpus import Column, Series

_HIGHER, _LOWER = Criterion(), Criterion(mode="min")


def views_of(series: Series, rng: Generator) -> Iterator[tuple[FinishedTask, int]]:
    """Yields tasks made from a series, each with the number of its moments to learn from."""
    columns = series.columns
    score, loss = columns[BEHAVIOR], columns[LOSS]
    others = {role: each for role, each in columns.items() if role != LOSS}
    yield series.task(_HIGHER, columns), 14
    yield series.task(_HIGHER, columns, chance=0), 3
    yield series.task(_LOWER, others | {BEHAVIOR: loss}), 6
    unbounded = _mapped(score, lambda value: 100 * value + 200)
    yield series.task(_HIGHER, {BEHAVIOR: unbounded, LOSS: loss}), 3
    rarer = [
        series.task(_LOWER, {BEHAVIOR: _mapped(loss, lambda value: value - 1000)}),
        series.task(_LOWER, {BEHAVIOR: _mapped(score, lambda value: 1 - value), LOSS: loss}),
        series.task(_LOWER, {BEHAVIOR: _mapped(loss, lambda value: 2.718 ** min(value, 20))}),
    ]
    yield rarer[rng.integers(len(rarer))], 3
    if (whole := columns.get("sequence_accuracy", score)) != score:
        rest = {role: each for role, each in columns.items() if role != "sequence_accuracy"}
        yield series.task(_HIGHER, rest | {BEHAVIOR: whole}, series.sequence_chance), 4


def _mapped(column: Column, change: Callable[[float], float]) -> Column:
    return [None if value is None else change(value) for value in column]
