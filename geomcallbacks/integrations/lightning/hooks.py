"""What makes a measure a Lightning callback: hooks that pass a Trainer's calls to one Monitor."""

import copy
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import torch
from lightning.pytorch import LightningModule, Trainer

from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, topics
from geomcallbacks.measures.base import BaseMeasure, Observer
from geomcallbacks.monitor import STATE_KEY, Monitor

from .fit import FitMonitor
from .handover import Handover
from .horizon import stochastic_averagers
from .host import TrainerHost
from .monitored import read_after_epoch, read_after_validation

if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
else:
    import pytorch_lightning

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """The two Lightning packages have separate class trees. This is at home in both."""


class Hooks(EitherCallback, Observer):
    """The first of these in a Trainer drives the Monitor for all, so their order doesn't matter."""

    _monitor: FitMonitor | None = None

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__bases__[-1].__doc__

    def __post_init__(self) -> None:
        self.handover = Handover()
        super().__post_init__()

    def share_history(self, history: History) -> None:
        self.handover.share(history)

    def leave_history(self, history: History) -> None:
        self.handover.leave(history)

    def history_from_elsewhere(self) -> History:
        return self.handover.collect(os.fspath(self.dirpath or "")) or History()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        members = _members(trainer)
        if self is members[0] and stage == "fit":
            fits = (each._monitor for each in members if each._monitor and trainer.global_step > 0)
            earlier = next((fit.archive for fit in fits if fit.host.trainer is trainer), None)
            for member in members:
                member._monitor = None
            self._monitor = FitMonitor(TrainerHost(trainer, is_training=True), members, earlier)
            _lead_with(trainer, Vanguard(self._monitor))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _lead_with(trainer)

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
            self._monitor.begin()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._monitor:
            self._monitor.begin_batch(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._monitor and (self._monitor.is_running or self._monitor.is_waiting):
            self._monitor.end_batch(batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate" and self is (members := _members(trainer))[0]:
            _measure_once(trainer, members)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor and self._monitor.is_running:
            self._monitor.end_validation()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor and (self._monitor.is_running or self._monitor.is_waiting):
            self._monitor.begin_epoch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor:
            self._monitor.serve(read_after_epoch(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor:  # unless the Vanguard has, as it does if the callbacks weren't replaced
            self._monitor.finish()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._monitor:
            self._monitor.revisit_if_finished()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        _lead_with(trainer)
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
        # Lightning gives a callback the module's own log methods, and so the whole model.
        state = super().__getstate__() | {"_monitor": None}
        return {name: value for name, value in state.items() if name not in ("log", "log_dict")}


class Vanguard(EitherCallback):
    """First among a fit's callbacks, ahead of any that put averaged weights in the module."""

    _fit: FitMonitor | None = None

    def __init__(self, fit: FitMonitor) -> None:
        self._fit = fit

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_ended = any(
            trainer.current_epoch > each.swa_end for each in stochastic_averagers(trainer)
        )
        if has_ended:  # this epoch only fits BatchNorm's statistics to the average
            self.on_train_end(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.start_if_due()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.serve(read_after_validation(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit and self._fit.is_running:
            self._fit.forecast_early(read_after_validation(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.finish()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def _lead_with(trainer: Any, *first: Vanguard) -> None:
    """In a new list, since Lightning is going through the old one."""
    trainer.callbacks = [*first, *(c for c in trainer.callbacks if not isinstance(c, Vanguard))]


def _measure_once(trainer: Trainer, members: Sequence[Hooks]) -> None:
    """For ``trainer.validate``. A fit's history stays: these weights may be of another step."""
    fitted = {id(m) for m in members if m.history.path or m.history.info(topics.DEFINITIONS)}
    measures = [
        copy.copy(m) if id(m) in fitted else m for m in members if isinstance(m, BaseMeasure)
    ]
    monitor = Monitor(TrainerHost(trainer, is_training=False), measures)
    with torch.inference_mode(False):
        monitor.open()
        monitor.measure(first=True)
    monitor.update()
    for member in members:
        if id(member) not in fitted:
            member.history = monitor.history


def _members(trainer: Any) -> list[Hooks]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Hooks)]
