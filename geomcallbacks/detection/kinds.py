"""What a kind of event is, and the shape of a rule that finds one."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from geomcallbacks.history import Event, Info
from geomcallbacks.history.metrics import TRAINING_GROUP

from .plan import Plan
from .trackers.dips import Point
from .trackers.scores import Scores

WATCHING, LAYERS = "watching", "layers"
"""The roles of ``TrainingHealth`` and ``LayerHealth``. Their events concern the whole run."""
_FIRST_STEPS = 50


@dataclass(frozen=True)
class EventKind:
    """Declares a kind of event, for ``stop_on``, alerts, figures and the report.

    Attributes:
        role: The reading without which it can't come. Figures mark it on that curve.
        meaning: A sentence for the report's key, unless it begins a phase, which has one there.
        marker: Its shape and colour in figures, as Matplotlib names them. ``None`` isn't drawn.
        glyph: Its sign on the overview's bars, if it belongs there.
        is_problem: Whether it needs attention. It then alerts by default, as a warning.
    """

    name: str
    role: str
    meaning: str = ""
    marker: tuple[str, str] | None = None
    glyph: str = ""
    is_problem: bool = False

    @property
    def is_of_the_run(self) -> bool:
        """Whether it concerns all groups at once."""
        return self.role in (WATCHING, LAYERS)


class Readings(NamedTuple):
    """Holds one measurement, without the values that are unconfirmed.

    Attributes:
        values: By key. ``None`` is a gap.
        by_group: For each group, the finite values that it has a role for, by that role.
    """

    step: int
    values: Mapping[str, float | None]
    by_group: Mapping[str, Mapping[str, float]]


@dataclass
class Situation:
    """Holds what the rules of one run share.

    Attributes:
        scores: Each group's curves, with the latest measurement.
        problems: The first event of each that still stands, by its kind and group.
        jump: The latest spike or divergence, which may explain what comes after it.
        is_watched: If so, its steps are an optimizer's. Those of a log may be epochs.
    """

    plan: Plan
    horizon: int | None
    scores: dict[str, Scores] = field(default_factory=dict)
    training_losses: list[Point] = field(default_factory=list)
    problems: dict[tuple[str, str], Event] = field(default_factory=dict)
    jump: Event | None = None
    is_watched: bool = False

    def has(self, kind: str, group: str = TRAINING_GROUP) -> bool:
        return (kind, group) in self.problems

    def report(self, problem: Event) -> Event:
        """Returns a problem, which stands from now on."""
        self.problems.setdefault((problem.kind, problem.group), problem)
        return problem

    def clear(self, kind: str, group: str = TRAINING_GROUP) -> None:
        self.problems.pop((kind, group), None)

    def is_settled(self, step: int) -> bool:
        """Whether the start is over, in which scores swing and BatchNorm's statistics lag."""
        horizon = self.horizon or 0
        return step == self.horizon or step >= max(horizon / 10, _FIRST_STEPS * self.is_watched)

    def after_jump(self, since: int) -> str | None:
        """Returns the cause and the remedy of what began after ``since``, if that is a jump."""
        if self.jump is None or self.jump.step < since:
            return None
        return f"The jump at step {self.jump.step} did that. Go back to a checkpoint before it"


class Rule:
    """Finds events of its ``kinds`` in a run's measurements and facts, which it gets in order."""

    kinds: ClassVar[tuple[EventKind, ...]]

    def __init__(self, run: Situation) -> None:
        self.run = run

    def add(self, now: Readings) -> Iterable[Event]:
        """Returns the events that this measurement makes known."""
        return ()

    def take_facts(self, facts: Info) -> Iterable[Event]:
        """Returns the events that these facts make known."""
        return ()

    def forget(self, roles: Mapping[str, Collection[str]]) -> None:
        """Drops the past of each group's roles, which are now on a new scale."""
