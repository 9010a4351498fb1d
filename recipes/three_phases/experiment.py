"""Linear features and a linear classifier, under full-batch gradient descent."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from geomcallbacks import (
    Every,
    HeldOut,
    LogSpaced,
    Measure,
    PhaseDetector,
    RankMe,
    SetupError,
    TaskAccuracy,
)

from ..recipe import Optimization, Recipe


class ThreePhases(Recipe):
    """Trains a classifier on orthonormal inputs. None is held out, as nothing can generalise.

    Args:
        counts: The examples of each class. Equal counts are the first control.
        dimensions: The features. As many as there are classes is the second control.
        lr: The step size.
        initial_scale: The standard deviation of the initial weights.
        every: When to measure.
    """

    def __init__(
        self,
        counts: tuple[int, ...] = (32, 16, 11, 8, 6, 5, 5, 4, 4, 3, 3, 3, 2, 2, 2, 2),
        dimensions: int = 4,
        lr: float = 4.0,
        initial_scale: float = 0.03,
        every: Every | None = None,
    ) -> None:
        super().__init__(Optimization(lr), seed=0)
        if len(counts) < 2 or min(counts) < 1 or dimensions < 2:
            raise SetupError(
                "The toy needs two classes, an example of each, and two dimensions. It has counts "
                f"{counts} and {dimensions} dimensions."
            )
        self.examples = torch.eye(sum(counts)), torch.repeat_interleave(torch.tensor(counts))
        self.every = LogSpaced(per_decade=20, max_gap=None) if every is None else every
        features = nn.Linear(sum(counts), dimensions, bias=False)
        classifier = nn.Linear(dimensions, len(counts), bias=False)
        self.net = nn.Sequential(OrderedDict(features=features, classifier=classifier))
        for weight in self.parameters():
            nn.init.normal_(weight, std=initial_scale)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def make_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        return self.examples

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), self.optimization.lr)

    def measures(self) -> list[Callback]:
        count, labels = len(self.examples[0]), self.examples[1]
        data = HeldOut(groups={"train": self.examples}, size=count, batch_size=count, model="net")
        metrics = [f"class_probability/{label}" for label in labels.unique().tolist()]
        return [
            RankMe(data, every=self.every, layer="features", spectrum="covariance"),
            TaskAccuracy(data, every=self.every),
            Measure(data, function=class_probabilities, metrics=metrics, every=self.every),
            PhaseDetector(),
        ]


def class_probabilities(net: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """Returns each class's mean probability of the right answer, to show the order of learning."""
    [(inputs, labels)] = batches
    right = net(inputs).float().softmax(-1).gather(1, labels[:, None])[:, 0]
    means = labels.bincount(right) / labels.bincount()
    return {f"class_probability/{label}": mean for label, mean in enumerate(means)}
