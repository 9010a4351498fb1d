"""Sending what is new to the loggers, the progress bar and ``trainer.callback_metrics``."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer

from geomcallbacks.console import Console, describe_error
from geomcallbacks.history import Entry, History, Measurement
from geomcallbacks.integrations.lightning.progress_bar import show_phase
from geomcallbacks.integrations.lightning.trainer_facts import loggers_of_kind

if TYPE_CHECKING:
    from geomcallbacks.reporting.dashboards.board import Board
    from geomcallbacks.reporting.dashboards.refreshing import Dashboards


class Publisher:
    """Publishes what was added to a history since the last call."""

    def __init__(self, trainer: Trainer, history: History, console: Console) -> None:
        self._trainer, self._history, self._console = trainer, history, console
        self._published = len(history.entries)
        self.foreign: set[str] = set()
        """Keys that the user logs. They are in the history, but not ours to publish."""
        self._logger_step = 0
        self._is_fit = trainer.state.fn == "fit"
        self._dashboards = self._open_dashboards() if self._is_fit and console.speaks else None

    def restore_monitored(self) -> None:
        """Checkpoints don't keep ``callback_metrics``, and a monitor raises on a missing key."""
        keys = [key for key in self._history.keys() if key not in self.foreign]  # noqa: SIM118
        self._offer({key: last[1] for key in keys if (last := self._history.last(key))})

    def publish(self, logger_step: int, costs: Mapping[str, float]) -> None:
        entries = self._history.entries[self._published :]
        self._published += len(entries)
        self._logger_step = logger_step
        self._publish_values(entries, costs)
        if self._is_fit:
            show_phase(self._trainer, self._history)
        if self._dashboards:
            self._dashboards.update(logger_step)

    def finish(self, budgeted: bool = False) -> None:
        """Called once, after the last values were published."""
        if self._dashboards:
            self._dashboards.finish(self._logger_step, budgeted)

    def _publish_values(self, entries: Sequence[Entry], costs: Mapping[str, float]) -> None:
        values = {
            key: value
            for entry in entries
            if isinstance(entry, Measurement)
            for key, value in entry.values.items()
            if value is not None and key not in self.foreign
        }
        if not values:
            return
        self._offer(values)
        for logger in self._trainer.loggers:
            try:
                # Not self.log: log_every_n_steps would drop, shift or repeat sparse values.
                logger.log_metrics({**values, **costs}, step=self._logger_step)
            except Exception as error:
                name = type(logger).__name__
                self._console.warn_once(
                    ("logger", name),
                    f"{name} refused the measurements ({describe_error(error)}). "
                    "They are still in the history.",
                )

    def _open_dashboards(self) -> "Dashboards | None":
        """Nothing is imported for a logger that the user doesn't have."""
        boards: list[Board] = []
        try:
            for logger in loggers_of_kind(self._trainer, "TensorBoardLogger"):
                from geomcallbacks.reporting.dashboards.tensorboard import TensorBoard

                boards.append(TensorBoard(logger))
            for logger in loggers_of_kind(self._trainer, "WandbLogger"):
                from geomcallbacks.reporting.dashboards.wandb import WeightsAndBiases

                boards.append(WeightsAndBiases(logger))
            if boards:
                from geomcallbacks.reporting.dashboards.refreshing import Dashboards

                return Dashboards(boards, self._history, self._console)
        except Exception as error:  # such as a matplotlib that doesn't import
            self._console.warn_once(
                "dashboards", f"The loggers get no figures or tables ({describe_error(error)})."
            )
        return None

    def _offer(self, values: Mapping[str, float]) -> None:
        # Not the public property, which computes the user's pending metrics and may synchronise.
        offered = self._trainer._logger_connector._callback_metrics
        offered.update(zip(values, torch.tensor(list(values.values())), strict=True))
