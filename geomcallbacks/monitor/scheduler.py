"""Which measures are due, and keeping those under a ``Budget`` to their share of the time."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from geomcallbacks.console import Console
from geomcallbacks.measures.base import BaseMeasure
from geomcallbacks.measures.schedules import Budget, Tick

from .allowance import Allowance
from .host import Host
from .measuring import cohorts_of
from .planning import ENOUGH_POINTS

_STEPS_TO_KNOW_THE_PACE = 20


class Scheduler:
    """Gives the same answer on every rank: what depends on the clock comes from the first."""

    def __init__(
        self, measures: Sequence[BaseMeasure], host: Host, began: float, console: Console
    ) -> None:
        self._measures, self._host, self._began, self._console = measures, host, began, console
        shares = {
            n: m.schedule.share for n, m in enumerate(measures) if isinstance(m.schedule, Budget)
        }
        # In this order, the shared pass for the detector comes first.
        payers = [(c, m.is_detail) for c, m in zip(cohorts_of(measures), measures, strict=True)]
        self._cohorts = {index: payers[index] for index in shares}
        order, step = sorted(set(self._cohorts.values())), host.current_step()
        self.allowance = Allowance(min(shares.values()), order, step) if shares else None
        self._feeds_detector = any(
            not (measures[n].works_alone or measures[n].is_detail) for n in shares
        )
        self._next_decision, self._first_step = step + 1, step

    def due(self, tick: Tick) -> list[BaseMeasure]:
        affordable: list[Hashable] = []
        if self.allowance is not None and tick.step >= self._next_decision:
            self.allowance.horizon = self._host.horizon()
            elapsed = time.perf_counter() - self._began
            decision = self.allowance.decide(tick.step, elapsed)
            affordable, self._next_decision = self._host.ranks.from_first(decision)
            if tick.step >= self._first_step + _STEPS_TO_KNOW_THE_PACE:
                self._warn_of_few(self.allowance.expected_points(tick.step, elapsed))
        return [
            measure
            for index, measure in enumerate(self._measures)
            if measure.schedule.is_due(tick) or self._cohorts.get(index) in affordable
        ]

    def charge(self, by_index: Mapping[int, float], total: float, closing: float) -> None:
        """Account for ``total`` seconds, of which the measures took a known part."""
        if self.allowance is None:
            return
        costs: defaultdict[Hashable, float] = defaultdict(float)
        for index, seconds in by_index.items():
            costs[self._cohorts.get(index, index)] += seconds
        costs[None] = total - sum(by_index.values())
        self.allowance.charge(costs)
        self.allowance.closing = closing

    def finish(self) -> None:
        if self.allowance is not None and not self._first_step:
            self._warn_of_few(self.allowance.points)

    def _warn_of_few(self, points: int | None) -> None:
        if self.allowance and self._feeds_detector and points and points < ENOUGH_POINTS / 2:
            self._console.warn_once(
                "budget",
                f"Budget({self.allowance.share:g}) pays for about {points} measurements in this "
                f"run. PhaseDetector needs about {ENOUGH_POINTS}, so it may miss events. Raise the "
                "share, use fewer examples with HeldOut(size=...), or leave out every=.",
            )
