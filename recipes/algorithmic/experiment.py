"""The model, its data and what is measured."""

from typing import Literal

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor
from torch.nn.functional import cross_entropy

from geomcallbacks import (
    Every,
    HeldOut,
    LayerwiseCollapse,
    LinearProbe,
    PhaseDetector,
    RankMe,
    TaskAccuracy,
)

from ..recipe import Optimization, Recipe
from ..transformer import Size, language_model
from .data import TaskMixture
from .spelling import IGNORE, Spelling, Style
from .tasks import TASKS, select

PAPER_STEPS = [*range(0, 10_000, 100), *range(10_000, 50_000, 500), *range(50_000, 200_001, 2000)]


class Algorithmic(Recipe):
    """Trains a transformer on algorithmic tasks. The defaults are the paper's smallest model.

    Args:
        size: The transformer.
        optimization: The optimizer and its schedule.
        tasks: Names such as ``ADD2``, or families such as ``ADD``. Defaults to all 24.
        random_answers: Tasks whose answers are drawn at random, as a negative control.
        weights: How many times as often to train on some tasks or families as on the others.
        style: How problems are spelled.
        batch_size: Problems in a training batch.
        held_out: Problems of each task to measure on.
        every: When to measure. Defaults to the paper's steps.
        probe_every: When to fit probes, if not as often.
        seed: Fixes the data. ``--seed_everything`` fixes the initial weights.
        pool: Where the blocks are read: at each token of the answer, or at the end of the prompt.
    """

    works_ahead = True

    def __init__(
        self,
        size: Size = Size(),
        optimization: Optimization = Optimization(lr=3e-4, warmup=1000),
        tasks: list[str] | None = None,
        random_answers: list[str] | None = None,
        weights: dict[str, float] | None = None,
        style: Style = "characters",
        batch_size: int = 64,
        held_out: int = 200,
        every: Every | None = None,
        probe_every: Every | None = None,
        seed: int = 0,
        pool: Literal["answer", "prompt"] = "answer",
    ) -> None:
        super().__init__(optimization, seed)
        self.spelling = Spelling(style)
        self.net = language_model(size, len(self.spelling.vocabulary), self.spelling.context)
        self.data = TaskMixture(
            select(tasks) if tasks else TASKS,
            self.spelling,
            held_out=held_out,
            random_answers=select(random_answers or []),
            seed=seed,
            weights={task: w for name, w in (weights or {}).items() for task in select([name])},
        )
        self.batch_size = batch_size
        self._saves_padding = size.width >= 128  # below that, more calls cost more than padding
        self.every = PAPER_STEPS if every is None else every
        self.probe_every = self.every if probe_every is None else probe_every
        groups = {part.task.name: part.held_out for part in self.data.parts}
        small = [part.task.name for part in self.data.parts if part.overlaps]
        self.held_out = HeldOut(
            groups=groups, trained_on=small, size=held_out, batch_size=256, model="net", pool=pool
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens)

    def make_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        return self.data.batch(self.batch_size, rng)

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        if not self._saves_padding or inputs.device.type != "cpu":
            return super().loss(batch)
        # Half of a batch is padding. Short problems, run apart from long ones, need less of it.
        lengths, order = (targets != IGNORE).cumsum(1).argmax(1).add(1).sort()
        total = torch.zeros(())
        for rows in torch.arange(len(order)).tensor_split(
            [len(order) * 5 // 8, len(order) * 7 // 8]
        ):
            if len(rows):
                part = order[rows], slice(lengths[rows[-1]])
                logits = self(inputs[part]).flatten(0, 1)
                total = total + cross_entropy(logits, targets[part].flatten(), reduction="sum")
        return total / (targets != IGNORE).sum()

    def measures(self) -> list[Callback]:
        return [
            RankMe(self.held_out, every=self.every),
            LayerwiseCollapse(self.held_out, every=self.every, spectrum="covariance"),
            TaskAccuracy(self.held_out, every=self.every, unit="sequence"),
            LinearProbe(self.held_out, every=self.probe_every),
            PhaseDetector(),
        ]

    def on_fit_start(self) -> None:
        if small := self.held_out.trained_on:
            self.print(f"Too few problems to hold any out of training: {', '.join(small)}.")
