"""Protecting containers, which are put back, and streams, whose items training would miss."""

import array
import copy
import functools
import io
import operator
import queue
import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import ExitStack
from types import MemberDescriptorType
from typing import Any

from geomcallbacks.checks import is_a

CONTAINERS = (dict, list, deque, set, bytearray, array.array)
_MISSING: Any = object()
Refusal = Callable[[str], Exception]
"""Makes the error for taking from a stream, given the name of its class."""
_TAKING = ("get", "get_nowait", "read", "readline", "readlines", "readinto", "recv", "send")


def restore(container: Any, saved: dict[Any, Any] | list[Any]) -> None:
    """Puts a container back in place, so that whatever else refers to it still does."""
    if isinstance(saved, dict):
        _restore_mapping(container, saved)
    elif isinstance(container, array.array):
        container[:] = array.array(container.typecode, saved)
    elif not are_same(container, saved):
        base = _base_of(container)
        base.clear(container)
        (set.update if base is set else base.extend)(container, saved)


def put(container: Any, key: Any, value: Any) -> None:
    _base_of(container).__setitem__(container, key, value)


def _base_of(container: Any) -> Any:
    """Returns the built-in base. A subclass may refuse a change, or copy it to an attribute."""
    return next((b for b in (OrderedDict, *CONTAINERS) if isinstance(container, b)), Slots)


def are_same(now: Collection[Any], saved: Collection[Any]) -> bool:
    return len(now) == len(saved) and all(map(operator.is_, now, saved))


def _restore_mapping(mapping: Any, saved: dict[Any, Any]) -> None:
    """Restores key by key where that is enough, so that no other thread finds it empty."""
    if are_same(mapping.keys(), saved) and are_same(mapping.values(), saved.values()):
        return
    base = _base_of(mapping)
    for key in [key for key in mapping if key not in saved]:
        base.__delitem__(mapping, key)
    if list(mapping) != list(saved):
        for key in list(mapping):
            base.__delitem__(mapping, key)
    for key, value in saved.items():
        if base.get(mapping, key, _MISSING) is not value:
            base.__setitem__(mapping, key, value)


class ModuleStandIns(dict[str, Any]):
    """Holds a module's stand-ins. Another thread that lists them gets the real tensors."""

    def __init__(self, stand_ins: dict[str, Any], real: dict[str, Any]) -> None:
        super().__init__(stand_ins)
        self._real, self._thread = real, threading.get_ident()

    def items(self) -> Any:
        return super().items() if threading.get_ident() == self._thread else self._real.items()

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class Slots(MutableMapping[str, Any]):
    """Shows the attributes of an object with ``__slots__`` as a mapping."""

    def __init__(self, owner: object) -> None:
        kind: Any = type(owner)
        self._owner, self._slots = owner, _slots_of(kind)
        self.names = self._slots.keys()

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._owner)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._slots[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._slots if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)


@functools.lru_cache(4096)
def _slots_of(kind: Any) -> dict[str, Any]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return {n: m for found in members for n, m in found if isinstance(m, MemberDescriptorType)}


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
    return _GuardedStream(value, refusal)


def _fork(iterator: Any, undo: ExitStack, refusal: Refusal) -> Any:
    """Copies a built-in iterator. ``copy.copy`` would share the iterators that it draws on."""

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


class _GuardedStream:
    """Stands in for a stream. It works for other threads, such as the one that fills it."""

    def __init__(self, stream: Any, refusal: Refusal) -> None:
        self._stream, self._refusal, self._thread = stream, refusal, threading.get_ident()

    def __iter__(self) -> "_GuardedStream":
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
