"""Sending what is new in a history to the host, its loggers and their dashboards."""

import dataclasses
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from geomcallbacks.console import Console
from geomcallbacks.history import Entry, History, Measurement
from geomcallbacks.interrupts import URGENT, GaveWay, signals_deferred
from geomcallbacks.model.isolation.randomness import private_randomness
from geomcallbacks.reporting.dashboards.board import Board
from geomcallbacks.reporting.dashboards.rows import Rows, rows_of

from .host import Host

if TYPE_CHECKING:
    from geomcallbacks.reporting.dashboards.refreshing import Dashboards

_TWO_FIGURES = 1.0  # seconds, with the tables and matplotlib's first use
_ADVICE = "The measurements are still in the history."


class Publisher:
    """Publishes what was added to a history since the last call.

    Attributes:
        foreign: Keys that the user logs. They are in the history, but not ours to publish.
    """

    def __init__(self, host: Host, history: History, console: Console) -> None:
        self.foreign: set[str] = set()
        self._host, self._history, self._console = host, history, console
        self._published = len(history.entries)
        self._rows: list[Rows] | None = None
        self._dashboards: Dashboards | None = None
        self._wants_dashboards = host.is_training and host.ranks.is_first

    @property
    def has_news(self) -> bool:
        return len(self._history.entries) > self._published

    @property
    def closing_seconds(self) -> float:
        """What a brief ``finish`` is expected to take."""
        return _TWO_FIGURES if self._dashboards else 0.0

    def show_latest(self) -> None:
        """After a resume, the loop's own monitors would otherwise miss their keys."""
        self._host.show(self._latest_in(self._history.entries), self._history)

    def publish(self, costs: Mapping[str, float]) -> None:
        host, entries = self._host, self._history.entries[self._published :]
        self._published += len(entries)
        host.show(latest := self._latest_in(entries), self._history)
        if values := {key: value for key, value in latest.items() if value is not None}:
            self._tell_loggers(lambda rows: rows.add({**values, **costs}, host.logger_step()))
        if self._wants_dashboards:
            self._wants_dashboards, advice = False, "The loggers get no figures or tables."
            with self._console.guarded("Opening the dashboards", advice=advice):
                self._dashboards = self._open_dashboards()
        self._draw(lambda dashboards, step: dashboards.update(step))

    def settle(self) -> None:
        """Before a step, send the rows that were waiting for their place."""
        if any(rows.is_waiting for rows in self._rows or ()):
            self._tell_loggers(lambda rows: rows.settle(self._host.logger_step()))

    def finish(self, briefly: bool) -> None:
        self._draw(lambda dashboards, step: dashboards.finish(step, briefly))

    def close(self) -> None:
        if self._rows:
            self._tell_loggers(lambda rows: rows.close())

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
                action(self._dashboards, max(0, self._host.logger_step()))

    def _tell_loggers(self, action: Callable[[Rows], None]) -> None:
        with signals_deferred():
            for rows in self._all_rows():
                with self._console.guarded(f"Logging to {rows.logger.name}", advice=_ADVICE):
                    action(rows)
                    if not self._host.is_training:
                        rows.close()

    def _all_rows(self) -> list[Rows]:
        """Not before they are needed: Hugging Face opens its loggers after we start."""
        if self._rows is None:
            self._rows = []
            for logger in self._host.loggers() if self._host.ranks.is_first else ():
                with self._console.guarded(f"Logging to {logger.name}", advice=_ADVICE):
                    self._rows.append(rows_of(logger, self._host.current_step))
        return self._rows

    def _open_dashboards(self) -> "Dashboards | None":
        """Nothing is imported for a logger that the user doesn't have."""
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
