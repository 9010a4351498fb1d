"""From passages and problems to held-out sets for a causal language model."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from geomcallbacks.errors import SetupError
from geomcallbacks.model.task import IGNORE

from .examples import Problem

_FEWEST_PASSAGES = 16


@dataclass(frozen=True)
class TokenizedExample:
    tokens: tuple[int, ...]
    unscored: int
    """How many of them are the prompt."""


@dataclass(frozen=True)
class Collate:
    """Pads with token 0. The mask hides it, so the tokenizer needs no padding token."""

    side: Literal["left", "right"]

    def __call__(self, examples: Sequence[TokenizedExample]) -> dict[str, Tensor]:
        tokens = [torch.tensor(example.tokens) for example in examples]
        labels = [
            row.masked_fill(torch.arange(len(row)) < example.unscored, IGNORE)
            for row, example in zip(tokens, examples, strict=True)
        ]
        return {
            "input_ids": self._padded(tokens, 0),
            "attention_mask": self._padded([torch.ones_like(row) for row in tokens], 0),
            "labels": self._padded(labels, IGNORE),
        }

    def _padded(self, rows: list[Tensor], filler: int) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=filler, padding_side=self.side)


@dataclass(frozen=True)
class Encoder:
    """A tokenizer, and the most tokens that its model takes, if that is known."""

    tokenizer: Any
    context: int | None

    def passages(
        self, texts: Sequence[str], length: int, size: int, seed: int
    ) -> list[TokenizedExample]:
        """The first ``length`` tokens of a sample of the texts that have as many."""
        if self.context and length > self.context:
            raise SetupError(f"The model takes {self.context} tokens. Pass a smaller --tokens.")
        kept, short = [], []
        for index in np.random.default_rng(seed).permutation(len(texts)).tolist():
            tokens = self._start + self._encode(texts[index])
            if len(tokens) < length:
                short.append(len(tokens))
                continue
            kept.append(TokenizedExample(tokens[:length], 0))
            if len(kept) == size:
                return kept
        if len(kept) < _FEWEST_PASSAGES:
            typical = f" (the others have about {statistics.median_low(short)})" if short else ""
            raise SetupError(
                f"Only {len(kept)} of {len(texts)} lines have {length} tokens{typical}, and it "
                f"takes {_FEWEST_PASSAGES}. Put a passage on each line, or pass a smaller --tokens."
            )
        return kept

    def problems(
        self, problems: Iterable[Problem], separator: str
    ) -> dict[str, list[TokenizedExample]]:
        groups = defaultdict(list)
        for problem in problems:
            groups[problem.group].append(self._problem(problem, separator))
        return dict(groups)

    def _problem(self, problem: Problem, separator: str) -> TokenizedExample:
        # Most tokenizers join a space to the word after it, so it belongs to the answer.
        prompt = problem.prompt.rstrip(" ")
        spaced = problem.prompt[-1].isspace() or problem.answer[0].isspace()
        rest = problem.prompt[len(prompt) :] + ("" if spaced else separator) + problem.answer
        asked, whole = self._encode(prompt), self._encode(prompt + rest)
        answer = whole[len(asked) :] if whole[: len(asked)] == asked else self._encode(rest)
        if not (asked and answer):
            raise SetupError(f"{problem.where} has a prompt or an answer that gives no token.")
        tokens = self._start + asked + answer
        if self.context and len(tokens) > self.context:
            raise SetupError(
                f"{problem.where} has {len(tokens)} tokens, and the model takes {self.context}. "
                "Shorten it."
            )
        return TokenizedExample(tokens, len(tokens) - len(answer))

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @cached_property
    def _start(self) -> tuple[int, ...]:
        """The start token, if the tokenizer adds one. An end token would follow the answer."""
        first = tuple(self.tokenizer.encode("a")[:1])
        added = first == (self.tokenizer.bos_token_id,) and first != self._encode("a")[:1]
        return first if added else ()
