"""How the bundled forecaster is fitted."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from geomcallbacks.detection.forecast import network
from geomcallbacks.detection.forecast.fit import DECIMALS, Effort, ExampleTable, fit
from geomcallbacks.detection.forecast.model import Forecaster, Spread
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, PROBES, TRAINING_SCORES
from geomcallbacks.detection.stages import Floats

from .corpus import Series, series_in
from .folds import FOLDS
from .lessons import Lessons, table_of
from .parallel import in_parallel
from .synthetic import synthetic_run

SUITE = (LOSS, *PROBES)
SHIPPED = (*SUITE, *TRAINING_SCORES)
MEMBERS, WIDTH = 4, 64
EFFORT = Effort(steps=1500, rate=6e-3, pull=1.5, noise=0.3)
SYNTHETIC_RUNS, SYNTHETIC_SHARE = 1500, 0.3


def lessons_of(corpus: Sequence[Series]) -> Lessons:
    made_up = [each for seed in range(SYNTHETIC_RUNS) for each in series_in(synthetic_run(seed))]
    series = [*corpus, *made_up]
    return Lessons.of(series, in_parallel(table_of, series))


def untrained(
    table: ExampleTable, weights: Floats, sources: Sequence[str], members: int, width: int
) -> Forecaster:
    """Returns a forecaster with random weights, for the features of the rows that have a weight."""
    spreads = {}
    for source in (BEHAVIOR, *sources):
        rows = table.features[source]
        rows = rows[np.isfinite(rows).all(1) & (weights > 0)].astype(float)
        lowest, highest = np.quantile(rows, [0.001, 0.999], axis=0)
        rows = rows.clip(lowest, highest)
        numbers = rows.mean(0), rows.std(0) + 0.01, lowest, highest
        spreads[source] = Spread(*(each.round(DECIMALS) for each in numbers))
    inputs = 1 + sum(len(spread.mean) + 1 for spread in spreads.values())
    rng = np.random.default_rng(0)
    layers = {
        name: rng.normal(0, 0.5 / size**0.5, (members, size + 1, outputs))
        for name, (size, outputs) in network.shapes(inputs, width).items()
    }
    return Forecaster(spreads, layers)


def fitted(
    lessons: Lessons,
    without: Collection[str] = (),
    sources: Sequence[str] = SHIPPED,
    members: int = MEMBERS,
    synthetic_share: float = SYNTHETIC_SHARE,
) -> Forecaster:
    """Fits a forecaster to all families but those in ``without``."""
    weights = lessons.weights(without, synthetic_share)
    start = untrained(lessons.table, weights, sources, members, WIDTH)
    return fit(start, lessons.table, weights, EFFORT, anchored=False)


def cross_fitted(lessons: Lessons, folds: Mapping[str, int], **options: Any) -> list[Forecaster]:
    """Fits a forecaster for each fold, on all the others."""
    left_out = [[family for family in folds if folds[family] == fold] for fold in FOLDS]
    return in_parallel(lambda without: fitted(lessons, without, **options), left_out)
