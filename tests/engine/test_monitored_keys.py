"""What a checkpoint or an early stop reads is of that step, or no improvement."""

import math

import pytest
import torch
from kit import Classifier, fit
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import geomcallbacks as g

pytestmark = pytest.mark.filterwarnings("ignore::geomcallbacks.MeasurementWarning")
KEY = "heldout_loss/val"


def failing(steps):
    def forward(module, batch):
        return module(batch[0]) * (math.nan if module.global_step in steps else 1)

    return g.TaskAccuracy(g.HeldOut(forward=forward))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 6}])
@pytest.mark.parametrize("stops", [False, True])
def test_a_failed_measurement_displaces_no_checkpoint(options, stops):
    best = ModelCheckpoint("best", "{step}", monitor=KEY, save_top_k=3, **options)
    callbacks = [failing(range(19, 99)), best, *[EarlyStopping(KEY, patience=9)] * stops]
    fit(callbacks, max_epochs=6, enable_checkpointing=True)
    assert sorted(torch.load(path)["global_step"] for path in best.best_k_models) == [6, 12, 18]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"divergence_threshold": 5.1}])
@pytest.mark.parametrize("steps", [[12], range(1, 7)])
def test_one_failed_measurement_stops_no_run(options, steps):
    assert fit([failing(steps), EarlyStopping(KEY, **options)], max_epochs=4).global_step == 24


@pytest.mark.slow
@pytest.mark.parametrize("behavior", ["heldout_accuracy", "val_acc"])
def test_a_forecast_is_of_the_step_at_which_it_is_read(behavior):
    key, reads = "forecast_final_median/val", {}

    class Watched(EarlyStopping):
        def _run_early_stopping_check(self, trainer):
            reads[trainer.global_step] = float(trainer.callback_metrics[key])
            super()._run_early_stopping_check(trainer)

    stopping = Watched(key, mode="max", patience=9, check_on_train_epoch_end=False)
    detector = g.PhaseDetector(behavior=behavior, target=0.999, horizon=99)
    fit([stopping, *g.geometry_suite(every=[1, 2]), detector], max_epochs=4)
    made = dict(zip(*detector.history.series(key), strict=True))
    assert [reads[step] for step in (12, 18, 24)] == pytest.approx([made[n] for n in (12, 18, 24)])


def test_a_users_own_forecast_metric_is_left_alone():
    class Forecaster(Classifier):
        def validation_step(self, *_):
            self.log("forecast_mae", 1 / (1 + self.global_step))

    stopping = EarlyStopping("forecast_mae", patience=1)
    fit([*g.geometry_suite(), stopping], Forecaster(), max_epochs=3)
    assert float(stopping.best_score) == pytest.approx(1 / 19)
