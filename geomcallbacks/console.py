"""Talking to the user without disturbing the progress bar, or the run."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

from tqdm.auto import tqdm

from .credentials import redacted
from .errors import MeasurementWarning, describe_error, is_meant_to_end_the_run

_SECONDS_BEFORE_PROGRESS, _SECONDS_BETWEEN_LOG_LINES = 3, 10
_HARMLESS = "\u00a0\u3000\u200c\u200d"  # wide spaces, and the joiners of Persian and of emoji


def spelled_out(text: str) -> str:
    """Escapes control characters and lone surrogates, since no format can hold them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in _HARMLESS else ascii(c)[1:-1] for c in text)


def printable(text: str) -> str:
    """Lines for the terminal. Names are the user's text, and escapes in them must not steer it."""
    visible = "\n".join(map(spelled_out, redacted(text).split("\n")))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


class Console:
    """Prints and warns. On all ranks but the first, it is silent."""

    def __init__(self, speaks: bool = True) -> None:
        self._speaks = speaks
        self._topics: set[Hashable] = set()

    def say(self, text: str, once: bool = False) -> None:
        if self._speaks and (not once or self._is_new(text)):
            with suppress(OSError, ValueError):  # a closed pipe is no reason to stop training
                tqdm.write(printable(text), file=sys.stdout)

    def warn_once(self, topic: Hashable, text: str) -> None:
        if self._speaks and self._is_new(topic):
            warnings.warn(printable(text), MeasurementWarning, stacklevel=2)

    def _is_new(self, topic: Hashable) -> bool:
        is_new = topic not in self._topics
        self._topics.add(topic)
        return is_new

    @contextmanager
    def guarded(
        self, action: str, strict: bool = False, advice: str = "Training goes on."
    ) -> Iterator[None]:
        """Turns an error in this block into a warning, once for each ``action``."""
        try:
            yield
        except Exception as error:
            if strict or is_meant_to_end_the_run(error):
                raise
            self.warn_once(action, f"{action} failed ({describe_error(error)}). {advice}")


@contextmanager
def progress(
    title: str, unit: str, total: int | None = None, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Counts work, in a bar that appears only if the work takes long."""
    live = getattr(sys.stderr, "isatty", bool)()  # otherwise it is a log, which should stay short
    bar = tqdm(
        desc=printable(title),
        total=total,
        unit=unit,
        delay=_SECONDS_BEFORE_PROGRESS,
        mininterval=0.1 if live else _SECONDS_BETWEEN_LOG_LINES,
        leave=False,
        **({} if shown else {"disable": True}),  # or TQDM_DISABLE would be overruled
    )

    def tick(count: int) -> None:
        with suppress(OSError, ValueError):  # a closed pipe is no reason to lose the result
            bar.update(count)

    try:
        yield tick
    finally:
        with suppress(OSError, ValueError):
            bar.close()
