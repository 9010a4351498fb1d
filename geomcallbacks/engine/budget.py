"""Keeping the measures under a ``Budget`` to their share of the time."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from .adapter import StepInfo
from .measure import AnyMeasure, cohorts_of
from .planning import ENOUGH_POINTS
from .run import Run
from .schedules import Budget

_LONGEST_WAIT = 200  # steps; the speed of training is estimated again at least this often
_STEPS_TO_KNOW_THE_PACE = 20


class Spending:
    """Times the engine, and says which measures can be afforded. The first rank's clock decides.

    Attributes:
        accounts: ``None`` if no measure is under a budget.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.accounts: Accounts | None = None
        self._block_began = self._booked = 0.0

    def open(self, measures: Sequence[AnyMeasure]) -> None:
        """Opens the accounts, as of the start of the ``timed`` block that this is called in."""
        shares = {
            n: m.schedule.share for n, m in enumerate(measures) if isinstance(m.schedule, Budget)
        }
        # In this order, the shared pass for the detector comes first.
        payers = [(c, m.is_detail) for c, m in zip(cohorts_of(measures), measures, strict=True)]
        self._cohorts = {index: payers[index] for index in shares}
        order, self._first_step = sorted(set(self._cohorts.values())), self._run.now.step
        self.accounts = Accounts(min(shares.values()), order, self._first_step) if shares else None
        self._feeds_detector = any(
            not (measures[n].works_alone or measures[n].is_detail) for n in shares
        )
        self._began, self._next_decision = self._block_began, self._first_step + 1

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Charges all cohorts for the time of this block that no measure is charged for."""
        self._block_began, self._booked = time.perf_counter(), 0.0
        yield
        if self.accounts:
            self.accounts.charge({None: time.perf_counter() - self._block_began - self._booked})

    def charge(self, seconds_by_measure: Mapping[int, float]) -> None:
        if self.accounts:
            costs: defaultdict[Hashable, float] = defaultdict(float)
            for index, seconds in seconds_by_measure.items():
                costs[self._cohorts.get(index, index)] += seconds
            self.accounts.charge(costs)
            self._booked += sum(costs.values())

    def reserve(self, closing_seconds: float) -> None:
        if self.accounts:
            self.accounts.closing = closing_seconds

    def affordable(self, now: StepInfo) -> list[int]:
        """Returns the measures whose share pays for a measurement now."""
        if self.accounts is None or now.step < self._next_decision:
            return []
        self.accounts.horizon, elapsed = now.horizon, time.perf_counter() - self._began
        decision = self.accounts.decide(now.step, elapsed)
        cohorts, self._next_decision = self._run.ranks.from_first(decision)
        if now.step >= self._first_step + _STEPS_TO_KNOW_THE_PACE:
            self._warn_of_few(self.accounts.expected_points(now.step, elapsed))
        return [index for index, cohort in self._cohorts.items() if cohort in cohorts]

    def finish(self) -> None:
        if self.accounts and not self._first_step:
            self._warn_of_few(self.accounts.points)

    def _warn_of_few(self, points: int | None) -> None:
        if self.accounts and self._feeds_detector and points and points < ENOUGH_POINTS / 2:
            self._run.console.warn_once(
                "budget",
                f"Budget({self.accounts.share:g}) pays for about {points} measurements in this "
                f"run. PhaseDetector needs about {ENOUGH_POINTS}, so it may miss events. Raise the "
                "share, use fewer examples with HeldOut(size=...), or leave out every=.",
            )


class Accounts:
    """Splits a share of training's time among cohorts, the measures that run together.

    It is told the time, and reads no clock.
    The fixed costs come off first: setup, the first and the last measurement, and the closing
    figures. Then the first cohort, which is the detector's, gets enough for its points.

    Attributes:
        closing: The seconds that the closing figures are expected to take.
        horizon: The run's last step, if that is known.
    """

    def __init__(self, share: float, cohorts: Sequence[Hashable], step: int) -> None:
        self.share, self.closing = share, 0.0
        self.horizon: int | None = None
        self._cohorts, self._first_step = cohorts, step
        self._spent: defaultdict[Hashable, float] = defaultdict(float)
        self._latest: defaultdict[Hashable, float] = defaultdict(float)
        self._before: dict[Hashable, float] = {}
        self._counts: Counter[Hashable] = Counter()

    @property
    def points(self) -> int:
        """How often the detector's cohort has measured."""
        return self._counts[self._cohorts[0]]

    def charge(self, seconds: Mapping[Hashable, float]) -> None:
        """Books the time of cohorts. That of any other key, such as logging's, is paid by all."""
        for payer, cost in seconds.items():
            self._spent[payer] += cost
            self._latest[payer] = cost
            self._counts[payer] += 1

    def decide(self, step: int, elapsed: float) -> tuple[list[Hashable], int]:
        """Returns the cohorts that can afford to measure now, and the step at which to ask next."""
        self._before = self._before or dict(self._spent)
        steps, earned = max(1, step - self._first_step), self._earned(elapsed)
        fixed, progress = self._fixed(), self._progress(step)
        # Early points matter most, so the fixed costs are paid off from half of what is earned.
        paid_off = max(progress or 0, min(1, earned / (2 * fixed or 1)))
        common = sum(self._since(payer) for payer in self._spent if payer not in self._cohorts)
        free = earned - fixed * paid_off - common
        weights = self._weights((earned - common) / (progress or 1) - fixed)
        lacking = {c: self._since(c) + self._latest[c] - free * weights[c] for c in self._cohorts}
        due = [cohort for cohort, seconds in lacking.items() if seconds <= 0]
        soonest = min(lacking[c] + (self._latest[c] if c in due else 0) for c in self._cohorts)
        wait = min(math.ceil(soonest * steps / earned), steps, _LONGEST_WAIT)
        return due, step + max(1, wait)

    def expected_points(self, step: int, elapsed: float) -> int | None:
        """Returns how many the detector's cohort gets in the whole run, at the pace so far."""
        if not (progress := self._progress(step)):
            return None
        free = self._earned(elapsed) / progress - self._fixed()
        return 2 + int(max(0, free) / max(self._latest[self._cohorts[0]], 1e-9))

    def _earned(self, elapsed: float) -> float:
        return self.share * max(elapsed - sum(self._spent.values()), 1e-9)

    def _progress(self, step: int) -> float | None:
        if self.horizon is None or self.horizon <= self._first_step:
            return None
        return min(1, (step - self._first_step) / (self.horizon - self._first_step))

    def _fixed(self) -> float:
        last = sum(self._latest[payer] for payer in self._spent if payer is not None)
        return sum(self._before.values()) + last + self.closing

    def _since(self, payer: Hashable) -> float:
        """Returns what it has spent since training began."""
        return self._spent[payer] - self._before.get(payer, 0)

    def _weights(self, free_in_all: float) -> dict[Hashable, float]:
        first, *others = self._cohorts
        needed = (ENOUGH_POINTS - 2) * self._latest[first]
        own = max(1 / len(self._cohorts), needed / max(free_in_all, needed, 1e-9))
        return {first: own} | {cohort: (1 - own) / len(others) for cohort in others}
