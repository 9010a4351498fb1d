"""How long `geomcallbacks report` takes on a million records, and what the dashboards cost.

Run with `OMP_NUM_THREADS=1 python benchmarks/report.py`. Times are CPU seconds. Those of the report
are of a whole process: imports, reading the file, drawing and writing.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from geomcallbacks.detection.plan import Plan
from geomcallbacks.detection.settings import Criterion, wire
from geomcallbacks.history import Curve, Event, History, Info, Measurement, topics
from geomcallbacks.history.journal import Journal

RECORDS = 1_000_000
LIMIT = 30.0  # seconds
SHAPES = {"wide": (100, 80), "usual": (24, 12), "long": (1, 2), "replayed": (1, 2)}
"""Groups and layers. The last had no detector, so the report has to replay it."""
BY_GROUP = ("rankme", "heldout_accuracy", "heldout_loss", "alpha_req", "llc", "llc_stderr")
BY_LAYER = ("rankme_layers", "probe_layers", "pga_layers")
CURVES = 40  # of each kind and group


def made_up_history(groups: int, layers: int) -> History:
    """Noisy dips and rises, with every kind of figure and a note on one record in twenty."""
    names = [f"task_{number}" for number in range(groups)]
    keys = [f"{metric}/{name}" for name in names for metric in BY_GROUP]
    keys += [f"{m}/{name}/blocks.{n}" for name in names for m in BY_LAYER for n in range(layers)]
    steps = 10 * np.arange(-(-RECORDS // len(keys)))
    rng = np.random.default_rng(0)
    progress = np.log1p(steps) / np.log1p(steps[-1])
    dip, rise = 20 - 16 * np.exp(-(((progress - 0.55) / 0.15) ** 2)), progress**8
    is_rank = np.array([key.startswith("rankme") for key in keys])
    values = np.where(is_rank, dip[:, None], rise[:, None]) * rng.uniform(
        0.9, 1, (len(steps), len(keys))
    )
    plan = Plan(wire(keys, "rankme", "heldout_accuracy", "auto"), Criterion(), int(steps[-1]))
    followed = {"signal": "rankme", "behavior": "heldout_accuracy"}
    history = History([Info(0, topics.DETECTOR, plan.as_data() | {"names": followed})])
    for step, row in zip(steps.tolist(), values.tolist(), strict=True):
        noted = np.flatnonzero(rng.random(len(keys)) < 0.05)
        notes = {keys[index]: f"poor fit (R² = {row[index]:.2f})" for index in noted}
        history.add(Measurement(step, dict(zip(keys, row, strict=True)), notes))
    for name in names:
        for kind, share in (("collapse", 0.4), ("recovery", 0.65), ("acquired", 0.93)):
            step = int(steps[np.searchsorted(progress, share)])
            history.add(Event(kind, name, step, step, "made up"))
        for step in steps[:: -(-len(steps) // CURVES)].tolist():
            for curve in curves(name, step, rng):
                history.add(curve)
    return history


def curves(group: str, step: int, rng: np.random.Generator) -> Iterator[Curve]:
    ranks, grid = np.geomspace(1, 128, 24), np.linspace(-1, 10, 100)
    kinds = {
        "eigenspectrum": {"rank": ranks, "eigenvalue": 1 / ranks, "fit_ranks": np.array([12, 100])},
        "hessian_density": {"eigenvalue": grid, "density": np.exp(-(grid**2))},
        "llc_traces": {"draw": np.arange(100), "chain_0": rng.random(100)},
    }
    for kind, columns in kinds.items():
        rounded = {name: column.round(5).tolist() for name, column in columns.items()}
        yield Curve(step, f"{kind}/{group}", rounded)


def time_report(shape: str, folder: Path) -> float:
    groups, layers = SHAPES[shape]
    history = made_up_history(groups, layers)
    if shape == "replayed":
        history = History(e for e in history.entries if isinstance(e, Measurement | Curve))
    Journal(history, str(folder)).write(final=True)
    records = sum(len(e.values) for e in history.entries if isinstance(e, Measurement))
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "geomcallbacks", "report", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    size = (folder / "report.html").stat().st_size / 1e6
    print(
        f"{shape} ({groups} × {layers}), {records:,} records: {seconds:.1f} s, {size:.1f} MB",
        flush=True,
    )
    return seconds


def time_dashboard(folder: Path) -> None:
    """What even the shortest run pays at its end: the tables, and one figure of each kind."""
    from lightning.pytorch.loggers import TensorBoardLogger

    from geomcallbacks.console import Console
    from geomcallbacks.integrations.lightning.loggers import adapt
    from geomcallbacks.reporting.dashboards.refreshing import Dashboards
    from geomcallbacks.reporting.dashboards.tensorboard import TensorBoard

    full = made_up_history(*SHAPES["long"]).entries
    first = [e for e in full if isinstance(e, Info | Measurement) and e.step < 500]
    history = History([*first, *(e for e in full if isinstance(e, Curve) and e.step == 0)])
    del full
    began = time.process_time()
    dashboards = Dashboards([TensorBoard(adapt(TensorBoardLogger(folder)))], history, Console(True))
    dashboards.update(0)
    dashboards.finish(490)
    print(
        f"TensorBoard, a short run with every kind of figure: {time.process_time() - began:.1f} s"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*SHAPES, "dashboard"])
    parser.add_argument("--out", type=Path, help="keep the histories and reports in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.out or Path(scratch)
        shapes = [shape for shape in SHAPES if options.only in (None, shape)]
        slowest = max((time_report(shape, root / shape) for shape in shapes), default=0.0)
        if options.only in (None, "dashboard"):
            time_dashboard(root / "dashboard")
    return int(slowest > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
