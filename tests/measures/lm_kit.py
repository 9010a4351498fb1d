"""A module and a Trainer for the tests in this folder."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader


class Wrapped(LightningModule):
    """Trains ``net`` to shrink its output on one batch."""

    def __init__(self, net, batch):
        super().__init__()
        self.net, self.batch = net, batch

    def training_step(self, batch, _):
        output = self.net(**batch) if isinstance(batch, dict) else self.net(batch)
        return (output if isinstance(output, torch.Tensor) else output[0]).square().mean()

    def train_dataloader(self):
        return DataLoader([self.batch] * 8, batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, callbacks=(), steps=1, ckpt_path=None, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    settings = {"logger": False, "enable_checkpointing": False, **quiet, **settings}
    trainer = Trainer(max_steps=steps, callbacks=list(callbacks), accelerator="cpu", **settings)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
