"""Jumps in a training loss: a spike, a runaway, or a value that isn't finite."""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import median
from typing import Literal

_KEPT, _FEWEST, _FOR_THE_LEVEL = 100, 12, 30  # values
_BEYOND_USUAL, _BEYOND_LARGEST = 5, 1.5  # times the changes from one value to the next
_OF_THE_GAIN, _OF_THE_LEVEL, _OF_AN_UNSTEADY_LEVEL = 0.25, 0.2, 1
_ALONE = 3  # times that margin, and twice any earlier loss, for a single value
_RUNAWAY, _STAYS_HIGH = 10, 5  # times the first loss
_BOUNDLESS = 1e4  # times that, for a loss of any kind
_LEAST_START = 0.01  # a loss that starts near zero, as a policy's does, has no scale to leave
_RISEN, _RECENT_RATES = 1.5, 10  # times the learning rate, and values
_SLOW_RUNAWAY = 300  # times the first loss; a bootstrapped one rises slowly, and levels off


@dataclass(frozen=True)
class Jump:
    """Holds the evidence of a jump.

    Attributes:
        kind: ``nan`` if the loss stays so, and ``weights`` if those are no longer finite.
        level: The loss before it, if one is known.
        peak: The farthest that it has gone, or ``None`` if it wasn't finite.
        was_growing: Whether the loss had risen in the steps before.
        rates: From what and to what the learning rate had risen, if that may be the cause.
        layer: Where it showed first, with the ``sign`` of that: its ``gradient`` or its ``weights``
            weren't finite, or the ``growth`` or the ``change`` of its weights stood out.
    """

    kind: Literal["spike", "runaway", "nan", "weights"]
    step: int
    level: float | None = None
    peak: float | None = None
    was_growing: bool = False
    rates: tuple[float, float] | None = None
    layer: str | None = None
    sign: str | None = None


class JumpFinder:
    """Follows a loss, with its learning rate if that is known.

    Args:
        nan_steps: For how many further steps a loss may be NaN, and still only be a spike.

    Attributes:
        first: The first losses, by which a runaway is judged.
        standing: The kind of jump that the latest loss belongs to, if any.
        is_steady: Whether the loss is meant to fall. One that adversaries share may well rise.
    """

    def __init__(self, nan_steps: int) -> None:
        self._nan_steps = nan_steps
        self.first: list[float] = []
        self.is_steady = True
        self._points: deque[tuple[int, float]] = deque(maxlen=_KEPT)
        self._rates: deque[tuple[int, float]] = deque(maxlen=_KEPT)
        self._highest, self._is_positive = -math.inf, True
        self._nan_since: int | None = None
        self.standing: str | None = None

    def add(self, step: int, loss: float, rate: float | None = None) -> Jump | None:
        """Returns a jump once, when it becomes known."""
        if rate is not None:
            self._rates.append((step, rate))
        found = self._finite(step, loss) if math.isfinite(loss) else self._not_finite(step)
        before, self.standing = self.standing, found.kind if found else None
        return found if self.standing != before else None

    def jump(self, kind: Literal["spike", "runaway", "nan", "weights"], step: int) -> Jump:
        """Describes a jump at this step, by the losses and rates around it."""
        before = [loss for at, loss in self._points if at < step][-_FOR_THE_LEVEL:]
        since = [loss for at, loss in self._points if at >= step]
        level = median(before) if before else None
        was_growing = len(before) > 1 and before[-1] > 2 * abs(min(before[0], median(before)))
        rates = self._rise_of_the_rate(step, is_gradual=was_growing or kind == "runaway")
        return Jump(kind, step, level, max(since, key=abs, default=None), was_growing, rates)

    def _rise_of_the_rate(self, step: int, is_gradual: bool) -> tuple[float, float] | None:
        """Only a leap explains a sudden jump. A warm-up explains one that has built up."""
        rates = [rate for at, rate in self._rates if at <= step]
        rises = list(pairwise(rates[-_RECENT_RATES:] if len(rates) > _FEWEST else []))
        if is_gradual and rates:
            rises.append((median(rates[: 1 + len(rates) // 4]), max(rates[-3:])))
        return next(((low, high) for low, high in rises if high > _RISEN * low > 0), None)

    def _not_finite(self, step: int) -> Jump | None:
        since = self._nan_since = step if self._nan_since is None else self._nan_since
        return self.jump("nan", since) if step - since >= self._nan_steps else None

    def _finite(self, step: int, loss: float) -> Jump | None:
        since, self._nan_since = self._nan_since, None
        passing = self.jump("spike", since) if since is not None else None
        is_record = loss > 2 * self._highest > 0
        self._highest, self._is_positive = max(self._highest, loss), self._is_positive and loss >= 0
        self.first += [loss] * (len(self.first) < 3)
        self._points.append((step, loss))
        return passing or self._runaway() or self._spike(is_record)

    def _runaway(self) -> Jump | None:
        start, usual = self.first[0], max(1, *map(abs, self.first))
        if abs(self._points[-1][1]) > _BOUNDLESS * usual and len(self._points) > 3:
            # In either direction, as with a wrong sign, if it is more than one bad batch.
            far = [*takewhile(lambda x: abs(x[1]) > _RUNAWAY * usual, reversed(self._points))]
            if len(far) > 3:
                return self.jump("runaway", far[-1][0])
        if not (self.is_steady and self._is_positive and start >= _LEAST_START):
            return None
        if self._points[-1][1] <= _STAYS_HIGH * start and self.standing != "runaway":
            return None
        losses = [loss for _, loss in self._points]
        is_far = len(losses) > 5 and median(losses[-7:]) > _RUNAWAY * max(self.first)
        if not is_far and min(losses[-20:]) <= _STAYS_HIGH * start:
            return None
        is_slow = len(losses) == _KEPT and min(losses) > start and self.standing != "runaway"
        if is_slow and losses[-1] < _SLOW_RUNAWAY * start:
            return None
        *earlier, (now, _) = self._points
        calm = max((step for step, loss in earlier if loss <= start), default=-1)
        return self.jump("runaway", next((step for step, _ in earlier if step > calm), now))

    def _spike(self, is_record: bool) -> Jump | None:
        if len(self._points) < _FEWEST + 3:
            return None
        steps, losses = zip(*self._points, strict=True)
        calm, latest = losses[:-3], losses[-3:]
        level = median(calm[-_FOR_THE_LEVEL:])
        rise = (latest[-1] - level) / _ALONE if is_record else -math.inf
        rise = max(rise, median(latest) - level)
        is_known = self.is_steady and len(calm) >= _FOR_THE_LEVEL
        least = abs(level) * (_OF_THE_LEVEL if is_known else _OF_AN_UNSTEADY_LEVEL)
        if rise <= max(_OF_THE_GAIN * abs(median(self.first) - level), least):
            return None
        changes = sorted(abs(b - a) for a, b in pairwise(calm))
        usual = changes[int(0.9 * len(changes))]
        if rise <= max(_BEYOND_USUAL * usual, _BEYOND_LARGEST * changes[-1]):
            return None
        began = next(s for s, x in zip(steps[-3:], latest, strict=True) if x > level + rise / 2)
        return self.jump("spike", began)
