"""What a ``Budget`` can pay for. It is told the time, and reads no clock."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from .planning import ENOUGH_POINTS

_LONGEST_WAIT = 200  # steps; the speed of training is estimated again at least this often


class Allowance:
    """Splits a share of training's time among cohorts: measures that run together.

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
        """Time spent by cohorts. Any other key, such as that of logging, is paid by all."""
        for payer, cost in seconds.items():
            self._spent[payer] += cost
            self._latest[payer] = cost
            self._counts[payer] += 1

    def decide(self, step: int, elapsed: float) -> tuple[list[Hashable], int]:
        """The cohorts that can afford to measure now, and the step at which to ask again."""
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
        """How many the detector's cohort can get in the whole run, at the pace so far."""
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
        """Since training began."""
        return self._spent[payer] - self._before.get(payer, 0)

    def _weights(self, free_in_all: float) -> dict[Hashable, float]:
        first, *others = self._cohorts
        needed = (ENOUGH_POINTS - 2) * self._latest[first]
        own = max(1 / len(self._cohorts), needed / max(free_in_all, needed, 1e-9))
        return {first: own} | {cohort: (1 - own) / len(others) for cohort in others}
