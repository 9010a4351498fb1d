"""Keeping the time spent on measuring to a share of the wall time."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

_LONGEST_WAIT = 200  # steps; the speed of training is estimated again at least this often


class Allowance:
    """Splits a share of the wall time evenly among cohorts: callbacks that measure together.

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
