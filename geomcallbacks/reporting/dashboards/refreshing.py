"""Figures and tables for TensorBoard and W&B, within a small share of the run's time."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from geomcallbacks.console import Console, describe_error
from geomcallbacks.history import History
from geomcallbacks.model.randomness import private_randomness

from ..gallery import Section, dashboard_sections
from ..view import RunView
from .board import Board, Drawing

_LIVE_SHARE, _TOTAL_SHARE = 0.01, 0.03  # of the wall time
_LONGEST_PAUSE, _LONGEST_FINISH = 5.0, 20.0  # seconds
_SHORTEST_INTERVAL = 30.0  # seconds
_GROWTH = 1.25  # of the run's age from one full refresh to the next, so that they stay few
_SUMMARIES = 2  # the tiles and the overview, which come first
_MOST_KINDS = 9  # of figures that even the shortest run gets one of


class Dashboards:
    """Events are shown at once. Tables and figures are refreshed as time allows, and at the end."""

    def __init__(
        self,
        boards: Sequence[Board],
        history: History,
        console: Console,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._boards, self._history, self._console = boards, history, console
        self._clock, self._began = clock, clock()
        self._spent = self._refreshed_at = self._fully_refreshed_at = 0.0
        self._is_laid_out = False
        self._events_shown = self._events_drawn = 0

    def update(self, step: int) -> None:
        with self._attempt("Updating the dashboards"), self._charged():
            if not self._is_laid_out:
                self._is_laid_out = True
                view = RunView(self._history)
                self._tell_boards(lambda board: board.lay_out(view))
            if len(self._history.events) > self._events_shown:
                self._events_shown = len(self._history.events)
                self._tell_boards(lambda board: board.show_events(self._history, step))
            self._refresh_if_due(step)

    def finish(self, step: int, budgeted: bool = False) -> None:
        """Under a ``Budget`` the allowance is spent by now, so only the summaries are drawn."""
        with self._attempt("Updating the dashboards"):
            seconds = min(_TOTAL_SHARE * self._age - self._spent, _LONGEST_FINISH)
            self._refresh(step, *((0, _SUMMARIES) if budgeted else (seconds, _MOST_KINDS)))

    @property
    def _age(self) -> float:
        return self._clock() - self._began

    def _refresh_if_due(self, step: int) -> None:
        age = self._age
        seconds = min(_LIVE_SHARE * age - self._spent, _LONGEST_PAUSE)
        if seconds <= 0 or age < self._refreshed_at + _SHORTEST_INTERVAL:
            return
        if age >= _GROWTH * self._fully_refreshed_at:
            self._fully_refreshed_at = age
        elif self._events_shown > self._events_drawn:
            seconds = 0  # the tables and the summaries alone
        else:
            return
        self._refreshed_at, self._events_drawn = age, self._events_shown
        self._refresh(step, seconds, at_least=_SUMMARIES)

    def _refresh(self, step: int, seconds: float, at_least: int) -> None:
        deadline = self._clock() + seconds
        # W&B's client draws the jitter of its retries from the global generator.
        with private_randomness(secrets.randbits(32)):
            view = RunView(self._history)
            self._tell_boards(lambda board: board.show_tables(view, step))
            kinds = dashboard_sections(view)
            drawings = []
            for index, (section, name) in enumerate(_by_priority(kinds)):
                if index >= min(at_least, len(kinds)) and self._clock() >= deadline:
                    break
                with self._attempt(f"Drawing {section.title}"):
                    drawings.append(Drawing(section.name, name, section.figures[name]().pixels()))
            self._tell_boards(lambda board: board.show_figures(drawings, step))

    def _tell_boards(self, action: Callable[[Board], None]) -> None:
        for board in self._boards:
            with self._attempt(f"Writing to {board.name}"):
                action(board)

    @contextmanager
    def _attempt(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._console.warn_once(
                action,
                f"{action} failed ({describe_error(error)}). Training goes on, and "
                "`geomcallbacks report` can draw the figures from the history.",
            )

    @contextmanager
    def _charged(self) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self._spent += self._clock() - began


def _by_priority(kinds: Sequence[Section]) -> Iterator[tuple[Section, str]]:
    """One figure of each kind, then the rest, kind by kind."""
    for part in (slice(1), slice(1, None)):
        yield from ((section, name) for section in kinds for name in list(section.figures)[part])
