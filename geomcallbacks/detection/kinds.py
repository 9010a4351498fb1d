"""What a kind of event is, and the shape of a rule that finds one."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from geomcallbacks.history import Event


@dataclass(frozen=True)
class EventKind:
    """Declares a kind of event, for ``stop_on``, alerts, figures and the report.

    Attributes:
        role: The reading without which it can't come. Figures mark it on that curve.
        meaning: A sentence for the report's key, unless it begins a phase, which has one there.
        marker: Its shape and colour in figures, as Matplotlib names them. ``None`` isn't drawn.
        glyph: Its sign on the overview's bars, if it belongs there.
        is_problem: Whether an alert of it is a warning.
    """

    name: str
    role: str
    meaning: str = ""
    marker: tuple[str, str] | None = None
    glyph: str = ""
    is_problem: bool = False


class Readings(NamedTuple):
    """Holds one measurement, without the values that are unconfirmed.

    Attributes:
        values: By key. ``None`` is a gap.
        by_group: For each group, the finite values that it has a role for, by that role.
    """

    step: int
    values: Mapping[str, float | None]
    by_group: Mapping[str, Mapping[str, float]]


class Rule:
    """Finds events of its ``kinds`` in a run's measurements, which it gets in order."""

    kinds: ClassVar[tuple[EventKind, ...]]

    def add(self, now: Readings) -> Iterable[Event]:
        """Returns the events that this measurement makes known."""
        raise NotImplementedError

    def forget(self, keys: Collection[str], roles: Mapping[str, Collection[str]]) -> None:
        """Drops the past of these keys, and each group's roles, which are now on a new scale."""
