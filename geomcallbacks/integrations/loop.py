"""The adapter for a training loop that is written by hand, with or without Fabric."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import Self

from geomcallbacks.checks import require, require_count
from geomcallbacks.console import Console
from geomcallbacks.detection.logged_losses import training_loss_among
from geomcallbacks.engine.adapter import Actions, Loop, StepInfo, as_loss
from geomcallbacks.engine.engine import Engine
from geomcallbacks.engine.measuring import as_number
from geomcallbacks.engine.observer import as_observers
from geomcallbacks.engine.schedules import Epochs
from geomcallbacks.functional.tensors import on_cpu
from geomcallbacks.history import History
from geomcallbacks.model import Host, Ranks
from geomcallbacks.model.host import no_data, unwrapped
from geomcallbacks.model.names import device_of
from geomcallbacks.model.parallel.ranks import wait_for_all

from .lightning.host import FabricHost, is_set_up_by_fabric
from .lightning.loggers import adapt, log_folder

_SECONDS_BEFORE_HINT = 30.0


class Monitor:
    """Measures a model in your own loop. Call ``step`` after each step of the optimizer.

    It measures step 0 as it is made. Leaving its ``with`` block, or ``close``, measures the last.

    Args:
        model: It may be wrapped by DDP, FSDP, DeepSpeed, ``torch.compile`` or ``fabric.setup``.
        measures: Such as ``geometry_suite(HeldOut(dataset))``, with at most one ``PhaseDetector``.
        total_steps: The run's length, which a forecast needs.
        dirpath: Where ``geometry.jsonl`` goes. Defaults to the loggers' folder; without any,
            nothing is written, and ``state_dict`` holds the whole history.
        loggers: Lightning's or Fabric's. TensorBoard's and W&B's get the dashboards too.
        distributed: Share the work with the other ranks, which must all make the same calls.
            With ``False``, this process measures alone.

    Attributes:
        should_stop: True, on every rank, once the ``stop_on`` of a ``PhaseDetector`` has come.
        should_save: True from a stop, or an event in ``checkpoint_on``, until the next step.
    """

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
        self._last = None if total_steps is None else require_count("total_steps", total_steps)
        self._loggers = (
            list(loggers) if isinstance(loggers, Iterable) else [loggers] * bool(loggers)
        )
        for logger in self._loggers:
            expected = "one of Lightning's, such as TensorBoardLogger('runs')"
            require("Each logger", logger, hasattr(logger, "log_metrics"), expected)
        observers, ranks = as_observers(measures), _all_ranks(model) if distributed else Ranks()
        if dirpath is None and self._loggers and ranks.is_first:
            dirpath = log_folder(self._loggers, ".")
        loop = Loop(
            folder=lambda: None if dirpath is None else os.fspath(dirpath),
            loggers=lambda: [adapt(logger) for logger in self._loggers],
            should_stop=lambda: self.should_stop,
        )
        is_fabrics = is_set_up_by_fabric(model)
        host = FabricHost(model, ranks) if is_fabrics else Host(unwrapped(model), ranks)
        self._engine = Engine(host, observers, loop)
        self._console, self._names = self._engine.run.console, dict[str, None]()
        self._on_device: list[tuple[int, str, Tensor]] = []
        self._step = self._epochs = 0
        self.should_stop = self.should_save = self._has_begun = False
        if self._engine.measures.examples_wanted():
            raise no_data(training=False)
        self._engine.start(self._now())

    @property
    def history(self) -> History:
        """The records of the whole run, those before a resume included."""
        self._fetch_metrics()
        return self._engine.history

    def step(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Counts a step, and measures what is due.

        Args:
            metrics: Your own numbers of this step, for the history and for ``PhaseDetector``.
                ``TrainingHealth`` follows the one that is called ``"loss"``, or much like it.
        """
        self.should_save = False
        if self._is_open():
            self._apply(self._engine.before_step(self._now(may_measure=False)))
            self._step += 1
            now = self._now(metrics, is_last=self._step == self._last)
            name = _loss_among(tuple(self._names))
            if name and isinstance(metrics, Mapping) and name in metrics:
                now.loss = now.metrics.get(name, as_loss(metrics[name]))
            self._apply(self._engine.on_step(now))
            if self._on_device and self._engine.agenda.looks()[0]:
                self._fetch_metrics()

    def end_epoch(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Counts an epoch, for ``every=Epochs(n)``. ``metrics`` belong to the latest step."""
        if self._is_open() and not self._engine.is_waiting:
            self._epochs += 1
            self._apply(self._engine.on_step(self._now(metrics, finished_epochs=self._epochs)))

    def state_dict(self) -> dict[str, Any]:
        """Returns builtins to keep in a checkpoint. Take them after ``step``, on the first rank."""
        self._fetch_metrics()
        return self._engine.state_dict() | {"step": self._step, "epochs": self._epochs}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Goes on from a checkpoint's step and history. Every rank calls this."""
        is_ours = isinstance(state, Mapping) and {"version", "history", "step"} <= state.keys()
        require("The state", type(state), is_ours, "what monitor.state_dict() returned")
        assert state is not None
        self._on_device.clear()
        self._engine.load_state_dict(state)
        self._step, self._epochs = state["step"] or 0, state.get("epochs", 0)
        self.should_stop = self.should_save = False
        if not self._engine.is_waiting:
            self._engine.open(self._now())

    def close(self) -> None:
        """Measures the last step, prints the summary, and writes what is pending."""
        active = self._engine.measures.active
        by_epoch = [each.label for each in active if isinstance(each.schedule, Epochs)]
        try:
            self._fetch_metrics()
            self._apply(self._engine.finish(self._now()))
        finally:
            self._save_loggers()
        if by_epoch and not self._epochs:
            text = f"{', '.join(by_epoch)} saw no epoch end. Call monitor.end_epoch() after each."
            self._console.warn_once("epochs", text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._engine.is_running:
            self._fetch_metrics()
            self._engine.close()
            self._save_loggers()

    def _is_open(self) -> bool:
        if not (self._engine.is_running or self._engine.is_waiting):
            self._console.warn_once("closed", "This Monitor is closed, and measures nothing more.")
            return False
        if not self._has_begun:  # until now, load_state_dict could still have replaced step 0
            self._has_begun = True
            self._apply(self._engine.update(self._now()))
        return True

    def _now(self, metrics: Mapping[str, Any] | None = None, **facts: Any) -> StepInfo:
        numbers, guarded = {}, self._console.guarded
        with guarded("Reading the metrics", advice="Pass {name: number}."):
            for name, value in () if metrics is None else metrics.items():
                with guarded(f"Reading the metric {name!r}", advice="Pass a number."):
                    if _would_wait(value) and name not in self._engine.followed:
                        self._on_device.append((self._step, str(name), value.detach().clone()))
                    else:
                        numbers[str(name)] = as_number(value)
                    self._names[str(name)] = None
        now = StepInfo(self._step, self._last, metrics=numbers, metric_names=self._names, **facts)
        now.has_logged_all = self._last is not None and 2 * self._step > self._last
        return now

    def _fetch_metrics(self) -> None:
        """Records the numbers that were left on their device, so that no step waits for them."""
        waiting, self._on_device = self._on_device, []
        by_step: defaultdict[int, dict[str, float]] = defaultdict(dict)
        with self._console.guarded("Reading the metrics"):
            for (step, name, _), x in zip(waiting, on_cpu([x for *_, x in waiting]), strict=True):
                by_step[step][name] = as_number(x)
        for step, numbers in by_step.items():
            self._engine.add_metrics(step, numbers)

    def _apply(self, actions: Actions) -> None:
        self.should_save |= bool(actions.save)
        self.should_stop |= actions.stop

    def _save_loggers(self) -> None:
        for logger in self._loggers if self._engine.run.ranks.is_first else ():
            with self._console.guarded(f"Saving {type(logger).__name__}"):
                logger.save()


def _would_wait(value: Any) -> bool:
    return type(value) is Tensor and not value.is_cpu and value.numel() == 1


@lru_cache(maxsize=64)
def _loss_among(names: tuple[str, ...]) -> str | None:
    return training_loss_among(names)


def _all_ranks(model: nn.Module) -> Ranks:
    """Returns those of the default process group, once each of them has come here."""
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), device=device_of(model))
    console = Console()
    # Through the store, since a collective could be mistaken for one of another rank's training.
    for waited in wait_for_all("monitors", ranks.size):
        if waited > _SECONDS_BEFORE_HINT:
            console.warn_once(
                "waiting",
                f"Rank {ranks.rank} is waiting for the others to make their Monitor. Make one on "
                "every rank, or pass distributed=False to measure on this rank alone.",
            )
    return ranks
