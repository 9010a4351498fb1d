"""Measurements that are due, and haven't been taken."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from geomcallbacks.interrupts import ENDING, URGENT, signals_deferred
from geomcallbacks.measures.base import BaseMeasure

from .host import Host

PATIENCE = 3
"""After so many interruptions in a row, only a signal that ends the run is given way to."""


class Backlog:
    """A measure is on it until it is recorded, so a checkpoint saved meanwhile knows what it lacks.

    Attributes:
        is_paused: While the weights may not be the training's own, measures only join it.
    """

    def __init__(self, labels: Iterable[str] = ()) -> None:
        self.labels, self.is_paused = set(labels), False
        self._interruptions, self._was_told_to_end = 0, False

    def among(self, measures: Sequence[BaseMeasure]) -> list[BaseMeasure]:
        return [measure for measure in measures if measure.label in self.labels]

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def is_hurried(self, host: Host) -> bool:
        """Whether the run is ending on a signal, which leaves no time for long work."""
        stops_on_signal = self._interruptions > 0 and host.should_stop
        return self._was_told_to_end or stops_on_signal or host.was_told_to_end()

    def note_progress(self) -> None:
        """Training goes on, whatever signal came before."""
        self._was_told_to_end = False

    @contextmanager
    def attempt(self, host: Host) -> Iterator[None]:
        """Signal handlers wait for the end of this block, which may give way to them."""
        urgent = URGENT if self._interruptions < PATIENCE else ENDING
        yields_to = urgent if host.is_training else ()  # nothing would take it again
        with signals_deferred(yields_to, hurried=self.is_hurried(host)) as arrived:
            yield
            self._was_told_to_end |= not ENDING.isdisjoint(arrived)

    def settle(self, measures: Iterable[BaseMeasure], gave_way: bool) -> None:
        self._interruptions = self._interruptions + 1 if gave_way else 0
        if not gave_way:
            self.labels -= {measure.label for measure in measures}
