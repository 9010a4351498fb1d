"""Putting back the globals, class attributes, closures and caches that a pass's code names."""

import functools
import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from .introspection import (
    ATOMS,
    CachedFunction,
    Variable,
    is_installed,
    is_library,
    named_by,
    package_of,
    package_of_code,
    sets_up,
    unwrapped,
    variables_of,
)
from .threads import OtherThreads

_LONGEST_CACHE = 100_000


class SavedVariables:
    """Chooses the variables of one snapshot, and has ``undo`` put them back.

    Args:
        roots: Their packages count as the user's own, even if they are installed.

    Attributes:
        found: Those that no other thread uses.
        flags: Afterwards, those that went from ``False`` to ``True``.
    """

    def __init__(self, roots: Iterable[Any], threads: OtherThreads, undo: ExitStack) -> None:
        bases = (base for root in roots for base in type(root).__mro__)
        self._packages = {package_of(b.__module__) for b in bases if not is_library(b.__module__)}
        self._threads, self._undo = threads, undo
        self.found: dict[tuple[int, str], Variable] = {}
        self.flags: list[Variable] = []

    def keep(self, code: Any) -> Iterator[Variable]:
        """Yields a class's or function's new variables. Of a library, only closures count."""
        is_class, package = isinstance(code, type), package_of_code(code)
        is_own = package in self._packages or not is_installed(package)
        if is_class:
            if not is_own or issubclass(code, Enum):
                return
            self._undo.callback(_drop_new_attributes, code, set(vars(code)))
        for variable in named_by(code):
            is_in_pass = not (is_class and sets_up(variable.name))
            if is_in_pass and (is_own or type(variable.owner) is not dict) and self._add(variable):
                self._undo.callback(self._put_back, variable, variable.get())
                yield variable

    def add_rest(self, classes: Iterable[type]) -> list[Variable]:
        """Returns the classes' other variables, as in libraries. They aren't put back."""
        return [variable for variable in variables_of(tuple(classes)) if self._add(variable)]

    def put(self, variable: Variable, stand_in: Any) -> None:
        if stand_in is not (value := variable.get()):
            self._undo.callback(variable.set, value)
            variable.set(stand_in)

    def _add(self, variable: Variable) -> bool:
        if (key := (id(variable.owner), variable.name)) in self.found or self._is_theirs(variable):
            return False
        self.found[key] = variable
        return True

    def _is_theirs(self, variable: Variable) -> bool:
        """Returns whether another thread uses it too. It can't have a value for each."""
        value = unwrapped(variable.get())
        if issubclass(type(value), type | FunctionType | nn.Module):
            return False
        is_held = type(value) not in ATOMS and id(value) in self._threads.held
        return is_held or variable.name in self._threads.names

    def _put_back(self, variable: Variable, value: Any) -> None:
        if value is False and variable.get() is True:
            self.flags.append(variable)
        variable.put_back(value)


def _drop_new_attributes(kind: type, before: set[str]) -> None:
    for name in vars(kind).keys() - before:
        if name[:2] != "__":
            delattr(kind, name)


@contextmanager
def caches_kept(variables: Iterable[Variable]) -> Iterator[None]:
    """Takes the block's new entries out of the caches in these variables, and restores counters.

    They would be made in our precision and from our random numbers, and a file that we opened would
    be shared by forked workers. Nothing else is undone in an installed library: its registries, for
    one, must stay filled.
    """
    with ExitStack() as stack:
        for variable in variables:
            value = variable.get()
            if value is None:
                stack.callback(_empty_variable, variable)
            elif type(value) in (int, float):
                stack.callback(variable.put_back, value)
            elif type(value) is CachedFunction:
                _keep_function_cache(stack, variable, value)
            elif issubclass(type(value), dict) and len(value) <= _LONGEST_CACHE:
                stack.callback(_drop_new_entries, value, dict(value))
        yield


def _empty_variable(variable: Variable) -> None:
    if _is_cached_thing(variable.get()):
        variable.set(None)


def _drop_new_entries(cache: dict[Any, Any], before: Mapping[Any, Any]) -> None:
    for key, value in list(cache.items()):
        if key not in before and _is_cached_thing(value):
            del cache[key]
        elif key in before and before[key] is not value and _is_cached_thing(value):
            cache[key] = before[key]


def _keep_function_cache(stack: ExitStack, variable: Variable, function: Any) -> None:
    """Sends a ``functools`` cache's new entries to one of ours, as they can't be taken out."""
    if not function.cache_info().currsize:
        stack.callback(function.cache_clear)
        return
    known = {_plain_key(key) for part in _parts_of(function) if type(part) is dict for key in part}
    private = functools.lru_cache(function.cache_info().maxsize)(function.__wrapped__)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        key = (*args, *itertools.chain([None], *kwargs.items())) if kwargs else args
        return (function if key in known else private)(*args, **kwargs)

    vars(call).update(cache_info=private.cache_info, cache_clear=private.cache_clear)
    stack.callback(variable.set, function)
    variable.set(call)


def cached_values(function: Any) -> list[Any]:
    """Returns the results in a ``functools`` cache, among other things that it refers to."""
    parts = (part.values() if type(part) is dict else [part] for part in _parts_of(function))
    return list(itertools.chain.from_iterable(parts))


def _parts_of(function: Any) -> list[Any]:
    return [part for part in gc.get_referents(function) if part is not vars(function)]


def _plain_key(key: Any) -> tuple[Any, ...]:
    """Returns a cache's key, with ``None`` for the mark that comes before the keywords."""
    parts = key if type(key) is tuple else (key,)
    return tuple(None if type(part) is object else part for part in parts)


def _is_cached_thing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_cached_thing, value))
    return isinstance(value, Tensor | np.ndarray | nn.Module) or hasattr(type(value), "close")
