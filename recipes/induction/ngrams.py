"""What counting alone can tell about a corpus."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from geomcallbacks import SetupError

from .generated import Tokens

try:
    import pydivsufsort
except ImportError:  # raised here, LightningCLI would bury it in a complaint about the config
    pydivsufsort = None


class NGrams:
    """Counts a corpus's n-grams, for any n, from its suffix array."""

    def __init__(self, corpus: Tokens, vocabulary: int) -> None:
        if pydivsufsort is None:
            raise SetupError(
                "The induction recipe counts n-grams in a suffix array: pip install pydivsufsort."
            )
        self._corpus, self._suffixes = corpus, pydivsufsort.divsufsort(corpus)
        pairs = (np.ones(len(corpus) - 1), (corpus[:-1], corpus[1:]))
        self._bigrams = csr_array(pairs, shape=(vocabulary, vocabulary))
        self._unigrams = np.bincount(corpus, minlength=vocabulary)

    def count(self, pattern: Tokens) -> int:
        return int(pydivsufsort.sa_search(self._corpus, self._suffixes, pattern)[0])

    def bigram_distribution(self, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        """Returns the next token's distribution, as ``(*tokens.shape, vocabulary)``.

        After an unseen token it is that of all tokens.
        """
        counts = self._bigrams[tokens.ravel()].toarray()
        counts[~counts.any(1)] = self._unigrams
        return (counts / counts.sum(1, keepdims=True)).reshape(*tokens.shape, -1)

    def commonest(self, n: int, limit: int) -> Tokens:
        """Returns up to ``limit`` rows of the commonest n-grams that occur more than once."""
        shared = pydivsufsort.kasai(self._corpus, self._suffixes)
        ranks, _ = pydivsufsort.most_frequent_substrings(shared, n, limit, minimum_count=2)
        return self._corpus[self._suffixes[ranks][:, None] + np.arange(n)]

    def infinigram(self, sequence: Tokens) -> NDArray[np.float64]:
        """Returns the unbounded n-gram model's probability of each token after the first.

        That is the share of the occurrences of the context's longest known suffix that it follows.
        """
        probabilities, start = [], 0
        for end in range(1, len(sequence)):
            # A suffix that was unknown stays so as it grows, so the start only moves on.
            while not (seen := self._count_followed(sequence[start:end])):
                start += 1
            probabilities.append(self.count(sequence[start : end + 1]) / seen)
        return np.array(probabilities)

    def _count_followed(self, context: Tokens) -> int:
        if not len(context):
            return len(self._corpus)
        ends_corpus = np.array_equal(self._corpus[-len(context) :], context)
        return self.count(context) - ends_corpus
