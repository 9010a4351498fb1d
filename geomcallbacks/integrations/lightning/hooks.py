"""The base of all callbacks: it joins them in one Run, and passes Lightning's hooks on to it."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import lightning.pytorch
from lightning.pytorch import LightningModule, Trainer

from geomcallbacks.console import Console
from geomcallbacks.history import History
from geomcallbacks.monitor.monitor import Run

from .handover import Handover
from .validation import measure_once

if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback

    from geomcallbacks.measures.base import MeasuringCallback
else:
    import pytorch_lightning

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """The two Lightning packages have separate class trees. This is at home in both."""


class RunCallback(EitherCallback):
    """The first of these in a Trainer drives the run for all, so their order doesn't matter."""

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, strict: bool = False) -> None:
        self.dirpath, self.strict = dirpath, strict
        self.handover = Handover()
        self._history = History()
        self._run: Run | None = None
        self._leads = False

    @property
    def history(self) -> History:
        """The records of the whole run, shared by all callbacks. Empty until training starts."""
        if self._run is None:
            self._history = self.handover.collect() or self._history
        return self._history

    @history.setter
    def history(self, history: History) -> None:
        self._history = history

    def measures(self) -> Iterable["MeasuringCallback"]:
        return ()

    def gives_way(self, members: Sequence["RunCallback"]) -> bool:
        """Whether another callback takes this one's place, so that it only shares the history."""
        return False

    def on_run_start(self, run: Run) -> None:
        """Called once the history is open, before the first measurement."""

    def on_run_update(self, run: Run) -> None:
        """Called after each batch, validation and epoch, once any measurement is recorded."""

    def before_checkpoint(self, run: Run) -> None:
        """The last chance to add to the history that a checkpoint will stand for."""

    def on_run_end(self, run: Run) -> None:
        """Called after the last measurement."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        members = _members(trainer)
        self._leads = self is members[0]
        if self._leads and stage == "fit":
            continues = self._run and self._run.trainer is trainer and trainer.global_step > 0
            run = Run(trainer, members, self._run if continues else None)
            for member in members:
                member._run = run

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._leads and self._run and trainer.state.fn == "fit":
            self._run.load_checkpoint(checkpoint)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._leads and self._run:
            self._run.save_checkpoint(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._leads and self._run:
            self._run.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._driven:
            run.advance()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if run := self._driven:
            run.after_batch(batch_idx)
        elif self._leads and self._run and self._run.waiting:
            self._run.start()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._driven:
            run.before_validation()
        elif self._leads and trainer.state.fn == "validate":
            measure_once(trainer, _members(trainer), Console(trainer.is_global_zero))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._driven:
            run.advance()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._driven:
            run.advance()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._driven:
            run.finish()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if run := self._driven:
            run.close()

    @property
    def _driven(self) -> Run | None:
        return self._run if self._leads and self._run and self._run.started else None

    def __getstate__(self) -> dict[str, Any]:
        # Spawned workers and save_hyperparameters copy callbacks. A copy starts a run of its own.
        return vars(self) | {"_history": History(), "_run": None, "_leads": False}


def _members(trainer: Trainer) -> list[RunCallback]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return list(dict.fromkeys(c for c in callbacks if isinstance(c, RunCallback)))
