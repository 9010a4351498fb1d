"""Iterators, files and queues, whose items training would miss if we took them."""

import copy
import io
import queue
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from geomcallbacks.checks import is_a

Refusal = Callable[[str], Exception]
"""Makes the error for taking from a stream, given the name of its class."""

_TAKING = ("get", "get_nowait", "read", "readline", "readlines", "readinto", "recv", "send")


def guarded(value: Any, undo: ExitStack, refusal: Refusal, is_shared: bool = False) -> Any:
    """Winds a file back afterwards, and copies an iterator. Other streams refuse to give.

    Args:
        is_shared: Whether another thread may be reading it, which rules out both.
    """
    kind = type(value)
    if issubclass(kind, io.IOBase):
        try:
            if not value.readable():
                return value
            if not is_shared:
                undo.callback(_rewind, value, value.tell())
                return value
        except (ValueError, OSError):  # closed, or a pipe
            if value.closed:
                return value
    elif hasattr(kind, "__next__"):
        if not is_shared and (fork := _fork(value, undo, refusal)) is not None:
            return fork
    elif not (issubclass(kind, queue.Queue | queue.SimpleQueue) or is_a(value, "Queue", "socket")):
        return value
    return _Untouchable(value, refusal)


def _fork(iterator: Any, undo: ExitStack, refusal: Refusal) -> Any:
    """A copy of a built-in iterator. ``copy.copy`` would share the iterators that it draws on."""

    def own(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(own, part))
        if isinstance(part, Iterator):
            return guarded(part, undo, refusal)
        return copy.copy(part) if type(part) is list else part

    if type(iterator).__module__ not in ("builtins", "collections", "_collections", "itertools"):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            make, arguments, *states = iterator.__reduce__()
        fork = make(*own(arguments))
        for state in states:
            fork.__setstate__(own(state))
    except (TypeError, RuntimeError):  # a generator; or its container has changed
        return None
    return fork


def _rewind(file: Any, position: int) -> None:
    if not file.closed:
        file.seek(position)


class _Untouchable:
    """Stands in for a stream. It works for other threads, such as the one that fills it."""

    def __init__(self, stream: Any, refusal: Refusal) -> None:
        self._stream, self._refusal, self._thread = stream, refusal, threading.get_ident()

    def __iter__(self) -> "_Untouchable":
        return self

    def __next__(self) -> Any:
        self._refuse()
        return next(self._stream)

    def __getattr__(self, name: str) -> Any:
        if name in _TAKING:
            self._refuse()
        if name in ("put", "put_nowait") and threading.get_ident() == self._thread:
            return lambda *_, **__: None
        return getattr(self._stream, name)

    def __reduce__(self) -> Any:
        return self._stream.__reduce__()

    def _refuse(self) -> None:
        if threading.get_ident() == self._thread:
            raise self._refusal(type(self._stream).__name__)
