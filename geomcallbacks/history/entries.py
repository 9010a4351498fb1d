"""The kinds of line in a history."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Measurement:
    """Holds the values of one step, by key. ``None`` is a gap, and its note gives the reason."""

    step: int
    values: dict[str, float | None]
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Curve:
    """Holds named lists of numbers that belong to one step, such as a spectrum."""

    step: int
    key: str
    columns: dict[str, list[float | None]]


@dataclass(frozen=True)
class Event:
    """Holds what happened to a group at ``step``, and could be known at ``detected_at``.

    Attributes:
        group: ``"train"`` for a problem of the training as a whole.
        layer: The path of the module or parameter at fault, if the event has one.
    """

    kind: str
    group: str
    step: int
    detected_at: int
    message: str
    layer: str | None = None


@dataclass(frozen=True)
class Info:
    """Holds facts about the run itself, such as settings, which apply from ``step`` on."""

    step: int
    topic: str
    data: dict[str, Any]


Entry = Measurement | Curve | Event | Info
"""Anything that a history holds."""
