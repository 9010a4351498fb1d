"""What other threads work on during a pass, such as an actor that fills a replay buffer.

Putting that back would undo their work. So the pass gets copies, and they keep the real thing.
"""

import functools
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from geomcallbacks.checks import is_a

from .containers import CONTAINERS, Slots
from .introspection import (
    attributes_of,
    globals_named,
    is_infrastructure,
    is_native,
    named_by,
    names_in,
)

_HOPS = 3  # from a thread's variables, as in self.trainer.strategy.model
_LONGEST = 100  # a longer container holds data, and no way to a model
_JOINING = ("join", "_wait_for_tstate_lock")  # as for the thread that trains

_lock = threading.RLock()
_real: dict[int, tuple[dict[str, Any], Collection[int]]] = {}
"""By an object's id, its real attributes, and the threads that see those."""
_diversions: Counter[type] = Counter()
_originals: dict[type, dict[str, Any]] = {}


class OtherThreads:
    """Finds what the other threads hold, from the variables of the code that they are running.

    Attributes:
        held: The objects, by id.
        names: The globals and attributes that their code names, if it is no library's.
    """

    def __init__(self) -> None:
        self.held: dict[int, Any] = {}
        self.names: set[str] = set()
        self._threads: set[int] = set()
        for thread, frame in sys._current_frames().items():
            is_idle = frame.f_globals is vars(threading) and frame.f_code.co_name in _JOINING
            found = {} if is_idle or thread == threading.get_ident() else self._held_by(frame)
            kinds = set(map(type, found.values()))
            # An idle worker of a pool holds neither, and may be about to run a part of our pass.
            if any(issubclass(k, nn.Module) or not is_infrastructure(k.__module__) for k in kinds):
                self._threads.add(thread)
            self.held |= found

    @contextmanager
    def redirected(self, owner: Any) -> Iterator[None]:
        """Lets the other threads read and set an object's real attributes during the block."""
        if id(owner) in _real:  # in an outer block
            yield
            return
        attributes = vars(owner)
        with _diverted(nn.Module if isinstance(owner, nn.Module) else type(owner)):
            with _lock:
                _real[id(owner)] = (real := dict(attributes)), self._threads
            try:
                yield
            finally:
                with _lock:
                    attributes.update(real)
                    for name in attributes.keys() - real.keys():
                        del attributes[name]
                    del _real[id(owner)]

    def _held_by(self, top: Any) -> dict[int, Any]:
        found: dict[int, Any] = {}
        values: list[Any] = []
        for frame, _ in traceback.walk_stack(top):
            values += list(frame.f_locals.values())
            if not is_infrastructure(frame.f_globals.get("__name__")):
                self.names |= names_in(frame.f_code)
                values += [each.get() for each in globals_named(frame.f_code, frame.f_globals)]
        for hop in range(_HOPS + 1):
            new = {id(value): value for value in values if id(value) not in found}
            found |= new
            values = [part for value in new.values() if hop < _HOPS for part in self._parts(value)]
        return found

    def _parts(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        if kind is FunctionType and not is_infrastructure(value.__module__):
            self.names |= names_in(value.__code__)
            return [variable.get() for variable in named_by(value)]
        if kind is MethodType:
            return [value.__self__, value.__func__]
        if kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind in (list, dict) or issubclass(kind, tuple):
            return list(value.values() if kind is dict else value) if len(value) < _LONGEST else []
        leads_on = not is_infrastructure(kind.__module__) or is_a(
            value, "Thread", "Trainer", "Strategy"
        )
        has_attributes = leads_on and kind.__dictoffset__ and not issubclass(kind, type)
        return list(object.__getattribute__(value, "__dict__").values()) if has_attributes else []


def can_redirect(value: Any) -> bool:
    """Returns whether all its state is in attributes, and its class can be told to divert them."""
    kind: Any = type(value)
    is_plain = not (issubclass(kind, CONTAINERS) or is_native(kind) or Slots(value).names)
    return issubclass(kind, nn.Module) or (is_plain and attributes_of(value) is not None)


@contextmanager
def _diverted(kind: Any) -> Iterator[None]:
    """Makes a class look its attributes up in ``_real``, for the threads listed there."""
    with _lock:
        _diversions[kind] += 1
        if _diversions[kind] == 1:
            methods = _diverting(kind.__getattribute__, kind.__setattr__)
            _originals[kind] = {name: vars(kind).get(name) for name in methods}
            for name, method in methods.items():
                setattr(kind, name, method)
    try:
        yield
    finally:
        with _lock:
            _diversions[kind] -= 1
            for name, method in () if _diversions[kind] else _originals.pop(kind).items():
                setattr(kind, name, method) if method else delattr(kind, name)


def _diverting(get: Any, put: Any) -> dict[str, Any]:
    def real_attributes(owner: Any) -> dict[str, Any] | None:
        real, threads = _real.get(id(owner), (None, ()))
        return real if threading.get_ident() in threads else None

    def get_attribute(owner: Any, name: str) -> Any:
        if (real := real_attributes(owner)) is None:
            return get(owner, name)
        return real if name == "__dict__" else real[name] if name in real else get(owner, name)

    def set_attribute(owner: Any, name: str, value: Any) -> None:
        with _lock:
            real = real_attributes(owner)
            if real is None or name not in real:
                put(owner, name, value)
            if real is not None and (name in real or name in get(owner, "__dict__")):
                real[name] = value

    return {"__getattribute__": get_attribute, "__setattr__": set_attribute}
