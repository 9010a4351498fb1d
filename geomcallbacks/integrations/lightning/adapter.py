"""Translating a Trainer's hooks into the engine's calls, and its actions back."""

import copy
import os
import posixpath
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback

from geomcallbacks.checks import is_a
from geomcallbacks.detection.forecast.prediction import is_forecast_key
from geomcallbacks.engine.adapter import Actions, Loop, as_loss
from geomcallbacks.engine.engine import STATE_KEY, Engine
from geomcallbacks.engine.measure import AnyMeasure
from geomcallbacks.engine.observer import Observer
from geomcallbacks.history import topics

from . import monitored
from .host import TrainerHost
from .loggers import adapt, log_folder
from .progress import Progress, is_past_averaging

_RAW = (
    "geomcallbacks measures the weights that the optimizer trains, at every step, and never "
    "their average."
)


class _Inserted(Callback):
    """Stays among a Trainer's callbacks only while that trains. A copy of it does nothing."""

    def __reduce__(self) -> Any:
        return Callback, ()


class FitAdapter(_Inserted):
    """Drives the engine in one ``trainer.fit``, from the place of the first measure."""

    def __init__(
        self, trainer: Any, members: Sequence[Observer], earlier: "FitAdapter | None"
    ) -> None:
        self.trainer, self.progress = trainer, Progress(trainer)
        self.engine = Engine(TrainerHost(trainer), members, _loop_of(trainer))
        if earlier:
            self.engine.run.follow(earlier.engine.run)
        self._resumed: dict[str, Any] = {}
        self._unsaved: list[str] = []
        self._has_begun = self._has_started = False

    def on_train_epoch_start(self, *_: Any) -> None:
        with self.engine.shielded():
            self.progress.begin_epoch()
            self.update()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        with self.engine.shielded():
            self.engine.measures.examples.keep(batch)
            self._apply(self.engine.before_step(self.progress.now()))

    def on_train_batch_end(self, trainer: Any, module: Any, out: Any, batch: Any, i: int) -> None:
        with self.engine.shielded():
            now = self.progress.end_batch(i, self.engine.followed)
            # Only Lightning's own accumulation is known to divide the losses, so that they add up.
            if module.automatic_optimization or now.step > self.engine.run.now.step:
                now.loss = as_loss(out.get("loss") if isinstance(out, Mapping) else out)
            now.reads = monitored.read_after_batch(trainer, i, now.finished_epochs is not None)
            self._apply(self.engine.on_step(now))
            # Last, since measuring takes time.
            if late := monitored.read_by_the_clock(trainer, self.engine.is_ours, self._ranks):
                self.update(late)

    def on_validation_end(self, *_: Any) -> None:
        with self.engine.shielded():
            self.update(may_measure=False)  # a later callback may have yet to put raw weights back
            self.progress.validations += 1

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        with self.engine.shielded():
            self.update(monitored.read_after_epoch(trainer))

    def on_exception(self, *_: Any) -> None:
        self.teardown()
        if self.engine.is_running:
            self.engine.close()
            self._hand_over()

    def teardown(self, *_: Any, **__: Any) -> None:
        self.trainer.callbacks = [c for c in self.trainer.callbacks if not isinstance(c, _Inserted)]

    def join(self, before: Callback) -> None:
        """Enters the Trainer's callbacks as training starts, when any checkpoint is loaded."""
        self.teardown()  # this makes a new list, since Lightning is going through the old one
        callbacks = self.trainer.callbacks
        callbacks.insert(callbacks.index(before), self)
        callbacks[:] = [AheadOfAveraging(self), *callbacks, BehindAveraging(self)]
        with self.engine.shielded():
            self._begin()

    def start(self) -> None:
        """Starts the engine, unless that has been done."""
        if not self._has_started:
            self._has_started = True
            self.engine.start(self.progress.now())
            self.update()

    def update(self, reads: Collection[str] = (), may_measure: bool = True) -> None:
        now = self.progress.now(self.engine.followed if self.engine.is_running else ())
        now.reads, now.may_measure = reads, may_measure
        self._apply(self.engine.update(now))

    def finish(self) -> None:
        self.start()
        was_open = self.engine.is_running or self.engine.is_waiting
        self._apply(self.engine.finish(self.progress.now(self.engine.followed)))
        if was_open:
            self._hand_over()

    def revisit_if_finished(self) -> None:
        """Sums up a resumed run that was complete, for which Lightning starts no training."""
        if self._resumed and not self._has_begun:
            with self.engine.shielded():
                self._begin()
                self.finish()

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        # In a fit that is running, a tuner has tried something without us, and is undoing it.
        if not self.engine.is_running:
            self._resumed, path = checkpoint.get(STATE_KEY) or {}, self.trainer.ckpt_path
            self.engine.load_state_dict(self._resumed, path and os.fspath(path))

    def save_into(self, checkpoint: dict[str, Any]) -> None:
        engine = self.engine
        if engine.is_running:
            with engine.run.console.guarded("Recording logged metrics"):
                engine.record_metrics(self.progress.now(engine.followed))
        x = int(self.progress.logger_step) if self._has_begun else self._resumed.get("logger_step")
        checkpoint[STATE_KEY] = engine.state_dict() | {"logger_step": x}

    def save_checkpoints(self) -> None:
        """Saves those that the engine has asked for. The module must hold its raw weights."""
        is_strict = bool(self.engine.detector and self.engine.detector.strict)
        while self._unsaved:
            with self.engine.run.console.guarded("Saving a checkpoint", is_strict):
                self._save(self._unsaved.pop(0))

    @property
    def _ranks(self) -> Any:
        return self.engine.run.ranks

    def _begin(self) -> None:
        is_same_step = self._resumed.get("step") == self.trainer.global_step
        self.progress.begin(self._resumed.get("logger_step") if is_same_step else None)
        self._has_begun, callbacks = True, self.trainer.callbacks
        if any(is_a(each, "WeightAveraging", "StochasticWeightAveraging") for each in callbacks):
            self.engine.run.console.say(_RAW)

    def _apply(self, actions: Actions) -> None:
        monitored.show(self.trainer, actions.values, actions.phase)
        self._unsaved += actions.save
        if self.engine.run.now.may_measure:
            self.save_checkpoints()
        if actions.stop:
            self.trainer.should_stop = True

    def _save(self, reason: str) -> None:
        trainer, run = self.trainer, self.engine.run
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or run.ranks.from_first(
            run.folder and posixpath.join(run.folder, "checkpoints")
        )
        if folder is None:  # fast_dev_run
            return
        path = posixpath.join(os.fspath(folder), f"{reason}-step={trainer.global_step}.ckpt")
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except Exception:
            trainer.strategy.barrier()  # the other ranks are waiting at the end of the save
            raise
        run.console.say(f"Saved {path}")

    def _hand_over(self) -> None:
        """Leaves a spawned worker's history for the callbacks in the main process."""
        if (
            is_a(self.trainer.strategy.launcher, "_MultiProcessingLauncher")
            and self._ranks.is_first
        ):
            for member in self.engine.observers:
                member.handover.leave(self.engine.history)


class AheadOfAveraging(_Inserted):
    """Gets the hooks in which another callback may put averaged weights in the module, first."""

    def __init__(self, adapter: FitAdapter) -> None:
        self._adapter, self._shielded = adapter, adapter.engine.shielded

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        with self._shielded():
            if is_past_averaging(trainer):
                self._adapter.finish()

    def on_train_batch_start(self, *_: Any) -> None:
        with self._shielded():  # by now the module's own hooks have made what its steps need
            self._adapter.start()

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        with self._shielded():
            self._adapter.update(monitored.read_after_validation(trainer))

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        with self._shielded():  # an EarlyStopping may read a forecast from what was just logged
            if any(map(is_forecast_key, reads := monitored.read_after_validation(trainer))):
                self._adapter.update(reads, may_measure=False)

    def on_train_end(self, *_: Any) -> None:
        with self._shielded():
            self._adapter.finish()


class BehindAveraging(_Inserted):
    """Gets the end of validation last, when the raw weights are back in the module."""

    def __init__(self, adapter: FitAdapter) -> None:
        self._adapter = adapter

    def on_validation_end(self, *_: Any) -> None:
        with self._adapter.engine.shielded():
            self._adapter.save_checkpoints()


def measure_once(trainer: Any, members: Sequence[Observer]) -> None:
    """Serves ``trainer.validate``. A fit's history stays: these weights may be of another step."""
    fitted = {id(m) for m in members if m.history.path or m.history.info(topics.DEFINITIONS)}
    measures = [
        copy.copy(m) if id(m) in fitted else m for m in members if isinstance(m, AnyMeasure)
    ]
    engine = Engine(TrainerHost(trainer), measures, _loop_of(trainer)._replace(is_training=False))
    now = Progress(trainer).now()
    with torch.inference_mode(False):
        engine.open(now)
        monitored.show(trainer, engine.measure_all(now, first=True).values, None)
    for member in members:
        if id(member) not in fitted:
            member.history = engine.history


def _loop_of(trainer: Any) -> Loop:
    return Loop(
        folder=lambda: log_folder(trainer.loggers, trainer.default_root_dir),
        loggers=lambda: [adapt(logger) for logger in trainer.loggers],
        should_stop=lambda: trainer.should_stop,
        was_told_to_end=lambda: trainer.received_sigterm,
        writes=not trainer.fast_dev_run,
    )
