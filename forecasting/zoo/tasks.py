"""What a family of tasks is, and the register of them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

IGNORE = -100
EXAMPLES = 40_000


@dataclass(frozen=True)
class Task:
    """Holds examples in a random order, of which the first are held out.

    Attributes:
        inputs: Tokens ``(n, T)``, vectors ``(n, D)``, series ``(n, T, D)`` or ``(n, C, H, W)``.
        targets: Classes ``(n,)``, classes of the last positions ``(n, T')``, or reals ``(n, D)``.
        held_out: How many are held out, if the task decides that, and with it the training set.
    """

    name: str
    inputs: Array
    targets: Array
    held_out: int | None = None


Make = Callable[[Generator], list[Task]]


@dataclass(frozen=True)
class Family:
    make: Make
    models: Sequence[str]
    steps: tuple[int, int]
    widths: Sequence[int]
    groks: bool
    """It memorises first, and generalises later only under strong weight decay."""


FAMILIES: dict[str, Family] = {}


def family(
    models: str,
    steps: tuple[int, int] = (500, 10_000),
    widths: Sequence[int] = (32, 64, 64, 128, 128),
    groks: bool = False,
) -> Callable[[Make], Make]:
    """Registers a function that draws the tasks of one run. A model named twice is drawn twice."""

    def register(make: Make) -> Make:
        FAMILIES[make.__name__] = Family(make, models.split(), steps, widths, groks)
        return make

    return register


def pick(rng: Generator, *options: T) -> T:
    return options[rng.integers(len(options))]


def levels(rng: Generator, *options: T) -> list[T]:
    """Draws one or two difficulties, which one model then learns together."""
    chosen = rng.choice(len(options), pick(rng, 1, 1, 2), replace=False)
    return [options[index] for index in sorted(chosen)]


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")


def completion(name: str, prompt: Array, reply: Array) -> Task:
    """Makes a task of predicting each token of the reply from the prompt and the tokens before."""
    return Task(name, np.hstack([prompt, reply[:, :-1]]), reply)


def table(rng: Generator, name: str, inputs: Array, targets: Array, trained: float) -> Task:
    """Makes a task of a finite set of examples, of which the share ``trained`` is trained on."""
    training = int(trained * len(inputs))
    held_out = min(512, len(inputs) - training)
    rows = rng.permutation(len(inputs))[: held_out + training]
    return Task(name, inputs[rows], targets[rows], held_out)


def shuffles(rng: Generator, size: int) -> Array:
    return rng.permuted(np.tile(np.arange(size), (EXAMPLES, 1)), axis=1)


def spelled(numbers: Array, places: int, base: int = 10) -> Array:
    """Returns the digits, the least significant first."""
    return np.stack([numbers // base**place % base for place in range(places)], 1)


def at(rows: Array, columns: Array) -> Array:
    """Returns one entry of each row."""
    return rows[np.arange(len(rows)), columns]
