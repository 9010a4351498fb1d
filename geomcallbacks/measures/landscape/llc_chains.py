"""Running the LLC's chains on a model, shared out among the ranks."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from geomcallbacks.functional.landscape.calibration import settle_step_size
from geomcallbacks.functional.landscape.langevin import Langevin, Sampling
from geomcallbacks.functional.landscape.learning_coefficient import (
    Chains,
    LearningCoefficient,
    prepared,
    run_chains,
    stabilised,
    summarise,
)
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.derivatives.chain_losses import ChainLosses
from geomcallbacks.model.derivatives.landscape import landscape_of
from geomcallbacks.model.ranks import Ranks

from ..shared_pass import Collector
from .base import progress


@dataclass(frozen=True)
class Plan:
    parameters: tuple[str, ...]
    sampling: Sampling
    step_size: float | None
    adapts: bool
    """Whether the step size may be lowered, or calibrated if there is none yet."""


class SampledChains(Collector):
    """Each rank runs its share of the chains, with the step size that all ranks arrive at."""

    needs_forward = False

    def __init__(self, subject: Subject, group: Group, plan: Plan) -> None:
        super().__init__(subject, group)
        self._plan = plan
        self._chains: Chains | None = None

    def finish(self, ranks: Ranks) -> None:
        plan = self._plan
        if numbers := range(ranks.rank, plan.sampling.chains, ranks.size):
            opened = sampler_of(self.subject, self.group, plan, len(numbers), ranks.is_first)
            with opened as (sampler, width):
                step_size = plan.step_size
                if plan.adapts or step_size is None:
                    step_size = settle_step_size(sampler, step_size)
                self._chains = run_chains(sampler, numbers, step_size, width)

    def state(self) -> Any:
        return self._chains and (self._chains.step_size, self._chains.excess)

    def merge(self, state: Any) -> None:
        assert self._chains is not None
        if state and state[0] == self._chains.step_size:
            self._chains.excess.update(state[1])

    def estimate(self) -> LearningCoefficient:
        """Runs here whatever has to be run again, since the ranks no longer talk."""
        plan, chains = self._plan, self._chains
        assert chains is not None
        # Rounding on another device can tip a rank's calibration to a neighbouring step size.
        missing = [n for n in range(plan.sampling.chains) if n not in chains.excess]
        if missing or (plan.adapts and not chains.stable):
            with sampler_of(self.subject, self.group, plan, plan.sampling.chains) as (
                sampler,
                width,
            ):
                added = run_chains(sampler, missing, chains.step_size, width)
                chains = dataclasses.replace(chains, excess=chains.excess | added.excess)
                chains = stabilised(sampler, chains, width) if plan.adapts else chains
        return summarise(chains, plan.sampling)


@contextmanager
def sampler_of(
    subject: Subject, group: Group, plan: Plan, chains: int, shown: bool = True
) -> Iterator[tuple[Langevin, int]]:
    """A sampler inside isolation, and how many chains to run on it at once."""
    steps = chains * (plan.sampling.burn_in + plan.sampling.draws)
    with (
        progress(f"LLC of {group.name}", "step", steps, shown) as tick,
        landscape_of(subject, group.name, plan.parameters) as landscape,
    ):
        losses, batches = ChainLosses(landscape), len(landscape.examples)
        with losses.batching():
            sampler = Langevin(losses, landscape.center, batches, plan.sampling, tick)
            yield prepared(sampler), losses.width
