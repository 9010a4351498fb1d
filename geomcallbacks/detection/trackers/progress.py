"""How a group's task is doing: whether it is acquired, and whether a fall in rank harms it."""

from bisect import bisect_right
from collections.abc import Mapping

from ..settings import BEHAVIOR, CONTROL, Criterion
from .dips import Point

_PROBES = ("probe_accuracy", "knn_accuracy")
_CLEAR = 0.1  # of the way to a perfect score
_ENDS_A_COLLAPSE = 0.3  # of that way; a hard task gains a little while it is on its floor
_STILL_RISING = 0.025  # of that way, in the latest half of the steps
_CLEAR_FOR_A_LOSS = 0.5  # of the way to the target: at first it falls by learning the prior alone
_KEPT_SPREAD = 0.5
_KEPT_SCORE = 0.8  # of the most by which the probe beat its control
_SHALLOW = 0.25  # of the peak


class AcquisitionTracker:
    """Counts measurements in a row that meet the criterion.

    Attributes:
        step: Where the first long enough streak began.
        holds: Whether the task is acquired and the latest measurement still meets the criterion.
    """

    def __init__(self, criterion: Criterion) -> None:
        self.step: int | None = None
        self.holds = False
        self.streak: list[int] = []
        self._criterion = criterion

    def add(self, step: int, behavior: float, chance: float) -> bool:
        """Returns whether this is the one measurement that confirms the acquisition."""
        met = self._criterion.is_met(behavior, chance)
        if self.step is not None:
            self.holds = met
            return False
        self.streak = [*self.streak, step] if met else []
        if len(self.streak) >= self._criterion.patience:
            self.step, self.holds = self.streak[0], True
        return self.holds


class ProgressTracker:
    """Keeps a group's scores, to set them beside a turn of its signal."""

    def __init__(self, criterion: Criterion) -> None:
        self._criterion, self._chance = criterion, 0.0
        self._control: float | None = None
        self._scores: dict[str, list[Point]] = {}

    def add(self, step: int, known: Mapping[str, float], chance: float) -> None:
        self._chance, self._control = chance, known.get(CONTROL, self._control)
        for role in known.keys() & {BEHAVIOR, *_PROBES}:
            self._scores.setdefault(role, []).append(Point(step, known[role]))

    @property
    def at_chance(self) -> bool | None:
        """Whether the task is near chance. ``None`` if there is none, or chance is unknown."""
        if BEHAVIOR not in self._scores:
            return None
        latest = self._scores[BEHAVIOR][-1].value
        if self._criterion.is_met(latest, self._chance):
            return False
        return not _gained(self._chance, latest, 1) >= _CLEAR if self._criterion.is_share else None

    def why_harmless(
        self, peak: Point, now: Point, narrowing: float | None, is_collapsed: bool
    ) -> str | None:
        """Says what speaks for a fall from ``peak``. A task at chance always speaks against."""
        if BEHAVIOR in self._scores:
            return self._of_task(peak.step, is_collapsed)
        if narrowing is not None and narrowing < _KEPT_SPREAD:
            return None
        if probe := next((role for role in _PROBES if role in self._scores), None):
            return self._of_probe(probe, peak.step, narrowing is not None)
        is_shallow = narrowing is not None and now.value > _SHALLOW * peak.value
        return "the examples stay apart" if is_shallow else None

    def describe(self) -> str:
        """Says how the task is doing during a collapse."""
        if self.at_chance:
            return "The task is near chance"
        if self._scores:
            scorer = "task" if BEHAVIOR in self._scores else "probe"
            return f"The {scorer} hasn't clearly improved meanwhile, so this may be harmful"
        return "This may be harmful. With HeldOut(labels=...), a probe would tell"

    def _of_task(self, since: int, is_collapsed: bool) -> str | None:
        before, latest = self._around(BEHAVIOR, since)
        level = self._criterion.level(self._chance)
        if self._criterion.is_share:
            # A small gain that has stopped is a shortcut, such as a hard task waits on.
            halfway = self._around(BEHAVIOR, self._scores[BEHAVIOR][-1].step // 2)[0]
            needed = _CLEAR if _gained(halfway, latest, 1) >= _STILL_RISING else 2 * _CLEAR
            needed = _ENDS_A_COLLAPSE if is_collapsed else needed
            improves = _gained(max(before, self._chance), latest, 1) >= needed
        else:
            was_short = not self._criterion.is_met(before, self._chance)
            improves = was_short and _gained(before, latest, level) >= _CLEAR_FOR_A_LOSS
        if improves:
            return f"the task went from {before:.3g} to {latest:.3g}"
        is_kept = self._criterion.is_met(latest, self._chance)
        return f"the task holds at {latest:.3g}" if is_kept else None

    def _of_probe(self, role: str, since: int, stays_apart: bool) -> str | None:
        before, latest = self._around(role, since)
        best, control = max(point.value for point in self._scores[role]), self._control
        if latest - before >= _CLEAR / 2 >= best - latest:
            return f"the probe went from {before:.3g} to {latest:.3g}"
        if control is None or not stays_apart or _gained(control, latest, 1) < 1 / 2:
            return None
        is_kept = _gained(control, latest, best) >= _KEPT_SCORE
        return f"the probe holds at {latest:.3g}" if is_kept else None

    def _around(self, role: str, step: int) -> tuple[float, float]:
        """Returns the score at that step, or the first one, and the latest."""
        points = self._scores[role]
        index = bisect_right(points, step, key=lambda point: point.step)
        return points[max(0, index - 1)].value, points[-1].value


def _gained(start: float, now: float, goal: float) -> float:
    return (now - start) / (goal - start) if goal != start else 0.0
