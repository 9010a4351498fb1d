"""Questions about a Trainer. Each answer is the same on every rank, and runs no collective."""

import math
import os
import posixpath
from typing import Any

from lightning.pytorch import Trainer

_NOT_SET = (None, -1)


def log_folder(trainer: Trainer) -> str:
    """The run's own folder, where ``ModelCheckpoint`` would put its ``checkpoints`` too."""
    for logger in trainer.loggers:
        if logger.log_dir:
            return os.fspath(logger.log_dir)
    if not trainer.loggers:
        return trainer.default_root_dir
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = os.fspath(logger.save_dir or trainer.default_root_dir)
    return posixpath.join(root, str(logger.name), version)


def logger_step(trainer: Trainer) -> int:
    """The x-axis of ``self.log``, which isn't ``global_step``."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def last_step(trainer: Trainer) -> int | None:
    """The ``global_step`` at which training will end, if that is known."""
    limit = math.inf if trainer.max_steps in _NOT_SET else trainer.max_steps
    if trainer.max_epochs not in _NOT_SET and math.isfinite(trainer.num_training_batches):
        assert trainer.max_epochs is not None
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        # global_step counts the steps of every optimizer.
        limit = min(limit, per_epoch * trainer.max_epochs * max(1, len(trainer.optimizers)))
    return int(limit) if math.isfinite(limit) else None


def ends_epoch(trainer: Trainer, batch_index: int) -> bool:
    return trainer.is_last_batch or batch_index + 1 == trainer.num_training_batches


def ends_training(trainer: Trainer, finished_epochs: int | None) -> bool:
    if trainer.max_steps not in _NOT_SET and trainer.global_step >= trainer.max_steps:
        return True
    return finished_epochs is not None and finished_epochs == trainer.max_epochs


def may_stop(trainer: Trainer) -> bool:
    """Asked to stop before its minimum, Lightning would run on to the end of that epoch."""
    progress: Any = trainer.fit_loop.epoch_progress.current
    epochs = progress.started if trainer.is_last_batch else progress.processed
    return trainer.global_step >= (trainer.min_steps or 0) and epochs >= (trainer.min_epochs or 0)


def is_spawned(trainer: Trainer) -> bool:
    """Whether this is a worker of ``ddp_spawn``, which has only copies of the callbacks."""
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def loggers_of_kind(trainer: Trainer, class_name: str) -> list[Any]:
    """By name, because the two Lightning packages each have their own classes."""
    return [
        logger
        for logger in trainer.loggers
        if any(base.__name__ == class_name for base in type(logger).__mro__)
    ]


def monitored_keys(trainer: Trainer) -> set[str]:
    """What ``EarlyStopping``, ``ModelCheckpoint`` and plateau schedulers read."""
    readers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    return {key for reader in readers if isinstance(key := getattr(reader, "monitor", None), str)}
