"""Algorithms on strings of symbols. Many sit on a plateau, and then jump."""

import numpy as np
from numpy.random import Generator

from ..tasks import EXAMPLES as N
from ..tasks import Task, at, completion, family, levels, pick, shuffles

ANY = "transformer transformer transformer gru conv"
ATTENTION = "transformer"


@family(ATTENTION, (1000, 12_000))
def induction(rng: Generator) -> list[Task]:
    """Asks to continue a repeated cycle of distinct symbols, with a period that varies."""
    symbols, longest = pick(rng, 20, 50, 120), pick(rng, 6, 10, 16)
    period = rng.integers(longest // 2, longest + 1, (N, 1))
    text = np.take_along_axis(shuffles(rng, symbols), np.arange(2 * longest + 1) % period, 1)
    return [Task(f"period{longest}", text[:, :-1], text[:, longest + 2 :])]


@family(ATTENTION, (1000, 14_000))
def recall(rng: Generator) -> list[Task]:
    symbols, tasks = pick(rng, 12, 24, 64), []
    for pairs in levels(rng, 2, 4, 6, 10):
        keys, values = shuffles(rng, symbols)[:, :pairs], rng.integers(symbols, size=(N, pairs))
        asked = rng.integers(pairs, size=N)
        listed = np.dstack([keys, values + symbols]).reshape(N, -1)
        inputs = np.column_stack([listed, at(keys, asked)])
        tasks.append(Task(f"pairs{pairs}", inputs, at(values, asked)))
    return tasks


@family(ATTENTION, (1500, 16_000))
def pointer_chase(rng: Generator) -> list[Task]:
    nodes, tasks = pick(rng, 6, 10, 16), []
    for hops in levels(rng, 1, 2, 3):
        successors, node = shuffles(rng, nodes), rng.integers(nodes, size=N)
        inputs = np.column_stack([successors, node])
        for _ in range(hops):
            node = at(successors, node)
        tasks.append(Task(f"hops{hops}", inputs, node))
    return tasks


@family(ANY + " gru")
def finite_machine(rng: Generator) -> list[Task]:
    """Asks for the state of a random automaton, whose letters permute the states or merge them."""
    states, letters, length = pick(rng, 5, 12, 30), pick(rng, 2, 4, 8), pick(rng, 8, 16, 28)
    moves = shuffles(rng, states)[:letters]
    if rng.random() < 0.5:
        moves = rng.integers(states, size=moves.shape)
    word, visited = rng.integers(letters, size=(N, length)), [np.zeros(N, int)]
    for letter in word.T:
        visited.append(moves[letter, visited[-1]])
    return [Task(f"states{states}", word, np.stack(visited[-pick(rng, 1, 4, length) :], 1))]


@family(ANY, (300, 5000), (16, 32, 64))
def brackets(rng: Generator) -> list[Task]:
    """Asks which kind of bracket is the innermost open one."""
    kinds, length = pick(rng, 3, 8, 20), pick(rng, 16, 32, 48)
    stack, depth = np.zeros((N, length + 1), int), np.zeros(N, int)
    text, innermost = [], []
    for _ in range(length):
        opens, kind = (depth == 0) | (rng.random(N) < 0.5), rng.integers(1, kinds + 1, N)
        text.append(np.where(opens, kind, 0))
        stack[np.arange(N), depth + 1] = kind
        depth += np.where(opens, 1, -1)
        innermost.append(np.where(opens, -100, at(stack, depth)))
    return [Task(f"kinds{kinds}", np.stack(text, 1), np.stack(innermost, 1))]


@family(ANY, (300, 6000))
def sorting(rng: Generator) -> list[Task]:
    values = pick(rng, 10, 40, 150)
    lists = [rng.integers(values, size=(N, length)) for length in levels(rng, 4, 8, 16)]
    return [completion(f"length{each.shape[1]}", each, np.sort(each, 1)) for each in lists]


@family(ANY, (400, 8000))
def translation(rng: Generator) -> list[Task]:
    """Asks to rename and reorder words that are as rare as Zipf's law has them."""
    words, length = pick(rng, 50, 400, 2000), pick(rng, 5, 9, 14)
    frequency = 1 / np.arange(1, words + 1) ** rng.uniform(0.6, 1.3)
    source = rng.choice(words, (N, length), p=frequency / frequency.sum())
    target = rng.permutation(words)[source][:, rng.permutation(length)]
    slips = rng.random(target.shape) < pick(rng, 0, 0.1, 0.3)
    return [completion("pairs", source, np.where(slips, rng.permutation(target), target))]


@family(ANY, (400, 8000), (16, 32, 64))
def registers(rng: Generator) -> list[Task]:
    """Asks for the value that was last written to a register."""
    count, values, tasks = pick(rng, 2, 4, 8), pick(rng, 4, 10), []
    for length in levels(rng, 8, 16, 36):
        names, written = (
            rng.integers(count, size=(N, length)),
            rng.integers(values, size=(N, length)),
        )
        asked = at(names, rng.integers(length, size=N))
        latest = length - 1 - (names == asked[:, None])[:, ::-1].argmax(1)
        inputs = np.column_stack([names * values + written + count, asked])
        tasks.append(Task(f"writes{length}", inputs, at(written, latest)))
    return tasks


@family(ANY + " mlp", (200, 4000), (16, 32, 64))
def commonest(rng: Generator) -> list[Task]:
    symbols, tasks = pick(rng, 4, 10, 26), []
    for length in levels(rng, 9, 21, 41):
        text = rng.integers(symbols, size=(N, length))
        counts = np.stack([(text == symbol).sum(1) for symbol in range(symbols)], 1)
        tasks.append(Task(f"length{length}", text, counts.argmax(1)))
    return tasks


@family(ANY + " mlp", (300, 8000), (16, 32, 64))
def longest_run(rng: Generator) -> list[Task]:
    length = pick(rng, 12, 24, 40)
    bits = (rng.random((N, length)) < rng.uniform(0.3, 0.9, (N, 1))).astype(int)
    run = longest = np.zeros(N, int)
    for bit in bits.T:
        run = (run + 1) * bit
        longest = np.maximum(longest, run)
    return [Task(f"length{length}", bits, longest)]


@family("transformer transformer mlp", (1000, 14_000))
def graph_distance(rng: Generator) -> list[Task]:
    """Asks how many edges lie between the first node and the last."""
    nodes = pick(rng, 5, 6, 8)
    upper = np.triu(rng.random((N, nodes, nodes)) < 2 / nodes, 1)
    reached, distance = np.eye(nodes, dtype=bool)[np.zeros(N, int)], np.zeros(N, int)
    for _ in range(4):
        distance += ~reached[:, -1]
        reached = reached | (reached[:, :, None] & (upper | upper.transpose(0, 2, 1))).any(1)
    first, second = np.triu_indices(nodes, 1)
    return [Task(f"nodes{nodes}", upper[:, first, second].astype(int), distance)]


@family(ANY + " mlp", (300, 8000))
def missing_symbol(rng: Generator) -> list[Task]:
    """Asks for the one symbol that isn't shown, or the one that is shown twice."""
    tasks = []
    for symbols in levels(rng, 8, 16, 32):
        order = shuffles(rng, symbols)
        twice = rng.permuted(np.column_stack([order[:, : symbols // 2], order[:, 0]]), axis=1)
        tasks.append(Task(f"of{symbols}", pick(rng, order[:, 1:], twice), order[:, 0]))
    return tasks


@family(ANY, (500, 10_000))
def card_shuffle(rng: Generator) -> list[Task]:
    """Asks where a card lies after some swaps of neighbours."""
    places, tasks = pick(rng, 3, 5, 8), []
    for count in levels(rng, 3, 6, 12, 20):
        swaps, place = rng.integers(places - 1, size=(N, count)), rng.integers(places, size=N)
        inputs = np.column_stack([place + places, swaps])
        for swap in swaps.T:
            place = place + (place == swap) - (place == swap + 1)
        tasks.append(Task(f"swaps{count}", inputs, place))
    return tasks


@family(ANY, (600, 10_000))
def substring(rng: Generator) -> list[Task]:
    """Asks where a short pattern first occurs in a text."""
    symbols, length, size = pick(rng, 4, 10, 26), pick(rng, 8, 14, 24), pick(rng, 1, 2, 3)
    text = rng.integers(symbols, size=(N, length))
    windows = np.lib.stride_tricks.sliding_window_view(text, size, 1)
    pattern = at(windows, rng.integers(windows.shape[1], size=N))
    first = (windows == pattern[:, None]).all(2).argmax(1)
    return [Task(f"pattern{size}", np.hstack([pattern + symbols, text]), first)]
