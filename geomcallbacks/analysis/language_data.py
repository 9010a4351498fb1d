"""The held-out set of ``geomcallbacks analyze``: a text file, JSON Lines or the bundled sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.model.data.held_out import HeldOut

from .diagnostics import CHANCE, SETS, diagnostic_problems
from .examples import Problem, is_json_lines, read_passages, read_problems
from .pretrained import Pretrained
from .tokenizing import Collate, Encoder, TokenizedExample


@dataclass(frozen=True)
class DataOptions:
    """The command's options on data. Its help describes them."""

    size: int
    tokens: int
    batch_size: int
    separator: str
    padding: Literal["left", "right"]
    seed: int


class LanguageData:
    """Read at once, so that a bad line is named before any model is fetched.

    Args:
        sources: Files, and names of bundled sets. Text files and problems don't mix.
    """

    def __init__(self, sources: Sequence[str], sampling: DataOptions) -> None:
        self._sampling = sampling
        bundled = [name for name in sources if name in SETS]
        self._problems: list[Problem] = diagnostic_problems(bundled, sampling.seed)
        self.chance = {name: level for name, level in CHANCE.items() if name in bundled}
        texts = {}
        for path in dict.fromkeys(Path(name) for name in sources if name not in SETS):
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
        return (
            f"Reading text: a passage on each line, and its state at token {self._sampling.tokens}."
        )

    def held_out(
        self, models: Sequence[Pretrained], tokenizer: str | None, trust_code: bool
    ) -> HeldOut:
        """Tokenized once for all models, so their own tokenizers must agree."""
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
        sampling = self._sampling
        return HeldOut(
            groups=groups,
            size=sampling.size,
            batch_size=sampling.batch_size,
            collate_fn=Collate(sampling.padding),
            pool="prompt" if self.has_answers else "last",
            seed=sampling.seed,
        )

    def _encode(self, encoder: Encoder) -> dict[str, list[TokenizedExample]]:
        sampling = self._sampling
        return encoder.problems(self._problems, sampling.separator) | {
            name: encoder.passages(texts, sampling.tokens, sampling.size, sampling.seed)
            for name, texts in self._passages.items()
        }


def _one_per_location(models: Sequence[Pretrained]) -> list[Pretrained]:
    """Revisions of one name are taken to share their tokenizer."""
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
