"""The world: stones on the corners of a latent cube, and potions that move along its edges.

Corner c has coordinate +1 on axis i if bit i of c is set, and -1 otherwise. Chemistry n pairs the
stone set ``n // 48`` with the potion map ``n % 48``.
"""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

FEATURES = (
    ("blue", "purple", "crimson"),
    ("small", "medium", "large"),
    ("pointy", "blunt", "round"),
    ("-3", "-1", "+1", "+15"),
)
POTIONS = ("RED", "GREEN", "YELLOW", "ORANGE", "CYAN", "PINK")
"""Potions 2k and 2k + 1 undo each other."""

STONE_SHAPE = tuple(map(len, FEATURES))
CLASSES = int(np.prod(STONE_SHAPE))

_BITS: Ints = np.arange(8)[:, None] >> np.arange(3) & 1
REWARD_LEVELS: Ints = _BITS.sum(1)
DISTANCES: Ints = (_BITS[:, None] != _BITS).sum(-1)
"""Edges between two corners."""


def _stone_set(signs: tuple[int, ...], rotated: tuple[int, int] | None) -> Ints:
    looks = (2 * _BITS - 1) * signs
    if rotated:
        a, b = looks[:, rotated].T
        looks[:, rotated] = np.stack([a + b, b - a], 1) // 2
    return np.ravel_multi_index((*(looks + 1).T, REWARD_LEVELS), STONE_SHAPE)


STONE_SETS: Ints = np.array(
    [
        _stone_set(signs, rotated)
        for signs in itertools.product((1, -1), repeat=3)
        for rotated in (None, (0, 1), (0, 2), (1, 2))
    ]
)
"""``[stone set, corner]``: the class of the stone on that corner."""

POTION_MAPS: Ints = np.array(
    [
        [[2 * pair + flip, 2 * pair + 1 - flip] for pair, flip in zip(pairs, flips, strict=True)]
        for pairs in itertools.permutations(range(3))
        for flips in itertools.product((0, 1), repeat=3)
    ]
)
"""``[potion map, axis, side]``: the potion that moves a stone to that side of that axis."""

CHEMISTRIES = len(STONE_SETS) * len(POTION_MAPS)


def split_chemistries(seed: int, held_out_share: float = 0.1) -> tuple[Ints, Ints]:
    """Returns the chemistries to train on, and the held-out ones."""
    order = np.random.default_rng(seed).permutation(CHEMISTRIES)
    count = round(held_out_share * CHEMISTRIES)
    return order[count:], order[:count]


@dataclass(frozen=True)
class Walks:
    """Holds paths along the cube's edges, one a row. ``axes`` and ``sides`` have a column a hop."""

    starts: Ints
    axes: Ints
    sides: Ints
    ends: Ints

    def __len__(self) -> int:
        return len(self.starts)


@cache
def walks(hops: int) -> Walks:
    """Returns every path of this length that visits no corner twice."""
    paths = [[corner] for corner in range(8)]
    for _ in range(hops):
        paths = [[*p, to] for p in paths for axis in range(3) if (to := p[-1] ^ 1 << axis) not in p]
    corners = np.array(paths)
    axes = np.diff(_BITS[corners], axis=1).astype(bool).argmax(-1)
    return Walks(corners[:, 0], axes, _BITS[corners[:, 1:], axes], corners[:, -1])


def on_side(axes: Ints, sides: Ints) -> NDArray[np.bool_]:
    """Marks, for each axis and side, which of the eight corners make up that face."""
    return _BITS.T[axes] == sides[..., None]
