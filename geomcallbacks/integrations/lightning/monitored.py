"""Serving Lightning's own monitors. A stale value would pick the wrong checkpoint."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from geomcallbacks.checks import is_a
from geomcallbacks.model import Ranks

_SOON = 0.05  # seconds; the callbacks between ours and ModelCheckpoint take less
_LARGEST = 1e38  # finite in float32


def show(trainer: Any, values: Mapping[str, float | None], phase: str | None) -> None:
    """Puts values among the callback metrics, and the phase in the progress bar."""
    # Not the public properties, which compute the user's pending metrics and may synchronise.
    stores = trainer._logger_connector
    if numbers := [_stand_in(trainer, key) if x is None else x for key, x in values.items()]:
        stores._callback_metrics.update(zip(values, torch.tensor(numbers), strict=True))
    if phase is not None and trainer.progress_bar_callback:
        bar = stores._progress_bar_metrics
        if isinstance(bar.get("phase", _Label()), _Label):  # the user may log a phase too
            bar["phase"] = _Label(phase)


def read_after_validation(trainer: Any) -> set[str]:
    return {key for key, _ in _readers(trainer)}


def read_after_batch(trainer: Any, index: int, ends_epoch: bool) -> set[str]:
    """Returns the keys of checkpoints and plateau schedulers that act on this step or epoch."""

    def reads(reader: Any) -> bool:
        if getattr(reader, "interval", None) == "step":
            return (index + 1) % reader.frequency == 0
        steps = getattr(reader, "_every_n_train_steps", 0)
        return bool(steps) and trainer.global_step % steps == 0

    found = {key for key, reader in _readers(trainer) if reads(reader)}
    return found | read_after_epoch(trainer) if ends_epoch else found


def read_after_epoch(trainer: Any) -> set[str]:
    def reads(reader: Any) -> bool:
        if getattr(reader, "interval", None) == "epoch":
            return (trainer.current_epoch + 1) % reader.frequency == 0
        flags = ("_save_on_train_epoch_end", "_check_on_train_epoch_end")
        return any(getattr(reader, flag, None) for flag in flags) or not trainer.enable_validation

    return {key for key, reader in _readers(trainer) if reads(reader)}


def read_by_the_clock(trainer: Any, is_ours: Callable[[str], bool], ranks: Ranks) -> set[str]:
    """Returns the keys of checkpoints whose time has come. Any such one costs a collective."""
    deadlines = [
        (key, (reader._last_time_checked or time.monotonic()) + interval.total_seconds())
        for key, reader in _readers(trainer)
        if is_ours(key) and (interval := getattr(reader, "_train_time_interval", None)) is not None
    ]
    due = {key for key, deadline in deadlines if time.monotonic() + _SOON >= deadline}
    return ranks.from_first(due) if deadlines else due


def _stand_in(trainer: Any, key: str) -> float:
    """Returns a value that no reader takes for a gain: NaN, unless that would stop the run."""
    for name, reader in _readers(trainer):
        if name == key and is_a(reader, "EarlyStopping"):
            worst = _LARGEST if reader.mode == "min" else -_LARGEST
            return worst if reader.divergence_threshold is None else reader.divergence_threshold
    return math.nan


class _Label(str):
    """Gets text through a user's own progress bar, which may take every item for a number."""

    def __format__(self, spec: str) -> str:
        return str(self)

    def __round__(self, digits: int | None = None) -> "_Label":
        return self

    def __float__(self) -> float:
        return math.nan


def _readers(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Yields ``EarlyStopping``, ``ModelCheckpoint`` and the like, each after its key."""
    for reader in (*trainer.callbacks, *trainer.lr_scheduler_configs):
        if isinstance(key := getattr(reader, "monitor", None), str):
            yield key, reader
