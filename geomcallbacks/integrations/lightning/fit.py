"""The Monitor of one ``trainer.fit``."""

from collections.abc import Collection, Mapping
from typing import Any

from geomcallbacks.checks import is_a
from geomcallbacks.detection.forecast.prediction import is_forecast_key
from geomcallbacks.monitor import Monitor
from geomcallbacks.monitor.monitor import contained

from .host import TrainerHost
from .monitored import read_after_batch, read_after_epoch, read_by_the_clock

_RAW = (
    "geomcallbacks measures the weights that the optimizer trains, at every step, and never "
    "their average."
)


class FitMonitor(Monitor):
    host: TrainerHost
    _has_begun = _is_resumed = _is_starting = False
    _logger_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        logger_step = self.host.logger_step() if self._has_begun else self._logger_step
        return super().state_dict() | {"logger_step": logger_step}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        super().load_state_dict(state)
        self._is_resumed, self._logger_step = bool(state), (state or {}).get("logger_step")

    @contained
    def serve(self, keys: Collection[str]) -> None:
        """Bring up to date the keys that Lightning is about to read."""
        self.update(self.owners_of(keys))
        self.host.show(self.current_values(keys), self.history)

    def forecast_early(self, keys: Collection[str]) -> None:
        """From what a validation has logged, ahead of an EarlyStopping that reads the forecast."""
        if any(map(is_forecast_key, keys)):
            with self.backlog.paused():
                self.serve(keys)

    @contained
    def begin(self) -> None:
        host = self.host
        host.begin(self._logger_step if self._step == host.current_step() else None)
        self._has_begun = True
        if any(
            is_a(c, "WeightAveraging", "StochasticWeightAveraging") for c in host.trainer.callbacks
        ):
            self.console.say(_RAW)
        self.is_waiting = self._is_starting = True

    @contained
    def start_if_due(self) -> None:
        """Starts at the first batch, when the module's own hooks have made what its steps need."""
        if self._is_starting:
            self._is_starting = False
            self.start()
            self.update()

    @contained
    def begin_batch(self, batch: Any) -> None:
        self.start_if_due()
        self.host.keep(batch)
        self.catch_up()

    @contained
    def begin_epoch(self) -> None:
        self.host.ending.begin_epoch()
        self._revise_horizon(0)
        self.update()

    @contained
    def end_batch(self, index: int) -> None:
        host, trainer = self.host, self.host.trainer
        epochs = host.end_batch(index)
        if host.ending.is_due():
            self._revise_horizon(index + 1)
        read = read_after_batch(trainer, index) | (read_after_epoch(trainer) if epochs else set())
        self.advance(epochs, self.measures.active if host.is_over(epochs) else self.owners_of(read))
        if values := self.current_values(read):
            host.show(values, self.history)
        # Last, since measuring takes time.
        if late := read_by_the_clock(trainer, self.is_ours, host.ranks):
            self.serve(late)

    def end_validation(self) -> None:
        """A callback after ours may have yet to put the raw weights back."""
        with self.backlog.paused():
            self.update()
        self.host.validations += 1

    def revisit_if_finished(self) -> None:
        """Lightning starts no training for a checkpoint whose run was complete."""
        if self._is_resumed and not self._has_begun:
            self.begin()
            self.finish()

    def shut_down(self) -> None:
        super().shut_down()
        is_worker = is_a(self.host.trainer.strategy.launcher, "_MultiProcessingLauncher")
        for member in self.observers if is_worker and self.host.ranks.is_first else ():
            member.leave_history(self.history)

    def _revise_horizon(self, done: int) -> None:
        self.host.revise_horizon(done)
        self.revise_horizon()
