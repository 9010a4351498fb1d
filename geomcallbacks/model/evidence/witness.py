"""One group's first micro-batch, on which the user's code is run and compared."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..data.batches import Leaf, leaves_of
from ..data.sampling import Drawn
from ..isolation.randomness import private_randomness
from ..isolation.tensors import again_if_locked
from ..names import device_of
from ..objective import Program
from ..runner import Runner
from .matching import Source
from .watching import NOISE, OTHER_NOISE, Sighting, watch

_ALIKE = 2.0  # as a ratio of sizes; augmentation keeps within it, and a missing /255 doesn't


@dataclass
class Witness:
    """Every run starts from the same weights, batch and random numbers, and leaves no trace."""

    runner: Runner
    group: str
    measured: torch.nn.Module

    def __post_init__(self) -> None:
        self.index = list(self.runner.drawn).index(self.group)
        self.drawn = self.runner.drawn[self.group][0]
        with self.runner.rehearsing():
            self.data = self.runner.on_device(self.drawn, 0, self.index)

    @again_if_locked
    def watch(
        self,
        program: Program,
        is_step: bool,
        seed: int = 0,
        change: Callable[[Any], Any] = id,
        noise: float = NOISE,
        drawn: Drawn | None = None,
    ) -> Sighting:
        runner = self.runner
        with runner.rehearsing(is_step) as writes, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            change(data := runner.on_device(drawn or self.drawn, 0, self.index))
            devices = [device_of(runner.root)]
            with private_randomness(runner.noise_seed + seed, runner.generators, devices):
                seen = watch(program.run, data, runner.root, self.measured, noise)
        runner.needs.written |= writes.written
        seen.talks = writes.saw_collective and not runner.lockstep
        seen.again = cache(partial(self.watch, program, is_step, seed, change, OTHER_NOISE))
        return seen

    def is_steady(self, step: Program, seen: Sighting) -> bool:
        """Whether it gives the model the same inputs whatever the random numbers."""
        return _begin_alike(seen, self.watch(step, True, seed=1))

    def ignores_batch(self, step: Program, seen: Sighting) -> bool:
        """Whether it runs the model on data of its own, whatever examples it is given."""
        if seen.feeds or not seen.inputs:
            return False
        try:  # text, or a detour through NumPy, leaves no trail
            return _begin_alike(seen, self.watch(step, True, drawn=self.drawn.with_first_again()))
        except Exception:
            return False

    def source(
        self, where: str, read: Callable[[Any], Any], is_step: bool = False
    ) -> Source | None:
        if isinstance(read, Leaf):
            return Source(where, read, read(self.data), self.drawn.axes.get(read, 0))
        with self.runner.rehearsing(is_step):
            found = read(data := self.runner.on_device(self.drawn, 0, self.index))
        if found is None:
            return None
        raw, axes = torch.as_tensor(found), self.drawn.axes
        shapes = {tensor.shape[:2] for leaf, tensor in leaves_of(data) if axes.get(leaf) == 1}
        return Source(where, read, raw, int(raw.ndim > 1 and raw.shape[:2] in shapes))

    def leaves(self) -> list[Source]:
        return [
            Source(f"batch{leaf}", leaf, tensor, self.drawn.axes.get(leaf, 0))
            for leaf, tensor in leaves_of(self.data)
            if tensor.layout == torch.strided and tensor.numel() and not tensor.is_complex()
        ]


def agrees(ours: Sighting, theirs: Sighting) -> bool:
    """Whether our last weighted layer gets, in one of their calls, what it got from us."""
    last = list(ours.inputs.items())[-1:]
    return all(
        any(_are_equal(mine[-1], each) for each in theirs.inputs.get(layer, ()))
        for layer, mine in last
    )


def overlaps(ours: Sighting, theirs: Sighting) -> bool:
    """Whether they run our first weighted layer at all."""
    return any(layer in theirs.inputs for layer in list(ours.first)[:1])


def resembles(ours: Sighting, theirs: Sighting) -> bool:
    """Whether their inputs could be an augmentation of ours."""
    layer, mine = next(iter(ours.first.items()))
    a, b = (float(each.square().mean().sqrt()) for each in (mine, theirs.inputs[layer][0]))
    return max(a, b) <= _ALIKE * min(a, b)


def _begin_alike(one: Sighting, other: Sighting) -> bool:
    if one.first:
        layer, sample = next(iter(one.first.items()))
        return _are_equal(sample, other.first.get(layer))
    samples = ([each[0] for each in run.inputs.values()] for run in (one, other))
    return len(one.inputs) == len(other.inputs) and all(map(_are_equal, *samples))


def _are_equal(one: Tensor, other: Tensor | None) -> bool:
    if other is None or one.shape != other.shape:
        return False
    return torch.allclose(one, other, rtol=1e-3, atol=1e-5, equal_nan=True)
