"""The local learning coefficient: how much the loss rises in a tempered posterior."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from geomcallbacks.checks import is_count, is_within, require, require_count
from geomcallbacks.notes import NoteKind

from ..estimate import Estimate
from . import calibration
from .chains import balanced, drift, has_spikes, split_r_hat
from .langevin import Langevin, SamplerName, Sampling

_MIXED = 1.1
_NOTABLE_DRIFT = 0.15  # as a share of the value
_RETRIES = 4
_ALL_DIVERGED = NoteKind(
    "all_chains_diverged",
    "all chains diverged at step size {step_size:g}",
    "Lower it or raise the localization.",
    inline=True,
)
_SOME_DIVERGED = NoteKind(
    "chains_diverged",
    "{lost} of {chains} chains diverged at step size {step_size:g} and are left out",
    "Lower step_size, or raise the localization.",
)
_UNSTABLE = NoteKind(
    "unstable_chains",
    "step size {step_size:g} is at the edge of stability, which inflates the loss",
    "Lower it.",
    inline=True,
)
_NOISY = NoteKind(
    "minibatch_noise",
    "minibatch noise may add about {heat:.2g}",
    "Raise the batch size, or lower the step size or momentum.",
    inline=True,
)
_UNMIXED = NoteKind(
    "unmixed_chains",
    "the chains have not mixed (R-hat {r_hat:.2f}, drift {drift:+.2g}), so the value depends on "
    "their length",
    "Raise draws or the localization.",
    inline=True,
)
_NEGATIVE = NoteKind(
    "negative_llc",
    "negative: the weights are not at a minimum of this loss",
    "Sample on training data or raise the localization.",
    inline=True,
)


@dataclass(frozen=True)
class Chains:
    """Holds finished chains by number. Stiffness and heat are those of chain 0, if it is here."""

    step_size: float
    excess: dict[int, Tensor]
    stiffness: float
    heat: float
    orders: Tensor
    """``(chains, draws)``: the minibatches, also of chains that aren't here."""
    batches: int

    @property
    def worst_stiffness(self) -> float:
        return self.stiffness if len(self.survivors) == len(self.excess) else math.inf

    @property
    def survivors(self) -> list[int]:
        return [number for number in sorted(self.excess) if self.excess[number].isfinite().all()]

    def draws(self) -> tuple[Tensor, float]:
        """Returns the survivors' balanced draws, and the standard error of their mean."""
        orders = self.orders[self.survivors]
        traces = torch.stack([self.excess[number] for number in self.survivors])
        return balanced(traces[:, -orders.shape[1] :], orders, self.batches)

    @property
    def stable(self) -> bool:
        if not calibration.is_stable(self.step_size, self.worst_stiffness):
            return False
        return not has_spikes(self.draws()[0])

    def better_step_size(self, sampling: Sampling, earlier: float | None) -> float | None:
        """Returns a smaller step size, if these chains were unstable or heated by minibatch noise.

        Args:
            earlier: The last value at this step size. A change ends a comparable series, so it
                takes more heat, and more than a value that happens to pass through zero.
        """
        if not self.stable:
            return calibration.safer_step_size(self.step_size, self.worst_stiffness)
        value = sampling.nbeta * float(self.draws()[0].mean())
        heat = self.heat / max(abs(value), abs(earlier or 0), 1)
        if heat > calibration.NOTABLE_HEAT * (1 if earlier is None else 2):
            return calibration.cooler_step_size(self.step_size, heat)
        return None


@dataclass(frozen=True)
class LearningCoefficient:
    """Holds an estimate of the LLC, which ``float()`` accepts, with its diagnostics."""

    value: Estimate
    stderr: Estimate
    r_hat: Estimate
    step_size: float
    traces: Tensor
    """``(chains, burn_in + draws)``: the loss above the centre's. NaN after a divergence."""

    def __float__(self) -> float:
        return float(self.value)


def llc(
    loss: Callable[[Tensor, int], Tensor],
    weights: Tensor,
    *,
    nbeta: float,
    batches: int = 1,
    localization: float | Literal["auto"] = "auto",
    step_size: float | Literal["auto"] = "auto",
    chains: int = 4,
    draws: int = 200,
    burn_in: int | None = None,
    sampler: SamplerName = "sgld",
    momentum: float = 0.0,
    seed: int = 0,
) -> LearningCoefficient:
    """Estimates the local learning coefficient of a loss at the weights ``w*``.

    It is ``nβ (E[L(w)] - L(w*))`` under ``exp(-nβ L(w) - γ |w - w*|² / 2)``.
    It is half the number of weights at a regular minimum, and less where the loss is degenerate.
    The other arguments are those of the ``LLC`` callback.

    Args:
        loss: ``loss(weights, batch)`` is a scalar whose mean over ``range(batches)`` is ``L``.
        weights: The flat vector ``w*``.

    Examples:
        >>> round(float(llc(lambda w, _: w.square().sum(), torch.zeros(20), nbeta=1000)))
        10
    """
    check_settings(nbeta, localization, step_size, chains, draws, burn_in, sampler, momentum, seed)
    require("nbeta", nbeta, is_within(nbeta, 0), "a number, such as n / ln n for n examples")
    if weights.ndim != 1 or batches < 1:
        raise ValueError("llc needs one flat vector of weights, and at least one batch.")

    def losses(points: Tensor, batch: int) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            values = torch.stack([loss(point, batch) for point in points])
            return values.detach(), torch.autograd.grad(values.sum(), points)[0]

    center = weights.detach().to(torch.promote_types(weights.dtype, torch.float32))
    gamma = calibration.default_localization(center) if localization == "auto" else localization
    burn_in = draws // 2 if burn_in is None else burn_in
    sampling = Sampling(nbeta, gamma, chains, draws, burn_in, sampler, momentum, seed)
    langevin = prepared(Langevin(losses, center, batches, sampling))
    chosen = calibration.settle_step_size(langevin, None) if step_size == "auto" else step_size
    found = run_chains(langevin, range(chains), chosen, chains)
    return summarise(
        stabilised(langevin, found, chains) if step_size == "auto" else found, sampling
    )


def prepared(sampler: Langevin) -> Langevin:
    if sampler.sampling.sampler == "rmsprop":
        calibration.precondition(sampler)
    return sampler


def run_chains(sampler: Langevin, numbers: Sequence[int], step_size: float, width: int) -> Chains:
    """Runs the chains with these numbers, ``width`` at a time."""
    steps, stiffness, heat = sampler.sampling.burn_in + sampler.sampling.draws, 0.0, 0.0
    excess: dict[int, Tensor] = {}
    for first in range(0, len(numbers), width):
        together = numbers[first : first + width]
        walk = sampler.walk(together, steps, step_size)
        excess.update(zip(together, walk.excess, strict=True))
        if together[0] == 0:
            stiffness = calibration.stiffness_reached(sampler, walk)
            heat = walk.heat
        del walk
    orders = torch.tensor([sampler.batch_order(n, steps) for n in range(sampler.sampling.chains)])
    of_draws = orders[:, sampler.sampling.burn_in :]
    return Chains(step_size, excess, stiffness, heat, of_draws, sampler.batches)


def stabilised(
    sampler: Langevin, chains: Chains, width: int, earlier: float | None = None
) -> Chains:
    """Returns these chains if their step size was sound, or else reruns them with smaller steps."""
    for _ in range(_RETRIES):
        if (step_size := chains.better_step_size(sampler.sampling, earlier)) is None:
            break
        chains = run_chains(sampler, range(sampler.sampling.chains), step_size, width)
    return chains


def summarise(chains: Chains, sampling: Sampling) -> LearningCoefficient:
    traces = torch.stack([chains.excess[number] for number in sorted(chains.excess)])
    if not chains.survivors:
        gap = Estimate.gap(_ALL_DIVERGED(step_size=chains.step_size))
        return LearningCoefficient(gap, gap, gap, chains.step_size, traces)
    draws, stderr = chains.draws()
    draws, stderr = sampling.nbeta * draws, sampling.nbeta * stderr
    r_hat = split_r_hat(draws)
    value = Estimate(float(draws.mean()), *_doubts(chains, draws, stderr, r_hat))
    return LearningCoefficient(value, Estimate(stderr), Estimate(r_hat), chains.step_size, traces)


def _doubts(chains: Chains, draws: Tensor, stderr: float, r_hat: float) -> Iterator[str]:
    value, step_size = float(draws.mean()), chains.step_size
    scale = max(abs(value), 1)
    if lost := len(chains.excess) - len(draws):
        yield _SOME_DIVERGED(lost=lost, chains=len(chains.excess), step_size=step_size)
    elif not chains.stable:
        yield _UNSTABLE(step_size=step_size)
    if not lost and chains.heat > calibration.NOTABLE_HEAT * scale:
        yield _NOISY(heat=chains.heat)
    if r_hat > _MIXED or abs(drift(draws)) > max(_NOTABLE_DRIFT * scale, 4 * stderr):
        yield _UNMIXED(r_hat=r_hat, drift=drift(draws))
    if value < 0:
        yield _NEGATIVE()


def check_settings(
    nbeta: object,
    localization: object,
    step_size: object,
    chains: object,
    draws: object,
    burn_in: object,
    sampler: object,
    momentum: object,
    seed: object,
) -> None:
    for name, value in (("nbeta", nbeta), ("step_size", step_size)):
        require(name, value, value == "auto" or is_within(value, 1e-300), "positive or 'auto'")
    holds = localization == "auto" or is_within(localization, 0)
    require("localization", localization, holds, "at least 0, or 'auto'")
    require_count("chains", chains)
    require_count("draws", draws, least=4)
    require("burn_in", burn_in, burn_in is None or is_count(burn_in, 0), "a number of steps")
    require("sampler", sampler, sampler in get_args(SamplerName), "'sgld' or 'rmsprop'")
    require("momentum", momentum, is_within(momentum, 0, 1), "at least 0 and below 1")
    require("seed", seed, seed is None or is_count(seed, 0), "an integer of at least 0")
