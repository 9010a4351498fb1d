"""The local learning coefficient: how much the loss rises in a tempered posterior."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from geomcallbacks.checks import is_count, is_within, require, require_count
from geomcallbacks.notes import NoteKind

from ..estimate import Estimate
from . import calibration
from .chains import drift, split_r_hat
from .langevin import Langevin, SamplerName, Sampling
from .running import Chains, Earlier, calibrated_chains, run_chains

_MOMENTUM = 0.8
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
_UNSETTLED = NoteKind(
    "unsettled_chains",
    "in {steps} steps the chains have spread in only {reach:.0%} of the directions, so the value "
    "may be too low",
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
class LearningCoefficient:
    """Holds an estimate of the LLC, which ``float()`` accepts, with its diagnostics."""

    value: Estimate
    stderr: Estimate
    r_hat: Estimate
    step_size: float
    traces: Tensor
    """``(chains, burn_in + draws)``: the loss above the centre's. NaN after a divergence."""
    burn_in: int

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
    draws: int | Literal["auto"] = "auto",
    burn_in: int | None = None,
    sampler: SamplerName = "sgld",
    momentum: float | None = None,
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

    center = weights.detach().to(torch.promote_types(weights.dtype, torch.float32))
    gamma = calibration.default_localization(center) if localization == "auto" else localization
    momentum = momentum_for(step_size, draws) if momentum is None else momentum
    burn_in = burn_in_for(draws) if burn_in is None else burn_in
    sampling = Sampling(nbeta, gamma, chains, draws, burn_in, sampler, momentum, seed)
    langevin = prepared(Langevin(_LossFunction(loss, center, batches, chains), center, sampling))
    if step_size == "auto":
        return summarise(calibrated_chains(langevin, Earlier()))
    return summarise(run_chains(langevin, step_size))


@dataclass
class _LossFunction:
    loss: Callable[[Tensor, int], Tensor]
    center: Tensor
    batches: int
    width: int

    @torch.enable_grad()
    def __call__(self, weights: Tensor, index: int) -> tuple[Tensor, Tensor]:
        points = weights.detach().requires_grad_()
        values = torch.stack([self.loss(point, index) for point in points])
        return values.detach(), torch.autograd.grad(values.sum(), points)[0]

    def at_center(self, index: int) -> Tensor:
        return self(self.center[None], index)[0][0]  # the loss may take gradients of its own


def burn_in_for(draws: int | Literal["auto"]) -> int | None:
    """Returns the default. That of automatic draws grows with them."""
    return None if draws == "auto" else draws // 2


def momentum_for(step_size: object, draws: object) -> float:
    """Returns the default. Settings that are given, as from a paper, are meant for plain SGLD."""
    return _MOMENTUM if step_size == draws == "auto" else 0.0


def prepared(sampler: Langevin) -> Langevin:
    if sampler.sampling.sampler == "rmsprop":
        calibration.precondition(sampler)
    return sampler


def summarise(chains: Chains) -> LearningCoefficient:
    walked = chains.step_size, chains.excess, chains.burn_in
    if not chains.survivors.any():
        gap = Estimate.gap(_ALL_DIVERGED(step_size=chains.step_size))
        return LearningCoefficient(gap, gap, gap, *walked)
    draws, stderr = chains.draws
    value = Estimate(chains.value, *_doubts(chains))
    return LearningCoefficient(value, Estimate(stderr), Estimate(split_r_hat(draws)), *walked)


def _doubts(chains: Chains) -> Iterator[str]:
    (draws, _), (count, steps), step_size = chains.draws, chains.excess.shape, chains.step_size
    if lost := count - len(draws):
        yield _SOME_DIVERGED(lost=lost, chains=count, step_size=step_size)
    elif not chains.is_stable():
        yield _UNSTABLE(step_size=step_size)
    if not lost and chains.heat > calibration.NOTABLE_HEAT * chains.scale:
        yield _NOISY(heat=chains.heat)
    if not chains.has_mixed:
        yield _UNMIXED(r_hat=split_r_hat(draws), drift=drift(draws))
    elif not chains.has_spread:
        yield _UNSETTLED(steps=steps, reach=max(0, chains.reach))
    if chains.value < 0:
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
    require("draws", draws, draws == "auto" or is_count(draws, 4), "at least 4, or 'auto'")
    require("burn_in", burn_in, burn_in is None or is_count(burn_in, 0), "a number of steps")
    require("sampler", sampler, sampler in get_args(SamplerName), "'sgld' or 'rmsprop'")
    holds = momentum is None or is_within(momentum, 0, 1)
    require("momentum", momentum, holds, "at least 0 and below 1")
    require("seed", seed, seed is None or is_count(seed, 0), "an integer of at least 0")
