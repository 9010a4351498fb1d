"""Sparse parity: a long plateau at chance, and then a sudden jump."""

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor

from geomcallbacks import Every, HeldOut, SetupError, geometry_suite

from .mlp import mlp
from .recipe import Optimization, Recipe


class SparseParity(Recipe):
    """Trains an MLP on the parity of a few hidden bits. Further inputs tell several tasks apart.

    Args:
        bits: The length of the input.
        degrees: For each task, how many bits count. 0 gives random answers, as a control.
        hidden: The widths of the hidden layers.
        optimization: The optimizer and its schedule.
        batch_size: Fresh examples in a training batch.
        held_out: Examples of each task to measure on.
        every: When to measure.
        seed: Fixes the hidden bits and the data.
    """

    def __init__(
        self,
        bits: int = 30,
        degrees: tuple[int, ...] = (3,),
        hidden: tuple[int, ...] = (128,),
        optimization: Optimization = Optimization(1e-3, 10, "none", 0.01),
        batch_size: int = 128,
        held_out: int = 512,
        every: Every | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(optimization, seed)
        if not degrees or not 0 <= min(degrees) <= max(degrees) <= bits:
            raise SetupError(f"degrees must be between 0 and bits ({bits}), not {degrees}.")
        self.net = mlp(bits + len(degrees), list(hidden), 2)
        rng = np.random.default_rng([seed, bits])
        self.counted = np.stack([rng.permutation(bits) < degree for degree in degrees])
        groups = {
            f"task{task + 1}-{f'degree{degree}' if degree else 'random'}": self._examples(
                np.full(held_out, task), rng
            )
            for task, degree in enumerate(degrees)
        }
        self.held_out = HeldOut(groups=groups, size=held_out, batch_size=512, model="net")
        self.batch_size, self.every = batch_size, every

    def forward(self, bits: Tensor) -> Tensor:
        return self.net(bits)

    def make_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        return self._examples(rng.integers(len(self.counted), size=self.batch_size), rng)

    def measures(self) -> list[Callback]:
        return geometry_suite(self.held_out, every=self.every)

    def _examples(self, tasks: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        counted = self.counted[tasks]
        bits = rng.integers(2, size=counted.shape)
        guesses = rng.integers(2, size=len(tasks))
        answers = np.where(counted.any(1), (bits * counted).sum(1) % 2, guesses)
        inputs = np.hstack([2 * bits - 1, np.eye(len(self.counted))[tasks]])
        return torch.from_numpy(inputs).float(), torch.from_numpy(answers)
