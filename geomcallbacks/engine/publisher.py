"""Sending what is new in a history to the loggers and their dashboards."""

import dataclasses
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from geomcallbacks.history import Entry, Measurement
from geomcallbacks.interrupts import URGENT, GaveWay, signals_deferred
from geomcallbacks.model.isolation.randomness import private_randomness
from geomcallbacks.reporting.dashboards.board import Board
from geomcallbacks.reporting.dashboards.rows import Rows, rows_of

from .run import Run

if TYPE_CHECKING:
    from geomcallbacks.reporting.dashboards.refreshing import Dashboards

_TWO_FIGURES = 1.0  # seconds, with the tables and matplotlib's first use
_ADVICE = "The measurements are still in the history."


class Publisher:
    """Publishes what was added to a history since the last call.

    Attributes:
        foreign: Keys that the user logs. They are in the history, but not ours to publish.
    """

    def __init__(self, run: Run) -> None:
        self.foreign: set[str] = set()
        self._run, self._history, self._console = run, run.history, run.console
        # After a resume the loggers have the earlier values, but the loop's own monitors don't.
        self._logged, self._shown = len(run.history.entries), 0
        self._costs: defaultdict[str, float] = defaultdict(float)
        self._rows: list[Rows] | None = None
        self._dashboards: Dashboards | None = None
        self._wants_dashboards = run.loop.is_training and run.ranks.is_first

    @property
    def has_news(self) -> bool:
        return len(self._history.entries) > self._shown

    @property
    def closing_seconds(self) -> float:
        """What a brief ``finish`` is expected to take."""
        return _TWO_FIGURES if self._dashboards else 0.0

    def add_cost(self, label: str, seconds: float) -> None:
        if self._run.loop.is_training:
            self._costs[f"measuring_seconds/{label}"] += seconds

    def publish(self) -> dict[str, float | None]:
        """Sends what is new, and returns the values and gaps that the loop hasn't been shown."""
        entries = self._history.entries
        unlogged, unshown = entries[self._logged :], entries[self._shown :]
        self._logged = self._shown = len(entries)
        if unlogged:
            with self._console.guarded("Publishing"):
                self._send(self._latest_in(unlogged))
        return self._latest_in(unshown)

    def settle(self) -> None:
        """Sends the rows that were waiting for their place. It is called before each step."""
        if any(rows.is_waiting for rows in self._rows or ()):
            self._tell_loggers(lambda rows: rows.settle(self._x))

    def finish(self, briefly: bool) -> None:
        with self._console.guarded("Publishing"):
            self._draw(lambda dashboards, step: dashboards.finish(step, briefly))

    def close(self) -> None:
        if self._rows:
            self._tell_loggers(lambda rows: rows.close())

    @property
    def _x(self) -> int:
        now = self._run.now
        return now.step if now.logger_step is None else int(now.logger_step)

    def _send(self, latest: Mapping[str, float | None]) -> None:
        costs, self._costs = self._costs, defaultdict(float)
        if values := {key: value for key, value in latest.items() if value is not None}:
            self._tell_loggers(lambda rows: rows.add(values | costs, self._x))
        if self._wants_dashboards:
            self._wants_dashboards, advice = False, "The loggers get no figures or tables."
            with self._console.guarded("Opening the dashboards", advice=advice):
                self._dashboards = self._open_dashboards()
        self._draw(lambda dashboards, step: dashboards.update(step))

    def _latest_in(self, entries: Iterable[Entry]) -> dict[str, float | None]:
        return {
            key: value
            for entry in entries
            if isinstance(entry, Measurement)
            for key, value in entry.values.items()
            if key not in self.foreign
        }

    def _draw(self, action: Callable[["Dashboards", int], None]) -> None:
        if self._dashboards:
            # W&B's client draws the jitter of its retries from the global generator.
            with (
                suppress(GaveWay),
                signals_deferred(URGENT),
                private_randomness(secrets.randbits(32)),
            ):
                action(self._dashboards, max(0, self._x))

    def _tell_loggers(self, action: Callable[[Rows], None]) -> None:
        with signals_deferred():
            for rows in self._all_rows():
                with self._console.guarded(f"Logging to {rows.logger.name}", advice=_ADVICE):
                    action(rows)
                    if not self._run.loop.is_training:
                        rows.close()

    def _all_rows(self) -> list[Rows]:
        """Finds the loggers when they are first needed. Hugging Face opens them after we start."""
        if self._rows is None:
            self._rows = []
            for logger in self._run.loop.loggers() if self._run.ranks.is_first else ():
                with self._console.guarded(f"Logging to {logger.name}", advice=_ADVICE):
                    self._rows.append(rows_of(logger, lambda: self._run.now.step))
        return self._rows

    def _open_dashboards(self) -> "Dashboards | None":
        """Opens those of the user's loggers, and imports nothing for any other."""
        boards: list[Board] = []
        for rows in self._all_rows():
            logger = dataclasses.replace(rows.logger, log=rows.add)
            if logger.kind == "tensorboard":
                from geomcallbacks.reporting.dashboards.tensorboard import TensorBoard

                boards.append(TensorBoard(logger))
            elif logger.kind == "wandb":
                from geomcallbacks.reporting.dashboards.wandb import WeightsAndBiases

                boards.append(WeightsAndBiases(logger))
        if not boards:
            return None
        from geomcallbacks.reporting.dashboards.refreshing import Dashboards

        return Dashboards(boards, self._history, self._console)
