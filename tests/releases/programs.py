"""Programs that every release must run, and the files that they store.

To record a release, run this file with that release installed, in an empty folder.
"""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import torch
from kit import Classifier, blobs, fit, small_mlp

import geomcallbacks as g
from geomcallbacks.cli import main

PACKAGES = ["", ".functional", ".detection", ".history", ".reporting"]
RECIPE = ["train", "parity/quick", "--out", "recipe", "--model.hidden=[8]", "--model.held_out=16"]
RECIPE += ["--model.every=2", "--model.degrees=[2]"]


class Configured(Classifier):
    """Its checkpoints hold our objects, pickled among its hyperparameters."""

    def __init__(self, measures):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def configure_callbacks(self):
        return self.hparams.measures


def is_right(output, batch):
    return output.argmax(-1) == batch[1]


def count_batches(module, batches):
    return {"batches": len(batches)}


def measures(folder=None):
    held_out = g.HeldOut(groups={"a": blobs(24, 1)[:], "b": blobs(24, 2)[:]}, batch_size=8)
    rare = {"every": [4, 8], "strict": True}
    return [
        *g.geometry_suite(held_out, every=2, dirpath=folder, strict=True),
        g.RankMe(held_out, every=g.LogSpaced(2), name="centred", spectrum="covariance"),
        g.SubspacePGA(held_out, every=g.Epochs(1), k=1, subspaces=4, layers="*4.input"),
        g.HessianSpectrum(held_out, k=1, density_probes=0, **rare),
        g.LLC(held_out, chains=2, draws=8, **rare),
        g.GradientRank(held_out, **rare),
        g.EventFactorization(held_out, events={"right": is_right}, **rare),
        g.Measure(held_out, function=count_batches, metrics="batches", **rare),
        g.PhaseDetector(threshold=0.3, patience=2, horizon=12),
    ]


def train(folder, steps, checkpoint=None):
    model = Configured(measures(folder))
    return fit([], model, max_steps=steps, ckpt_path=checkpoint, weights_only=False)


def analyze(steps):
    def model(step):
        torch.manual_seed(step)
        return small_mlp()

    return g.analyze({step: model(step) for step in steps}, measures(), out="analysis")


def surface():
    """The arguments of everything public, in order."""
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"geomcallbacks{package}")
        for name in module.__all__:
            try:
                parameters = inspect.signature(getattr(module, name)).parameters.values()
            except (TypeError, ValueError):
                parameters = []
            named = (p for p in parameters if p.kind < p.VAR_KEYWORD)
            found[f"{package}.{name}"] = {p.name: p.kind.name for p in named}
    return found


if __name__ == "__main__":
    from releases import programs  # so that nothing is pickled as a part of __main__

    programs.train("fit", 4).save_checkpoint("fit/step4.ckpt")
    programs.analyze([0, 10])
    main([*RECIPE, "--trainer.max_steps=4"])
    Path("surface.json").write_text(json.dumps(surface()))
    for path in [*Path().rglob("*tfevents*"), *Path().rglob("*.html")]:
        path.unlink()
    shutil.rmtree("lightning_logs", ignore_errors=True)
