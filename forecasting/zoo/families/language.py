"""Next-token and masked-token prediction, on real text and on generated languages."""

import functools
import inspect
import os
import re
from pathlib import Path

import numpy as np
from numpy.random import Generator

from ..tasks import EXAMPLES as N
from ..tasks import Array, Task, at, family, pick

MODELS = "transformer transformer transformer gru conv"
WIDTHS = (32, 64, 128, 192)
TEXT_VARIABLE = "ZOO_TEXT"
HELD_OUT = 128


@functools.cache
def prose() -> str:
    return Path(os.environ[TEXT_VARIABLE]).read_text(encoding="utf-8")


def windows(rng: Generator, tokens: Array, length: int, held_out: int = HELD_OUT) -> Array:
    """Draws windows of tokens. The first ``held_out`` are from a tenth that no other touches."""
    border = len(tokens) // 10
    end = pick(rng, 2 * border, 4 * border, len(tokens), len(tokens))
    starts = [rng.integers(border - length, size=held_out), rng.integers(border, end - length, N)]
    return tokens[np.concatenate(starts)[:, None] + np.arange(length)]


def _next_token(name: str, rows: Array) -> list[Task]:
    return [Task(name, rows[:, :-1], rows[:, 1:], HELD_OUT)]


def _characters(text: str) -> Array:
    return np.unique(np.frombuffer(text.encode("ascii", "ignore"), np.uint8), return_inverse=True)[
        1
    ]


def _sample(rng: Generator, probabilities: Array) -> Array:
    return (probabilities.cumsum(1)[:, :-1] < rng.random((len(probabilities), 1))).sum(1)


@family(MODELS, (500, 12_000), WIDTHS)
def characters_of_text(rng: Generator) -> list[Task]:
    return _next_token("text", windows(rng, _characters(prose()), pick(rng, 25, 49)))


@family(MODELS, (300, 5000), WIDTHS)
def words_of_text(rng: Generator) -> list[Task]:
    _, words, counts = np.unique(prose().lower().split(), return_inverse=True, return_counts=True)
    rank, kept = (-counts).argsort().argsort(), pick(rng, 200, 1000, 3000)
    return _next_token(f"words{kept}", windows(rng, rank[words][rank[words] < kept], 21))


@family(MODELS, (500, 12_000), WIDTHS)
def source_code(rng: Generator) -> list[Task]:
    """Asks for the next character of Python's standard library."""
    files = sorted(Path(inspect.__file__).parent.glob("*.py"))
    text = "".join(files[i].read_text(encoding="utf-8") for i in rng.permutation(len(files))[:80])
    return _next_token("python", windows(rng, _characters(re.sub(" {4}", "\t", text)), 41))


@family("transformer transformer gru mlp", (800, 12_000), WIDTHS)
def cloze(rng: Generator) -> list[Task]:
    """Asks for the character that was blanked out."""
    length = pick(rng, 9, 17)
    rows = windows(rng, _characters(prose().lower()) + 1, length, 512)
    blank = rng.integers(2, length - 2, len(rows)) if rng.random() < 0.5 else length // 2
    hidden = np.arange(length) == np.reshape(blank, (-1, 1))
    return [Task("blank", rows * ~hidden, (rows * hidden).sum(1), 512)]


@family(MODELS, (300, 8000), WIDTHS)
def trigram_language(rng: Generator) -> list[Task]:
    words = pick(rng, 12, 40, 90)
    following = rng.dirichlet(np.full(words, pick(rng, 0.3, 1, 4) / words), (words, words))
    text = list(rng.integers(words, size=(2, N // 2)))
    for _ in range(23):
        text.append(_sample(rng, following[text[-2], text[-1]]))
    return _next_token(f"words{words}", np.stack(text, 1))


@family(MODELS, (400, 10_000), WIDTHS)
def grammar(rng: Generator) -> list[Task]:
    """Draws text by rewriting each symbol as a pair, by one of a few rules, for several rounds."""
    symbols, rules, rounds = pick(rng, 8, 16, 32), pick(rng, 2, 3), pick(rng, 3, 4, 5)
    text = rng.integers(symbols, size=(N, 1))
    for _ in range(rounds):
        pairs = rng.integers(symbols, size=(symbols, rules, 2))
        text = pairs[text, rng.integers(rules, size=text.shape)].reshape(N, -1)
    return _next_token(f"rounds{rounds}", text)


@family(MODELS, (400, 10_000), WIDTHS)
def topics(rng: Generator) -> list[Task]:
    """Draws each document as a Markov chain of a hidden topic, which its beginning gives away."""
    count, words = pick(rng, 4, 16, 64), pick(rng, 16, 40)
    chains = rng.dirichlet(np.full(words, pick(rng, 0.5, 2) / words), (count, words))
    topic, text = rng.integers(count, size=N // 2), [rng.integers(words, size=N // 2)]
    for _ in range(32):
        text.append(_sample(rng, chains[topic, text[-1]]))
    return _next_token(f"topics{count}", np.stack(text, 1))


@family("transformer", (1500, 14_000), WIDTHS)
def two_hop_facts(rng: Generator) -> list[Task]:
    """Asks for two relations applied in turn. Each pair of them is seen for only some entities."""
    entities, relations = pick(rng, 30, 80), pick(rng, 8, 16)
    facts = rng.integers(entities, size=(entities, relations))
    questions = rng.permutation(np.indices((entities, relations, relations)).reshape(3, -1).T)
    questions = questions[: 512 + int(rng.uniform(0.3, 0.7) * len(questions))]
    entity, first, second = questions.T
    answers = at(facts[facts[entity, first]], second)
    return [Task(f"entities{entities}", questions + np.array([relations, 0, 0]), answers, 512)]
