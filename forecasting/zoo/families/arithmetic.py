"""Sums, remainders and parities, among them the tasks that grok."""

import itertools

import numpy as np
from numpy.random import Generator

from ..tasks import EXAMPLES as N
from ..tasks import Task, completion, family, levels, pick, spelled, table

ANY = "transformer transformer transformer gru"


@family("transformer transformer mlp", (3000, 40_000), (64, 128, 128), groks=True)
def modular_table(rng: Generator) -> list[Task]:
    prime = pick(rng, 29, 43, 53, 67, 97)
    a, b = np.indices((prime, prime)).reshape(2, -1)
    results = {"sum": a + b, "product": a * b, "difference": a - b, "norm": a * a + b * b}
    name = pick(rng, *results)
    inputs = np.column_stack([a, b])
    return [table(rng, name, inputs, results[name] % prime, rng.uniform(0.25, 0.7))]


@family("transformer mlp", (3000, 30_000), (64, 128, 128), groks=True)
def permutation_table(rng: Generator) -> list[Task]:
    """Asks for the product of two symmetries of a polygon, or of two even permutations of five."""
    sides = pick(rng, 0, 15, 24, 35)
    if sides:
        corners = np.arange(sides)
        group = [tuple((way * corners + turn) % sides) for way in (1, -1) for turn in corners]
    else:
        group = [p for p in itertools.permutations(range(5)) if np.linalg.det(np.eye(5)[[*p]]) > 0]
    number = {element: index for index, element in enumerate(group)}
    products = np.array([number[tuple(a[i] for i in b)] for a in group for b in group])
    pairs = np.indices((len(group), len(group))).reshape(2, -1).T
    return [table(rng, f"order{len(group)}", pairs, products, rng.uniform(0.35, 0.8))]


@family("mlp", (1000, 20_000), (64, 128, 256), groks=True)
def parity(rng: Generator) -> list[Task]:
    """Asks for the parity of a few bits among many, from few examples or from plenty."""
    bits, degree = pick(rng, 20, 30, 45), pick(rng, 2, 3, 3, 4)
    signs = rng.choice([-1.0, 1.0], (512 + pick(rng, 300, 700, 1500, 4000, 30_000), bits))
    return [Task(f"degree{degree}", signs, (signs[:, :degree].prod(1) > 0).astype(int), 512)]


@family(ANY, (800, 14_000))
def long_arithmetic(rng: Generator) -> list[Task]:
    tasks = []
    for sign, places in levels(rng, ("+", 3), ("+", 6), ("+", 9), ("x", 2), ("x", 3)):
        a, b = rng.integers(10**places, size=(2, N))
        result = spelled(a + b, places + 1) if sign == "+" else spelled(a * b, 2 * places)
        prompt = np.hstack([spelled(a, places), spelled(b, places)])
        tasks.append(completion(f"{places}{sign}{places}", prompt, result))
    return tasks


@family(ANY + " mlp", (800, 14_000))
def remainder(rng: Generator) -> list[Task]:
    places = pick(rng, 4, 5, 7)
    numbers = rng.integers(10**places, size=N)
    divisors = levels(rng, 3, 4, 6, 7, 8, 12, 16)
    return [Task(f"by{each}", spelled(numbers, places), numbers % each) for each in divisors]


@family(ANY + " mlp", (800, 14_000))
def calendar(rng: Generator) -> list[Task]:
    """Asks for the month, or the day of the month, some days after a date."""
    day, later = rng.integers(365, size=N), rng.integers(pick(rng, 30, 100, 365), size=N)
    dates = np.datetime64("2001-01-01") + np.stack([day, day + later])
    months = dates.astype("datetime64[M]")
    month, within = months.astype(int) % 12, (dates - months).astype(int)
    inputs = np.column_stack([month[0] + 10, spelled(within[0], 2), spelled(later, 3)])
    answers = {"month": month[1], "day": within[1]}
    return [Task(name, inputs, answers[name]) for name in levels(rng, *answers)]


@family(ANY, (1000, 16_000))
def recurrence(rng: Generator) -> list[Task]:
    """Asks for the next terms of x -> ax + c, where a and c must be read from the first ones."""
    modulus = pick(rng, 16, 23, 37, 64)
    factor = rng.integers(1, pick(rng, 2, 4, modulus), N)
    term, offset = rng.integers(modulus, size=(2, N))
    terms = np.stack([term := (factor * term + offset) % modulus for _ in range(12)], 1)
    return [Task(f"modulo{modulus}", terms[:, :-1], terms[:, 5:])]


@family(ANY + " mlp", (500, 12_000))
def knapsack(rng: Generator) -> list[Task]:
    """Asks for the largest sum of some of the items that stays within a limit."""
    items, largest = pick(rng, 3, 4, 6), pick(rng, 8, 16)
    sizes, limit = rng.integers(1, largest, (N, items)), rng.integers(2 * largest, size=(N, 1))
    sums = sizes @ spelled(np.arange(2**items), items, 2).T
    return [Task(f"items{items}", np.hstack([sizes, limit]), (sums * (sums <= limit)).max(1))]
