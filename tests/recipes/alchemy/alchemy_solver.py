"""Alchemy written again in plain Python, for a solver that sees only an episode's words."""

import itertools
from functools import cache

LOOKS = (("blue", "purple", "crimson"), ("small", "medium", "large"), ("pointy", "blunt", "round"))
REWARDS = {-3: "-3", -1: "-1", 1: "+1", 3: "+15"}
PAIRS = (("RED", "GREEN"), ("YELLOW", "ORANGE"), ("CYAN", "PINK"))
CORNERS = list(itertools.product((-1, 1), repeat=3))


def stone(corner, signs, rotated):
    look = [c * s for c, s in zip(corner, signs, strict=True)]
    if rotated:
        i, j = rotated
        look[i], look[j] = (look[i] + look[j]) // 2, (look[j] - look[i]) // 2
    return (*(words[v + 1] for words, v in zip(LOOKS, look, strict=True)), REWARDS[sum(corner)])


@cache
def chemistries():
    """Each one as a mapping from a stone and a potion that moves it, to the result."""
    found = []
    for signs, rotated in itertools.product(CORNERS, [None, (0, 1), (0, 2), (1, 2)]):
        stones = {corner: stone(corner, signs, rotated) for corner in CORNERS}
        for pairs, directions in itertools.product(itertools.permutations(PAIRS), CORNERS):
            moves = {}
            for corner, axis in itertools.product(CORNERS, range(3)):
                moved = tuple(-c if i == axis else c for i, c in enumerate(corner))
                moves[stones[corner], pairs[axis][corner[axis] == directions[axis]]] = stones[moved]
            found.append(moves)
    return found


def visits(moves, start, potions):
    path = [start]
    for potion in potions:
        path.append(moves.get((path[-1], potion)))
    return path


def consistent(support):
    """The chemistries under which every ``(stone, potions, stone)`` of the support is true."""
    return [m for m in chemistries() if all(visits(m, a, p)[-1] == b for a, p, b in support)]


def read_paper(words):
    *items, query = (part.split() for part in " ".join(words).split("<sep>"))
    assert all(item[-5] == "<io>" for item in items)
    support = [(tuple(item[:4]), tuple(item[4:-5]), tuple(item[-4:])) for item in items]
    return support, (tuple(query[:4]), tuple(query[4:]))


def read_compact(words):
    """The model gets the sum of these, so their order must not be needed."""
    features = [*LOOKS, REWARDS.values()]
    before, after = (
        tuple(word for feature in features for word in feature if mark + word in words)
        for mark in ("", ">")
    )
    hops = sorted(word.split("@")[::-1] for word in set(words) if "@" in word)
    return before, tuple(potion for _, potion in hops), after
