"""The rest of what a Trainer can be asked to do."""

import copy
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import yaml
from kit import Classifier, fit, last, loaders, make_trainer
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

import geomcallbacks
from geomcallbacks import BaseMeasure, Budget, History, RankMe, geometry_suite
from geomrecipes.recall import Recall

pytestmark = pytest.mark.slow


def test_validate_measures_once_and_leaves_a_fits_history_alone():
    suite, model, (train, val) = geometry_suite(every=4), Classifier(), loaders()
    trainer = make_trainer(suite)
    trainer.validate(model, val, verbose=False)
    before = float(trainer.callback_metrics["rankme/val"])
    assert suite[0].history.series("rankme/val") == ([0], [pytest.approx(before)])
    trainer.fit(model, train, val)
    trainer.validate(model, val, verbose=False)
    steps, ranks = suite[0].history.series("rankme/val")
    assert steps == [0, 4, 8] and ranks[0] == pytest.approx(before)
    assert float(trainer.callback_metrics["rankme/val"]) == pytest.approx(ranks[-1])
    trainer.save_checkpoint("a.ckpt")
    fit([rank := RankMe(every=4)], ckpt_path="a.ckpt", max_steps=12)
    assert rank.history.series("rankme/val")[0] == [0, 4, 8, 12]


def test_a_second_fit_goes_on_and_a_second_trainer_starts_again():
    rank, model = RankMe(every=3), Classifier()
    trainer = fit([rank], model, max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, *loaders())
    assert History.load(".").series("rankme/val")[0] == [0, 3, 6, 9, 12]
    fit([rank], max_steps=2)
    assert rank.history.series("rankme/val")[0] == [0, 2]


def test_fast_dev_run_measures_and_writes_nothing():
    suite = geometry_suite()
    fit(suite, fast_dev_run=True)
    assert suite[0].history.series("rankme/val")[0] == [0, 1]
    assert not list(Path().iterdir())


def test_tuning_leaves_no_records():
    class Tunable(Classifier):
        batch_size = 4

        def train_dataloader(self):
            return loaders(self.batch_size)[0]

        def val_dataloader(self):
            return loaders()[1]

    suite, model = geometry_suite(every=4), Tunable()
    trainer = make_trainer(suite)
    Tuner(trainer).lr_find(model, num_training=15, update_attr=False)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    trainer.fit(model)
    assert History.load(".").series("rankme/val")[0] == [0, 4, 8]
    fit([LearningRateFinder(num_training_steps=15), rank := RankMe(every=4)])
    assert rank.history.series("rankme/val")[0] == [0, 4, 8]


def test_a_run_that_ends_by_the_clock_has_a_last_measurement_and_no_forecast():
    suite = geometry_suite(every=Budget(0.5))
    trainer = fit(suite, max_steps=-1, max_time={"milliseconds": 300})
    assert suite[0].history.series("rankme/val")[0][-1] == trainer.global_step
    assert {forecast.probability for forecast in suite[-1].forecasts} == {None}


def test_callbacks_can_be_copied_after_a_fit():
    suite = geometry_suite()
    fit(suite, max_steps=1)
    for copies in (copy.deepcopy(suite), pickle.loads(pickle.dumps(suite))):
        fit(copies, max_steps=1)
        assert last(copies[0].history, "rankme/val") > 1


def test_every_callback_from_yaml(monkeypatch):
    class Plain(Recall):
        def measures(self):
            return []

        def val_dataloader(self):
            return DataLoader(TensorDataset(*self.held_out.groups["pairs4"]), 8)

    shared = {"held_out": {"size": 16, "model": "net"}, "strict": True, "every": [1]}
    own = {
        "RankMe": {"every": {"class_path": "geomcallbacks.LogSpaced", "init_args": {"start": 2}}},
        "TrainingAccuracy": {},
        "LayerwiseCollapse": {
            "layers": ["blocks.*"],
            "every": {"class_path": "geomcallbacks.Budget"},
        },
        "TaskAccuracy": {"unit": "sequence", "every": {"class_path": "geomcallbacks.Epochs"}},
        "LinearProbe": {"every": 2, "name": "a"},
        "KNNProbe": {"k": 3},
        "LiDAR": {"augment": "copy.copy", "views": 2},
        "HessianSpectrum": {"k": 1, "parameters": "head"},
        "LLC": {"chains": 2, "draws": 20, "step_size": 1e-5, "parameters": "norm"},
        "GradientRank": {},
        "LayerHealth": {},
        "Drift": {"layers": "blocks.*"},
        "SubspacePGA": {},
        "AttentionPatterns": {},
        "EventFactorization": {"events": {"right": "integrations.lightning.named.is_right"}},
        "Measure": {
            "function": "integrations.lightning.named.count_batches",
            "metrics": ["batches"],
        },
    }
    arguments = {name: shared | extra for name, extra in own.items()} | {
        "PhaseDetector": {
            "stop_on": ["stalled"],
            "webhook": "http://127.0.0.1:9/secret",
            "alert_on": [],
        },
        "TrainingHealth": {"every": 2},
        "FreezeLayers": {"layers": "net.norm"},
    }
    exported = (getattr(geomcallbacks, name) for name in geomcallbacks.__all__)
    callbacks = {x.__name__ for x in exported if isinstance(x, type) and issubclass(x, pl.Callback)}
    assert callbacks == {*arguments, "BaseMeasure"}
    listed = [{"class_path": f"geomcallbacks.{n}", "init_args": a} for n, a in arguments.items()]
    trainer = {"callbacks": listed, "max_steps": 1, "accelerator": "cpu", "logger": False}
    Path("given.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
    monkeypatch.setattr("sys.argv", ["train", "fit", "--config", "given.yaml"])
    cli = LightningCLI(Plain)
    history = History.load(".")
    headlines = ("rankme", "a/probe_accuracy", "hessian_top", "llc", "gradient_rank", "event_right")
    assert all(history.last_step(f"{metric}/val") == 1 for metric in headlines)
    assert len({c.bound.model for c in cli.trainer.callbacks if isinstance(c, BaseMeasure)}) == 1
    assert "secret" not in Path("config.yaml").read_text()
