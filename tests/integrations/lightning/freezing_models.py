"""A small model and a record of the steps at which its tensors change."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.05, weight_decay=0.5),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.5),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2),
}


def make_model(package=pl, optimizer="adamw"):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(4, 6)
            self.middle = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.BatchNorm1d(6))
            self.head = nn.Linear(6, 3)
            self.changed = {name: [] for name in self.state_dict()}

        def forward(self, x):
            return self.head(self.middle(self.first(x)))

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return OPTIMIZERS[optimizer](self.parameters())

        def on_train_batch_start(self, *_):
            self.step = self.global_step
            self.before = {name: value.clone() for name, value in self.state_dict().items()}

        def on_train_batch_end(self, *_):
            for name, value in self.state_dict().items():
                if not torch.equal(value, self.before[name]):
                    self.changed[name.replace("_orig_mod.", "")].append(self.step)

        def moved(self, layer):
            """The steps at which anything in a layer changed."""
            inside = (steps for name, steps in self.changed.items() if name.startswith(layer))
            return sorted(set().union(*inside))

    torch.manual_seed(0)
    return Model()


def make_batches(count=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 16, 4, generator=generator)
    return DataLoader([(x, x[:, :3].argmax(1)) for x in inputs], batch_size=None)


def make_trainer(*callbacks, package=pl, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = quiet | {"max_steps": 8, "enable_checkpointing": False} | options
    return package.Trainer(callbacks=list(callbacks), **options)
