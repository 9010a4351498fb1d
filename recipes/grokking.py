"""Modular addition from a part of its table: the network memorises first, and generalises later."""

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor
from torch.nn.functional import one_hot

from geomcallbacks import Every, HeldOut, SetupError, geometry_suite

from .mlp import mlp
from .recipe import Optimization, Recipe


class Grokking(Recipe):
    """Trains an MLP on modular addition, from two one-hot numbers.

    Args:
        modulus: The sums are taken modulo this.
        train_share: The part of all pairs that is trained on. The rest is held out.
        hidden: The widths of the hidden layers.
        optimization: Weight decay is what makes it generalise.
        batch_size: Pairs in a training batch, or all of them if there are fewer.
        random_answers: Shuffle the table, as a negative control.
        every: When to measure.
        seed: Fixes the split and the batches.
    """

    def __init__(
        self,
        modulus: int = 41,
        train_share: float = 0.6,
        hidden: tuple[int, ...] = (128,),
        optimization: Optimization = Optimization(1e-2, 10, "none", 2.0, (0.9, 0.98)),
        batch_size: int = 512,
        random_answers: bool = False,
        every: Every | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(optimization, seed)
        if not 0 < train_share < 1:
            raise SetupError(f"train_share must be between 0 and 1, not {train_share}.")
        self.net = mlp(2 * modulus, list(hidden), modulus)
        rng = np.random.default_rng(seed)
        pairs = torch.from_numpy(np.stack(np.divmod(rng.permutation(modulus**2), modulus), 1))
        inputs, sums = one_hot(pairs, modulus).flatten(1).float(), pairs.sum(1) % modulus
        if random_answers:
            sums = sums[rng.permutation(len(sums))]
        split = round(train_share * len(sums))
        self.examples = inputs[:split], sums[:split]
        self.held_out = HeldOut((inputs[split:], sums[split:]), batch_size=512, model="net")
        self.trained_on = HeldOut(self.examples, size=256, batch_size=512, model="net")
        self.batch_size, self.every = min(batch_size, split), every

    def forward(self, pairs: Tensor) -> Tensor:
        return self.net(pairs)

    def make_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        inputs, sums = self.examples
        chosen = torch.from_numpy(rng.permutation(len(sums))[: self.batch_size])
        return inputs[chosen], sums[chosen]

    def measures(self) -> list[Callback]:
        return geometry_suite(self.held_out, train=self.trained_on, every=self.every)
