"""Stochastic gradient Langevin dynamics (SGLD), held near one point of a loss landscape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..tensors import require_finite
from .vectors import WHOLE, Space

Losses = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From ``(chains, size)`` weights and a minibatch's index to the losses and their gradients."""

SamplerName = Literal["sgld", "rmsprop"]

_CORRECTION_BYTES = 2**29
_STEPS_BETWEEN_CHECKS = 32  # each is a host sync
_POWER_ITERATIONS = 12
_NOISE_PROBES = 8
_MEMORY = 32  # steps
_BATCH_ORDER, _CHAIN_NOISE, _POWER_START = range(3)


@dataclass(frozen=True)
class Sampling:
    """Holds the settings for sampling ``exp(-nbeta L(w) - localization |w - w*|² / 2)``."""

    nbeta: float
    localization: float
    chains: int
    draws: int
    burn_in: int
    sampler: SamplerName = "sgld"
    momentum: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Walk:
    """Holds the losses along some chains, and where the first one ended."""

    excess: Tensor
    """``(chains, steps)``: the loss above the centre's. NaN for a chain that diverged."""
    end: Tensor
    """Where the first chain ended."""
    heat: float
    """Roughly what minibatch noise adds to ``nbeta`` times the mean loss. Only chain 0 tells."""
    mean_square_force: Tensor | None


class Langevin:
    """Runs chains from ``center``. The minibatches' losses must average to the full loss.

    Two things set it apart from the textbook sampler, and neither changes the target density.
    Each step's noise is the mean of two successive draws (Leimkuhler and Matthews), which samples
    a quadratic loss exactly at any stable step size. And how a minibatch differs from the full
    data at the centre is subtracted, from its loss and, memory allowing, its gradient: as much of
    that difference as the chain has found to last where it is.

    Args:
        in_turn: Whether chains run one at a time. Each then has its own order of minibatches,
            whose noise would otherwise not average out over them.

    Attributes:
        preconditioner: Each weight's share of the step size.
    """

    def __init__(
        self,
        losses: Losses,
        center: Tensor,
        batches: int,
        sampling: Sampling,
        tick: Callable[[int], object] = lambda _: None,
        space: Space = WHOLE,
        in_turn: bool = False,
    ) -> None:
        self.center, self.sampling, self.space = center, sampling, space
        self.size, self._in_turn = space.size(center), in_turn
        self.preconditioner: Tensor | None = None
        self._losses, self.batches, self._tick = losses, batches, tick
        self._corrections: Tensor | None = None
        needed = batches * self.size * center.itemsize / space.slices
        if batches > 1 and needed <= _CORRECTION_BYTES:
            self._corrections = center.new_empty(batches, len(center))
        baseline = []
        for batch in range(batches):
            loss, gradient = losses(center[None], batch)
            baseline.append(loss[0])
            if self._corrections is not None:
                self._corrections[batch] = gradient[0]
        self._baseline = torch.stack(baseline)
        require_finite(self._baseline, "The losses")
        if self._corrections is not None:
            self._corrections -= self._corrections.mean(0)
            self._squares = space.total(self._corrections.norm(dim=1).square())

    def walk(
        self, chains: Sequence[int], steps: int, step_size: float, track_force: bool = False
    ) -> Walk:
        """Runs these chains. Each one's path depends only on its number and the seed."""
        generators = [self._generator(_CHAIN_NOISE, chain) for chain in chains]
        weights = self.center.repeat(len(chains), 1)
        excess = self._baseline.new_full((steps, len(chains)), math.nan)
        squares = torch.zeros_like(self.center) if track_force else None
        momentum, scale = self.sampling.momentum, self.preconditioner
        spread, order = math.sqrt(step_size) / 2, self.batch_order(chains[0], steps)
        tracker, noises = _CorrectionShare(weights.new_ones(len(chains))), []
        probed = np.linspace(steps - 1, steps // 3, _NOISE_PROBES, dtype=int).tolist()
        # BAOAB, in units of half a step's move. With no momentum it is SGLD with averaged noise.
        velocity = self._noise(generators).mul_(spread)
        for step, batch in enumerate(order):
            share = tracker.share
            excess[step], force = self._evaluate(weights, batch, share, tracker)
            if step in probed and self.batches > 1 and chains[0] == 0:
                noises.append(self._noise_in(force[0], weights[:1], batch, share[:1]))
            if squares is not None:
                squares += force.square().mean(0) / steps
            velocity.sub_(force if scale is None else force.mul_(scale), alpha=step_size / 2)
            weights += velocity
            noise = self._noise(generators, out=force)
            velocity.mul_(momentum).add_(noise, alpha=spread * math.sqrt(1 - momentum**2))
            weights += velocity
            del force, noise
            self._tick(len(chains))
            if (step + 1) % _STEPS_BETWEEN_CHECKS == 0 and not excess[step].isfinite().any():
                break
        # Noise of variance s in a direction's force raises its temperature by ε s / 4.
        variance = float(self.space.total(torch.stack(noises).mean())) if noises else 0.0
        heat = step_size * (1 + momentum) / (1 - momentum) * variance / 8
        return Walk(self._without_diverged(excess.T.cpu().double()), weights[0], heat, squares)

    def stiffness(self, weights: Tensor) -> float:
        """Returns the potential's largest curvature. Steps above ``4 / stiffness`` are unstable.

        It comes from differences of gradients over the distance that a chain moves in that
        direction, so it needs no second derivative and sees the kinks of a ReLU network.
        """
        root = 1.0 if self.preconditioner is None else self.preconditioner.sqrt()
        direction = torch.empty_like(weights).normal_(generator=self._generator(_POWER_START, 0))
        size, length = self._norm(direction), self._norm(weights)
        force = self._evaluate(weights[None], 0)[1][0]
        nearest = 100 * torch.finfo(weights.dtype).eps * length + 1e-12
        distance = 1e-2 * (1 + length / math.sqrt(self.size))
        for _ in range(_POWER_ITERATIONS):
            moved = direction.mul_(root * distance / size).add_(weights)
            direction = self._evaluate(moved[None], 0)[1][0].sub_(force).mul_(root / distance)
            size = self._norm(direction).clamp(min=1e-12)
            distance = (distance * size.rsqrt()).sqrt().clamp(min=nearest)
        return float(size)

    def batch_order(self, chain: int, steps: int) -> list[int]:
        """Returns shuffled passes through the minibatches. One starts with the draws."""
        rng = np.random.default_rng([self.sampling.seed, _BATCH_ORDER, chain * self._in_turn])
        burn_in, order = min(self.sampling.burn_in, steps), list[int]()
        for end in (burn_in, steps):
            while len(order) < end:
                order += rng.permutation(self.batches)[: end - len(order)].tolist()
        return order

    def _evaluate(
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
        losses, offsets = losses - self._baseline[batch], weights - self.center
        if self._corrections is not None and share is not None:
            correction = self._corrections[batch]
            if tracker:
                tracker.observe(self.space.total(gradients @ correction), self._squares[batch])
            losses = losses.addcmul(self.space.total(offsets @ correction), share, value=-1)
            gradients = gradients.addr(share, correction, alpha=-1)
        force = offsets.mul_(self.sampling.localization).add_(gradients, alpha=self.sampling.nbeta)
        return losses, force

    def _noise_in(self, force: Tensor, weights: Tensor, batch: int, share: Tensor) -> Tensor:
        """Returns this slice's part of the force's variance, from that of another minibatch."""
        squares = self._evaluate(weights, (batch + self.batches // 2) % self.batches, share)[1]
        squares = squares[0].sub_(force).square_()
        return (squares if self.preconditioner is None else squares * self.preconditioner).sum() / 2

    def _norm(self, vector: Tensor) -> Tensor:
        return self.space.total(vector.norm().square()).sqrt()

    def _without_diverged(self, excess: Tensor) -> Tensor:
        # In equilibrium nβ times the excess is at most about the number of weights.
        bounded = self.sampling.nbeta * excess < 1000 + 10 * self.size
        return excess.where(bounded.cummin(1).values & excess.isfinite(), math.nan)

    def _noise(self, generators: Sequence[torch.Generator], out: Tensor | None = None) -> Tensor:
        noise = self.center.new_empty(len(generators), len(self.center)) if out is None else out
        for row, generator in zip(noise, generators, strict=True):
            row.normal_(generator=generator)
        return noise if self.preconditioner is None else noise.mul_(self.preconditioner.sqrt())

    def _generator(self, purpose: int, index: int) -> torch.Generator:
        seed = np.random.SeedSequence([self.sampling.seed, purpose, index]).generate_state(1)
        return self.space.generator(int(seed[0]), self.center.device)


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
