"""Running out of memory."""

import gc
import math
import weakref
from unittest import mock

import pytest
import torch
from kit import Classifier, blobs, fit, last, small_mlp
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

import geomcallbacks as g

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")


class Tight(nn.Sequential):
    def __init__(self, room):
        torch.manual_seed(0)
        super().__init__(*small_mlp())
        self.room, self.made = mock.Mock(return_value=room), mock.Mock()

    def forward(self, x):
        self.made(weakref.ref(activations := x.repeat(1, 9)))
        if len(activations) > self.room():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return super().forward(x)


def values(history):
    return {key: last(history, key) for key in ("rankme/val", "heldout_loss/val")}


def test_setup_halves_the_batch_and_concludes_nothing_from_the_failures(capsys):
    roomy, tight = (g.Monitor(Tight(n), g.geometry_suite(g.HeldOut(blobs()))) for n in (99, 8))
    assert values(tight.history) == pytest.approx(values(roomy.history), rel=1e-5)
    assert not tight.history.notes("heldout_loss/val")
    assert "4, since more ran out of memory" in capsys.readouterr().out  # setup adds an example


def test_a_later_measurement_halves_it_and_marks_what_depends_on_it():
    measures = [
        *g.geometry_suite(data := g.HeldOut(blobs()), every=1),
        g.GradientRank(data, every=1),
    ]
    with g.Monitor(net := Tight(99), measures) as monitor:
        before = values(monitor.history)
        net.room.return_value = 10
        monitor.step()
    assert monitor.history.series("rankme/val")[0] == [0, 1]
    assert values(monitor.history) == pytest.approx(before, rel=1e-5)
    assert "batch size is now 8" in monitor.history.notes("gradient_covariance_rank/val")[1]
    assert monitor.history.baseline("rankme/val")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("make", [g.RankMe, g.HessianSpectrum, g.LLC])
def test_a_gap_keeps_no_tensor_and_no_smaller_batch(make):
    options = {"chains": 1, "draws": 4} if make is g.LLC else {}
    measure = make(g.HeldOut(blobs(32)), every=1, **options)
    monitor = g.Monitor(net := Tight(99), measure)
    net.room.return_value = 0
    gc.disable()
    try:
        with pytest.warns(g.MeasurementWarning, match="out of memory"):
            monitor.step()
        assert not any(call.args[0]() is not None for call in net.made.mock_calls)
    finally:
        gc.enable()
    assert [drawn.examples for drawn in measure.bound.model.drawn["val"]] == [32]


def test_with_no_room_at_all_training_goes_on_and_the_detector_follows_what_is_logged():
    def forward(module, batch):
        raise MemoryError

    detector = g.PhaseDetector(behavior="val_acc")
    callbacks = [*g.geometry_suite(g.HeldOut(forward=forward)), detector]
    callbacks.append(EarlyStopping("rankme/val", mode="max", patience=9))
    with pytest.warns(g.MeasurementWarning, match="out of memory even on one"):
        trainer = fit(callbacks, Classifier(), max_epochs=4)
    assert (
        trainer.current_epoch == 4 and [event.kind for event in detector.events][-1] == "acquired"
    )
    assert math.isfinite(trainer.callback_metrics["rankme/val"])
