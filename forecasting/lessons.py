"""The corpus and the synthetic curves as one table of examples, and each example's weight."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from geomcallbacks.detection.forecast.examples import examples_of
from geomcallbacks.detection.forecast.features import SOURCES
from geomcallbacks.detection.forecast.fit import ExampleTable
from geomcallbacks.detection.stages import Floats

from . import synthetic
from .corpus import Series
from .views import views_of

_ENOUGH_RUNS = 25  # a family's weight grows with the root of its runs, up to this many


def table_of(series: Series) -> ExampleTable:
    rng = np.random.default_rng(zlib.crc32(f"{series.run}/{series.group}".encode()))
    views = views_of(series, rng)
    return ExampleTable.of(
        [e for task, moments in views for e in examples_of(task, SOURCES, moments, rng)]
    )


def _joined(tables: Sequence[ExampleTable]) -> ExampleTable:
    def rows(table: ExampleTable, source: str, size: int) -> Floats:
        return table.features.get(source, np.full((len(table), size), np.nan, np.float32))

    sizes = {source: each.shape[1] for table in tables for source, each in table.features.items()}
    features = {s: np.vstack([rows(each, s, size) for each in tables]) for s, size in sizes.items()}
    columns = {n: np.concatenate([t.columns[n] for t in tables]) for n in tables[0].columns}
    return ExampleTable(features, columns)


@dataclass(frozen=True)
class Lessons:
    table: ExampleTable
    series: Sequence[Series]
    sizes: Sequence[int]
    """The rows of each series."""

    @classmethod
    def of(cls, series: Sequence[Series], tables: Sequence[ExampleTable]) -> "Lessons":
        kept = [(each, table) for each, table in zip(series, tables, strict=True) if len(table)]
        series, tables = zip(*kept, strict=True)
        return cls(_joined(tables), series, list(map(len, tables)))

    def weights(self, without: Collection[str], synthetic_share: float) -> Floats:
        """Returns each row's weight. In a family, a run of n tasks counts as the root of n."""
        shares = family_shares([each for each in self.series if each.family not in without])
        shares = {family: (1 - synthetic_share) * share for family, share in shares.items()}
        shares[synthetic.FAMILY] = synthetic_share
        tasks = Counter(each.run for each in self.series)
        within = [tasks[each.run] ** -0.5 for each in self.series]
        totals: defaultdict[str, float] = defaultdict(float)
        for each, weight in zip(self.series, within, strict=True):
            totals[each.family] += weight
        by_series = [
            shares.get(each.family, 0) * weight / totals[each.family]
            for each, weight in zip(self.series, within, strict=True)
        ]
        return np.repeat(np.divide(by_series, self.sizes), self.sizes)


def family_shares(corpus: Sequence[Series]) -> dict[str, float]:
    """Returns each family's share of the weight of the real runs."""
    runs = Counter({s.run: s.family for s in corpus if s.family != synthetic.FAMILY}.values())
    roots = {family: min(count, _ENOUGH_RUNS) ** 0.5 for family, count in runs.items()}
    return {family: root / sum(roots.values()) for family, root in roots.items()}
