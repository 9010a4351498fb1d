"""The model, its data and what is measured."""

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor

from geomcallbacks import (
    AttentionPatterns,
    Every,
    HeldOut,
    Measure,
    PhaseDetector,
    RankMe,
    SetupError,
    TaskAccuracy,
)
from geomcallbacks.functional import repeated_tokens

from ..recipe import Optimization, Recipe
from ..stages import Chains
from ..transformer import Size, language_model
from .behavior import Behavior
from .generated import Language, Tokens
from .ngrams import NGrams
from .text import read_text, tokenize

_TRAINING_SHARE = 0.9
_SHORTEST_CONTEXT = 8
_TOKENS_PER_PASS = 4096
_IGNORE = -100


class Induction(Recipe):
    """Trains a small language model on a corpus, of which the last tenth is held out.

    The defaults are the paper's, but for the corpus.

    Args:
        text: A text file to train on. Without one, a corpus is generated from ``language``.
        encoding: That file's encoding.
        language: The generated corpus.
        vocabulary: The number of tokens. For a text file it includes the 256 bytes.
        context: Tokens in a sequence.
        size: The transformer.
        optimization: The optimizer and its schedule.
        batch_size: Sequences in a training batch.
        held_out: Sequences to measure on.
        every: When to measure.
        llc: The LLC's sampler. ``null`` leaves the LLC out.
        llc_every: When to estimate the LLC.
        seed: Fixes the data. ``--seed_everything`` fixes the initial weights.
    """

    works_ahead = True

    def __init__(
        self,
        text: str | None = None,
        encoding: str = "utf-8-sig",
        language: Language = Language(),
        vocabulary: int = 5000,
        context: int = 1024,
        size: Size = Size(layers=2, width=256, heads=8, mlp_ratio=0),
        optimization: Optimization = Optimization(lr=1e-3, warmup=0, decay="none"),
        batch_size: int = 100,
        held_out: int = 128,
        every: Every | None = None,
        llc: Chains | None = Chains(),
        llc_every: Every | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(optimization, seed)
        if context < _SHORTEST_CONTEXT:
            raise SetupError(f"context must be at least {_SHORTEST_CONTEXT}, not {context}.")
        if text is None:
            corpus = language.generate(vocabulary, seed)
        else:
            corpus = tokenize(read_text(text, encoding), vocabulary, _TRAINING_SHARE)
        self.corpus, unseen = np.split(corpus, [round(_TRAINING_SHARE * len(corpus))])
        if len(unseen) <= context:
            raise SetupError(
                f"{text or 'The corpus'} has {len(corpus)} tokens, and a context of {context} "
                f"needs about {10 * (context + 1)}. Give more text, or lower --model.context."
            )
        self.net = language_model(size, vocabulary, context, tied=False)
        self.context, self.batch_size = context, batch_size
        self.every, self.llc, self.llc_every = every, llc, llc_every
        self.ngrams = NGrams(self.corpus, vocabulary)

        count = min(held_out, (len(unseen) - 1) // context)  # so that none overlap
        starts = np.linspace(0, len(unseen) - context - 1, count).astype(int)
        windows = self._windows(unseen, starts)
        infinigram = torch.from_numpy(np.stack([*map(self.ngrams.infinigram, windows)])).float()
        self.groups = {
            "text": (*_shifted(torch.from_numpy(windows)), infinigram),
            "repeated": _copying_task(vocabulary, context, held_out, seed),
        }

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens)

    def make_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        return self._sample(self.batch_size, rng)

    def measures(self) -> list[Callback]:
        both, text = self._held_out("text", "repeated"), self._held_out("text")
        callbacks: list[Callback] = [
            RankMe(both, every=self.every, spectrum="covariance"),
            TaskAccuracy(both, every=self.every),
            AttentionPatterns(both, every=self.every),
            Measure(
                text, function=Behavior(self.ngrams), metrics=Behavior.metrics, every=self.every
            ),
            PhaseDetector(behavior={"repeated": "heldout_accuracy"}),
        ]
        if self.llc is not None:
            sampled = self._sample(self.llc.examples, np.random.default_rng([self.seed, 2**31]))
            callbacks.append(self.llc.callback("text", sampled, self.llc_every))
        return callbacks

    def _held_out(self, *groups: str) -> HeldOut:
        return HeldOut(
            groups={name: self.groups[name] for name in groups},
            size=len(self.groups["repeated"][0]),
            batch_size=max(1, _TOKENS_PER_PASS // self.context),
            model="net",
            pool="last",
        )

    def _sample(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        starts = rng.integers(len(self.corpus) - self.context, size=count)
        return _shifted(torch.from_numpy(self._windows(self.corpus, starts)))

    def _windows(self, tokens: Tokens, starts: np.ndarray) -> Tokens:
        return tokens[starts[:, None] + np.arange(self.context + 1)]


def _shifted(windows: Tensor) -> tuple[Tensor, Tensor]:
    return windows[:, :-1].long(), windows[:, 1:].long()


def _copying_task(vocabulary: int, context: int, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Returns random tokens twice over. Only what the first half gives away is scored."""
    inputs, targets = _shifted(repeated_tokens(vocabulary, context + 1, count, seed))
    scored = torch.arange(context) > context // 2
    return inputs.clone(), targets.where(scored, _IGNORE)
