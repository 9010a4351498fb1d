"""Pretrained models with a new head: a sentence encoder and an image classifier."""

import functools
from typing import Any

import numpy as np
from numpy.random import Generator

from ..models import TEXT_ENCODER
from ..tasks import Array, Task, family, pick, table
from .images import digits, patches, turned
from .language import prose, windows
from .vectors import mislabelled

STEPS = (60, 1200)


@functools.cache
def _tokenized() -> tuple[Array, Array, Array]:
    """Returns the text's tokens, whether each begins with a capital, and the article of each."""
    from transformers import AutoTokenizer

    text = prose()
    tokenizer: Any = AutoTokenizer.from_pretrained(TEXT_ENCODER)
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts = np.array(found["offset_mapping"])[:, 0]
    lines = text.splitlines(keepends=True)
    is_title = [line.startswith(" = ") and not line.startswith(" = =") for line in lines]
    articles = np.repeat(np.cumsum(is_title), list(map(len, lines)))
    capitals = np.array([text[start].isupper() for start in starts], int)
    return np.array(found["input_ids"]), capitals, articles[starts]


@family("text-encoder", STEPS)
def tuned_articles(rng: Generator) -> list[Task]:
    """Asks which article a few words come from."""
    tokens, _, articles = _tokenized()
    length = pick(rng, 4, 8, 20)
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    labels = articles[::length][: len(rows)] % pick(rng, 4, 15, 60)
    return [table(rng, f"tokens{length}", rows, labels, rng.uniform(0.02, 0.5))]


@family("text-encoder", STEPS)
def tuned_word_order(rng: Generator) -> list[Task]:
    """Asks where two neighbouring tokens were swapped."""
    length = pick(rng, 6, 10, 16)
    rows = windows(rng, _tokenized()[0], length, 256)
    each, place = np.arange(len(rows)), rng.integers(length - 1, size=len(rows))
    rows[each, place], rows[each, place + 1] = rows[each, place + 1], rows[each, place]
    return [Task(f"tokens{length}", rows, place, 256)]


@family("text-encoder", STEPS)
def tuned_capitals(rng: Generator) -> list[Task]:
    """Asks which tokens had a capital, which the uncased model isn't shown."""
    tokens, capitals, _ = _tokenized()
    places = windows(rng, np.arange(len(tokens)), 16, 256)[: 256 + pick(rng, 100, 1000, 20_000)]
    return [Task("capitals", tokens[places], capitals[places], 256)]


@family("image-encoder", STEPS)
def tuned_digits(rng: Generator) -> list[Task]:
    pictures, labels = digits()
    pictures = pictures + rng.normal(-0.6, rng.uniform(0, 1), pictures.shape)
    coloured = pictures[:, None].repeat(3, 1)
    return [table(rng, "digits", coloured, mislabelled(rng, labels), rng.uniform(0.05, 0.7))]


@family("image-encoder", STEPS)
def tuned_photos(rng: Generator) -> list[Task]:
    """Asks for a patch's strip of the scene, and how it was turned."""
    pictures, corners = patches(rng, 16, 8000)
    pictures, quarters = turned(rng, pictures)
    strips = pick(rng, 1, 4, 16)
    return [Task(f"strips{strips}", pictures, 4 * (strips * corners[:, 1]).astype(int) + quarters)]
