"""Stochastic gradient Langevin dynamics (SGLD), held near one point of a loss landscape."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..precision import require_finite

Losses = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From ``(chains, size)`` weights and a minibatch's index to the losses and their gradients."""

SamplerName = Literal["sgld", "rmsprop"]

_CORRECTION_BYTES = 2**29
_STEPS_BETWEEN_CHECKS = 32  # each is a host sync
_POWER_ITERATIONS = 12
_BATCHES_FOR_NOISE = 6
_BATCH_ORDER, _CHAIN_NOISE, _POWER_START = range(3)


@dataclass(frozen=True)
class Sampling:
    """The density ``exp(-nbeta L(w) - localization |w - w*|² / 2)``, and how it is sampled."""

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
    """What some chains did."""

    excess: Tensor
    """``(chains, steps)``: the loss above the centre's. NaN for a chain that diverged."""
    end: Tensor
    """Where the first chain ended."""
    mean_square_force: Tensor | None


class Langevin:
    """Runs chains from ``center``. The minibatches' losses must average to the full loss.

    Two things set it apart from the textbook sampler, and neither changes the target density.
    Each step's noise is the mean of two successive draws (Leimkuhler and Matthews), which samples
    a quadratic loss exactly at any stable step size. And how a minibatch differs from the full
    data at the centre is subtracted, from its loss and, memory allowing, its gradient.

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
    ) -> None:
        self.center, self.sampling = center, sampling
        self.preconditioner: Tensor | None = None
        self._losses, self._batches, self._tick = losses, batches, tick
        self._corrections: Tensor | None = None
        if batches > 1 and batches * center.nbytes <= _CORRECTION_BYTES:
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

    def walk(
        self, chains: Sequence[int], steps: int, step_size: float, track_force: bool = False
    ) -> Walk:
        """A chain's path depends on its number and the seed, not on which others run with it."""
        generators = [self._generator(_CHAIN_NOISE, chain) for chain in chains]
        weights = self.center.repeat(len(chains), 1)
        excess = self._baseline.new_full((steps, len(chains)), math.nan)
        squares = torch.zeros_like(self.center) if track_force else None
        momentum, scale = self.sampling.momentum, self.preconditioner
        spread = math.sqrt(step_size) / 2
        # BAOAB, in units of half a step's move. With no momentum it is SGLD with averaged noise.
        velocity = self._noise(generators).mul_(spread)
        for step, batch in enumerate(itertools.islice(self._batch_order(), steps)):
            excess[step], force = self._evaluate(weights, batch)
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
        return Walk(self._without_diverged(excess.T.cpu().double()), weights[0], squares)

    def stiffness(self, weights: Tensor) -> float:
        """The potential's largest curvature. Steps above ``4 / stiffness`` are unstable.

        It comes from differences of gradients over the distance that a chain moves in that
        direction, so it needs no second derivative and sees the kinks of a ReLU network.
        """
        root = 1.0 if self.preconditioner is None else self.preconditioner.sqrt()
        direction = torch.empty_like(weights).normal_(generator=self._generator(_POWER_START, 0))
        size = direction.norm()
        force = self._evaluate(weights[None], 0)[1][0]
        nearest = 100 * torch.finfo(weights.dtype).eps * weights.norm() + 1e-12
        distance = 1e-2 * (1 + weights.norm() / math.sqrt(len(weights)))
        for _ in range(_POWER_ITERATIONS):
            moved = direction.mul_(root * distance / size).add_(weights)
            direction = self._evaluate(moved[None], 0)[1][0].sub_(force).mul_(root / distance)
            size = direction.norm().clamp(min=1e-12)
            distance = (distance * size.rsqrt()).sqrt().clamp(min=nearest)
        return float(size)

    def heat(self, weights: Tensor, step_size: float) -> float:
        """Roughly what minibatch noise adds to ``nbeta`` times the mean loss.

        Noise of variance s in a direction's force raises its temperature by ``ε s / 4``.
        """
        batches = min(self._batches, _BATCHES_FOR_NOISE)
        if batches == 1:
            return 0.0
        scale = 1.0 if self.preconditioner is None else self.preconditioner
        forces = (self._evaluate(weights[None], batch)[1][0] for batch in range(batches))
        squares = [(b - a).square_().mul_(scale).sum() for a, b in itertools.pairwise(forces)]
        momentum = self.sampling.momentum
        variance = float(torch.stack(squares).mean()) / 2
        return step_size * (1 + momentum) / (1 - momentum) * variance / 8

    def imbalance(self) -> float:
        """The share of the minibatches' variance that is left in the mean of the draws.

        Over whole passes through the data it cancels. All chains share it, since they see the
        minibatches in the same order.
        """
        burn_in, draws = self.sampling.burn_in, self.sampling.draws
        order = list(itertools.islice(self._batch_order(), burn_in, burn_in + draws))
        shares = np.bincount(order, minlength=self._batches) / draws
        return float(np.square(shares - 1 / self._batches).sum())

    def _evaluate(self, weights: Tensor, batch: int) -> tuple[Tensor, Tensor]:
        """The loss above the centre's, and the gradient of the potential."""
        losses, gradients = self._losses(weights, batch)
        losses, offsets = losses - self._baseline[batch], weights - self.center
        if self._corrections is not None:
            losses = losses - offsets @ self._corrections[batch]
            gradients = gradients - self._corrections[batch]
        force = offsets.mul_(self.sampling.localization).add_(gradients, alpha=self.sampling.nbeta)
        return losses, force

    def _without_diverged(self, excess: Tensor) -> Tensor:
        # In equilibrium nβ times the excess is at most about the number of weights.
        bounded = self.sampling.nbeta * excess < 1000 + 10 * len(self.center)
        return excess.where(bounded.cummin(1).values & excess.isfinite(), math.nan)

    def _noise(self, generators: Sequence[torch.Generator], out: Tensor | None = None) -> Tensor:
        noise = self.center.new_empty(len(generators), len(self.center)) if out is None else out
        for row, generator in zip(noise, generators, strict=True):
            row.normal_(generator=generator)
        return noise if self.preconditioner is None else noise.mul_(self.preconditioner.sqrt())

    def _batch_order(self) -> Iterator[int]:
        rng = np.random.default_rng([self.sampling.seed, _BATCH_ORDER])
        while True:
            yield from rng.permutation(self._batches).tolist()

    def _generator(self, purpose: int, index: int) -> torch.Generator:
        seed = np.random.SeedSequence([self.sampling.seed, purpose, index]).generate_state(1)
        return torch.Generator(self.center.device).manual_seed(int(seed[0]))
