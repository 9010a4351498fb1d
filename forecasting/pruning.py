"""Pruners in real studies, on sweeps in random orders: ``python -m forecasting.pruning``."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import optuna
from optuna.pruners import BasePruner, HyperbandPruner, MedianPruner

from geomcallbacks.detection.forecast.model import Forecaster
from geomcallbacks.detection.settings import BEHAVIOR
from geomcallbacks.integrations.optuna import ForecastPruner

from .corpus import SERIES, Series, read_runs, series_in
from .parallel import in_parallel
from .results import left_out_forecasters, record

SWEEPS = Path(__file__).parent / "sweeps.jsonl.gz"
ORDERS = 10

Make = Callable[[int, Forecaster], BasePruner]

PRUNERS: dict[str, Make] = {
    "ForecastPruner": lambda horizon, fit: ForecastPruner(horizon, forecaster=fit),
    "MedianPruner": lambda horizon, fit: MedianPruner(),
    "HyperbandPruner": lambda horizon, fit: HyperbandPruner(1, horizon),
}


def sweeps_in(path: Path) -> list[list[Series]]:
    by_family = defaultdict(list)
    for series in (series for run in read_runs(path) for series in series_in(run)):
        by_family[series.family].append(series)
    return list(by_family.values())


def study(sweep: Sequence[Series], pruner: BasePruner, order: int) -> tuple[float, float]:
    """Prunes a sweep, and returns the share of steps spent and how much its best result fell."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Hyperband deals trials to its brackets by the study's name.
    run = optuna.create_study(study_name=f"order {order}", direction="maximize", pruner=pruner)
    spent = 0
    for index in np.random.default_rng(order).permutation(len(sweep)):
        series, trial = sweep[index], run.ask()
        for step, value in zip(series.steps[1:], series.columns[BEHAVIOR][1:], strict=True):
            trial.report(math.nan if value is None else value, step)
            if step < series.steps[-1] and trial.should_prune():
                run.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            run.tell(trial, value or 0)
        spent += step
    best = max(series.columns[BEHAVIOR][-1] or 0 for series in sweep)
    return spent / sum(series.steps[-1] for series in sweep), best - run.best_value


def compare(
    sweeps: Sequence[Sequence[Series]], fits: Mapping[str, Forecaster], pruners: Mapping[str, Make]
) -> dict[str, dict[str, float]]:
    def run(job: tuple[Make, Sequence[Series], int]) -> tuple[float, float]:
        make, sweep, order = job
        return study(sweep, make(sweep[0].steps[-1], fits[sweep[0].family]), order)

    results = in_parallel(run, list(itertools.product(pruners.values(), sweeps, range(ORDERS))))
    by_pruner = np.array(results).reshape(len(pruners), -1, 2).transpose(0, 2, 1)
    return {
        name: {"steps": spent.mean(), "shortfall": short.mean(), "found best": np.mean(short == 0)}
        for name, (spent, short) in zip(pruners, by_pruner, strict=True)
    }


def main() -> None:
    fits = left_out_forecasters()
    paths = {"DeepOBS": SERIES / "deepobs.jsonl.gz", "Zoo": SWEEPS}
    record(pruning={name: compare(sweeps_in(path), fits, PRUNERS) for name, path in paths.items()})


if __name__ == "__main__":
    main()
