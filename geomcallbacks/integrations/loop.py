"""The Monitor for a training loop that is written by hand, with or without Fabric."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from typing_extensions import Self

from geomcallbacks.checks import require, require_count
from geomcallbacks.measures.schedules import Epochs
from geomcallbacks.model import Ranks
from geomcallbacks.monitor.host import no_data
from geomcallbacks.monitor.loop_host import LoopHost, all_ranks
from geomcallbacks.monitor.measuring import as_number
from geomcallbacks.monitor.monitor import Monitor as AnyMonitor
from geomcallbacks.monitor.monitor import as_observers

from .lightning.fabric import FabricHost, is_set_up_by_fabric
from .lightning.loggers import adapt, log_folder


class Monitor(AnyMonitor):
    """Measures a model in your own loop. Call ``step`` after each step of the optimizer.

    It measures step 0 as it is made. Leaving its ``with`` block, or ``close``, measures the last.

    Args:
        model: It may be wrapped by DDP, ``torch.compile`` or ``fabric.setup``.
        measures: Such as ``geometry_suite(HeldOut(dataset))``, with at most one ``PhaseDetector``.
        total_steps: The run's length, which a forecast needs.
        dirpath: Where ``geometry.jsonl`` goes. Defaults to the loggers' folder; without any,
            nothing is written, and ``state_dict`` holds the whole history.
        loggers: Lightning's or Fabric's. TensorBoard's and W&B's get the dashboards too.
        distributed: Share the work with the other ranks, which must all make the same calls.
            With ``False``, this process measures alone.
    """

    host: LoopHost

    def __init__(
        self,
        model: nn.Module,
        measures: Any,
        *,
        total_steps: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        loggers: Any = (),
        distributed: bool = True,
    ) -> None:
        require("Monitor's model", type(model), isinstance(model, nn.Module), "a torch.nn.Module")
        last = None if total_steps is None else require_count("total_steps", total_steps)
        self._loggers = (
            list(loggers) if isinstance(loggers, Iterable) else [loggers] * bool(loggers)
        )
        for logger in self._loggers:
            expected = "one of Lightning's, such as TensorBoardLogger('runs')"
            require("Each logger", logger, hasattr(logger, "log_metrics"), expected)
        observers, ranks = as_observers(measures), all_ranks() if distributed else Ranks()
        kind = FabricHost if is_set_up_by_fabric(model) else LoopHost
        if dirpath is None and self._loggers and ranks.is_first:
            dirpath = log_folder(self._loggers, ".")
        folder = None if dirpath is None else os.fspath(dirpath)
        super().__init__(kind(model, ranks, last, folder, [*map(adapt, self._loggers)]), observers)
        self._epochs, self._has_begun = 0, False
        if self.measures.examples_wanted():
            raise no_data(training=False)
        self.start()

    @property
    def should_stop(self) -> bool:
        """True, on every rank, once the ``stop_on`` of a ``PhaseDetector`` has come."""
        return self.host.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.host.should_stop = value

    @property
    def should_save(self) -> bool:
        """True from a stop, or an event in ``checkpoint_on``, until the next step."""
        return self.host.should_save

    def step(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Count a step, and measure what is due.

        Args:
            metrics: Your own numbers of this step, for the history and for ``PhaseDetector``.
        """
        self.host.should_save = False
        if self._take(metrics):
            self.settle()
            self.host.step += 1
            is_last = self.host.step == self.host.horizon()
            self.advance(also=self.measures.active if is_last else ())

    def end_epoch(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Count an epoch, for ``every=Epochs(n)``. ``metrics`` belong to the latest step."""
        if self._take(metrics) and not self.is_waiting:
            self._epochs += 1
            self.advance(self._epochs)

    def state_dict(self) -> dict[str, Any]:
        """Builtins to keep in a checkpoint. Take them after ``step``, on the first rank."""
        return super().state_dict() | {"step": self.host.step, "epochs": self._epochs}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Go on from a checkpoint's step and history. Every rank calls this."""
        is_ours = isinstance(state, Mapping) and {"version", "history", "step"} <= state.keys()
        require("The state", type(state), is_ours, "what monitor.state_dict() returned")
        assert state is not None
        super().load_state_dict(state)
        self.host.step, self._epochs = state["step"] or 0, state.get("epochs", 0)
        self.host.should_stop = self.host.should_save = False
        if not self.is_waiting:
            self.open()

    def close(self) -> None:
        """Measure the last step, print the summary, and write what is pending."""
        by_epoch = [m.label for m in self.measures.active if isinstance(m.schedule, Epochs)]
        self.finish()
        if by_epoch and not self._epochs:
            text = f"{', '.join(by_epoch)} saw no epoch end. Call monitor.end_epoch() after each."
            self.console.warn_once("epochs", text)

    def shut_down(self) -> None:
        super().shut_down()
        for logger in self._loggers if self.host.ranks.is_first else ():
            with self.console.guarded(f"Saving {type(logger).__name__}"):
                logger.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self.is_running:
            self.shut_down()

    def _take(self, metrics: Mapping[str, Any] | None) -> bool:
        """Hand the host the user's metrics, and say whether the Monitor is still open."""
        if not (self.is_running or self.is_waiting):
            self.console.warn_once("closed", "This Monitor is closed, and measures nothing more.")
            return False
        if not self._has_begun:  # until now, load_state_dict could still have replaced step 0
            self._has_begun = True
            self.update()
        with self.console.guarded("Reading the metrics", advice="Pass {name: number}."):
            for name, value in () if metrics is None else metrics.items():
                with self.console.guarded(f"Reading the metric {name!r}", advice="Pass a number."):
                    self.host.logged[str(name)] = as_number(value)
        return True
