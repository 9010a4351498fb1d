"""Regression problems as sequences, and the best that can be done on them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from geomcallbacks import SetupError


@dataclass(frozen=True)
class Tasks:
    """Draws sequences of ``y = w·x + noise``, each with its own w. x and w are standard normal."""

    dimensions: int = 4
    pairs: int = 8
    noise_variance: float = 0.125

    def __post_init__(self) -> None:
        if self.dimensions < 1 or self.pairs < 2 or self.noise_variance <= 0:
            raise SetupError(
                f"Regression needs a dimension, two pairs and a positive noise variance: {self}."
            )

    def sample(
        self, count: int, rng: np.random.Generator, inputs: float = 1, tasks: float = 1
    ) -> tuple[Tensor, Tensor]:
        """Draws tokens ``(0, x₁), (y₁, 0), …, (0, xₖ)`` and every y. x and w can be scaled up."""
        x = inputs * rng.standard_normal((count, self.pairs, self.dimensions))
        w = tasks * rng.standard_normal((count, self.dimensions, 1))
        y = x @ w + self.noise_variance**0.5 * rng.standard_normal((count, self.pairs, 1))
        tokens = np.zeros((count, 2 * self.pairs - 1, 1 + self.dimensions))
        tokens[:, ::2, 1:], tokens[:, 1::2, :1] = x, y[:, :-1]
        return torch.from_numpy(tokens).float(), torch.from_numpy(y).float()

    def ridge(self, tokens: Tensor) -> Tensor:
        """Returns each y's posterior mean given the pairs before it, which has the least error."""
        x, y = tokens[:, ::2, 1:].double(), tokens[:, 1::2, :1].double()
        gram = (x[:, :-1, :, None] * x[:, :-1, None]).cumsum(1)
        prior = self.noise_variance * torch.eye(self.dimensions).to(x)
        w = torch.linalg.solve(gram + prior, (x[:, :-1] * y).cumsum(1))
        later = (x[:, 1:] * w).sum(-1, keepdim=True)
        return torch.cat([torch.zeros_like(later[:, :1]), later], 1)
