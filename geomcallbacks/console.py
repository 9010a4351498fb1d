"""Talking to the user without disturbing the progress bar, or the run."""

import sys
import warnings
from collections.abc import Hashable
from contextlib import suppress

from tqdm.auto import tqdm


class MeasurementWarning(UserWarning):
    """Something went wrong with measuring, and training goes on."""


def printable(text: str) -> str:
    """Names are the user's text: escapes in them must not steer the terminal."""
    visible = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


class Console:
    """Silent on all ranks but the first."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self._warned: set[Hashable] = set()

    def say(self, text: str) -> None:
        if self.speaks:
            with suppress(OSError, ValueError):  # a closed pipe is no reason to stop training
                tqdm.write(printable(text), file=sys.stdout)

    def warn_once(self, topic: Hashable, text: str) -> None:
        if self.speaks and topic not in self._warned:
            self._warned.add(topic)
            with suppress(MeasurementWarning):  # raised under -W error
                warnings.warn(printable(text), MeasurementWarning, stacklevel=2)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500]
