"""Builds the held-out set of ``geomcallbacks analyze`` from text or problems."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.task import IGNORE

from .diagnostics import CHANCE, SETS, diagnostic_problems
from .examples import Problem, is_json_lines, read_passages, read_problems
from .pretrained import Pretrained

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
    """Tokenizes examples for a model that takes at most ``context`` tokens, if that is known."""

    tokenizer: Any
    context: int | None

    def passages(
        self, texts: Sequence[str], length: int, size: int, seed: int
    ) -> list[TokenizedExample]:
        """Returns the first ``length`` tokens of a sample of the texts that have as many."""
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


@dataclass
class LanguageData:
    """Reads the data at once, so that a bad line is named before any model is fetched.

    ``sources`` are files and names of bundled sets. Text files and problems don't mix. The other
    fields are the command's options, which its help describes.
    """

    sources: Sequence[str]
    size: int
    tokens: int
    batch_size: int
    separator: str
    padding: Literal["left", "right"]
    seed: int

    def __post_init__(self) -> None:
        bundled = [name for name in self.sources if name in SETS]
        self._problems: list[Problem] = diagnostic_problems(bundled, self.seed)
        self.chance = {name: level for name, level in CHANCE.items() if name in bundled}
        texts = {}
        for path in dict.fromkeys(Path(name) for name in self.sources if name not in SETS):
            if not path.is_file():
                raise SetupError(f"There is no file {path}. The bundled sets: {', '.join(SETS)}.")
            if is_json_lines(path):
                self._problems += read_problems(path)
            else:
                texts[path] = read_passages(path)
        if texts and self._problems:
            raise SetupError("Text and problems are read at different tokens. Analyze them apart.")
        names = [path.stem for path in texts] if len(texts) > 1 else [DEFAULT_GROUP] * len(texts)
        if len(set(names)) < len(names):
            raise SetupError("Each text file is a group of its name, so give them different names.")
        self._passages = dict(zip(names, texts.values(), strict=True))

    @property
    def has_answers(self) -> bool:
        return bool(self._problems)

    def describe(self) -> str:
        if self.has_answers:
            return "Reading problems: states at the end of each prompt, and exact-match accuracy."
        return f"Reading text: a passage on each line, and its state at token {self.tokens}."

    def held_out(
        self, models: Sequence[Pretrained], tokenizer: str | None, trust_code: bool
    ) -> HeldOut:
        """Tokenizes the data once for all models, so their own tokenizers must agree."""
        configs = [model.load_config(trust_code) for model in _one_per_location(models)]
        context = min(filter(None, map(_context, configs)), default=None)
        owners = [Pretrained(tokenizer)] if tokenizer else _one_per_location(models)
        groups: dict[str, list[TokenizedExample]] | None = None
        for owner in owners:
            if (found := owner.load_tokenizer(trust_code)) is None:
                continue
            encoded = self._encode(Encoder(found, context))
            if groups is not None and encoded != groups:
                raise SetupError(
                    f"{owner} has another tokenizer than the models before it. Analyze it apart, "
                    "and compare the results with `geomcallbacks report`."
                )
            groups = encoded
        if groups is None:
            raise SetupError("No tokenizer was saved with the model. Name one with --tokenizer.")
        _require_known_tokens(groups, configs)
        return HeldOut(
            groups=groups,
            size=self.size,
            batch_size=self.batch_size,
            collate_fn=Collate(self.padding),
            pool="prompt" if self.has_answers else "last",
            seed=self.seed,
        )

    def _encode(self, encoder: Encoder) -> dict[str, list[TokenizedExample]]:
        return encoder.problems(self._problems, self.separator) | {
            name: encoder.passages(texts, self.tokens, self.size, self.seed)
            for name, texts in self._passages.items()
        }


def _one_per_location(models: Sequence[Pretrained]) -> list[Pretrained]:
    """Keeps one revision of each name, since they are taken to share their tokenizer."""
    return list({model.location: model for model in models}.values())


def _context(config: Any) -> int | None:
    return config and getattr(config.get_text_config(), "max_position_embeddings", None)


def _require_known_tokens(groups: dict[str, list[TokenizedExample]], configs: list[Any]) -> None:
    highest = max(max(example.tokens) for group in groups.values() for example in group)
    for config in filter(None, configs):
        if highest >= (known := getattr(config.get_text_config(), "vocab_size", highest + 1)):
            raise SetupError(
                f"The tokenizer gives token {highest}, but the model knows {known}. Name its own "
                "tokenizer with --tokenizer."
            )
