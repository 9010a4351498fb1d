"""When to measure. Step 0 and the last step are measured under every schedule."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple

from geomcallbacks.errors import SetupError


class Tick(NamedTuple):
    """What one training batch did: ``global_step`` may stand still, or jump past a mark."""

    previous: int
    step: int
    finished_epochs: int | None = None
    """Set if the batch was the last of its epoch."""


class Schedule(ABC):
    @abstractmethod
    def is_due(self, tick: Tick) -> bool: ...


class StepSchedule(Schedule):
    @abstractmethod
    def next_mark(self, step: int) -> float:
        """The first step to measure after ``step``."""

    def is_due(self, tick: Tick) -> bool:
        return self.next_mark(tick.previous) <= tick.step


class Interval(StepSchedule):
    def __init__(self, steps: int) -> None:
        self.steps = _count("every", steps)

    def next_mark(self, step: int) -> float:
        return (step // self.steps + 1) * self.steps


class Listed(StepSchedule):
    def __init__(self, steps: Iterable[int]) -> None:
        self.steps = sorted({_count("Each step in every", step, least=0) for step in steps})

    def next_mark(self, step: int) -> float:
        index = bisect.bisect_right(self.steps, step)
        return self.steps[index] if index < len(self.steps) else math.inf


class LogSpaced(StepSchedule):
    """Dense early, where the collapse is, and linear once the gaps reach ``max_gap``.

    Args:
        per_decade: Measurements for each tenfold increase of the step.
        max_gap: The longest stretch without one. ``None`` stays logarithmic.
        start: The first step after 0.

    >>> schedule = LogSpaced(per_decade=2, max_gap=100)
    >>> [step for step in range(1, 400) if schedule.is_due(Tick(step - 1, step))]
    [1, 3, 10, 32, 100, 200, 300]
    """

    def __init__(self, per_decade: int = 10, max_gap: int | None = 500, start: int = 1) -> None:
        self.per_decade = _count("LogSpaced's per_decade", per_decade)
        self.max_gap = None if max_gap is None else _count("LogSpaced's max_gap", max_gap)
        self.start = _count("LogSpaced's start", start)

    def next_mark(self, step: int) -> float:
        if step < self.start:
            return self.start
        index = math.floor(self.per_decade * math.log10(step / self.start))
        while self._mark(index) <= step:
            index += 1
        if self.max_gap and self._exact(index) - self._exact(index - 1) > self.max_gap:
            return (step // self.max_gap + 1) * self.max_gap
        return self._mark(index)

    def _exact(self, index: int) -> float:
        return self.start * 10 ** (index / self.per_decade)

    def _mark(self, index: int) -> int:
        return round(self._exact(index))


class Epochs(Schedule):
    """At the end of every ``n``-th epoch."""

    def __init__(self, n: int = 1) -> None:
        self.n = _count("Epochs' n", n)

    def is_due(self, tick: Tick) -> bool:
        return tick.finished_epochs is not None and tick.finished_epochs % self.n == 0


class Budget(Schedule):
    """As often as fits in a ``share`` of the wall time. All callbacks draw on one allowance."""

    def __init__(self, share: float = 0.03) -> None:
        if isinstance(share, bool) or not isinstance(share, float | int) or not 0 < share < 1:
            raise SetupError(
                f"Budget takes a share of the wall time between 0 and 1, not {share!r}. "
                "For three percent, write Budget(0.03)."
            )
        self.share = share

    def is_due(self, tick: Tick) -> bool:
        return False  # steps don't decide it: the run's Allowance does


Every = int | list[int] | Schedule


def as_schedule(every: Every | None) -> Schedule:
    if every is None:
        return LogSpaced()
    if isinstance(every, Schedule):
        return every
    if isinstance(every, Integral):
        return Interval(every)
    if isinstance(every, Iterable) and not isinstance(every, str | bytes | dict):
        return Listed(every)
    raise SetupError(
        "every must be a number of steps, a list of steps, LogSpaced(...), Epochs(n) or "
        f"Budget(share), not {every!r}."
    )


def _count(what: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"{what} must be an integer of at least {least}, not {value!r}.")
    return int(value)
