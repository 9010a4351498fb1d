"""Putting back the globals, class attributes and closures that the code of a pass names."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from enum import Enum
from types import FunctionType
from typing import Any

from torch import nn

from .kinds import ATOMS
from .places import (
    Place,
    is_installed,
    is_library,
    named_by,
    package_of,
    package_of_code,
    places_of,
    sets_up,
    unwrapped,
)
from .threads import OtherThreads


class CodeState:
    """Chooses the places of one snapshot, and has ``undo`` put them back.

    Args:
        roots: Their packages count as the user's own, even if they are installed.

    Attributes:
        places: Those that no other thread uses.
        flags: Afterwards, those that went from ``False`` to ``True``.
    """

    def __init__(self, roots: Iterable[Any], threads: OtherThreads, undo: ExitStack) -> None:
        bases = (base for root in roots for base in type(root).__mro__)
        self._packages = {package_of(b.__module__) for b in bases if not is_library(b.__module__)}
        self._threads, self._undo = threads, undo
        self.places: dict[tuple[int, str], Place] = {}
        self.flags: list[Place] = []

    def keep(self, code: Any) -> Iterator[Place]:
        """Yields the new places of a class or a function. Of a library, only a closure's count."""
        is_class, package = isinstance(code, type), package_of_code(code)
        is_own = package in self._packages or not is_installed(package)
        if is_class:
            if not is_own or issubclass(code, Enum):
                return
            self._undo.callback(_drop_new_attributes, code, set(vars(code)))
        for place in named_by(code):
            is_in_pass = not (is_class and sets_up(place.name))
            if is_in_pass and (is_own or type(place.owner) is not dict) and self._add(place):
                self._undo.callback(self._put_back, place, place.get())
                yield place

    def add_rest(self, kinds: Iterable[type]) -> list[Place]:
        """Returns the other places that the classes name, as in libraries. They aren't put back."""
        return [place for place in places_of(tuple(kinds)) if self._add(place)]

    def put(self, place: Place, stand_in: Any) -> None:
        if stand_in is not (value := place.get()):
            self._undo.callback(place.set, value)
            place.set(stand_in)

    def _add(self, place: Place) -> bool:
        if (key := (id(place.owner), place.name)) in self.places or self._is_theirs(place):
            return False
        self.places[key] = place
        return True

    def _is_theirs(self, place: Place) -> bool:
        """A global can't have one value for us, and another for a thread that uses it too."""
        value = unwrapped(place.get())
        if issubclass(type(value), type | FunctionType | nn.Module):
            return False
        is_held = type(value) not in ATOMS and id(value) in self._threads.held
        return is_held or place.name in self._threads.names

    def _put_back(self, place: Place, value: Any) -> None:
        if value is False and place.get() is True:
            self.flags.append(place)
        place.put_back(value)


def _drop_new_attributes(kind: type, before: set[str]) -> None:
    for name in vars(kind).keys() - before:
        if name[:2] != "__":
            delattr(kind, name)
