"""How well RankMe and LiDAR rank self-supervised runs by their probes' accuracy, with no labels.

python benchmarks/self_supervised.py
"""

import contextlib
import io
import logging
import tempfile
from typing import Any

from lightning.pytorch import Trainer, seed_everything
from scipy.stats import spearmanr

from geomcallbacks import History
from geomrecipes.recipe import Optimization
from geomrecipes.self_supervised import SelfSupervised

STEPS = 1000
GUESSES, PROBES = ("rankme", "lidar"), ("probe_accuracy", "knn_accuracy")
RATES = (3e-4, 3e-3, 3e-2)
SETTINGS: dict[str, list[dict[str, Any]]] = {
    "simsiam": [{"stop_gradient": True}, {"stop_gradient": False}],
    "simclr": [{"temperature": 0.1}, {"temperature": 1.0}],
    "vicreg": [{"covariance": 1.0}, {"covariance": 0.0}],
}


def train(objective: Any, rate: float, setting: dict[str, Any]) -> History:
    seed_everything(0, verbose=False)
    optimization = Optimization(rate, warmup=20)
    recipe = SelfSupervised(objective, optimization=optimization, every=STEPS, **setting)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = Trainer(max_steps=STEPS, default_root_dir=folder, **quiet)
        trainer.fit(recipe)
        return History.load(folder)


def correlations(runs: list[dict[str, float]]) -> str:
    def rho(guess: str, probe: str) -> float:
        return spearmanr([run[guess] for run in runs], [run[probe] for run in runs])[0]

    return ", ".join(f"{a} with {b} {rho(a, b):.2f}" for a in GUESSES for b in PROBES)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    runs: dict[str, list[dict[str, float]]] = {objective: [] for objective in SETTINGS}
    alive = []
    for objective, settings in SETTINGS.items():
        for setting, rate in ((setting, rate) for setting in settings for rate in RATES):
            history = train(objective, rate, setting)
            names = (*GUESSES, *PROBES, "embedding_spread")
            runs[objective].append(last := {x: history.series(f"{x}/val")[1][-1] for x in names})
            alive += [last] if last["embedding_spread"] > 0.05 else []
            print(objective, setting, rate, *(f"{k} {v:.3g}" for k, v in last.items()), flush=True)
    every = [run for each in runs.values() for run in each]
    for name, some in {"all": every, "those that haven't collapsed": alive, **runs}.items():
        print(f"Spearman's ρ over {name} ({len(some)} runs): {correlations(some)}")
