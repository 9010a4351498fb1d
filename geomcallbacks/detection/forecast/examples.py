"""What the forecast learns from: moments of finished tasks, with targets and their outcomes.

Targets are drawn from what was known at the moment. Drawn near the value that the run went on to
reach, they would teach the forecast that a target gives the outcome away.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from scipy.special import logit

from ..settings import BEHAVIOR
from ..stages import Floats
from .features import FEWEST_POINTS, Evidence, Situation
from .finished import FinishedTask
from .network import FINAL_UNIT

_TARGETS = 12
_PATIENCES = (1, 1, 1, 2, 3, 3, 3, 5, 8)


@dataclass(frozen=True)
class Example:
    """One situation and horizon. NaN stands for what has no answer.

    Attributes:
        left: The logarithm of the horizon over the step.
        targets: Heights that weren't acquired yet.
        reached, timing, final: What the network's outputs should have been.
    """

    situation: Situation
    patience: int
    left: float
    targets: Floats
    reached: Floats
    timing: Floats
    final: float


def examples_of(
    task: FinishedTask, sources: Collection[str], moments: int, rng: Generator
) -> Iterator[Example]:
    """Makes two examples of each moment: with the run's own horizon and patience, and others."""
    steps, values = map(np.array, task.behavior)
    chosen, evidence, index = _moments(steps, moments, rng), Evidence(sources), -1
    for step, readings in task.rows:
        evidence.add(step, readings)
        index += BEHAVIOR in readings
        if BEHAVIOR not in readings or index not in chosen:
            continue
        situation = evidence.situation(task.criterion.mode, task.chance)
        if situation is None or not np.isfinite(situation.features[BEHAVIOR]).all():
            continue
        heights = situation.scale.height(values)
        yield _example(situation, steps, heights, index, task.horizon, task.criterion.patience, rng)
        end = len(steps) if rng.random() < 0.4 else rng.integers(index + 2, len(steps) + 1)
        horizon = task.horizon if end == len(steps) else steps[end - 1]
        patience = int(rng.choice(_PATIENCES))
        yield _example(situation, steps[:end], heights[:end], index, horizon, patience, rng)


def _moments(steps: Floats, count: int, rng: Generator) -> set[int]:
    """Draws half by the run's time, as scores go, and half by its readings, as alarms do."""
    candidates = np.arange(FEWEST_POINTS - 1, len(steps) - 1)
    if len(candidates) <= count:
        return set(candidates)
    lasts = np.diff(steps)[candidates]
    chances = (lasts / lasts.sum() + 1 / len(candidates)) / 2
    return set(rng.choice(candidates, count, replace=False, p=chances))


def _example(
    situation: Situation,
    steps: Floats,
    heights: Floats,
    now: int,
    horizon: int,
    patience: int,
    rng: Generator,
) -> Example:
    # At each reading, the highest target that a long enough streak has met.
    padded = np.concatenate([np.full(patience - 1, -np.inf), heights])
    records = np.maximum.accumulate(sliding_window_view(padded, patience).min(1))
    targets = _targets(situation, max(records[now], heights[: now + 1].min()), rng)
    confirmed = records.searchsorted(targets)
    in_time = confirmed < len(steps)
    began = steps.take(confirmed - patience + 1, mode="clip")
    left = math.log(horizon / steps[now])
    shares = np.log(np.maximum(began / steps[now], 1)) / left
    timing = np.where(in_time & (shares > 0), logit(shares.clip(1e-3, 0.999)), np.nan)
    gain = heights[-1] - situation.anchors.recent if steps[-1] >= 0.9 * horizon else np.nan
    reached = np.where(targets > records[now], in_time, np.nan)
    return Example(
        situation, patience, left, targets, reached, timing, np.arcsinh(gain / FINAL_UNIT)
    )


def _targets(situation: Situation, record: float, rng: Generator) -> Floats:
    """Draws targets from just above the record to far beyond it, and for a share up to 1."""
    scale, anchors = situation.scale, situation.anchors
    own = abs(anchors.pace) + anchors.noise
    farthest = 300 if scale.kind == "free" else 8
    gaps = np.where(
        np.arange(_TARGETS) % 3 == 0,
        own * np.exp(rng.uniform(-3, 3, _TARGETS)),
        np.exp(rng.uniform(math.log(0.005), math.log(farthest), _TARGETS)),
    )
    if scale.kind != "share":
        return record + gaps
    anywhere = rng.uniform(min(float(scale.value(np.array(record))), 1), 1, _TARGETS)
    targets = np.where(np.arange(_TARGETS) % 2, scale.height(anywhere), record + gaps)
    return np.minimum(targets, scale.height(1))
