"""Caches and counters outside an object, which its code fills as it runs.

What we put there would be made in our precision and from our random numbers, and a file that we
opened would be shared by forked workers. So our entries are taken out, and training makes its own.
Nothing else is undone in an installed library: its registries, for one, must stay filled.
"""

import functools
import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from .places import Cached, Place

_LONGEST_CACHE = 100_000


@contextmanager
def caches_kept(places: Iterable[Place]) -> Iterator[None]:
    """Undoes the filling of the caches in these places."""
    with ExitStack() as stack:
        for place in places:
            value = place.get()
            if value is None:
                stack.callback(_empty_place, place)
            elif type(value) in (int, float):
                stack.callback(place.put_back, value)
            elif type(value) is Cached:
                _keep_function_cache(stack, place, value)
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


def _keep_function_cache(stack: ExitStack, place: Place, function: Any) -> None:
    """An entry can't be taken out of a ``functools`` cache, so new ones go to a cache of ours."""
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
    stack.callback(place.set, function)
    place.set(call)


def cached_values(function: Any) -> list[Any]:
    """The results in a ``functools`` cache, among other things that it refers to."""
    parts = (part.values() if type(part) is dict else [part] for part in _parts_of(function))
    return list(itertools.chain.from_iterable(parts))


def _parts_of(function: Any) -> list[Any]:
    return [part for part in gc.get_referents(function) if part is not vars(function)]


def _plain_key(key: Any) -> tuple[Any, ...]:
    """With ``None`` for the mark that ``functools`` puts before the keywords."""
    parts = key if type(key) is tuple else (key,)
    return tuple(None if type(part) is object else part for part in parts)


def _is_cached_thing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_cached_thing, value))
    return isinstance(value, Tensor | np.ndarray | nn.Module) or hasattr(type(value), "close")
