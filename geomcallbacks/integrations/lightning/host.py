"""Lightning's Trainer as a Host. No answer runs a collective, unless it says so."""

import math
import os
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor

from geomcallbacks.checks import is_a
from geomcallbacks.detection.phases import describe_phases, events_by_group
from geomcallbacks.history import History, topics
from geomcallbacks.model import HeldOut, Ranks
from geomcallbacks.model.data.sampling import Drawn
from geomcallbacks.model.isolation.modules import set_modes_by
from geomcallbacks.model.isolation.steps import attributes_set, ignore, steps_contained
from geomcallbacks.model.logged import catch_logging
from geomcallbacks.model.parallel.sharding import unsupported
from geomcallbacks.monitor.host import Examples, Host
from geomcallbacks.reporting.dashboards.board import Logger

from .data import batch_size_of, draw_from_trainer, is_stream, zipped
from .horizon import Horizon
from .loggers import adapt, log_folder
from .monitored import stand_in_for_gap

_NOT_SET = (None, -1)
TRUE_PRECISIONS = ("bf16-true", "16-true", "64-true")


class TrainerHost(Host):
    """For a fit or, if not ``is_training``, for one look at the Trainer's module.

    Attributes:
        validations: How many have ended.
    """

    is_spared = True

    def __init__(self, trainer: Any, is_training: bool) -> None:
        super().__init__(trainer.lightning_module)
        self.trainer, self.is_training, self.validations = trainer, is_training, 0
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self.ending = Horizon(trainer)
        self._logger_step: int | Tensor = self._log_step
        self._seen: dict[str, Tensor] = {}

    @property
    def should_stop(self) -> bool:
        return self.trainer.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.trainer.should_stop = value

    def begin(self, logger_step: int | None = None) -> None:
        """Called as training starts, when any checkpoint has been loaded."""
        trainer = self.trainer
        self.checkpoint = trainer.ckpt_path and os.fspath(trainer.ckpt_path)
        self.step = self.current_step()
        self._logger_step = self._log_step - 1 if logger_step is None else logger_step
        self.revise_horizon(self._batches_done())

    def end_batch(self, index: int) -> int | None:
        """Called after each batch. If that was an epoch's last, it says how many are over."""
        trainer = self.trainer
        if trainer.global_step > self.step:
            self.step, self._logger_step = trainer.global_step, self._axis()
        is_last = trainer.is_last_batch or index + 1 == trainer.num_training_batches
        return trainer.current_epoch + 1 if is_last else None

    def is_over(self, finished_epochs: int | None) -> bool:
        steps, epochs = self.trainer.max_steps, self.trainer.max_epochs
        out_of_steps = steps not in _NOT_SET and self.trainer.global_step >= steps
        return out_of_steps or (finished_epochs is not None and finished_epochs == epochs)

    def default_data(self, training: bool, spec: HeldOut) -> Examples:
        return draw_from_trainer(self.trainer, training, spec)

    def training_batches(self, spec: HeldOut) -> list[Drawn]:
        return zipped(self.default_data(True, spec), self.trainer.train_dataloader)

    def require_supported(self) -> None:
        require_supported(self.trainer.strategy)

    def has_validation_data(self) -> bool:
        return self.trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()

    def trains_on_a_stream(self) -> bool:
        return is_stream(self.trainer.train_dataloader)

    def transfer(self, batch: Any, group_index: int | None) -> Any:
        if group_index is None:
            return super().transfer(batch, None)
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, group_index)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=group_index)

    @contextmanager
    def evaluating(self, spec: HeldOut) -> Iterator[None]:
        """Hooks that ask ``trainer.training`` skip their augmentation, and ``self.log`` is ours."""
        trainer, stage = self.trainer, self.trainer.state.stage
        catch_logging(self.module)
        hook = trainer.lightning_module.on_validation_model_eval
        if not spec.training and not hook.__qualname__.startswith("ModelHooks."):
            set_modes_by(hook, self.module)
        try:
            trainer.validating = True
            yield
        finally:
            trainer.state.stage = stage

    @contextmanager
    def stepping(self) -> Iterator[None]:
        trainer = self.trainer
        wrappers = self.module.optimizers() if trainer.optimizers else []  # type: ignore[operator]
        steppers = [*trainer.optimizers, *(wrappers if isinstance(wrappers, list) else [wrappers])]
        steppers += [config.scheduler for config in trainer.lr_scheduler_configs]
        with ExitStack() as stack:
            stack.enter_context(steps_contained(self.module, steppers))
            for name in ("loggers", "should_stop"):
                stack.callback(setattr, trainer, name, getattr(trainer, name))
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            stack.enter_context(attributes_set(trainer, save_checkpoint=ignore))
            yield

    def helpers(self) -> list[Any]:
        return [] if (datamodule := self.trainer.datamodule) is None else [datamodule]

    def sets_default_dtype(self) -> bool:
        return self.trainer.precision in TRUE_PRECISIONS

    def half_precision(self) -> torch.dtype | None:
        return autocast_dtype(str(self.trainer.precision))

    def current_step(self) -> int:
        return self.trainer.global_step

    def horizon(self) -> int | None:
        return self.ending.step

    def batch_size(self) -> int | None:
        size = batch_size_of(self.trainer.train_dataloader)
        return size and size * self.trainer.accumulate_grad_batches

    def revise_horizon(self, done: int) -> None:
        """With ``done`` batches of this epoch behind. This runs a collective."""
        self.ending.step = self.ranks.from_first(self.ending.revised(done))

    def take_logged(self, followed: Collection[str]) -> dict[str, float]:
        """Reading ``callback_metrics`` may run a collective."""
        metrics, fresh = self.trainer.callback_metrics if followed else {}, {}
        for key in followed:
            # A value is repeated until the next, but each new one has new storage. Holding the
            # tensor keeps its address from being used again.
            now, seen = metrics.get(key), self._seen.get(key)
            if isinstance(now, Tensor) and (seen is None or seen.data_ptr() != now.data_ptr()):
                self._seen[key], fresh[key] = now, float(now)
        return fresh

    def logged_names(self, final: bool) -> Collection[str] | None:
        first_validation = self.trainer.check_val_every_n_epoch or 1
        is_late = final or self.validations > 1 or self.trainer.current_epoch >= first_validation
        return self.trainer._logger_connector._callback_metrics if is_late else None

    def folder(self, dirpath: str | None) -> str | None:
        if self.trainer.fast_dev_run:
            return None
        return dirpath or log_folder(self.trainer.loggers, self.trainer.default_root_dir)

    def loggers(self) -> list[Logger]:
        return [adapt(logger) for logger in self.trainer.loggers]

    def logger_step(self) -> int:
        return int(self._logger_step)

    def show(self, values: Mapping[str, float | None], history: History) -> None:
        # Not the public properties, which compute the user's pending metrics and may synchronise.
        stores = self.trainer._logger_connector
        numbers = [stand_in_for_gap(self.trainer, k) if x is None else x for k, x in values.items()]
        stores._callback_metrics.update(zip(values, torch.tensor(numbers), strict=True))
        bar, settings = stores._progress_bar_metrics, history.info(topics.DETECTOR)
        is_free = isinstance(bar.get("phase", _Label()), _Label)  # the user may log a phase too
        if settings and is_free and self.trainer.progress_bar_callback:
            by_group = events_by_group(settings[-1].data["wirings"], history.events)
            bar["phase"] = _Label(describe_phases(by_group))

    def save(self, reason: str, folder: str | None) -> str | None:
        """This runs collectives."""
        trainer = self.trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or self.ranks.from_first(
            folder and posixpath.join(folder, "checkpoints")
        )
        if folder is None:  # fast_dev_run
            return None
        path = posixpath.join(os.fspath(folder), f"{reason}-step={trainer.global_step}.ckpt")
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except Exception:
            trainer.strategy.barrier()  # the other ranks are waiting at the end of the save
            raise
        return path

    def was_told_to_end(self) -> bool:
        return self.trainer.received_sigterm

    def may_stop(self) -> bool:
        """Asked to stop before its minimum, Lightning would run on to the end of that epoch."""
        trainer, progress = self.trainer, self.trainer.fit_loop.epoch_progress.current
        epochs = progress.started if trainer.is_last_batch else progress.processed
        has_steps = trainer.global_step >= (trainer.min_steps or 0)
        return has_steps and epochs >= (trainer.min_epochs or 0)

    def _batches_done(self) -> int:
        """Of the current epoch. A checkpoint from between two epochs still counts the earlier's."""
        loop = self.trainer.fit_loop
        is_under_way = loop.epoch_progress.current.started > loop.epoch_progress.current.processed
        return loop.epoch_loop.batch_progress.current.processed if is_under_way else 0

    def _axis(self) -> int | Tensor:
        """``self.log("step", ...)`` in ``training_step`` takes the place of Lightning's count."""
        own = self.trainer._results.get("training_step.step")
        is_axis = own is not None and own.meta.on_step and own.meta.logger and not own.meta.forked
        return own._forward_cache if is_axis else self._log_step

    @property
    def _log_step(self) -> int:
        """The x-axis of ``self.log``, which isn't ``global_step``."""
        return self.trainer.fit_loop.epoch_loop._batches_that_stepped


class _Label(str):
    """Text that gets through a user's own progress bar, which may take every item for a number."""

    def __format__(self, spec: str) -> str:
        return str(self)

    def __round__(self, digits: int | None = None) -> "_Label":
        return self

    def __float__(self) -> float:
        return math.nan


def require_supported(strategy: Any) -> None:
    if is_a(
        strategy, "DeepSpeedStrategy", "FSDPStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"
    ):
        raise unsupported(type(strategy).__name__)
    mesh = getattr(strategy, "_device_mesh", None)
    if is_a(strategy, "ModelParallelStrategy") and mesh and mesh["tensor_parallel"].size() > 1:
        raise unsupported("tensor parallelism")


def autocast_dtype(precision: str) -> torch.dtype | None:
    return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision)
