"""Stochastic gradient Langevin dynamics (SGLD), held near one point of a loss landscape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from ..tensors import require_finite
from .vectors import WHOLE, Space


class Losses(Protocol):
    """Gives the losses of ``batches`` minibatches, for ``width`` chains at once."""

    batches: int
    width: int

    def __call__(self, weights: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """Returns the losses and gradients at ``(chains, size)`` weights."""

    def at_center(self, index: int) -> Tensor: ...


SamplerName = Literal["sgld", "rmsprop"]

_CORRECTION_BYTES = 2**29
_STEPS_BETWEEN_CHECKS = 32  # each is a host sync
_POWER_ITERATIONS = 12
_NOISE_PROBES = 8  # in a stretch, at most
_STEPS_BETWEEN_VIRIALS = 4
_MEMORY = 32  # steps
_BATCH_ORDER, _CHAIN_NOISE, _POWER_START = range(3)


@dataclass(frozen=True)
class Sampling:
    """Holds the settings for sampling ``exp(-nbeta L(w) - localization |w - w*|² / 2)``."""

    nbeta: float
    localization: float
    chains: int
    draws: int | Literal["auto"]
    burn_in: int | None
    sampler: SamplerName = "sgld"
    momentum: float = 0.0
    seed: int = 0

    @property
    def steps(self) -> float:
        """Of one chain. They aren't limited here if the draws are automatic."""
        return math.inf if self.draws == "auto" else (self.burn_in or 0) + self.draws


class Langevin:
    """Runs chains from ``center``. The minibatches' losses must average to the full loss.

    Two things set it apart from the textbook sampler, and neither changes the target density.
    Each step's noise is the mean of two successive draws (Leimkuhler and Matthews), which samples
    a quadratic loss exactly at any stable step size. And how a minibatch differs from the full
    data at the centre is subtracted, from its loss and, where that pays, its gradient: as much of
    that difference as the chain has found to last where it is.

    Attributes:
        preconditioner: Each weight's share of the step size.
    """

    def __init__(
        self,
        losses: Losses,
        center: Tensor,
        sampling: Sampling,
        tick: Callable[[int], object] = lambda _: None,
        space: Space = WHOLE,
    ) -> None:
        self.center, self.sampling, self.space, self.tick = center, sampling, space, tick
        self._losses, self.batches, self.width = losses, losses.batches, losses.width
        self.size, self.turns = space.size(center), math.ceil(sampling.chains / losses.width)
        self.preconditioner: Tensor | None = None
        self._baseline: dict[int, Tensor] = {}
        self._corrections: Tensor | None = None
        fits = self.batches * self.size * center.itemsize / space.slices <= _CORRECTION_BYTES
        if fits and 1 < self.batches <= self.turns * sampling.steps:  # or it costs the most
            self._corrections = center.new_empty(self.batches, len(center))
            for batch in range(self.batches):
                [self._baseline[batch]], [self._corrections[batch]] = losses(center[None], batch)
            self._corrections -= self._corrections.mean(0)
            self._squares = space.total(self._corrections.norm(dim=1).square())
        self.baseline(0)
        self.require_finite_baseline()

    def baseline(self, batch: int) -> Tensor:
        """Returns a minibatch's loss at the centre."""
        if batch not in self._baseline:
            self._baseline[batch] = self._losses.at_center(batch)
        return self._baseline[batch]

    def require_finite_baseline(self) -> None:
        require_finite(torch.stack([*self._baseline.values()]), "The losses")

    def stiffness(self, weights: Tensor) -> float:
        """Returns the potential's largest curvature. Steps above ``4 / stiffness`` are unstable.

        It comes from differences of gradients over the distance that a chain moves in that
        direction, so it needs no second derivative and sees the kinks of a ReLU network.
        """
        root = 1.0 if self.preconditioner is None else self.preconditioner.sqrt()
        direction = torch.empty_like(weights).normal_(generator=self.generator(_POWER_START, 0))
        size, length = self._norm(direction), self._norm(weights)
        force = self.evaluate(weights[None], 0)[1][0]
        nearest = 100 * torch.finfo(weights.dtype).eps * length + 1e-12
        distance = 1e-2 * (1 + length / math.sqrt(self.size))
        # A random start has about 1 / √size of the stiffest direction.
        for _ in range(min(_POWER_ITERATIONS, 3 + self.size.bit_length() // 2)):
            moved = direction.mul_(root * distance / size).add_(weights)
            direction = self.evaluate(moved[None], 0)[1][0].sub_(force).mul_(root / distance)
            size = self._norm(direction).clamp(min=1e-12)
            distance = (distance * size.rsqrt()).sqrt().clamp(min=nearest)
        return float(size)

    def evaluate(
        self,
        weights: Tensor,
        batch: int,
        share: Tensor | None = None,
        tracker: "_CorrectionShare | None" = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss above the centre's, and the gradient of the potential.

        Args:
            share: By chain, how much of the minibatch's difference at the centre to subtract.
        """
        losses, gradients = self._losses(weights, batch)
        losses, offsets = losses - self.baseline(batch), weights - self.center
        if self._corrections is not None and share is not None:
            correction = self._corrections[batch]
            if tracker:
                tracker.observe(self.space.total(gradients @ correction), self._squares[batch])
            losses = losses.addcmul(self.space.total(offsets @ correction), share, value=-1)
            gradients = gradients.addr(share, correction, alpha=-1)
        force = offsets.mul_(self.sampling.localization).add_(gradients, alpha=self.sampling.nbeta)
        return losses, force

    def generator(self, purpose: int, index: int) -> torch.Generator:
        seed = np.random.SeedSequence([self.sampling.seed, purpose, index]).generate_state(1)
        return self.space.generator(int(seed[0]), self.center.device)

    def _norm(self, vector: Tensor) -> Tensor:
        return self.space.total(vector.norm().square()).sqrt()


class Walk:
    """Moves some chains together. Each one's path depends only on its number and the seed.

    Attributes:
        weights: Where they are.
        order: The minibatch of each step so far.
        squares: If it is set, the squared forces are added to it.
    """

    def __init__(self, sampler: Langevin, chains: Sequence[int], step_size: float) -> None:
        self._sampler, self.chains, self._step_size = sampler, chains, step_size
        self._generators = [sampler.generator(_CHAIN_NOISE, chain) for chain in chains]
        own = chains[0] * (sampler.width == 1)  # or their noise wouldn't average out over chains
        self._shuffler = np.random.default_rng([sampler.sampling.seed, _BATCH_ORDER, own])
        self.weights = sampler.center.repeat(len(chains), 1)
        self.order: list[int] = []
        self.squares: Tensor | None = None
        # BAOAB, in units of half a step's move. With no momentum it is SGLD with averaged noise.
        self._spread = math.sqrt(step_size) / 2
        self._velocity = self._noise(torch.empty_like(self.weights)).mul_(self._spread)
        self._tracker = _CorrectionShare(self.weights.new_ones(len(chains)))
        self._excess: list[Tensor] = []
        self._virials: dict[int, Tensor] = {}
        self._noises: dict[int, Tensor] = {}

    def go_to(self, end: int) -> None:
        """Goes on to this step, in shuffled passes through the minibatches. A new one starts."""
        start, batches = len(self.order), self._sampler.batches
        while len(self.order) < end:
            self.order += self._shuffler.permutation(batches)[: end - len(self.order)].tolist()
        is_probed = batches > 1 and (0 in self.chains or self._sampler.width > 1)
        probes = min(_NOISE_PROBES, 1 + (end - start) // 8) * is_probed
        probed = np.linspace(end - 1, start, probes + 1, dtype=int)[:-1].tolist()
        for step in range(start, end):
            self._step(step, step in probed)
            if (step + 1) % _STEPS_BETWEEN_CHECKS == 0 and not self._excess[-1].isfinite().any():
                self._excess += self._excess[-1:] * (end - step - 1)
                break

    def excess(self) -> Tensor:
        """Returns ``(chains, steps)``: the loss above the centre's. NaN after a divergence."""
        excess, sampler = torch.stack(self._excess, 1).cpu().double(), self._sampler
        if not excess.isfinite().all():
            sampler.require_finite_baseline()
        # In equilibrium nβ times the excess is at most about the number of weights.
        bounded = sampler.sampling.nbeta * excess < 1000 + 10 * sampler.size
        return excess.where(bounded.cummin(1).values & excess.isfinite(), math.nan)

    def reach(self, since: int) -> Tensor:
        """Returns the share of all directions in which each chain has spread as far as it will.

        In equilibrium, the offset times the potential's gradient averages 1 in every direction.
        """
        return self._mean_since(since, self._virials, self.weights[:, 0]) / self._sampler.size

    def heat(self, since: int) -> float:
        """Returns roughly what minibatch noise adds to ``nbeta`` times the mean loss."""
        momentum = self._sampler.sampling.momentum
        variance = float(self._mean_since(since, self._noises, self.weights[0, 0]))
        # Noise of variance s in a direction's force raises its temperature by ε s / 4.
        return self._step_size * (1 + momentum) / (1 - momentum) * variance / 8

    def _step(self, step: int, is_probed: bool) -> None:
        sampler, weights, velocity = self._sampler, self.weights, self._velocity
        momentum, scale = sampler.sampling.momentum, sampler.preconditioner
        batch, share = self.order[step], self._tracker.share
        excess, force = sampler.evaluate(weights, batch, share, self._tracker)
        self._excess.append(excess)
        if step % _STEPS_BETWEEN_VIRIALS == _STEPS_BETWEEN_VIRIALS - 1:
            self._virials[step] = (weights - sampler.center).mul_(force).sum(1)
        if is_probed:  # another minibatch at the same place shows the force's variance
            other = (batch + sampler.batches // 2) % sampler.batches
            squares = sampler.evaluate(weights, other, share)[1].sub_(force).square_()
            squares = squares if scale is None else squares.mul_(scale)
            self._noises[step] = squares.sum() / (2 * len(weights))
        if self.squares is not None:
            self.squares += force.square().mean(0)
        velocity.sub_(force if scale is None else force.mul_(scale), alpha=self._step_size / 2)
        weights += velocity
        kick = self._spread * math.sqrt(1 - momentum**2)
        weights += velocity.mul_(momentum).add_(self._noise(force), alpha=kick)
        sampler.tick(len(weights))

    def _noise(self, out: Tensor) -> Tensor:
        for row, generator in zip(out, self._generators, strict=True):
            row.normal_(generator=generator)
        scale = self._sampler.preconditioner
        return out if scale is None else out.mul_(scale.sqrt())

    def _mean_since(self, first: int, by_step: dict[int, Tensor], like: Tensor) -> Tensor:
        if not (found := [value for step, value in by_step.items() if step >= first]):
            return torch.zeros(like.shape, dtype=torch.float64)
        return self._sampler.space.total(torch.stack(found).mean(0)).cpu().double()


class _CorrectionShare:
    """Tracks, by chain, the slope of minibatches' gradients on their differences at the centre.

    It is 1 where the loss is nearly quadratic. A network's chain soon leaves those differences
    behind, and subtracting them would then add noise.
    """

    def __init__(self, share: Tensor) -> None:
        self.share = share
        self._products, self._squares = torch.zeros_like(share), share.new_zeros(())

    def observe(self, products: Tensor, square: Tensor) -> None:
        self._products.lerp_(products.to(self.share), 1 / _MEMORY)
        self._squares.lerp_(square, 1 / _MEMORY)
        self.share = (self._products / self._squares).nan_to_num_(0).clamp_(0, 1)
