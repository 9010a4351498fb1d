"""Caches outside an object, which its code fills on first use.

What we put there would be made in our precision and from our random numbers, and a file that we
opened would be shared by forked workers. So our entries are taken out, and training makes its own.
"""

import functools
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

_LIBRARIES = sys.stdlib_module_names | {"geomcallbacks", "numpy", "torch", "torchmetrics"}
_LIBRARIES |= {"lightning", "lightning_fabric", "pytorch_lightning", "peft", "transformers"}
_LONGEST_CACHE = 100_000
_Cached = type(functools.cache(id))


class Place(NamedTuple):
    """A global, a class attribute, or a variable of a closure."""

    owner: Any
    name: str

    def get(self) -> Any:
        with suppress(ValueError):  # a cell that is still empty
            if isinstance(self.owner, CellType):
                return self.owner.cell_contents
            return (self.owner if type(self.owner) is dict else vars(self.owner)).get(self.name)
        return None

    def set(self, value: Any) -> None:
        if type(self.owner) is dict:
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


@contextmanager
def caches_kept(kinds: Iterable[type]) -> Iterator[None]:
    """Undoes the filling of the caches that the methods of these classes can reach."""
    with ExitStack() as stack:
        for place in places_of(tuple(kinds)):
            value = place.get()
            if value is None:
                stack.callback(_empty_place, place)
            elif type(value) is _Cached:
                _keep_function_cache(stack, value)
            elif issubclass(type(value), dict) and len(value) <= _LONGEST_CACHE:
                stack.callback(_drop_new_entries, value, dict(value))
        yield


def _empty_place(place: Place) -> None:
    if _is_cached_thing(place.get()):
        place.set(None)


def _drop_new_entries(cache: dict[Any, Any], before: Mapping[Any, Any]) -> None:
    for key, value in list(cache.items()):
        if key not in before and _is_cached_thing(value):
            del cache[key]
        elif key in before and before[key] is not value and _is_cached_thing(value):
            cache[key] = before[key]


def _keep_function_cache(stack: ExitStack, function: Any) -> None:
    info = function.cache_info()
    if not info.currsize:
        stack.callback(function.cache_clear)
    elif info.maxsize is None:  # a bounded one also has a linked list, which can't be mended
        for part in gc.get_referents(function):
            if type(part) is dict and part is not vars(function):
                stack.callback(_drop_keys_after, part, len(part))


def _drop_keys_after(cache: dict[Any, Any], count: int) -> None:
    while len(cache) > count:
        cache.popitem()


def _is_cached_thing(value: Any) -> bool:
    """Not a count or a flag, by which the user may be watching what we do."""
    if isinstance(value, tuple):
        return any(map(_is_cached_thing, value))
    return isinstance(value, Tensor | np.ndarray | nn.Module) or hasattr(type(value), "close")


@functools.lru_cache(8)
def places_of(kinds: tuple[type, ...]) -> list[Place]:
    """Those that the classes' methods name, and the functions that they name, and so on."""
    places: dict[tuple[int, str], Place] = {}
    waiting: list[Any] = [base for kind in kinds for base in kind.__mro__]
    seen = set()
    while waiting:
        if id(found := waiting.pop()) in seen:
            continue
        seen.add(id(found))
        if type(found) in (_Cached, staticmethod, classmethod):
            waiting.append(found.__wrapped__)
        elif type(found) is property:
            waiting.append(found.fget)
        elif type(found) is functools.partial:
            waiting.append(found.func)
        elif issubclass(type(found), type | FunctionType) and _is_own(found.__module__):
            for place in _named_by(found):
                places[id(place.owner), place.name] = place
                waiting.append(place.get())
    return list(places.values())


def _named_by(found: Any) -> Iterator[Place]:
    if isinstance(found, type):
        is_code = (FunctionType, _Cached)
        members = vars(found).items()
        yield from (Place(found, n) for n, m in members if n[:2] != "__" or type(m) in is_code)
        return
    yield from (Place(cell, "cell_contents") for cell in found.__closure__ or ())
    names = {name for name in _names_in(found.__code__) if name[:2] != "__"}
    for name in names & found.__globals__.keys():
        yield Place(found.__globals__, name)
        if type(module := found.__globals__[name]) is ModuleType and _is_own(module.__name__):
            yield from (Place(vars(module), inner) for inner in names & vars(module).keys())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_own(module: object) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES
