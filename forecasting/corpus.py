"""The corpus's runs, and the tasks that the forecast is fitted to and scored on."""

import gzip
import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from geomcallbacks.detection.forecast.finished import FinishedTask
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, SIGNAL, Criterion, finite
from geomcallbacks.history.metrics import STAND_INS

SERIES = Path(__file__).parent / "series"
THRESHOLDS = (0.25, 0.5, 0.75)

_MOST_SCORED = 4  # tasks of one run

Column = list[float | None]

_ROLES = {
    "heldout_accuracy": BEHAVIOR,
    "heldout_r2": BEHAVIOR,
    "heldout_loss": LOSS,
    "rankme": SIGNAL,
    **STAND_INS,
}


@dataclass(frozen=True, eq=False)
class Series:
    """Holds one group of one run. ``columns`` are by role, or by metric for further signals."""

    run: str
    family: str
    group: str
    steps: list[int]
    columns: Mapping[str, Column]
    chance: float
    sequence_chance: float

    def task(
        self, criterion: Criterion, columns: Mapping[str, Column], chance: float | None = None
    ) -> FinishedTask:
        rows = [
            (step, finite({role: values[index] for role, values in columns.items()}))
            for index, step in enumerate(self.steps)
        ]
        chance = self.chance if chance is None else chance
        return FinishedTask(self.run, self.group, rows, chance, self.steps[-1], criterion)


def read_runs(path: Path) -> Iterator[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        yield from map(json.loads, file)


def series_in(run: Mapping[str, Any]) -> Iterator[Series]:
    shared = {name: run[name] for name in ("learning_rate", "weight_norm") if name in run}
    if "learning_rate" in run:
        shared["learning_rate_ahead"] = _rate_ahead(run["steps"], run["learning_rate"])
    for name, group in run["groups"].items():
        columns = {_ROLES.get(metric, metric): each for metric, each in group["series"].items()}
        chances = group["chance"], group.get("sequence_chance", group["chance"])
        family = run["settings"]["family"]
        yield Series(run["run"], family, name, run["steps"], columns | shared, *chances)


def _rate_ahead(steps: list[int], rates: list[float]) -> list[float]:
    """Returns the mean rate of the rest of the run, as a share of the highest so far."""
    areas = np.diff(steps) * np.add(rates[1:], rates[:-1]) / 2
    ahead = areas[::-1].cumsum()[::-1] / np.subtract(steps[-1], steps[:-1])
    return np.minimum(np.append(ahead, rates[-1]) / np.maximum.accumulate(rates), 1).tolist()


def load_corpus() -> list[Series]:
    paths = sorted(SERIES.glob("*.jsonl.gz"))
    return [series for path in paths for run in read_runs(path) for series in series_in(run)]


def corpus_digest() -> str:
    """Returns a digest of the corpus's text, which no change of the compressor alters."""
    texts = (gzip.decompress(path.read_bytes()) for path in sorted(SERIES.glob("*.jsonl.gz")))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:12]


def scored_part(corpus: Iterable[Series]) -> list[Series]:
    """Keeps a few tasks of each run, or the runs of two dozen would outweigh all other families."""
    by_run = defaultdict(list)
    for series in corpus:
        by_run[series.run].append(series)
    for tasks in by_run.values():
        tasks.sort(key=lambda each: zlib.crc32(f"{each.run}/{each.group}".encode()))
    return [series for tasks in by_run.values() for series in tasks[:_MOST_SCORED]]
