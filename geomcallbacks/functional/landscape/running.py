"""Running chains for long enough, at a step size that suits the landscape."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from . import calibration
from .chains import balanced, drift, has_spikes, split_r_hat
from .langevin import Langevin, Sampling, Walk
from .vectors import WHOLE, Space

MOST_STEPS = 3500
"""Of all chains together. Those that run as one batch count as one."""

_FIRST_STRETCH, _FEWEST_STEPS, _SHORTEST_BOUND = 24, 100, 400
_MIXED = 1.1
# Shares of all directions. Flat ones are the last, and a long run's drift shows if they matter.
_REACHED, _REACHED_IN_LONG_RUNS, _LONG = 0.9, 0.65, 600
_NOTABLE_DRIFT, _PRECISE = 0.15, 0.03  # as shares of the value


@dataclass(frozen=True)
class Chains:
    """Holds chains as far as they have run. The stiffness is that of the first."""

    step_size: float
    nbeta: float
    burn_in: int
    batches: int
    excess: Tensor
    """``(chains, steps)``: the loss above the centre's. NaN after a divergence."""
    orders: Tensor
    """``(chains, steps)``: the minibatches."""
    reaches: Tensor
    heat: float
    stiffness: float
    goes_on: bool = False

    @cached_property
    def survivors(self) -> Tensor:
        return self.excess.isfinite().all(1)

    @cached_property
    def draws(self) -> tuple[Tensor, float]:
        """The survivors' balanced draws of the LLC, and the standard error of their mean."""
        traces, orders = (x[self.survivors, self.burn_in :] for x in (self.excess, self.orders))
        return balanced(self.nbeta * traces, orders, self.batches)

    @property
    def value(self) -> float:
        return float(self.draws[0].mean())

    @property
    def scale(self) -> float:
        return max(abs(self.value), 1)

    @property
    def reach(self) -> float:
        return float(self.reaches[self.survivors].mean())

    @property
    def has_mixed(self) -> bool:
        draws, stderr = self.draws
        is_level = abs(drift(draws)) <= max(_NOTABLE_DRIFT * self.scale, 4 * stderr)
        return is_level and split_r_hat(draws) <= _MIXED

    @property
    def has_spread(self) -> bool:
        return self.reach >= (_REACHED if self.excess.shape[1] < _LONG else _REACHED_IN_LONG_RUNS)

    def is_stable(self, tolerated: float = calibration.TOLERATED) -> bool:
        is_calm = self.survivors.all() and self.step_size * self.stiffness <= tolerated
        return bool(is_calm) and not has_spikes(self.draws[0])


class Earlier(NamedTuple):
    """Holds the last measurement's step size and value, if the next is to compare with it."""

    step_size: float | None = None
    value: float | None = None


def calibrated_chains(sampler: Langevin, earlier: Earlier, team: Space = WHOLE) -> Chains:
    """Runs the chains, and again with smaller steps whenever they turn unstable or noisy."""
    step_size = calibration.first_step_size(sampler, earlier.step_size)
    # Rounding on another device could tip it to a neighbouring value.
    step_size = float(team.total(torch.tensor(step_size * (team.index == 0), dtype=torch.float64)))
    has_time = sampler.sampling.draws == "auto"
    for _ in range(calibration.ATTEMPTS):
        # The curvature where chains go can be far higher than where they start.
        is_new = step_size != earlier.step_size
        for number, chains in enumerate(_stages(sampler, step_size, team, checks_early=is_new)):
            if better := _better_step_size(chains, earlier, is_new and not number, has_time):
                step_size = better
                break
        else:
            return chains
    return run_chains(sampler, step_size, team)


def run_chains(sampler: Langevin, step_size: float, team: Space = WHOLE) -> Chains:
    """Runs the chains at this step size. Each of the ``team`` runs its share, and all get all."""
    *_, chains = _stages(sampler, step_size, team, checks_early=False)
    return chains


def _stages(
    sampler: Langevin, step_size: float, team: Space, checks_early: bool
) -> Iterator[Chains]:
    """Yields the leading chains after each stretch, until they have settled, and then all."""
    sampling, width = sampler.sampling, sampler.width
    own = range(team.index, sampling.chains, team.slices)
    groups = [own[first : first + width] for first in range(0, len(own), width)]
    lead = [Walk(sampler, group, step_size) for group in groups[:1]]
    stretches = _stretches(sampling, sampler.turns)
    for count, (burn_in, end) in enumerate(stretches, start=1):
        for walk in lead:
            walk.go_to(end)
        if end - burn_in < 4:
            continue
        records = [_record(sampler, walk, burn_in, checks_early and count == 1) for walk in lead]
        chains = _pooled(sampler, step_size, burn_in, end, records, team)
        is_over = sampling.draws == "auto" and end >= _FEWEST_STEPS and _is_over(chains, sampling)
        yield replace(chains, goes_on=not is_over and count < len(stretches))
        if is_over:
            break
    records = [_record(sampler, walk, burn_in, with_stiffness=True) for walk in lead]
    lead = walk = None  # type: ignore[assignment]
    for group in groups[1:]:
        walk = Walk(sampler, group, step_size)
        for _, each in stretches[:count]:
            walk.go_to(each)
        records.append(_record(sampler, walk, burn_in, with_stiffness=False))
    yield _pooled(sampler, step_size, burn_in, end, records, team)


def _stretches(sampling: Sampling, turns: int) -> list[tuple[int, int]]:
    """Returns the steps at which the chains are judged, each after the burn-in that it has."""
    if sampling.draws != "auto":
        burn_in = sampling.burn_in or 0
        return [(burn_in // 3, burn_in), (burn_in, burn_in + sampling.draws)]
    ends = [_FIRST_STRETCH]
    while (longer := round(ends[-1] * math.sqrt(3))) <= max(MOST_STEPS // turns, _SHORTEST_BOUND):
        ends.append(longer)
    if (given := sampling.burn_in) is None:
        return [(end // 3, end) for end in ends]
    return [(given // 3, given), *((given, given + end) for end in ends)]


def _is_over(chains: Chains, sampling: Sampling) -> bool:
    """Returns whether going on would change little, once the other chains have run as far."""
    if not chains.survivors.any():
        return True
    stderr = chains.draws[1] * math.sqrt(len(chains.excess) / sampling.chains)
    return chains.has_spread and chains.has_mixed and stderr <= _PRECISE * chains.scale


def _better_step_size(
    chains: Chains, earlier: Earlier, is_strict: bool, has_time: bool
) -> float | None:
    """Returns a smaller step size, if these chains were unstable or heated by minibatch noise."""
    if not chains.is_stable(calibration.TOLERATED_AT_FIRST if is_strict else calibration.TOLERATED):
        stiffness = max(chains.stiffness, 1e-300) if chains.survivors.all() else math.inf
        return calibration.safer_step_size(chains.step_size, stiffness)
    # A value that is still climbing falls with the step size as the heat does, so cooling by it
    # would never end.
    scale = chains.scale / min(1, max(chains.reach, 1e-9)) if chains.goes_on else chains.scale
    # A change ends a comparable series. So it takes more heat, and more than a value near zero.
    heat = chains.heat / max(scale, abs(earlier.value or 0))
    heat *= 1.4 if has_time else 1  # chains that run until they settle can afford smaller steps
    if heat > calibration.NOTABLE_HEAT * (1 if earlier.value is None else 2):
        return calibration.cooler_step_size(chains.step_size, heat)
    return None


def _record(
    sampler: Langevin, walk: Walk, burn_in: int, with_stiffness: bool
) -> tuple[Sequence[int], Tensor]:
    """Returns a row for each chain: 1, its reach, heat and stiffness, losses and minibatches."""
    excess, facts = walk.excess(), torch.zeros(len(walk.chains), 4, dtype=torch.float64)
    facts[:, 0], facts[:, 1], facts[:, 2] = 1, walk.reach(burn_in), walk.heat(burn_in)
    if with_stiffness and 0 in walk.chains:
        facts[0, 3] = calibration.stiffness_reached(sampler, walk)
    return walk.chains, torch.cat([facts, excess, torch.tensor(walk.order).expand_as(excess)], 1)


def _pooled(
    sampler: Langevin,
    step_size: float,
    burn_in: int,
    steps: int,
    records: Sequence[tuple[Sequence[int], Tensor]],
    team: Space,
) -> Chains:
    table = torch.zeros(sampler.sampling.chains, 4 + 2 * steps, dtype=torch.float64)
    for chains, rows in records:
        table[list(chains)] = rows
    table = team.total(table)
    facts, excess, orders = table[table[:, 0] > 0].split([4, steps, steps], 1)
    settings = step_size, sampler.sampling.nbeta, burn_in, sampler.batches
    heat = facts[:, 2].sum() / facts[:, 2].count_nonzero().clamp(min=1)  # not all are probed
    return Chains(*settings, excess, orders.long(), facts[:, 1], float(heat), float(facts[0, 3]))
