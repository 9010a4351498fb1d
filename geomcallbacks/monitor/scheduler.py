"""Which measures are due, and keeping those under a ``Budget`` to their share of the time."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from geomcallbacks.measures.base import BaseMeasure
from geomcallbacks.measures.schedules import Budget, Tick
from geomcallbacks.model import Ranks

from .measuring import cohorts_of

_LONGEST_WAIT = 200  # steps; the speed of training is estimated again at least this often


class Scheduler:
    """Gives the same answer on every rank: what depends on the clock comes from the first."""

    def __init__(
        self, measures: Sequence[BaseMeasure], step: int, began: float, ranks: Ranks
    ) -> None:
        self._measures, self._began, self._ranks = measures, began, ranks
        shares = {
            n: m.schedule.share for n, m in enumerate(measures) if isinstance(m.schedule, Budget)
        }
        self._cohorts = {n: cohort for n, cohort in enumerate(cohorts_of(measures)) if n in shares}
        payers = list(dict.fromkeys(self._cohorts.values()))
        self.allowance = Allowance(min(shares.values()), payers, step) if shares else None
        self._next_decision = step + 1

    def due(self, tick: Tick) -> list[BaseMeasure]:
        affordable: list[Hashable] = []
        if self.allowance is not None and tick.step >= self._next_decision:
            decision = self.allowance.decide(tick.step, time.perf_counter() - self._began)
            affordable, self._next_decision = self._ranks.from_first(decision)
        return [
            measure
            for index, measure in enumerate(self._measures)
            if measure.schedule.is_due(tick) or self._cohorts.get(index) in affordable
        ]

    def charge(self, by_index: Mapping[int, float], total: float) -> None:
        """Account for ``total`` seconds, of which the measures took a known part."""
        if self.allowance is None:
            return
        costs: defaultdict[Hashable, float] = defaultdict(float)
        # Writing and logging are part of what a measurement costs.
        scale = total / (sum(by_index.values()) or 1)
        for index, seconds in by_index.items():
            costs[self._cohorts.get(index)] += seconds * scale
        self.allowance.charge(costs or {None: total})


class Allowance:
    """Splits a share of the wall time evenly among cohorts: measures that run together.

    It is told the time, and reads no clock.
    """

    def __init__(self, share: float, cohorts: Sequence[Hashable], step: int) -> None:
        self._share, self._cohorts, self._first_step = share, cohorts, step
        self._spent: defaultdict[Hashable, float] = defaultdict(float)
        self._latest: defaultdict[Hashable, float] = defaultdict(float)

    def charge(self, seconds: Mapping[Hashable, float]) -> None:
        """Time spent by cohorts. Any other key, such as setup, is paid by all."""
        for payer, cost in seconds.items():
            self._spent[payer] += cost
            self._latest[payer] = cost

    def decide(self, step: int, elapsed: float) -> tuple[list[Hashable], int]:
        """The cohorts that can afford to measure now, and the step at which to ask again."""
        common = sum(cost for payer, cost in self._spent.items() if payer not in self._cohorts)
        each = (self._share * elapsed - common) / len(self._cohorts)
        # Twice the cost, because the last step is measured whatever is left.
        lacking = {c: self._spent[c] + 2 * self._latest[c] - each for c in self._cohorts}
        due = [cohort for cohort, seconds in lacking.items() if seconds <= 0]
        soonest = min(lacking[c] + (self._latest[c] if c in due else 0) for c in self._cohorts)
        steps = max(1, step - self._first_step)
        training = max(elapsed - sum(self._spent.values()), 1e-9)
        earned_per_step = self._share * training / steps / len(self._cohorts)
        wait = min(math.ceil(soonest / earned_per_step), steps, _LONGEST_WAIT)
        return due, step + max(1, wait)
