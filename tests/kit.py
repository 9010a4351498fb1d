"""Small models and data for the tests."""

from importlib.metadata import version

import lightning.pytorch as pl
import pytest
import torch
from packaging.version import Version
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


def has(**lowest):
    return all(Version(version(name)) >= Version(least) for name, least in lowest.items())


def needs(**lowest):
    """Skips a test of something that older releases of a library lack."""
    return pytest.mark.skipif(not has(**lowest), reason=f"needs {lowest}")


def blobs(count=96, seed=0, features=8, classes=3):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    inputs = torch.randn(count, features, generator=generator) + 2 * torch.eye(features)[labels]
    return TensorDataset(inputs, labels)


def loaders(batch_size=16):
    return DataLoader(blobs(), batch_size, shuffle=True), DataLoader(blobs(70, 1), batch_size)


def small_mlp():
    return nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 3)
    )


class Classifying:
    """The steps of a classifier, for a LightningModule of either package."""

    def __init__(self, make_net=small_mlp, lr=0.02):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.lr = make_net(), lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        loss = cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, _, dataloader_idx=0):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)


class Classifier(Classifying, pl.LightningModule):
    pass


class ConfigurableClassifier(Classifier):
    """For LightningCLI: it takes no arguments, and has its own data."""

    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return DataLoader(blobs(), 16)

    def val_dataloader(self):
        return DataLoader(blobs(8), 4)


def make_trainer(callbacks=(), package=pl, **options):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "log_every_n_steps": 1,
    }
    if "max_epochs" not in options:
        quiet["max_steps"] = 8
    return package.Trainer(callbacks=list(callbacks), **(quiet | options))


def fit(callbacks=(), model=None, data=None, ckpt_path=None, weights_only=None, **options):
    trainer = make_trainer(callbacks, **options)
    loading = {"weights_only": weights_only} if has(lightning="2.6") else {}
    model, data = model or Classifier(), data or loaders()
    trainer.fit(model, *data, ckpt_path=ckpt_path, **loading)
    return trainer


def reference_rankme(rows):
    values = torch.linalg.svdvals(rows.detach().double())
    shares = values[values > 0] / values.sum()
    return float(torch.exp(-(shares * shares.log()).sum()))


def last(history, key):
    return history.series(key)[1][-1]
