"""When to measure. Step 0 and the last step are measured under every schedule."""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum
from numbers import Integral
from typing import Any, NamedTuple

from geomcallbacks.checks import is_within, require_count
from geomcallbacks.errors import SetupError


class Tick(NamedTuple):
    """Says what one training batch did: the step may stand still, or jump past a mark."""

    previous: int
    step: int
    finished_epochs: int | None = None
    """Set if the batch was the last of its epoch."""


class Look(IntEnum):
    """Says what the watcher does after a step: nothing, judge the latest steps, or record too."""

    NONE, JUDGE, RECORD = range(3)


class Schedule:
    """Says after which batches a measure is due."""

    def is_due(self, tick: Tick) -> bool:
        """Whether a measurement falls due with this step or epoch."""
        return False


class Interval(Schedule):
    def __init__(self, steps: int) -> None:
        self.steps = require_count("every", steps)

    def is_due(self, tick: Tick) -> bool:
        return tick.previous // self.steps < tick.step // self.steps


class Listed(Schedule):
    def __init__(self, steps: Iterable[int]) -> None:
        self.steps = {require_count("Each step in every", step, least=0) for step in steps}

    def is_due(self, tick: Tick) -> bool:
        return any(step + 1 in self.steps for step in range(tick.previous, tick.step))


class LogSpaced(Schedule):
    """Schedules measurements densely at first, and every ``max_gap`` steps later on.

    ``LogSpaced(per_decade=2, max_gap=100)`` gives 1, 3, 10, 32, 100, 200, 300 and so on.

    Args:
        per_decade: Measurements for each tenfold increase of the step.
        max_gap: The longest stretch without one. ``None`` stays logarithmic.
        start: The first step after 0.
    """

    _gap = range(0)
    """The steps before the next mark, as last worked out."""

    def __init__(self, per_decade: int = 10, max_gap: int | None = 500, start: int = 1) -> None:
        self.per_decade = require_count("LogSpaced's per_decade", per_decade)
        self.max_gap = None if max_gap is None else require_count("LogSpaced's max_gap", max_gap)
        self.start = require_count("LogSpaced's start", start)

    def is_due(self, tick: Tick) -> bool:
        if tick.previous not in self._gap:
            self._gap = range(tick.previous, self.next_mark(tick.previous))
        return self._gap.stop <= tick.step

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_gap"}

    def next_mark(self, step: int) -> int:
        """Returns the first step to measure after ``step``."""
        if step < self.start:
            return self.start
        if self.max_gap and self._is_even_after(step):
            return (step // self.max_gap + 1) * self.max_gap
        return round(self._exact(self._next_index(step)))

    def marks(self, last: float = math.inf) -> Iterator[int]:
        """Yields the steps to measure between 0 and ``last``, without those two."""
        step = 0
        while (step := self.next_mark(step)) < last:
            yield step

    def count(self, last: int) -> int:
        """Counts the ``marks``, without listing the evenly spaced ones."""
        count = 0
        for count, step in enumerate(self.marks(last), start=1):
            if self.max_gap and self._is_even_after(step):
                return count + (last - 1) // self.max_gap - step // self.max_gap
        return count

    def _is_even_after(self, step: int) -> bool:
        index = self._next_index(step)
        return self._exact(index) - self._exact(index - 1) > (self.max_gap or math.inf)

    def _next_index(self, step: int) -> int:
        index = math.floor(self.per_decade * math.log10(step / self.start))
        while round(self._exact(index)) <= step:
            index += 1
        return index

    def _exact(self, index: int) -> float:
        return self.start * 10 ** (index / self.per_decade)


class Planned(LogSpaced):
    """Stands for the default, which is planned from the run's length and batch size."""


class EveryNth(Schedule):
    """Takes some of the steps of another schedule, so that the two share their passes."""

    def __init__(self, schedule: LogSpaced, n: int) -> None:
        self._schedule, self._n = schedule, n

    def is_due(self, tick: Tick) -> bool:
        if not self._schedule.is_due(tick):
            return False
        before, now = (self._schedule.count(step + 1) for step in (tick.previous, tick.step))
        return before // self._n < now // self._n


class Epochs(Schedule):
    """Schedules a measurement at the end of every ``n``-th epoch."""

    def __init__(self, n: int = 1) -> None:
        self.n = require_count("Epochs' n", n)

    def is_due(self, tick: Tick) -> bool:
        return tick.finished_epochs is not None and tick.finished_epochs % self.n == 0


class Budget(Schedule):
    """Schedules as many measurements as fit in a ``share`` of the wall time.

    All measures draw on one allowance.
    """

    def __init__(self, share: float = 0.03) -> None:
        if not is_within(share, 1e-300, 1):
            raise SetupError(
                f"Budget takes a share of the wall time between 0 and 1, not {share!r}. "
                "For three percent, write Budget(0.03)."
            )
        self.share = share


Every = int | list[int] | Schedule
"""What ``every=`` takes: an interval in steps, a list of steps, or a schedule."""


def as_schedule(every: Every) -> Schedule:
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
