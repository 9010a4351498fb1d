"""Which callbacks are due."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from geomcallbacks.measures.schedules import Budget, Tick
from geomcallbacks.model.ranks import Ranks

from .allowance import Allowance

if TYPE_CHECKING:
    from geomcallbacks.measures.base import MeasuringCallback


class Timetable:
    """Gives the same answer on every rank: what depends on the clock comes from the first."""

    def __init__(
        self, callbacks: Sequence["MeasuringCallback"], step: int, began: float, ranks: Ranks
    ) -> None:
        self._callbacks, self._began, self._ranks = callbacks, began, ranks
        shares = [c.schedule.share for c in callbacks if isinstance(c.schedule, Budget)]
        self._cohorts = {c.label: c.cohort for c in callbacks if isinstance(c.schedule, Budget)}
        cohorts = list(dict.fromkeys(self._cohorts.values()))
        self._allowance = Allowance(min(shares), cohorts, step) if shares else None
        self.has_budget = bool(shares)
        self._next_decision = step + 1

    def due(self, tick: Tick) -> list["MeasuringCallback"]:
        affordable: list[Hashable] = []
        if self._allowance is not None and tick.step >= self._next_decision:
            decision = self._allowance.decide(tick.step, time.perf_counter() - self._began)
            affordable, self._next_decision = self._ranks.from_first(decision)
        return [
            callback
            for callback in self._callbacks
            if callback.schedule.is_due(tick) or self._cohorts.get(callback.label) in affordable
        ]

    def charge(self, by_callback: Mapping[str, float], total: float) -> None:
        """Account for ``total`` seconds, of which the callbacks took a known part."""
        if self._allowance is None:
            return
        costs: defaultdict[Hashable, float] = defaultdict(float)
        # Writing and logging are part of what a measurement costs.
        scale = total / (sum(by_callback.values()) or 1)
        for label, seconds in by_callback.items():
            costs[self._cohorts.get(label)] += seconds * scale
        self._allowance.charge(costs or {None: total})
