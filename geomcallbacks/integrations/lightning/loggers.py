"""Lightning's loggers, from either package or from Fabric."""

import os
import posixpath
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from geomcallbacks.checks import is_a
from geomcallbacks.reporting.dashboards.board import Logger

_LONGEST_MLFLOW_KEY = 200  # of its 250, leaving room for the logger's prefix


def adapt(logger: Any) -> Logger:
    kind: Literal["tensorboard", "wandb"] | None = None
    if is_a(logger, "TensorBoardLogger", "WandbLogger"):
        kind = "wandb" if is_a(logger, "WandbLogger") else "tensorboard"
    prefix = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if kind and logger._prefix else ""
    spelled = mlflow_key if is_a(logger, "MLFlowLogger") else str

    def log(values: Mapping[str, Any], step: int) -> None:
        # Not through self.log: log_every_n_steps would drop, shift or repeat sparse values.
        logger.log_metrics({spelled(key): value for key, value in values.items()}, step=step)

    return Logger(type(logger).__name__, log, kind, lambda: logger.experiment, prefix)


def mlflow_key(key: str) -> str:
    """Spells out what Lightning would drop, and what MLflow refuses as no plain path.

    Examples:
        >>> mlflow_key("rankme/a+b"), mlflow_key("rankme/加"), mlflow_key("rankme/..")
        ('rankme/a_x2B_b', 'rankme/_x52A0_', 'rankme/_x2E_.')
    """
    refused = r"[^\w/. -]|_(?=x[0-9A-F]+_)|(?<![^/])\.(?=\.?(/|$))|^\.|(?<![^/])/|/$"
    spelled = re.sub(refused, lambda found: f"_x{ord(found[0]):X}_", key, flags=re.ASCII)
    if len(spelled) <= _LONGEST_MLFLOW_KEY:
        return spelled
    return f"{spelled[: _LONGEST_MLFLOW_KEY - 9]}_{zlib.crc32(spelled.encode()):08x}"


def log_folder(loggers: Sequence[Any], root: str) -> str:
    """Returns the run's own folder, where ``ModelCheckpoint`` would put ``checkpoints`` too."""
    for logger in loggers:
        if logger.log_dir:
            return os.fspath(logger.log_dir)
    if not loggers:
        return root
    logger = loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = os.fspath(getattr(logger, "save_dir", None) or root)
    return posixpath.join(root, str(logger.name), version)
