"""Learning from two views of each example, and the collapse that this invites."""

import math
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, mse_loss, normalize

from geomcallbacks import Every, HeldOut, KNNProbe, LiDAR, geometry_suite

from .recipe import Optimization, Recipe

Batch = tuple[Tensor, Tensor, Tensor]
"""Two views, and the classes."""

_LENGTH, _CLASSES, _HARMONICS = 32, 10, 4
_OWN_SHAPE, _NOISE = 0.3, 0.3


class SelfSupervised(Recipe):
    """Trains an MLP on short periodic signals at a random phase, without their classes.

    A class is a waveform. Its phase hides it from a linear probe, so the probes' accuracy shows
    whether the encoder has learnt to ignore what the augmentation changes.

    Args:
        objective: SimSiam (arXiv 2011.10566), SimCLR (2002.05709) or VICReg (2105.04906).
        stop_gradient: Without it, SimSiam collapses.
        temperature: SimCLR's.
        covariance: The weight of VICReg's term against redundant features.
        width: Of the representation. Hidden layers are twice as wide.
        optimization: The optimizer and its schedule.
        batch_size: Fresh examples in a training batch.
        held_out: Examples to measure on.
        every: When to measure.
        seed: Fixes the waveforms and the data.
    """

    def __init__(
        self,
        objective: Literal["simsiam", "simclr", "vicreg"] = "simsiam",
        stop_gradient: bool = True,
        temperature: float = 0.2,
        covariance: float = 1.0,
        width: int = 64,
        optimization: Optimization = Optimization(3e-3, 20, "cosine", 0.1),
        batch_size: int = 256,
        held_out: int = 1024,
        every: Every | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(optimization, seed)
        self.encoder = nn.Sequential(*_layer(_LENGTH, 2 * width), *_layer(2 * width, width))
        self.projector = _head(width, 2 * width)
        self.predictor = _head(width, width // 2) if objective == "simsiam" else nn.Identity()
        self.objective, self.stop_gradient = objective, stop_gradient
        self.temperature, self.covariance = temperature, covariance
        rng = np.random.default_rng([seed, _LENGTH])
        self.waveforms = rng.normal(size=(_CLASSES, _HARMONICS, 2))
        examples = self._examples(held_out, rng)
        self.held_out = HeldOut(examples, size=held_out, batch_size=512, labels=_classes_of)
        self.batch_size, self.every = batch_size, every

    def forward(self, signals: Tensor) -> Tensor:
        return self.projector(self.encoder(signals))

    def make_batch(self, rng: np.random.Generator) -> Batch:
        return self._examples(self.batch_size, rng)

    def loss(self, batch: Any) -> Tensor:
        a, b = map(self, batch[:2])
        if self.objective == "simclr":
            similarity = normalize(a) @ normalize(b).T / self.temperature
            pairs = torch.arange(len(a), device=a.device)
            return (cross_entropy(similarity, pairs) + cross_entropy(similarity.T, pairs)) / 2
        if self.objective == "vicreg":
            return 25 * mse_loss(a, b) + self._vicreg_penalty(a) + self._vicreg_penalty(b)
        goals = (b.detach(), a.detach()) if self.stop_gradient else (b, a)
        guesses = self.predictor(a), self.predictor(b)
        return -torch.cat(list(map(cosine_similarity, guesses, goals))).mean()

    def measures(self) -> list[Callback]:
        shared: dict[str, Any] = {"every": self.every, "layer": "encoder"}
        return [
            *geometry_suite(self.held_out, layers=["encoder.2", "encoder"], **shared),
            KNNProbe(self.held_out, **shared),
            LiDAR(self.held_out, augment=_another_view, **shared),
        ]

    def _examples(self, count: int, rng: np.random.Generator) -> Batch:
        classes = rng.integers(_CLASSES, size=count)
        shapes = self.waveforms[classes] + _OWN_SHAPE * rng.normal(size=(count, _HARMONICS, 2))
        angles = np.outer(1 + np.arange(_HARMONICS), np.arange(_LENGTH)) * 2 * math.pi / _LENGTH
        signals = (shapes[..., 0] @ np.cos(angles) + shapes[..., 1] @ np.sin(angles)) / 2
        clean = torch.from_numpy(signals).float()
        return view(clean, rng), view(clean, rng), torch.from_numpy(classes)

    def _vicreg_penalty(self, z: Tensor) -> Tensor:
        moments = z.T.cov()
        too_narrow = (1 - (moments.diagonal() + 1e-4).sqrt()).relu().mean()
        redundant = (moments.square().sum() - moments.diagonal().square().sum()) / z.shape[1]
        return 12.5 * too_narrow + self.covariance * redundant


def view(signals: Tensor, rng: np.random.Generator) -> Tensor:
    """Returns the signals at another phase, and with noise."""
    places = (np.arange(_LENGTH) + rng.integers(_LENGTH, size=(len(signals), 1))) % _LENGTH
    noise = torch.from_numpy(_NOISE * rng.normal(size=signals.shape)).to(signals)
    return signals.gather(1, torch.from_numpy(places).to(signals.device)) + noise


def _another_view(batch: Batch) -> Batch:
    return view(batch[0], np.random.default_rng(int(torch.randint(2**31, ())))), *batch[1:]


def _classes_of(batch: Batch) -> Tensor:
    return batch[2]


def _layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]


def _head(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(*_layer(width, hidden), nn.Linear(hidden, width))
