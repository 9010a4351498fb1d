"""A group's behaviour and held-out loss, beside the best that they have been."""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, takewhile
from statistics import median

from ..settings import BEHAVIOR, CHANCE, CONTROL, LOSS, Criterion
from .dips import Point

PROBE = "probe_accuracy"
CLEAR = 0.1
"""The least change that counts in a score of at most 1."""

_BEYOND_NOISE, _FOR_THE_NOISE = 3, 20  # times the usual scatter, over so many readings
_LONGEST_STREAK = 200  # readings
_FELL = 0.1  # of the training loss
_READABLE = 0.4  # of the way to a perfect score


class Curve:
    """Holds one series, with a ``sign`` that makes higher better.

    Attributes:
        best: The highest level that two readings in a row have held, or the first reading.
    """

    def __init__(self, sign: int) -> None:
        self.sign, self.points, self.best = sign, list[Point](), Point(0, -math.inf)

    def add(self, step: int, value: float) -> None:
        self.points.append(Point(step, self.sign * value))
        held = min(self.points[-2:], key=lambda each: each.value)
        self.best = max(self.best, held, key=lambda each: each.value)

    @property
    def gain(self) -> float:
        """How far the best is above the first reading."""
        return self.best.value - self.points[0].value

    def below_best(self, margin: float) -> list[Point]:
        """Returns the latest readings that are all so far below the best, and beyond the noise."""
        if self.points[-1].value >= self.best.value - margin:
            return []
        calm = [x.value for x in self.points[-_FOR_THE_NOISE:] if x.step <= self.best.step]
        scatter = [abs(b - median((a, b, c))) for (a, b), (_, c) in pairwise(pairwise(calm))]
        level = self.best.value - max(margin, _BEYOND_NOISE * median(scatter or [0]))
        latest_first = reversed(self.points[-_LONGEST_STREAK:])
        return [*takewhile(lambda each: each.value < level, latest_first)][::-1]

    def describe_change(self) -> str:
        best, now = self.sign * self.best.value, self.sign * self.points[-1].value
        return f"from {best:.3g} at step {self.best.step} to {now:.3g}"


class Scores:
    """Holds one group's curves.

    Attributes:
        is_share: Whether its behaviour is a score of at most 1, such as an accuracy.
    """

    def __init__(self, criterion: Criterion, chance: float) -> None:
        self.is_share = criterion.is_share
        self.behavior, self.loss = Curve(1 if criterion.mode == "max" else -1), Curve(-1)
        self._latest = {CHANCE: chance}

    def add(self, step: int, known: Mapping[str, float]) -> None:
        self._latest |= known
        for role, curve in ((BEHAVIOR, self.behavior), (LOSS, self.loss)):
            if role in known:
                curve.add(step, known[role])

    def forget(self, roles: Collection[str]) -> None:
        self.behavior = Curve(self.behavior.sign) if BEHAVIOR in roles else self.behavior
        self.loss = Curve(-1) if LOSS in roles else self.loss

    @property
    def chance(self) -> float:
        return self._latest[CHANCE]

    @property
    def skill(self) -> float:
        """What a share had gained at its best: over its start, or if that is near, over chance."""
        curve = self.behavior
        if not (self.is_share and curve.points):
            return 0
        has_risen = curve.points[0].value > self.chance and curve.gain > 2 * CLEAR
        return curve.gain if has_risen else curve.best.value - self.chance

    @property
    def probe_ahead(self) -> float | None:
        """The probe's score, if it reads the labels far better than the model does."""
        known = self._latest
        level = max(known.get(role, 0) for role in (BEHAVIOR, CHANCE, CONTROL))
        is_ahead = known.get(PROBE, -math.inf) - level >= _READABLE * (1 - level) > 0
        return known[PROBE] if is_ahead and self.is_share else None


def change_since(losses: Sequence[Point], step: int) -> tuple[float, float] | None:
    """Returns the training loss around a step and that of now, if both are known."""
    then = bisect_left(losses, step, key=lambda each: each.step)
    if then >= len(losses) - 1:
        return None
    before, latest = losses[max(0, then - 1) : then + 2], losses[max(then + 1, len(losses) - 3) :]
    # The median hides a low by chance, and mustn't hide a rise that has just begun.
    now = max(latest[-1].value, median(each.value for each in latest))
    return median(each.value for each in before), now


def is_memorising(worse: Sequence[Point], training: tuple[float, float] | None) -> bool:
    """Whether the training loss fell or, if it is unknown, the score worsened steadily."""
    if training:
        return training[1] < training[0] - _FELL * abs(training[0])
    return len(worse) > 2 and all(b.value < a.value for a, b in pairwise(worse[-3:]))
