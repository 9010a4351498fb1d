"""A corpus with something to learn at each range: word pairs, idioms, and names that recur."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from geomcallbacks import SetupError

Tokens = NDArray[np.int32]

_FOLLOWERS = 4
_IDIOMS, _IDIOM_LENGTH = 64, 4
_NAMES, _NAME_LENGTHS = 2, (4, 9)


@dataclass(frozen=True)
class Language:
    """Generates documents of names, idioms, and words that depend on the one before.

    Idioms are the same throughout, and made of common words, so one word doesn't give them away.
    Names are random words drawn anew for each document, so only the context can predict them.

    Args:
        tokens: The length of the corpus.
        document: The least length of a document.
        names: The share of pieces that are names. At 0 there is nothing to copy.
        idioms: The share of pieces that are idioms.
    """

    tokens: int = 1_000_000
    document: int = 128
    names: float = 0.25
    idioms: float = 0.15

    def __post_init__(self) -> None:
        if min(self.names, self.idioms) < 0 or self.names + self.idioms > 1 or self.document < 1:
            raise SetupError(
                "names and idioms must be shares that add up to at most 1, and document must be "
                f"positive. They are {self.names}, {self.idioms} and {self.document}."
            )

    def generate(self, vocabulary: int, seed: int) -> Tokens:
        rng, words = random.Random(seed), range(vocabulary)
        zipf = list(itertools.accumulate(1 / (word + 1) for word in words))
        followers = [rng.choices(words, cum_weights=zipf, k=_FOLLOWERS) for _ in words]
        idioms = [rng.choices(words, cum_weights=zipf, k=_IDIOM_LENGTH) for _ in range(_IDIOMS)]
        corpus = [0]
        while len(corpus) < self.tokens:
            names = [rng.choices(words, k=rng.randint(*_NAME_LENGTHS)) for _ in range(_NAMES)]
            end = len(corpus) + self.document
            while len(corpus) < end:
                if (draw := rng.random()) < self.names:
                    corpus += rng.choice(names)
                elif draw < self.names + self.idioms:
                    corpus += rng.choice(idioms)
                else:
                    corpus.append(rng.choice(followers[corpus[-1]]))
        return np.array(corpus[: self.tokens], np.int32)
