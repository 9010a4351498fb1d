"""Our rows among the user's: in TensorBoard, CSV, W&B and MLflow."""

from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
import wandb
from kit import Classifier, blobs, fit, loaders
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from reporting import logger_files

from geomcallbacks import HeldOut, History, RankMe, TaskAccuracy, geometry_suite
from geomcallbacks.logs import ReadOptions, read_run


def test_steps_0_and_1_both_survive_and_replay_as_they_were():
    rank, table, board = RankMe(), CSVLogger("csv"), TensorBoardLogger("board")
    fit([rank], logger=[table, board])
    steps, values = rank.history.series("rankme/val")
    scalars = logger_files.tensorboard_events(board).Scalars("rankme/val")
    assert [scalar.step for scalar in scalars] == [step - 1 for step in steps]
    [events] = Path(board.log_dir).glob("*tfevents*")
    for path in (events, f"{table.log_dir}/metrics.csv"):
        found = read_run(str(path), ReadOptions()).history.series("rankme/val")
        assert found == (steps, pytest.approx(values))


def test_step_0_is_logged_though_training_fails_at_once():
    class Failing(Classifier):
        def training_step(self, *_):
            raise MemoryError

    with pytest.raises(MemoryError):
        fit([RankMe()], Failing(), logger=(table := CSVLogger("csv")))
    assert pd.read_csv(f"{table.log_dir}/metrics.csv")["step"].tolist() == [0]


def test_an_axis_that_the_user_logs_is_ours_too():
    class BySamples(Classifier):
        def training_step(self, batch, index):
            self.log("step", 16.0 * (self.global_step + 1))
            return super().training_step(batch, index)

    fit([RankMe(every=3)], BySamples(), logger=(table := CSVLogger("csv")))
    rows = pd.read_csv(f"{table.log_dir}/metrics.csv")
    assert rows.dropna(subset="rankme/val")["step"].tolist() == [0, 48, 96, 128]


class OwnRows(pl.Callback):
    def __init__(self, hook, interval):
        self.interval = interval
        setattr(self, hook, self.write)

    def write(self, trainer, *_):
        if trainer.global_step % self.interval == 0:
            wandb.log({"mine": trainer.global_step}, step=trainer.global_step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "interval", "every", "log_every"),
    [
        ("on_before_backward", 1, None, 1),
        ("on_before_backward", 1, 1, 50),
        ("on_before_backward", 5, 1, 5),
        ("on_train_batch_end", 1, 1, 50),
        ("on_train_batch_end", 4, None, 50),
    ],
)
def test_the_users_own_wandb_rows_all_survive_and_so_do_ours(hook, interval, every, log_every):
    rank, logger = RankMe(every=every), WandbLogger(offline=True)
    logger.experiment  # noqa: B018
    options = {"logger": logger, "log_every_n_steps": log_every}
    try:
        fit([OwnRows(hook, interval), rank], data=loaders(4), max_steps=20, **options)
    finally:
        wandb.finish()
        wandb.teardown()
    records = logger_files.wandb_records(".")[1]
    rows = [logger_files.as_dict(r.history.item) for r in records if r.HasField("history")]
    sent = range(20) if hook == "on_before_backward" else range(1, 21)
    assert [row["mine"] for row in rows if "mine" in row] == [s for s in sent if s % interval == 0]
    steps, values = rank.history.series("rankme/val")
    ours = [row for row in rows if "rankme/val" in row]
    assert [row["rankme/val"] for row in ours] == values
    assert all(0 <= s - row["trainer/global_step"] <= 1 for s, row in zip(steps, ours, strict=True))
    assert any("geometry/" in key for key in rows[-1])


@pytest.mark.slow
def test_mlflow_keeps_every_group_apart(monkeypatch, recwarn):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    names = ["a+b", "a*b", "ab", "加法", "../up", "a_x2B_b", "long" * 70]
    suite = geometry_suite(HeldOut(groups={n: blobs(40, seed) for seed, n in enumerate(names)}))
    logger = MLFlowLogger(save_dir="mlruns")
    fit(suite, logger=logger, max_steps=2)
    assert [str(w.message) for w in recwarn if "MLF" in str(w.message)] == []
    history, client = suite[0].history, logger.experiment
    keys = [key for key in client.get_run(logger.run_id).data.metrics if key.startswith("rankme/")]
    found = [[m.value for m in client.get_metric_history(logger.run_id, key)] for key in keys]
    assert sorted(found) == sorted(history.series(f"rankme/{name}")[1] for name in names)
    assert History.load("mlruns").entries == history.entries


class Scores(ModelCheckpoint):
    def __init__(self, **options):
        super().__init__("saved", "{step}", monitor="heldout_loss/val", save_top_k=-1, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "options"),
    [
        ({"every_n_train_steps": 5}, {}),
        ({"train_time_interval": timedelta(microseconds=1)}, {}),
        ({"save_on_train_epoch_end": True}, {"check_val_every_n_epoch": 9}),
        ({}, {"val_check_interval": 2}),
    ],
)
def test_each_checkpoint_is_scored_with_the_value_of_its_own_step(when, options):
    accuracy, saver = TaskAccuracy(every=1000), Scores(**when)
    fit([accuracy, saver], enable_checkpointing=True, max_steps=14, **options)
    values = dict(zip(*accuracy.history.series("heldout_loss/val"), strict=True))
    scores = {torch.load(path)["global_step"]: s.item() for path, s in saver.best_k_models.items()}
    assert len(scores) > 1
    assert scores == pytest.approx({step: values.get(step) for step in scores})


@pytest.mark.parametrize(("interval", "steps"), [("step", [2, 4, 6, 8, 10, 12]), ("epoch", [12])])
def test_a_plateau_scheduler_gets_fresh_values(interval, steps):
    seen = {}

    class Plateau(Classifier):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(super().configure_optimizers())
            settings = {"monitor": "heldout_loss/val", "interval": interval, "frequency": 2}
            return [scheduler.optimizer], [{"scheduler": scheduler, **settings}]

        def lr_scheduler_step(self, scheduler, metric):
            seen[self.global_step] = metric.item()

    accuracy = TaskAccuracy(every=1000)
    fit([accuracy], Plateau(), max_steps=13, check_val_every_n_epoch=9)
    values = dict(zip(*accuracy.history.series("heldout_loss/val"), strict=True))
    assert seen == pytest.approx({step: values.get(step) for step in steps})
