"""Reading where a fit stands, and what it has logged. Only what says so runs a collective."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from geomcallbacks.engine.adapter import StepInfo
from geomcallbacks.model import Ranks

from .horizon import NOT_SET, Horizon, stochastic_averagers


class Progress:
    """Makes a Trainer's ``StepInfo``.

    Attributes:
        logger_step: The x-axis of ``self.log`` at the latest step.
        validations: How many have ended.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._horizon, self.validations = trainer, Horizon(trainer), 0
        self._step, self._seen = 0, dict[str, Tensor]()
        self.logger_step: int | Tensor = self._log_step

    def now(self, followed: Collection[str] = ()) -> StepInfo:
        """Describes this moment. If any key is ``followed``, this may run a collective."""
        trainer = self._trainer
        first_validation = trainer.check_val_every_n_epoch or 1
        return StepInfo(
            trainer.global_step,
            self._horizon.step,
            self.logger_step,
            metrics=self._new_values(followed) if followed else {},
            metric_names=trainer._logger_connector._callback_metrics,
            has_logged_all=self.validations > 1 or trainer.current_epoch >= first_validation,
            may_stop=self._may_stop(),
        )

    def begin(self, logger_step: int | None) -> None:
        """Follows the start of training. This runs a collective."""
        loop, self._step = self._trainer.fit_loop, self._trainer.global_step
        self.logger_step = self._log_step - 1 if logger_step is None else logger_step
        # A checkpoint from between two epochs still counts the batches of the earlier one.
        is_under_way = loop.epoch_progress.current.started > loop.epoch_progress.current.processed
        self._revise(loop.epoch_loop.batch_progress.current.processed if is_under_way else 0)

    def begin_epoch(self) -> None:
        """Follows the start of an epoch. This runs a collective."""
        self._horizon.begin_epoch()
        self._revise(0)

    def end_batch(self, index: int, followed: Collection[str]) -> StepInfo:
        """Follows a batch, and describes the moment after it. This may run collectives."""
        trainer = self._trainer
        if trainer.global_step > self._step:
            self._step, self.logger_step = trainer.global_step, self._axis()
        if self._horizon.is_due():
            self._revise(index + 1)
        now = self.now(followed)
        now.is_last = trainer.max_steps not in NOT_SET and now.step >= trainer.max_steps
        if trainer.is_last_batch or index + 1 == trainer.num_training_batches:
            now.finished_epochs = trainer.current_epoch + 1
            now.is_last |= now.finished_epochs == trainer.max_epochs
        return now

    def _revise(self, batches_done: int) -> None:
        ranks = Ranks(self._trainer.global_rank, self._trainer.world_size)
        self._horizon.step = ranks.from_first(self._horizon.revised(batches_done))

    def _new_values(self, keys: Collection[str]) -> dict[str, float]:
        metrics, found = self._trainer.callback_metrics, {}
        for key in keys:
            # A value is repeated until the next, but each new one has new storage. Holding the
            # tensor keeps its address from being used again.
            now, seen = metrics.get(key), self._seen.get(key)
            if isinstance(now, Tensor) and (seen is None or seen.data_ptr() != now.data_ptr()):
                self._seen[key], found[key] = now, float(now)
        return found

    def _may_stop(self) -> bool:
        # Asked to stop before its minimum, Lightning would run on to the end of that epoch.
        trainer, progress = self._trainer, self._trainer.fit_loop.epoch_progress.current
        epochs = progress.started if trainer.is_last_batch else progress.processed
        has_steps = trainer.global_step >= (trainer.min_steps or 0)
        return has_steps and epochs >= (trainer.min_epochs or 0)

    def _axis(self) -> int | Tensor:
        # self.log("step", ...) in training_step takes the place of Lightning's count.
        own = self._trainer._results.get("training_step.step")
        is_axis = own is not None and own.meta.on_step and own.meta.logger and not own.meta.forked
        return own._forward_cache if is_axis else self._log_step

    @property
    def _log_step(self) -> int:
        return self._trainer.fit_loop.epoch_loop._batches_that_stepped


def is_past_averaging(trainer: Any) -> bool:
    """Whether this epoch only fits BatchNorm's statistics to the averaged weights."""
    return any(trainer.current_epoch > each.swa_end for each in stochastic_averagers(trainer))
