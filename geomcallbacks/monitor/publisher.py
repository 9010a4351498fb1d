"""Sending what is new in a history to the host, its loggers and their dashboards."""

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING

from geomcallbacks.console import Console
from geomcallbacks.history import History, Measurement
from geomcallbacks.model.isolation.randomness import private_randomness
from geomcallbacks.reporting.dashboards.board import Board

from .host import Host

if TYPE_CHECKING:
    from geomcallbacks.reporting.dashboards.refreshing import Dashboards


class Publisher:
    """Publishes what was added to a history since the last call.

    Attributes:
        foreign: Keys that the user logs. They are in the history, but not ours to publish.
    """

    def __init__(self, host: Host, history: History, console: Console) -> None:
        self.foreign: set[str] = set()
        self._host, self._history, self._console = host, history, console
        self._published = len(history.entries)
        self._dashboards: Dashboards | None = None
        self._wants_dashboards = host.is_training and host.ranks.is_first

    @property
    def has_news(self) -> bool:
        return len(self._history.entries) > self._published

    def show_latest(self) -> None:
        """After a resume, the loop's own monitors would otherwise miss their keys."""
        keys = [key for key in self._history.keys() if key not in self.foreign]  # noqa: SIM118
        latest = {key: last[1] for key in keys if (last := self._history.last(key))}
        self._host.show(latest, self._history)

    def publish(self, costs: Mapping[str, float]) -> None:
        host, entries = self._host, self._history.entries[self._published :]
        self._published += len(entries)
        values = {
            key: value
            for entry in entries
            if isinstance(entry, Measurement)
            for key, value in entry.values.items()
            if value is not None and key not in self.foreign
        }
        host.show(values, self._history)
        for logger in host.loggers() if values and host.ranks.is_first else ():
            advice = "The measurements are still in the history."
            with self._console.guarded(f"Logging to {logger.name}", advice=advice):
                logger.log({**values, **costs}, host.logger_step())
        if self._wants_dashboards:
            self._wants_dashboards, advice = False, "The loggers get no figures or tables."
            with self._console.guarded("Opening the dashboards", advice=advice):
                self._dashboards = self._open_dashboards()
        if self._dashboards:
            # W&B's client draws the jitter of its retries from the global generator.
            with private_randomness(secrets.randbits(32)):
                self._dashboards.update(host.logger_step())

    def finish(self, budgeted: bool) -> None:
        if self._dashboards:
            with private_randomness(secrets.randbits(32)):
                self._dashboards.finish(self._host.logger_step(), budgeted)

    def _open_dashboards(self) -> "Dashboards | None":
        """Nothing is imported for a logger that the user doesn't have."""
        boards: list[Board] = []
        for logger in self._host.loggers():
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
