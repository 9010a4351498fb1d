"""What makes a measure a Lightning callback: hooks that pass a Trainer's calls to one Monitor."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import torch
from lightning.pytorch import LightningModule, Trainer

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History
from geomcallbacks.measures.base import BaseMeasure, Observer
from geomcallbacks.monitor import STATE_KEY, Monitor

from .handover import Handover
from .host import TrainerHost

if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
else:
    import pytorch_lightning

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """The two Lightning packages have separate class trees. This is at home in both."""


class Hooks(EitherCallback, Observer):
    """The first of these in a Trainer drives the Monitor for all, so their order doesn't matter."""

    _monitor: "FitMonitor | None" = None

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__bases__[-1].__doc__

    def __post_init__(self) -> None:
        self.handover = Handover()
        super().__post_init__()

    def history_from_elsewhere(self) -> History:
        return self.handover.collect() or History()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        members = _members(trainer)
        if self is members[0] and stage == "fit":
            fits = (each._monitor for each in members if each._monitor and trainer.global_step > 0)
            earlier = next((fit.archive for fit in fits if fit.host.trainer is trainer), None)
            for member in members:
                member._monitor = None
            self._monitor = FitMonitor(TrainerHost(trainer, is_training=True), members, earlier)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # In a fit that is running, a tuner has tried something without us, and is undoing it.
        if self._monitor and trainer.state.fn == "fit" and not self._monitor.is_running:
            self._monitor.load_state_dict(checkpoint.get(STATE_KEY))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if fit := self._monitor:
            if fit.is_running:
                with fit.console.guarded("Recording logged metrics"):
                    fit.record_logged()
            checkpoint[STATE_KEY] = fit.state_dict()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor:
            self._monitor.host.begin()
            self._monitor.start()
            self._monitor.update()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._monitor and (self._monitor.is_running or self._monitor.is_waiting):
            self._monitor.end_batch(batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate" and self is (members := _members(trainer))[0]:
            _measure_once(trainer, members)
        elif self._monitor:
            self._monitor.update(self._monitor.monitored())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor and self._monitor.is_running:
            self._monitor.update()
            self._monitor.host.validations += 1

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor:
            self._monitor.update()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor:
            self._monitor.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor:
            self._monitor.finish()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._monitor and self._monitor.is_running:
            self._monitor.shut_down()

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Only Hugging Face's Trainer calls this, or ``on_train_begin`` after ``add_callback``."""
        raise SetupError(
            f"{type(self).__name__} can't go straight into a Hugging Face Trainer. Write "
            f"callbacks=[GeometryCallback([{type(self).__name__}(...), ...])], with "
            "`from geomcallbacks.integrations.transformers import GeometryCallback`."
        )

    def on_after_setup(self, *_: Any, **__: Any) -> None:
        """Only Fabric calls this, or ``on_after_optimizer_step`` after ``setup_module``."""
        raise SetupError(
            f"Fabric has no loop for {type(self).__name__} to follow. Leave it out of callbacks=, "
            f"write `with Monitor(model, [{type(self).__name__}(HeldOut(data)), ...], "
            "loggers=fabric.loggers) as monitor:`, and call monitor.step() after each step."
        )

    on_train_begin, on_after_optimizer_step = on_init_end, on_after_setup

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_monitor": None}


class FitMonitor(Monitor):
    """The Monitor of one ``trainer.fit``."""

    host: TrainerHost

    def monitored(self) -> list[BaseMeasure]:
        """The measures whose stale value would use up patience, or pick the wrong checkpoint."""
        owners = self.measures.owners
        return [owners[key] for key in self.host.monitored_keys() if key in owners]

    def end_batch(self, index: int) -> None:
        epochs, also = self.host.end_batch(index), []
        if self.host.is_over(epochs):
            also = self.measures.active
        elif epochs and not self.host.trainer.enable_validation:
            also = self.monitored()
        self.advance(epochs, also)

    def shut_down(self) -> None:
        super().shut_down()
        is_worker = is_a(self.host.trainer.strategy.launcher, "_MultiProcessingLauncher")
        for member in self.observers if is_worker and self.host.ranks.is_first else ():
            assert isinstance(member, Hooks)
            member.handover.leave(self.history)


def _measure_once(trainer: Trainer, members: Sequence[Hooks]) -> None:
    """For ``trainer.validate``. A fit's history stays: these weights may be of another step."""
    has_fit = members[0].history.path is not None
    measures = [copy.copy(m) if has_fit else m for m in members if isinstance(m, BaseMeasure)]
    monitor = Monitor(TrainerHost(trainer, is_training=False), measures)
    with torch.inference_mode(False):
        monitor.open()
        monitor.measure(first=True)
    monitor.update()
    for member in () if has_fit else members:
        member.history = monitor.history


def _members(trainer: Any) -> list[Hooks]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Hooks)]
