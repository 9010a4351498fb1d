"""Training batches and held-out sets of the algorithmic tasks."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from geomcallbacks import SetupError

from .spelling import IGNORE, Spelling
from .tasks import Integers, Task

_TABLE_LIMIT = 10_000  # smaller tasks are encoded once, and then only looked up


class TaskData:
    """Draws a task's held-out problems, and training problems that avoid them if it has enough."""

    def __init__(
        self, task: Task, spelling: Spelling, held_out: int, random_answers: bool, seed: int
    ) -> None:
        self.task, self._spelling, self._random_answers = task, spelling, random_answers
        rng = np.random.default_rng([seed, *task.name.encode()])
        self._reserved = rng.choice(task.space, min(held_out, task.space), replace=False)
        self.overlaps = task.space < 4 * held_out
        """True if the task has so few problems that training must include the held-out ones."""
        self.held_out = as_batch(self._encode(self._reserved, rng))
        # Reserved problem i has this many open ones before it.
        self._open_before = np.sort(self._reserved) - np.arange(len(self._reserved))
        fixed = task.space <= _TABLE_LIMIT and not random_answers
        self._table = self._encode(np.arange(task.space), rng) if fixed else None

    def sample(self, count: int, rng: np.random.Generator) -> Integers:
        if self.overlaps:
            problems = rng.integers(self.task.space, size=count)
        else:
            problems = rng.integers(self.task.space - len(self._reserved), size=count)
            problems += np.searchsorted(self._open_before, problems, side="right")
        return self._encode(problems, rng) if self._table is None else self._table[problems]

    def _encode(self, problems: Integers, rng: np.random.Generator) -> Integers:
        operands, answers = self.task.solve(problems)
        if self._random_answers:  # those of other problems: the prior stays, the rule goes
            _, answers = self.task.solve(rng.integers(self.task.space, size=len(problems)))
        return self._spelling.encode(self.task, operands, answers)


class TaskMixture:
    """Samples tasks uniformly, except those that ``weights`` gives another weight than 1."""

    def __init__(
        self,
        tasks: Sequence[Task],
        spelling: Spelling,
        *,
        held_out: int,
        random_answers: Collection[Task],
        seed: int,
        weights: Mapping[Task, float] | None = None,
    ) -> None:
        shares = np.array([(weights or {}).get(task, 1.0) for task in tasks])
        if shares.min() < 0 or not shares.any():
            raise SetupError("Weights of tasks must not be negative, or all zero.")
        self._shares = shares / shares.sum()
        self.parts = [TaskData(t, spelling, held_out, t in random_answers, seed) for t in tasks]

    def batch(self, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        counts = rng.multinomial(size, self._shares)
        drawn = [part.sample(n, rng) for part, n in zip(self.parts, counts, strict=True) if n]
        return as_batch(np.concatenate(drawn))


def as_batch(encoded: Integers) -> tuple[Tensor, Tensor]:
    """Returns inputs and targets, without the columns that hold only padding."""
    length = np.flatnonzero((encoded[:, 1] != IGNORE).any(0))[-1] + 1
    inputs, targets = torch.from_numpy(encoded[:, :, :length]).unbind(1)
    return inputs.contiguous(), targets.contiguous()
