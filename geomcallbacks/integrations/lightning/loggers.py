"""Lightning's loggers, from either package or from Fabric."""

import os
import posixpath
from collections.abc import Sequence
from typing import Any, Literal

from geomcallbacks.checks import is_a
from geomcallbacks.reporting.dashboards.board import Logger


def adapt(logger: Any) -> Logger:
    kind: Literal["tensorboard", "wandb"] | None = None
    if is_a(logger, "TensorBoardLogger", "WandbLogger"):
        kind = "wandb" if is_a(logger, "WandbLogger") else "tensorboard"
    prefix = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if kind and logger._prefix else ""
    return Logger(
        type(logger).__name__,
        # Not through self.log: log_every_n_steps would drop, shift or repeat sparse values.
        lambda values, step: logger.log_metrics(values, step=step),
        kind,
        lambda: logger.experiment,
        prefix,
    )


def log_folder(loggers: Sequence[Any], root: str) -> str:
    """The run's own folder, where ``ModelCheckpoint`` would put its ``checkpoints`` too."""
    for logger in loggers:
        if logger.log_dir:
            return os.fspath(logger.log_dir)
    if not loggers:
        return root
    logger = loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = os.fspath(getattr(logger, "save_dir", None) or root)
    return posixpath.join(root, str(logger.name), version)
