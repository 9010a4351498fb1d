"""Mistakes fail before the first step, with the remedy. Later failures leave gaps."""

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, blobs, fit, loaders, make_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from geomcallbacks import (
    Budget,
    Epochs,
    HeldOut,
    LayerwiseCollapse,
    LinearProbe,
    LogSpaced,
    MeasurementError,
    MeasurementWarning,
    PhaseDetector,
    RankMe,
    SetupError,
    TaskAccuracy,
    geometry_suite,
)

INPUTS, LABELS = blobs().tensors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [RankMe(layer="nett.2")], "Did you mean 'net.2'"),
        (lambda: [RankMe(layer="unused")], "never runs"),
        (lambda: [RankMe(HeldOut(model="nte"))], "Did you mean 'net'"),
        (lambda: [RankMe(HeldOut(TensorDataset(INPUTS[:0])))], "has no examples"),
        (lambda: [RankMe(HeldOut(groups={"a": INPUTS, "b": INPUTS[:0]}))], "'b' has no examples"),
        (lambda: [RankMe(HeldOut(INPUTS[:, :5]), strict=True)], r"HeldOut\(forward=lambda"),
        (lambda: geometry_suite(HeldOut(forward=lambda m, b: m(b))), "Running your function"),
        (lambda: [RankMe(), RankMe(spectrum="covariance")], "name='second'"),
        (lambda: [TaskAccuracy(HeldOut(INPUTS))], "no targets"),
        (lambda: [LinearProbe(HeldOut((INPUTS[:2], LABELS[:2])))], "4 examples"),
        (lambda: [TaskAccuracy(HeldOut((INPUTS, LABELS + 5)))], "has 3 classes"),
        (lambda: [TaskAccuracy(HeldOut((INPUTS, LABELS.repeat(7, 1).T)))], "doesn't fit targets"),
        (lambda: [PhaseDetector()], r"Add RankMe\("),
        (lambda: [RankMe(name="a"), PhaseDetector()], "a/rankme"),
        (lambda: [RankMe(), PhaseDetector(behavior="probe_accuracy")], r"Add LinearProbe\("),
        (lambda: [RankMe(), PhaseDetector(stop_on="acquired")], "needs a behaviour"),
        (lambda: [RankMe(), PhaseDetector(stop_groups=["vall"])], "Did you mean 'val'"),
        (lambda: [RankMe(), PhaseDetector(), PhaseDetector()], "one PhaseDetector"),
    ],
)
def test_fails_before_the_first_step(make, message):
    model, trainer = Classifier(), make_trainer(make())
    model.unused = nn.Linear(2, 2)
    with pytest.raises(SetupError, match=message):
        trainer.fit(model, *loaders())
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    "make",
    [
        *(lambda every=every: RankMe(every=every) for every in (0, -5, 0.5, "10", True, [1, -1])),
        lambda: LogSpaced(per_decade=0),
        lambda: Epochs(0),
        lambda: Budget(3),
        lambda: RankMe(DataLoader(blobs())),
        lambda: RankMe(spectrum="eigen"),
        lambda: TaskAccuracy(unit="word"),
        lambda: HeldOut(pool="max"),
        lambda: HeldOut(size=0),
        lambda: HeldOut(INPUTS, groups={"a": INPUTS}),
        lambda: PhaseDetector(stop_on="aquired"),
        lambda: PhaseDetector(threshold=50),
        lambda: PhaseDetector(patience=0),
        lambda: PhaseDetector(chance=1.0),
        lambda: PhaseDetector(webhook="file:///hook"),
    ],
)
def test_bad_arguments_fail_at_once(make):
    with pytest.raises(ValueError, match=r"must|takes|either|Did you mean"):
        make()


def diverging(module, batch):
    return module(batch[0] * (torch.nan if module.global_step in (2, 4) else 1))


def running_out(module, batch):
    if module.global_step in (2, 4):
        raise torch.OutOfMemoryError("out of memory")
    return module(batch[0])


@pytest.mark.slow
@pytest.mark.parametrize(("forward", "reason"), [(diverging, "NaN"), (running_out, "memory")])
def test_a_failed_measurement_warns_once_and_leaves_a_gap(forward, reason):
    suite = geometry_suite(HeldOut(forward=forward), every=2)
    with pytest.warns(MeasurementWarning) as caught:
        trainer = fit(suite)
    assert trainer.global_step == 8
    assert sum("RankMe failed" in str(warning.message) for warning in caught) == 1
    history = suite[0].history
    for metric in ("rankme", "heldout_accuracy", "heldout_loss", "probe_accuracy"):
        assert history.series(f"{metric}/val")[0] == [0, 6, 8]
        assert reason in history.notes(f"{metric}/val")[4]
    assert history.to_frame().query("key == 'rankme/val'")["value"].isna().sum() == 2


@pytest.mark.slow
def test_strictness_ends_the_run():
    with pytest.raises(MeasurementError, match="out of memory") as caught:
        fit([RankMe(HeldOut(forward=running_out), every=2, strict=True)])
    assert isinstance(caught.value.__cause__, torch.OutOfMemoryError)


def test_one_bad_layer_spares_the_others():
    def forward(module, batch):
        return module.net[2:](module.net[:2](batch[0]) / (module.global_step != 2))

    layers = LayerwiseCollapse(HeldOut(forward=forward), layers=["net.0", "net.2"], every=2)
    with pytest.warns(MeasurementWarning, match="NaN"):
        fit([layers], max_steps=4)
    assert layers.history.series("rankme_layers/val/net.0")[0] == [0, 2, 4]
    assert layers.history.series("rankme_layers/val/net.2")[0] == [0, 4]


@pytest.mark.slow
def test_names_cannot_steer_the_terminal(capsys):
    fit(geometry_suite(HeldOut(groups={"\x1b[2J加法": blobs()})), max_steps=1)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "加法" in printed


def test_unsupported_strategies_are_left_out_with_the_way_out():
    class XLAStrategy(pl.strategies.SingleDeviceStrategy):
        """The real one needs a TPU, and is recognised by its name."""

    with pytest.warns(MeasurementWarning, match="geomcallbacks analyze"):
        assert fit(geometry_suite(), strategy=XLAStrategy()).global_step == 8
