"""Loggers and monitors."""

import lightning.pytorch as pl
import pandas as pd
import pytest
from kit import Classifier, fit, last, loaders
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from geomcallbacks import MeasurementWarning, RankMe, TaskAccuracy, geometry_suite

pytestmark = pytest.mark.slow


def test_every_logger_gets_every_value_whatever_its_interval():
    suite, table, board = geometry_suite(every=3), CSVLogger("csv"), TensorBoardLogger("board")
    fit(suite, logger=[table, board], log_every_n_steps=5, accumulate_grad_batches=2)
    rows = pd.read_csv(f"{table.log_dir}/metrics.csv")
    events = EventAccumulator(board.log_dir).Reload()
    history = suite[0].history
    for key in ("rankme/val", "alpha_req/val", "heldout_accuracy/val", "probe_accuracy/val"):
        values = history.series(key)[1]
        assert rows[key].dropna().tolist() == pytest.approx(values)
        assert [scalar.value for scalar in events.Scalars(key)] == pytest.approx(values)
        assert [scalar.step for scalar in events.Scalars(key)] == [0, 2, 5, 7]
    assert rows["measuring_seconds/RankMe"].count() == 4


def test_curves_line_up_with_the_users_under_two_optimizers():
    class Twice(Classifier):
        def training_step(self, batch, index):
            for _ in range(2):
                self.optimizers().step()
            self.log("global", float(self.global_step))

    model, rank, table = Twice(), RankMe(every=3), CSVLogger("csv")
    model.automatic_optimization = False
    fit([rank], model, logger=table, max_steps=12)
    assert rank.history.series("rankme/val")[0] == [0, 4, 6, 10, 12]
    rows = pd.read_csv(f"{table.log_dir}/metrics.csv")
    ours = rows.dropna(subset="rankme/val")["step"][1:]
    assert rows.dropna(subset="global").set_index("step")["global"][ours].tolist() == [4, 6, 10, 12]


@pytest.mark.parametrize("options", [{}, {"limit_val_batches": 0}])
def test_monitors_see_fresh_values(options):
    accuracy = TaskAccuracy(every=1000)
    best = ModelCheckpoint(monitor="heldout_loss/val", save_top_k=-1)
    stopper = EarlyStopping("heldout_loss/val", patience=99)
    fit([best, stopper, accuracy], max_epochs=3, enable_checkpointing=True, **options)
    steps, losses = accuracy.history.series("heldout_loss/val")
    assert steps == [0, 6, 12, 18]
    assert list(map(float, best.best_k_models.values())) == pytest.approx(losses[1:])


def test_monitored_values_are_back_after_a_resume():
    class Peek(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            self.seen = float(trainer.callback_metrics["rankme/val"])

    rank, peek = RankMe(every=100), Peek()
    fit([rank], max_epochs=1).save_checkpoint("a.ckpt")
    fit([RankMe(every=100), peek], max_epochs=2, ckpt_path="a.ckpt")
    assert peek.seen == pytest.approx(last(rank.history, "rankme/val"))


def test_a_failing_logger_does_not_end_training():
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if "rankme/val" in metrics:
                raise ConnectionError

    with pytest.warns(MeasurementWarning, match="Logging to Picky failed"):
        assert fit([RankMe()], data=loaders(), logger=Picky("csv")).global_step == 8


def test_the_setup_is_printed_once_beside_the_progress_bar(capsys):
    fit(geometry_suite(every=2), enable_progress_bar=True, max_epochs=2)
    printed = capsys.readouterr().out
    assert printed.count("geomcallbacks measures:") == 1
    assert "classes from batch[1]" in printed and "val: acquired at step" in printed
