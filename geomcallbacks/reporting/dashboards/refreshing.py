"""When the dashboards get new figures, and how many."""

import time
from collections.abc import Callable, Sequence

from geomcallbacks.console import Console
from geomcallbacks.history import History
from geomcallbacks.interrupts import give_way

from ..gallery import dashboard_sections
from ..view import RunView
from .board import Board, Drawing

_SHORTEST_INTERVAL = 60.0  # seconds
_GROWTH = 1.25  # of the run's age from one full refresh to the next, so that they stay few
# A figure takes about 0.1 s, so each of these comes to about 1% of the run's time.
_AGE_PER_LIVE_FIGURE, _AGE_PER_LAST_FIGURE, _WAIT_PER_TIMELINE = 60.0, 10.0, 10.0  # seconds
_ONE_OF_EACH_KIND, _MOST_LIVE, _MOST_LAST = 6, 48, 192  # further figures
_SUMMARIES, _TIMELINE = ("now", "overview"), "timeline"
_ADVICE = "Training goes on, and `geomcallbacks report` can draw the figures from the history."


class Dashboards:
    """Events are shown at once. Tables and figures are refreshed with age, and at the end."""

    def __init__(
        self,
        boards: Sequence[Board],
        history: History,
        console: Console,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._boards, self._history, self._console = boards, history, console
        self._clock, self._began = clock, clock()
        self._refreshed_at = self._fully_refreshed_at = self._next_timelines = 0.0
        self._events_shown = self._events_drawn = 0
        view = RunView(history)
        self._tell_boards(lambda board: board.lay_out(view))

    def update(self, step: int) -> None:
        if len(self._history.events) > self._events_shown:
            self._events_shown = len(self._history.events)
            self._tell_boards(lambda board: board.show_events(self._history, step))
        age = self._clock() - self._began
        is_full = age >= _GROWTH * self._fully_refreshed_at
        has_news = is_full or self._events_shown > self._events_drawn
        if has_news and age >= self._refreshed_at + _SHORTEST_INTERVAL:
            self._refreshed_at, self._events_drawn = age, self._events_shown
            self._fully_refreshed_at = age if is_full else self._fully_refreshed_at
            further = is_full * min(age / _AGE_PER_LIVE_FIGURE - 1, _MOST_LIVE)
            self._refresh(step, age >= self._next_timelines, further)

    def finish(self, step: int, briefly: bool = False) -> None:
        """Draws the last figures. ``briefly`` leaves only the summaries, for a spent ``Budget``."""
        earned = min((self._clock() - self._began) / _AGE_PER_LAST_FIGURE, _MOST_LAST)
        self._refresh(step, not briefly, 0 if briefly else _ONE_OF_EACH_KIND + earned)

    def _refresh(self, step: int, with_timelines: bool, further: float) -> None:
        """Draws the summaries, perhaps every group's timeline, and so many further figures."""
        view, drawings = RunView(self._history), []
        self._tell_boards(lambda board: board.show_tables(view, step))
        kinds = dashboard_sections(view)
        whole = [*_SUMMARIES, *[_TIMELINE] * with_timelines]
        chosen = [(kind, name) for kind in kinds if kind.name in whole for name in kind.figures]
        if with_timelines:
            self._next_timelines = self._refreshed_at + _WAIT_PER_TIMELINE * len(view.summaries)
        first_then_others = [
            (kind, name)
            for part in (slice(1), slice(1, None))
            for kind in kinds
            if kind.name not in (*_SUMMARIES, _TIMELINE)
            for name in list(kind.figures)[part]
        ]
        for section, name in chosen + first_then_others[: int(further)]:
            give_way()
            with self._console.guarded(f"Drawing {section.title}", advice=_ADVICE):
                drawings.append(Drawing(section.name, name, section.figures[name]().pixels()))
        self._tell_boards(lambda board: board.show_figures(drawings, step))

    def _tell_boards(self, action: Callable[[Board], None]) -> None:
        for board in self._boards:
            with self._console.guarded(f"Writing to {board.logger.name}", advice=_ADVICE):
                action(board)
