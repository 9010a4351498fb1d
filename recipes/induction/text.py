"""The user's text file as tokens."""

from pathlib import Path

import numpy as np

from geomcallbacks import SetupError

from .generated import Tokens

_BYTES = 256


def read_text(path: str, encoding: str) -> str:
    remedy = "Name its encoding with --model.encoding, such as utf-16 or cp1252."
    try:
        text = Path(path).read_text(encoding)
    except LookupError:
        raise SetupError(f"There is no text encoding {encoding!r}. {remedy}") from None
    except UnicodeError as error:
        raise SetupError(f"{path} is not {encoding} text ({error}). {remedy}") from None
    if "\0" in text:
        raise SetupError(f"{path} has NUL characters, so it is not {encoding} text. {remedy}")
    return text


def tokenize(text: str, vocabulary: int, training_share: float) -> Tokens:
    """Returns byte-pair tokens, with merges that are learned from the training part alone."""
    if vocabulary < _BYTES:
        raise SetupError(
            f"Text needs a token for each byte. Set --model.vocabulary to at least {_BYTES}."
        )
    try:
        from tokenizers import ByteLevelBPETokenizer
    except ImportError:
        raise SetupError(
            "Training on a text file needs a tokenizer: pip install 'geomcallbacks[hf]'."
        ) from None
    tokenizer = ByteLevelBPETokenizer(unicode_normalizer="nfc")
    training = text[: round(training_share * len(text))].splitlines(keepends=True)
    tokenizer.train_from_iterator(training, vocabulary, show_progress=False)
    # Line by line, since an encoding takes a hundred times the memory of its text.
    lines = (tokenizer.encode(line).ids for line in text.splitlines(keepends=True))
    return np.fromiter((token for line in lines for token in line), np.int32)
