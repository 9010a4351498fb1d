"""Which keys Lightning is about to read. A stale value would pick the wrong checkpoint."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from geomcallbacks.checks import is_a
from geomcallbacks.model import Ranks

_SOON = 0.05  # seconds; the callbacks between ours and ModelCheckpoint take less
_LARGEST = 1e38  # finite in float32


def read_after_validation(trainer: Any) -> set[str]:
    return {key for key, _ in _readers(trainer)}


def read_after_batch(trainer: Any, index: int) -> set[str]:
    """By checkpoints every so many steps, and by plateau schedulers that act on steps."""

    def reads(reader: Any) -> bool:
        if getattr(reader, "interval", None) == "step":
            return (index + 1) % reader.frequency == 0
        steps = getattr(reader, "_every_n_train_steps", 0)
        return bool(steps) and trainer.global_step % steps == 0

    return {key for key, reader in _readers(trainer) if reads(reader)}


def read_after_epoch(trainer: Any) -> set[str]:
    def reads(reader: Any) -> bool:
        if getattr(reader, "interval", None) == "epoch":
            return (trainer.current_epoch + 1) % reader.frequency == 0
        flags = ("_save_on_train_epoch_end", "_check_on_train_epoch_end")
        return any(getattr(reader, flag, None) for flag in flags) or not trainer.enable_validation

    return {key for key, reader in _readers(trainer) if reads(reader)}


def read_by_the_clock(trainer: Any, is_ours: Callable[[str], bool], ranks: Ranks) -> set[str]:
    """By checkpoints with a ``train_time_interval``. If there are any, this runs a collective."""
    deadlines = [
        (key, (reader._last_time_checked or time.monotonic()) + interval.total_seconds())
        for key, reader in _readers(trainer)
        if is_ours(key) and (interval := getattr(reader, "_train_time_interval", None)) is not None
    ]
    due = {key for key, deadline in deadlines if time.monotonic() + _SOON >= deadline}
    return ranks.from_first(due) if deadlines else due


def stand_in_for_gap(trainer: Any, key: str) -> float:
    """A value that no reader takes for an improvement: NaN, unless that would stop the run."""
    for name, reader in _readers(trainer):
        if name == key and is_a(reader, "EarlyStopping"):
            worst = _LARGEST if reader.mode == "min" else -_LARGEST
            return worst if reader.divergence_threshold is None else reader.divergence_threshold
    return math.nan


def _readers(trainer: Any) -> Iterator[tuple[str, Any]]:
    """``EarlyStopping``, ``ModelCheckpoint``, plateau schedulers and the like."""
    for reader in (*trainer.callbacks, *trainer.lr_scheduler_configs):
        if isinstance(key := getattr(reader, "monitor", None), str):
            yield key, reader
