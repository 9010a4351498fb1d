"""The 24 tasks. Each numbers its problems, and solves whole arrays of them at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from geomcallbacks import SetupError

Integers = NDArray[np.int64]

BLANK = -1
"""In a matrix of digits, the place of a leading zero that isn't written."""


@dataclass(frozen=True)
class Task:
    """Holds one task's problems, by number.

    ``solve`` takes problem numbers below ``space``, and gives the operands' digits and the
    answers: digits, or indices into ``words``.
    """

    family: str
    level: int
    space: int
    solve: Callable[[Integers], tuple[list[Integers], Integers]]
    words: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.family}{self.level}"


def _digits(numbers: Integers, width: int, base: int = 10) -> Integers:
    return numbers[:, None] // base ** np.arange(width - 1, -1, -1) % base


def _written(numbers: Integers, width: int) -> Integers:
    leading = numbers[:, None] < 10 ** np.arange(width - 1, -1, -1)
    leading[:, -1] = False
    return np.where(leading, BLANK, _digits(numbers, width))


def _with_digits(count: int) -> range:
    return range(10 ** (count - 1) if count > 1 else 0, 10**count)


def _rearrange(
    arrange: Callable[[Integers], Integers], length: int, problems: Integers
) -> tuple[list[Integers], Integers]:
    digits = _digits(problems, length)
    return [digits], arrange(digits)


def _parity(bits: int, problems: Integers) -> tuple[list[Integers], Integers]:
    digits = _digits(problems, bits, base=2)
    return [digits], digits.sum(1) % 2


def _operands(left: int, right: int, problems: Integers) -> tuple[Integers, Integers]:
    a, b = np.divmod(problems, len(_with_digits(right)))
    return a + _with_digits(left).start, b + _with_digits(right).start


def _compare(width: int, problems: Integers) -> tuple[list[Integers], Integers]:
    a, b = _operands(width, width, problems)
    return [_digits(a, width), _digits(b, width)], np.sign(a - b) + 1


def _calculate(
    operation: np.ufunc, left: int, right: int, problems: Integers
) -> tuple[list[Integers], Integers]:
    a, b = _operands(left, right, problems)
    return [_digits(a, left), _digits(b, right)], _written(operation(a, b), 4)


def _modulo(primes: tuple[int, ...], problems: Integers) -> tuple[list[Integers], Integers]:
    x, p = np.array([(x, p) for p in primes for x in range(10 * p + 1)])[problems].T
    return [_written(x, 3), _written(p, 2)], _written(x % p, 2)


def _pairs(left: int, right: int) -> int:
    return len(_with_digits(left)) * len(_with_digits(right))


def _tasks_of_level(level: int) -> list[Task]:
    length, bits = (3, 5, 8)[level - 1], (4, 6, 8)[level - 1]
    primes = ((2, 3, 5, 7), (7, 11, 13), (13, 17, 19, 23))[level - 1]
    factors = ((1, 1), (1, 2), (2, 2))[level - 1]
    pairs = _pairs(level, level)
    return [
        Task("COPY", level, 10**length, partial(_rearrange, np.copy, length)),
        Task("REV", level, 10**length, partial(_rearrange, np.fliplr, length)),
        Task("SORT", level, 10**length, partial(_rearrange, np.sort, length)),
        Task("CMP", level, pairs, partial(_compare, level), ("LESS", "EQUAL", "GREATER")),
        Task("PAR", level, 2**bits, partial(_parity, bits), ("EVEN", "ODD")),
        Task("ADD", level, pairs, partial(_calculate, np.add, level, level)),
        Task("MOD", level, sum(10 * p + 1 for p in primes), partial(_modulo, primes)),
        Task("MUL", level, _pairs(*factors), partial(_calculate, np.multiply, *factors)),
    ]


TASKS = [task for tasks in zip(*map(_tasks_of_level, (1, 2, 3)), strict=True) for task in tasks]


def select(names: list[str]) -> list[Task]:
    """Returns the tasks with these names (``ADD2``) or of these families (``ADD``)."""
    for name in names:
        if not any(name in (task.name, task.family) for task in TASKS):
            families = ", ".join(dict.fromkeys(task.family for task in TASKS))
            raise SetupError(f"There is no task {name!r}. Choose from {families}, or add a level.")
    return [task for task in TASKS if task.name in names or task.family in names]
