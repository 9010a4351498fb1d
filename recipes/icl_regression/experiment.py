"""The model, its data and what is measured."""

from typing import Any

import numpy as np
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from geomcallbacks import (
    AttentionPatterns,
    Every,
    HeldOut,
    Measure,
    PhaseDetector,
    RankMe,
    TaskAccuracy,
)

from ..recipe import Optimization, Recipe
from ..stages import Chains
from ..transformer import Size, Transformer
from .behavior import Behavior
from .tasks import Tasks

_ONE_CYCLE = Optimization(3e-3, warmup=250_000, decay="linear", weight_decay=0, betas=(0.9, 0.999))
_POSITION_SCALE = 0.2
_HELD_OUT_STREAM, _LLC_STREAM = 2**31, 2**31 + 1  # in the place of a training batch's rank


class Regressor(Transformer):
    """Predicts each y at the token of its x."""

    def __init__(self, size: Size, tasks: Tasks) -> None:
        embedding, head = nn.Linear(1 + tasks.dimensions, size.width), nn.Linear(size.width, 1)
        super().__init__(size, 2 * tasks.pairs - 1, embedding, head)
        # From a language model's tiny weights, a narrow model predicts zero for thousands of steps.
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
        nn.init.normal_(self.positions.weight, std=_POSITION_SCALE)

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs)[:, ::2]


class InContextRegression(Recipe):
    """Trains a transformer on linear regression in context. The defaults are the paper's.

    Args:
        tasks: The regression problems.
        size: The transformer.
        optimization: The optimizer and its schedule.
        batch_size: Sequences in a training batch.
        held_out: Sequences of each group to measure on.
        scales: Each adds a group with x that many times larger, and one with w.
        every: When to measure.
        llc: The LLC's sampler. ``null`` leaves the LLC out.
        llc_every: When to estimate the LLC.
        seed: Fixes the data. ``--seed_everything`` fixes the initial weights.
    """

    works_ahead = True

    def __init__(
        self,
        tasks: Tasks = Tasks(),
        size: Size = Size(layers=2, width=64, heads=4, mlp_ratio=1),
        optimization: Optimization = _ONE_CYCLE,
        batch_size: int = 256,
        held_out: int = 2048,
        scales: tuple[float, ...] = (3, 10),
        every: Every | None = None,
        llc: Chains | None = Chains(),
        llc_every: Every | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(optimization, seed)
        self.net = Regressor(size, tasks)
        self.tasks, self.batch_size, self.held_out = tasks, batch_size, held_out
        self.every, self.llc, self.llc_every = every, llc, llc_every
        scaled = {f"{part}_x{s:g}": {part: s} for part in ("inputs", "tasks") for s in scales}
        # The same draws for every group, so that they differ by the scale alone.
        self.groups = {
            name: tasks.sample(held_out, np.random.default_rng([seed, _HELD_OUT_STREAM]), **scale)
            for name, scale in {"val": {}, **scaled}.items()
        }

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens)

    def make_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        return self.tasks.sample(self.batch_size, rng)

    def loss(self, batch: Any) -> Tensor:
        tokens, y = batch
        return mse_loss(self(tokens), y)

    def measures(self) -> list[Callback]:
        usual, behavior = self._held_out("val"), Behavior(self.tasks, self.net)
        callbacks: list[Callback] = [
            RankMe(usual, every=self.every),
            TaskAccuracy(self._held_out(*self.groups), every=self.every),
            AttentionPatterns(usual, every=self.every),
            Measure(usual, function=behavior, metrics=behavior.metrics, every=self.every),
            PhaseDetector(behavior={"val": "heldout_r2"}),
        ]
        if self.llc is not None:
            rng = np.random.default_rng([self.seed, _LLC_STREAM])
            sampled = self.tasks.sample(self.llc.examples, rng)
            callbacks.append(self.llc.callback("val", sampled, self.llc_every))
        return callbacks

    def _held_out(self, *groups: str) -> HeldOut:
        chosen = {name: self.groups[name] for name in groups}
        return HeldOut(groups=chosen, size=self.held_out, batch_size=256, model="net", pool="last")
