"""How far to trust the mean of ``(chains, draws)`` correlated draws."""

import math

import torch
from torch import Tensor

_FAR_OUTSIDE, _NOTICEABLE = 6, 0.02


def split_r_hat(draws: Tensor) -> float:
    """Returns Gelman and Rubin's R-hat over half-chains, which is near 1 once they agree."""
    length = draws.shape[1] // 2
    halves = torch.cat([draws[:, :length], draws[:, -length:]])
    within, between = float(halves.var(1).mean()), float(halves.mean(1).var())
    if within == 0:
        return 1.0 if between == 0 else math.inf
    return math.sqrt((length - 1) / length + between / within)


def balanced(draws: Tensor, orders: Tensor, batches: int) -> tuple[Tensor, float]:
    """Returns the draws less each minibatch's own level, if that is known, and the mean's error.

    Args:
        orders: The minibatch of each draw.
    """
    index, length = orders.flatten(), draws.shape[1]
    visits = index.bincount(minlength=batches)
    if length < 2 * batches:
        imbalance = (visits / len(index) - 1 / batches).square().sum()
        return draws, standard_error(draws, float(imbalance))
    levels = index.bincount(draws.flatten()) / visits
    draws = draws - (levels - levels.mean())[orders]
    # The levels were fitted, which takes some of a lone chain's noise away.
    fitted = (batches - 1) / length if len(draws) == 1 else 0
    return draws, standard_error(draws) / math.sqrt(1 - fitted)


def standard_error(draws: Tensor, imbalance: float = 0.0) -> float:
    """Returns the standard deviation that the mean would show over reruns with other seeds.

    The spread between chains sees slow drifts that no single chain shows, but with few chains it
    is often far too low by chance. So the chains' own autocorrelation sets a floor.

    Args:
        imbalance: The share of the variance of noise common to all chains that stays in the mean.
    """
    chains = len(draws)
    if chains == 1:
        return math.sqrt(_variance_of_mean(draws))
    # What all chains do together, such as rising, is the same in a rerun.
    within = _variance_of_mean(draws - draws.mean(0)) * chains / (chains - 1)
    own = max(within, float(draws.mean(1).var())) / chains
    changes = draws.diff()
    common = float(changes.mean(0).var() - changes.var(0).mean() / chains) / 2
    return math.sqrt(own + imbalance * max(0.0, common))


def has_spikes(draws: Tensor) -> bool:
    """Returns whether bursts far outside the usual scatter add noticeably to the mean.

    A chain that strays where its steps are unstable blows up for a while, and then recovers.
    """
    rises = draws - (draws.median(0).values if len(draws) > 1 else draws.median())
    bursts = rises.where(rises > _FAR_OUTSIDE * rises.abs().quantile(0.9), 0)
    return bool(bursts.mean() > _NOTICEABLE * draws.abs().mean())


def drift(draws: Tensor) -> float:
    """Returns the second half's mean minus the first's. Noisy draws can hide it from R-hat."""
    length = draws.shape[1] // 2
    return float(draws[:, -length:].mean() - draws[:, :length].mean())


def _variance_of_mean(draws: Tensor) -> float:
    """Returns the variance of one chain's mean, by Geyer's initial positive sequence."""
    length = draws.shape[1]
    power = torch.fft.rfft(draws - draws.mean(1, keepdim=True), 2 * length).abs().square()
    autocovariance = torch.fft.irfft(power.mean(0), 2 * length)[:length] / length
    pairs = autocovariance[: length // 2 * 2].reshape(-1, 2).sum(1)
    total = 2 * pairs.clamp(min=0).cummin(0).values.sum() - autocovariance[0]
    return max(0.0, float(total)) / length
