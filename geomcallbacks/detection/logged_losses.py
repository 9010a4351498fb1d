"""Finding the losses among a log's curves, and the jumps that a watcher would have recorded."""

import heapq
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from geomcallbacks.history import Entry, History, Info, topics
from geomcallbacks.history.metrics import METRICS

from .jumps import JumpFinder
from .percent import words_in

HELD_OUT_SPLITS = (r"\b(val|valid|validation|eval|evaluation|dev|heldout)\b", r"\btest\b")
_PLAIN_LOSS = re.compile(r"((train|training|total|batch|running) )*loss( (train|step|epoch))*")
_RATE = re.compile(r"(\w+ )?(lr|learning rate)( \w+)*")


class Points(NamedTuple):
    """Holds a curve, by rising step. A gap is NaN."""

    steps: NDArray[np.integer]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, by_step: Mapping[int, float | None]) -> "Points":
        steps = sorted(by_step)
        return cls(np.array(steps, np.int64), np.array([by_step[step] for step in steps], float))

    def at(self, steps: NDArray[np.integer]) -> NDArray[np.float64]:
        places = self.steps.searchsorted(steps)
        is_there = np.append(self.steps, -1)[places] == steps
        return np.where(is_there, np.append(self.values, np.nan)[places], np.nan)


def training_loss_among(names: Iterable[str]) -> str | None:
    """Returns the name of the whole training loss, and not that of a part or of an evaluation.

    Examples:
        >>> training_loss_among(["val_loss", "kl_loss", "train_loss_epoch", "train_loss_step"])
        'train_loss_step'
    """
    losses = [x for x in names if "loss" in words_in(x).split() and not _is_held_out(x)]
    whole = [name for name in losses if _PLAIN_LOSS.fullmatch(words_in(name))]
    found = whole or (losses if len(losses) == 1 else [])
    return min(found, key=lambda name: "epoch" in name, default=None)


def rate_among(names: Iterable[str]) -> str | None:
    return next((name for name in names if _RATE.fullmatch(words_in(name))), None)


def facts_about(curves: Mapping[str, Points]) -> list[Info]:
    """Returns which curves are the losses, and the jumps of the training loss."""
    lengths = {name: len(curve.steps) for name, curve in curves.items() if len(curve.steps)}
    if (key := training_loss_among(sorted(lengths, key=lambda name: -lengths[name]))) is None:
        return []
    held_out = [name for name in curves if "loss" in words_in(name).split() and _is_held_out(name)]
    names = {"training": key, "held_out": min(held_out, key=len, default=None)}
    facts, finder = [Info(0, topics.LOSSES, names)], JumpFinder(nan_steps=0)
    # Where another curve is NaN too, that is no gap. Hugging Face then logs a loss of 0.
    steps, losses = curves[key]
    others = [curves[name] for name in {*held_out, *(x for x in curves if "grad_norm" in x)}]
    broken = [each.steps[~np.isfinite(each.values)] for each in others]
    is_broken = np.isin(steps, np.concatenate([steps[:0], *broken]))
    losses = np.where(is_broken & (losses == 0), np.nan, losses)
    is_kept = _without_gaps(np.isnan(losses), is_broken)
    rates = curves.get(rate_among(curves) or "", Points.of({})).at(steps)
    columns: list[Any] = [each[is_kept].data for each in (steps, losses, rates)]
    for step, loss, rate in zip(*columns, strict=True):
        if jump := finder.add(step, loss, rate if math.isfinite(rate) else None):
            facts.append(Info(step, topics.JUMP, asdict(jump)))
    return facts


def with_jumps(history: History) -> Iterable[Entry]:
    """Returns its entries, and the jumps of a loss that the user logged if nothing watched it."""
    if history.info(topics.WEIGHTS) or history.info(topics.LOSSES):
        return history.entries
    logged = (key for key in history.keys() if key.partition("/")[0] not in METRICS)  # noqa: SIM118
    curves = {k: Points.of({x.step: x.values[k] for x in history.measurements(k)}) for k in logged}
    return with_facts(history.entries, facts_about(curves))


def with_facts(entries: Iterable[Entry], facts: Iterable[Info]) -> Iterator[Entry]:
    """Puts each fact before the entries of its step."""
    return heapq.merge(facts, entries, key=lambda entry: entry.step)


def _is_held_out(name: str) -> bool:
    return any(re.search(split, words_in(name)) for split in HELD_OUT_SPLITS)


def _without_gaps(is_nan: NDArray[np.bool_], is_broken: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Drops NaN, which tables use for gaps, except for a last stretch that is clearly longer."""
    is_kept, known = ~is_nan, np.flatnonzero(~is_nan)
    if len(known) and (start := known[-1] + 1) < len(is_nan):
        longest_gap = np.diff(known, prepend=-1).max() - 1
        is_kept[start:] = len(is_nan) - start > 2 * max(longest_gap, not is_broken[start])
    return is_kept
