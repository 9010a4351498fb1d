"""Choosing a sampler's settings from the landscape itself."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..tensors import NOT_FINITE
from .langevin import Langevin, Walk
from .vectors import WHOLE, Space

# Step size times stiffness. At 4 the stiffest direction blows up.
_AIM, TOLERATED_AT_FIRST, TOLERATED = 1.5, 2.0, 3.0
# Minibatch noise, as a share of the value.
_HEAT_AIM, NOTABLE_HEAT = 0.055, 0.08
_STEP_DIGITS = (1, 1.5, 2, 3, 4, 5, 7)
_PILOT_STEPS = 48
_PILOT_CHAIN = 2**31
ATTEMPTS = 12


def default_nbeta(examples: int) -> float:
    """Returns ``n / ln n``, the inverse temperature at which the estimate is consistent."""
    return examples / math.log(max(examples, 3))


def default_localization(weights: Tensor, space: Space = WHOLE) -> float:
    """Returns a pull that lets a weight which the loss ignores move by a typical weight's size.

    Zeros, as in a fresh adapter or a pruned layer, say nothing about that size.

    Examples:
        >>> import torch
        >>> default_localization(torch.full((10,), 0.04)), default_localization(torch.zeros(10))
        (500.0, 1.0)
    """
    mean_square = space.norm(weights) ** 2 / max(1, int(space.total(weights.count_nonzero())))
    return round_down(1 / mean_square) if 1e-8 < mean_square < math.inf else 1.0


def round_down(value: float, grid: Sequence[float] = (1, 2, 5)) -> float:
    """Rounds to one of ``grid`` times a power of ten, so that ranks and reruns agree.

    Examples:
        >>> round_down(0.00047), round_down(5.0)
        (0.0002, 5.0)
    """
    digits, exponent = f"{value:.6e}".split("e")
    return float(f"{max(d for d in grid if d <= float(digits))}e{exponent}")


def first_step_size(sampler: Langevin, held: float | None) -> float:
    """Returns the ``held`` step size while it is stable at the centre, or else one that is."""
    stiffness = sampler.stiffness(sampler.center)
    if not math.isfinite(stiffness):
        raise ValueError(NOT_FINITE(what="The gradients next to the weights"))
    if held is not None and held * stiffness <= TOLERATED:
        return held
    return round_down(_AIM / stiffness, _STEP_DIGITS)


def precondition(sampler: Langevin) -> None:
    """Gives the sampler RMSprop's scaling, from the forces along a pilot chain.

    It is frozen afterwards, since a scaling that follows the chain changes what is sampled.
    """
    step_size = first_step_size(sampler, None)
    for _ in range(ATTEMPTS):
        pilot = Walk(sampler, [_PILOT_CHAIN], step_size)
        squares = pilot.squares = torch.zeros_like(sampler.center)
        pilot.go_to(_PILOT_STEPS)
        if step_size * (reached := stiffness_reached(sampler, pilot)) <= TOLERATED_AT_FIRST:
            break
        step_size = safer_step_size(step_size, reached)

    def mean(vector: Tensor) -> Tensor:
        return sampler.space.total(vector.sum()) / sampler.size

    root = (squares / _PILOT_STEPS + sampler.sampling.localization).sqrt()
    scale = 1 / (root + 1e-2 * mean(root) + 1e-12)
    sampler.preconditioner = scale / mean(scale)


def stiffness_reached(sampler: Langevin, walk: Walk) -> float:
    """Returns the stiffness where the first chain is, or infinity if a chain diverged."""
    stiffness = sampler.stiffness(walk.weights[0]) if walk.excess().isfinite().all() else math.inf
    return stiffness if math.isfinite(stiffness) else math.inf


def safer_step_size(step_size: float, stiffness: float) -> float:
    return round_down(min(step_size / 2, max(step_size / 5, _AIM / stiffness)), _STEP_DIGITS)


def cooler_step_size(step_size: float, heat: float) -> float:
    """Returns a smaller step size for chains whose ``heat`` is this share of their value.

    Smaller steps also go less far, where there is less noise, so heat falls faster than they do.
    """
    return round_down(step_size * max((_HEAT_AIM / heat) ** 0.75, 1 / 20), _STEP_DIGITS)
