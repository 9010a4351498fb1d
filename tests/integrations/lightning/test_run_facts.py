"""The horizon, and which weights are measured."""

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, blobs, fit, has, loaders, needs
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

from geomcallbacks import HeldOut, PhaseDetector, TaskAccuracy, replay

pytestmark = pytest.mark.slow


def averaging():
    from lightning.pytorch.callbacks import WeightAveraging

    return WeightAveraging()


class Manual(Classifier):
    """Its optimizers step every so many batches, the last of them only from some epoch on."""

    def __init__(self, *intervals, last_from=0):
        super().__init__()
        self.automatic_optimization, self.intervals, self.last_from = False, intervals, last_from

    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), 0.01) for _ in self.intervals]

    def training_step(self, batch, index):
        self.manual_backward(cross_entropy(self(batch[0]), batch[1]))
        found = self.optimizers()
        pairs = list(
            zip(found if isinstance(found, list) else [found], self.intervals, strict=True)
        )
        for optimizer, interval in pairs if self.current_epoch >= self.last_from else pairs[:-1]:
            if (index + 1) % interval == 0:
                optimizer.step()
        self.zero_grad()


class Growing(Classifier):
    def train_dataloader(self):
        return DataLoader(blobs(32 * (1 + min(self.current_epoch, 3))), 16)


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(blobs())


def horizons(model, extra=(), data=None, **options):
    callbacks = [TaskAccuracy(HeldOut(blobs(70, 1)), every=2), PhaseDetector(signal=None)]
    options = {"max_epochs": 8, "limit_val_batches": 0} | options
    trainer = fit([*callbacks, *extra], model, data, **options)
    history = callbacks[0].history
    assert replay(history).forecasts == callbacks[1].forecasts
    return [(i.step, i.data["horizon"]) for i in history.info("detector")], trainer.global_step


@pytest.mark.parametrize("schedule", [{0: 6, 2: 1}, {2: 6}, {0: 4, 3: 2, 20: 1}])
def test_the_horizon_knows_an_accumulation_schedule_from_the_start(schedule):
    found, end = horizons(Classifier(), [GradientAccumulationScheduler(schedule)])
    assert found == [(0, end)]


@pytest.mark.parametrize(
    ("make", "data", "options", "known_by"),
    [
        (lambda: Manual(3), None, {}, 2),
        (lambda: Manual(3, 1), None, {}, 8),
        (lambda: Manual(1, 1, last_from=2), None, {}, 24),
        (lambda: Manual(4), [DataLoader(blobs(400), 4)], {"max_epochs": 1}, 2),
        (Growing, [None], {"reload_dataloaders_every_n_epochs": 1}, 12),
        (Classifier, [DataLoader(Unsized(), 16)], {"accumulate_grad_batches": 4}, 2),
    ],
)
def test_the_horizon_follows_what_the_settings_do_not_tell(make, data, options, known_by):
    found, end = horizons(make(), data=data, **options)
    assert found[-1] == (known_by, end)


@pytest.mark.parametrize("step", [3, 4, 6])
def test_a_resume_finds_the_same_horizon(step):
    options = {"accumulate_grad_batches": 2, "enable_checkpointing": True}
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    ender = ModelCheckpoint("ends", "{step}", save_top_k=-1)
    horizons(Classifier(), [saver, ender], max_epochs=3, **options)
    for folder in ["saved", "ends"][: 1 + (step % 3 == 0)]:
        found, end = horizons(Classifier(), ckpt_path=f"{folder}/step={step}.ckpt", **options)
        if has(lightning="2.6"):
            assert found == [(0, 9), (step, end)]
        else:  # older releases may spend an epoch on no batch, which shows at the next step
            assert found[-1] in [(step, end), (step + 1, end)]


class RawLoss(pl.Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_end(self, trainer, module, *_):
        x, y = blobs(70, 1).tensors
        self.by_step.setdefault(trainer.global_step, cross_entropy(module.eval()(x), y).item())
        module.train()


class Swapping(pl.Callback):
    """As many an EMA callback does, it has other weights in place throughout validation."""

    def on_validation_start(self, trainer, module):
        module.net[0].weight.data.neg_()

    on_validation_end = on_train_end = on_validation_start


def with_batch_norm():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "averager",
    [
        pytest.param(averaging, marks=needs(lightning="2.6")),
        Swapping,
        lambda: StochasticWeightAveraging(0.01, 1),
    ],
)
@pytest.mark.parametrize("ending", ["epochs", "early stop", "detector"])
def test_the_raw_weights_are_measured_at_every_step(averager, is_first, ending):
    raw, accuracy = RawLoss(), TaskAccuracy(every=5)
    stoppers = {
        "epochs": [],
        "early stop": [EarlyStopping("heldout_loss/val", min_delta=9, patience=1)],
        "detector": [PhaseDetector(signal=None, behavior="val_acc", target=0, stop_on="acquired")],
    }
    ours, theirs = [raw, accuracy, *stoppers[ending]], [averager()]
    trainer = fit(
        theirs + ours if is_first else ours + theirs, Classifier(with_batch_norm), max_epochs=4
    )
    steps, values = accuracy.history.series("heldout_loss/val")
    assert steps[-1] == {"epochs": 24, "early stop": 12, "detector": 10}[ending]
    assert values[1:] == pytest.approx([raw.by_step[step] for step in steps[1:]], rel=1e-5)
    assert len(trainer.callbacks) == len(ours) + 1


@needs(lightning="2.6")
def test_the_choice_of_weights_is_stated(capsys):
    fit([averaging(), TaskAccuracy()], data=loaders())
    assert "never their average" in capsys.readouterr().out
