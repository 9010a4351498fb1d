"""Episodes as tensors, in the paper's tokens or with one position for each item."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .chemistry import CLASSES, FEATURES, POTIONS, STONE_SHAPE, Ints
from .episodes import HOPS, Episodes, Transitions

EncodingName = Literal["compact", "paper"]
Batch = dict[str, Tensor]

_STONE_WORDS = [word for feature in FEATURES for word in feature]
_FIRST_WORDS = np.cumsum([0, *STONE_SHAPE[:-1]])
_SPELLED: Ints = np.stack(np.unravel_index(np.arange(CLASSES), STONE_SHAPE), 1) + _FIRST_WORDS
"""``[stone]``: its four tokens."""

PAPER_VOCABULARY = [*_STONE_WORDS, *POTIONS, "<io>", "<sep>"]
COMPACT_VOCABULARY = [
    *_STONE_WORDS,
    *(f"{potion}@{hop}" for hop in range(max(HOPS)) for potion in POTIONS),
    *(f">{word}" for word in _STONE_WORDS),
    "?",
]
"""The tokens of an item are summed, so each role has tokens of its own."""


def encode(episodes: Episodes, encoding: EncodingName) -> Batch:
    """Encodes episodes. The model reads ``support`` and ``queries``, and the rest scores it."""
    support, queries = _ENCODERS[encoding](episodes.support, episodes.queries)
    arrays = {
        "support": support,
        "queries": queries,
        "labels": episodes.queries.after,
        "stones": episodes.stones,
        "starts": episodes.starts,
        "plausible": episodes.plausible,
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _paper(support: Transitions, queries: Transitions) -> tuple[Ints, Ints]:
    """Spells each item as ``stone potion… <io> stone <sep>``, and a query as ``stone potion…``."""
    first_potion = PAPER_VOCABULARY.index(POTIONS[0])
    io, sep = (_marker(support, PAPER_VOCABULARY.index(word)) for word in ("<io>", "<sep>"))
    item = [_SPELLED[support.before], first_potion + support.potions]
    item += [io, _SPELLED[support.after], sep]
    query = [_SPELLED[queries.before], first_potion + queries.potions]
    return np.concatenate(item, -1), np.concatenate(query, -1)


def _compact(support: Transitions, queries: Transitions) -> tuple[Ints, Ints]:
    outcome = _SPELLED[support.after] + COMPACT_VOCABULARY.index(f">{_STONE_WORDS[0]}")
    item = [_SPELLED[support.before], _by_hop(support.potions), outcome]
    unknown = _marker(queries, COMPACT_VOCABULARY.index("?"))
    query = [_SPELLED[queries.before], _by_hop(queries.potions), unknown]
    return np.concatenate(item, -1), np.concatenate(query, -1)


def _by_hop(potions: Ints) -> Ints:
    return len(_STONE_WORDS) + len(POTIONS) * np.arange(potions.shape[-1]) + potions


def _marker(transitions: Transitions, token: int) -> Ints:
    return np.full((*transitions.before.shape, 1), token)


_ENCODERS: dict[EncodingName, Callable[[Transitions, Transitions], tuple[Ints, Ints]]] = {
    "compact": _compact,
    "paper": _paper,
}
