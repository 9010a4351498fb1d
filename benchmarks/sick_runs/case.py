"""A training run with a known fault, or with none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Suite = Callable[..., list[Any]]
"""Takes ``geometry_suite``'s arguments, and returns the callbacks to train with."""


@dataclass(frozen=True)
class Case:
    """Holds a run and the right diagnosis.

    Attributes:
        name: As ``architecture/fault``, or ``architecture/what is unusual`` for a healthy run.
        train: Trains with a suite, and returns the loss of each step. The seed is set for it.
        events: The kinds of event that would be right. A healthy run has none.
        layers: The modules at fault, as ``named_modules()`` has them, if the fault has a place.
        onset: The number of steps before the fault begins.
        twin: The same run without the fault. Its losses tell when the fault shows in the loss.
    """

    name: str
    train: Callable[[Suite], list[float]]
    events: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()
    onset: int = 0
    twin: Callable[[Suite], list[float]] | None = None
