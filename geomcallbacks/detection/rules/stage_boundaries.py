"""The boundaries between an LLC's stages, found as the run goes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from geomcallbacks.history import Event

from ..kinds import EventKind, Readings, Rule, Situation
from ..settings import LLC
from ..stages import Stage, stages

_REFIT_GROWTH = 1.1  # of the step; less log time than this hardly changes the answer
_SAME_BOUNDARY = 1.25  # live estimates within this factor are one boundary


class StageBoundaries(Rule):
    """Reports each boundary once, when the stage after it has clearly begun."""

    kinds = (EventKind("stage_boundary", LLC),)

    def __init__(self, run: Situation) -> None:
        super().__init__(run)
        self._curves: defaultdict[str, _Curve] = defaultdict(_Curve)

    def add(self, now: Readings) -> Iterator[Event]:
        for group, known in now.by_group.items():
            for stage in self._curves[group].add(now.step, known[LLC]) if LLC in known else ():
                text = f"the smoothed LLC changed by {stage.change:+.3g} from step {stage.start} on"
                yield Event("stage_boundary", group, stage.end, now.step, text)

    def forget(self, roles: Mapping[str, Collection[str]]) -> None:
        self._curves.update({group: _Curve() for group in roles if LLC in roles[group]})


class _Curve:
    def __init__(self) -> None:
        self._steps: list[int] = []
        self._values: list[float] = []
        self._reported = self._examined = 0
        self._candidates: list[Stage] = []

    def add(self, step: int, value: float) -> list[Stage]:
        """Returns the stages whose end has just become known."""
        self._steps.append(step)
        self._values.append(value)
        if step < _REFIT_GROWTH * self._examined:
            return []
        before, self._examined = self._candidates, step
        self._candidates = stages(self._steps, self._values)[:-1]
        ended = []
        for stage in self._candidates:
            seen_twice = any(_is_near(stage.end, earlier.end) for earlier in before)
            if seen_twice and stage.end > _SAME_BOUNDARY * self._reported:
                self._reported = stage.end
                ended.append(stage)
        return ended


def _is_near(a: int, b: int) -> bool:
    return max(a, b) <= _SAME_BOUNDARY * min(a, b)
