"""Reading a dataset so that training finds it as it was: unopened, unread and unseeded."""

import copy
import io
import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError
from geomcallbacks.interrupts import signals_deferred

from .caches import caches_kept, places_of
from .randomness import devices_kept, private_randomness
from .snapshot import Snapshot

_LONGEST_SEARCHED = 50_000  # examples that are kept in a list, and may be modified as they are read
_CONSUMING = ("get", "get_nowait", "read", "readline", "readlines", "readinto", "recv", "send")


class StreamError(SetupError):
    """Reading the data would take examples away from the training loop."""


@contextmanager
def undisturbed(*sources: Any, seed: int) -> Iterator[None]:
    """A block in which to read datasets, with their samplers, transforms and collators."""
    snapshot = Snapshot(longest=_LONGEST_SEARCHED, guard=_guarded)
    with ExitStack() as stack:
        stack.enter_context(signals_deferred())
        stack.enter_context(snapshot.of(list(sources)))
        stack.enter_context(caches_kept(snapshot.kinds))
        for place in places_of(tuple(snapshot.kinds)):
            if (guarded := _guarded(found := place.get(), stack)) is not found:
                stack.callback(place.set, found)
                place.set(guarded)
        stack.enter_context(devices_kept())
        stack.enter_context(private_randomness(seed, snapshot.generators))
        yield


def _guarded(value: Any, undo: ExitStack) -> Any:
    """An open file is wound back afterwards. Any other stream gets a stand-in that refuses."""
    kind = type(value)
    if issubclass(kind, io.IOBase):
        try:
            if not value.readable():
                return value
            undo.callback(_rewind, value, value.tell())
        except ValueError:  # closed; or a pipe, if it is an UnsupportedOperation
            return value if value.closed else _Untouchable(value)
        except OSError:
            return _Untouchable(value)
        return value
    if kind.__name__ in ("count", "list_iterator", "range_iterator", "tuple_iterator"):
        return _copy_of(value)
    is_queue = issubclass(kind, queue.Queue | queue.SimpleQueue) or is_a(value, "Queue", "socket")
    return _Untouchable(value) if is_queue or hasattr(kind, "__next__") else value


def _copy_of(iterator: Any) -> Any:
    try:
        return copy.copy(iterator)
    except (TypeError, DeprecationWarning):  # itertools.count, in later Pythons
        return _Untouchable(iterator)


def _rewind(file: Any, position: int) -> None:
    if not file.closed:
        file.seek(position)


class _Untouchable:
    """Stands in for a stream. It works for other threads, such as the one that fills it."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def __iter__(self) -> "_Untouchable":
        return self

    def __next__(self) -> Any:
        self._refuse()
        return next(self._stream)

    def __getattr__(self, name: str) -> Any:
        if name in _CONSUMING:
            self._refuse()
        return getattr(self._stream, name)

    def __reduce__(self) -> Any:
        return self._stream.__reduce__()

    def _refuse(self) -> None:
        if threading.get_ident() == self._thread:
            raise StreamError(
                f"The data is read from an open {type(self._stream).__name__}, so the examples "
                "that we drew would be lost to training. Give the measures their own, from a "
                "stream that you open for them: HeldOut(list(itertools.islice(new_stream, 512)))."
            )
