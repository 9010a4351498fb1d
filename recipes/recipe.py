"""The training code that the recipes share."""

import math
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import suggested_max_num_workers
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from geomcallbacks import SetupError

_WORKERS = 4


@dataclass(frozen=True)
class Optimization:
    """Holds the settings of AdamW and its linear warm-up. Biases and norms don't decay."""

    lr: float = 1e-3
    warmup: int = 100
    decay: Literal["cosine", "linear", "none"] = "cosine"
    weight_decay: float = 0.1
    betas: tuple[float, float] = (0.9, 0.95)

    def factor(self, step: int, total: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        progress = min(1.0, (step - self.warmup) / max(1, total - self.warmup))
        if self.decay == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress if self.decay == "linear" else 1.0


class Recipe(LightningModule, ABC):
    """Trains on batches that are made on the fly. ``trainer.max_steps`` sets the length."""

    works_ahead = False
    """True if ``make_batch`` reads no weights, so that other processes can feed a GPU."""

    def __init__(self, optimization: Optimization, seed: int) -> None:
        super().__init__()
        self.optimization, self.seed = optimization, seed

    @abstractmethod
    def make_batch(self, rng: np.random.Generator) -> Any:
        """Returns one training batch, with no randomness but ``rng``."""

    @abstractmethod
    def measures(self) -> list[Callback]:
        """Returns the callbacks that this experiment is about."""

    def loss(self, batch: Any) -> Tensor:
        inputs, targets = batch[:2]
        return cross_entropy(self(inputs).flatten(0, -2), targets.flatten())

    def training_step(self, batch: Any, _: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_callbacks(self) -> list[Callback]:
        # One that was given to the Trainer replaces the recipe's own of that class.
        given = {type(callback) for callback in self.trainer.callbacks}  # type: ignore[attr-defined]
        return [callback for callback in self.measures() if type(callback) not in given]

    def configure_optimizers(self) -> Any:
        settings = self.optimization
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p.ndim > 1]},
            {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        # Lightning can't clip gradients for a fused optimizer in mixed precision.
        fused = not str(self.trainer.precision).endswith("mixed")
        optimizer = torch.optim.AdamW(
            groups, settings.lr, settings.betas, weight_decay=settings.weight_decay, fused=fused
        )
        total = self._total_steps()
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: settings.factor(n, total)
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self) -> "Batches":
        trainer = self.trainer
        per_step = trainer.accumulate_grad_batches
        return Batches(
            lambda n: self.make_batch(np.random.default_rng([self.seed, trainer.global_rank, n])),
            first=trainer.global_step * per_step,
            total=self._total_steps() * per_step,
            workers=self._workers(),
        )

    def _workers(self) -> int:
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        if not (self.works_ahead and can_fork and self.trainer.strategy.root_device.type == "cuda"):
            return 0
        return min(_WORKERS, suggested_max_num_workers(self.trainer.num_devices))

    def _total_steps(self) -> int:
        if self.trainer.max_steps < 1:
            raise SetupError("A recipe's data is endless. Set --trainer.max_steps.")
        return self.trainer.max_steps


@dataclass(frozen=True)
class Batches:
    """Makes batch n from n alone, so that a resumed run sees what an unbroken one would have."""

    make: Callable[[int], Any]
    first: int
    total: int
    workers: int = 0

    def __len__(self) -> int:
        return self.total

    def __iter__(self) -> Iterator[Any]:
        numbers = range(self.first, self.total)
        if not self.workers:
            return map(self.make, numbers)
        loader: DataLoader[int] = DataLoader(
            numbers,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=self.make,  # type: ignore[arg-type]
            num_workers=self.workers,
            pin_memory=torch.cuda.is_available(),
            multiprocessing_context="fork",
            generator=torch.Generator(),  # or it would draw from training's
        )
        return iter(loader)
