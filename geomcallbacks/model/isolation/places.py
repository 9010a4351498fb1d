"""State that code reaches by name: globals, class attributes and the variables of closures."""

import dis
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_LIBRARIES = sys.stdlib_module_names | {"geomcallbacks", "numpy", "torch", "torchmetrics"}
_LIBRARIES |= {"lightning", "lightning_fabric", "pytorch_lightning", "peft", "transformers"}
_SETTING_UP = ("__init__", "__post_init__", "setup", "prepare_data", "configure_")
_GLOBAL = ("_GLOBAL", "LOAD_NAME", "STORE_NAME")
_NO_STATE = (FunctionType, type, ModuleType, property, staticmethod, classmethod, str)
Cached = type(functools.cache(id))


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

    def put_back(self, value: Any) -> None:
        if self.get() is not value:
            self.set(value)


@functools.lru_cache(8)
def places_of(kinds: tuple[type, ...]) -> list[Place]:
    """Returns the places of state that the classes' methods name, directly or through others."""
    places: dict[tuple[int, str], Place] = {}
    waiting: list[Any] = [base for kind in kinds for base in kind.__mro__]
    seen = set()
    while waiting:
        if id(found := unwrapped(waiting.pop())) in seen:
            continue
        seen.add(id(found))
        if issubclass(type(found), type | FunctionType) and not is_library(found.__module__):
            for place in named_by(found):
                places[id(place.owner), place.name] = place
                waiting.append(place.get())
    return [place for place in places.values() if not issubclass(type(place.get()), _NO_STATE)]


def unwrapped(member: Any) -> Any:
    """The function behind a cache, a property and the like. Anything else stays as it is."""
    kind = type(member)
    if kind in (Cached, staticmethod, classmethod):
        return unwrapped(member.__wrapped__)
    if kind in (functools.partial, functools.cached_property):
        return unwrapped(member.func)
    return member.fget if kind is property else member


def named_by(found: Any) -> Iterator[Place]:
    """A class's attributes, or a function's closure and the globals that it names."""
    if isinstance(found, type):
        is_code = (FunctionType, Cached)
        members = vars(found).items()
        yield from (Place(found, n) for n, m in members if n[:2] != "__" or type(m) in is_code)
        return
    yield from (Place(cell, "cell_contents") for cell in found.__closure__ or ())
    yield from globals_named(found.__code__, found.__globals__)


def globals_named(code: CodeType, scope: dict[str, Any]) -> Iterator[Place]:
    names = names_in(code)
    for name in (name for name in globals_in(code) if name in scope):
        yield Place(scope, name)
        if type(module := scope[name]) is ModuleType and not is_library(module.__name__):
            yield from (Place(vars(module), inner) for inner in names if inner in vars(module))


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that some code may use, by ``getattr`` too."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(name for name in (*code.co_names, *texts) if name[:2] != "__").union(*inner)


@functools.lru_cache(4096)
def globals_in(code: CodeType) -> frozenset[str]:
    inner = (globals_in(each) for each in code.co_consts if isinstance(each, CodeType))
    steps = (step for step in dis.get_instructions(code) if step.opname.endswith(_GLOBAL))
    return frozenset(step.argval for step in steps if step.argval[:2] != "__").union(*inner)


def sets_up(method: str) -> bool:
    """Whether a method only builds a model or its data, and so has no part in a pass."""
    return method.startswith(_SETTING_UP) or method.endswith("_dataloader")


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def package_of_code(code: Any) -> str:
    """A function's goes by its globals, since a wrapper takes on the module of what it wraps."""
    is_class = isinstance(code, type)
    return package_of(code.__module__ if is_class else code.__globals__.get("__name__"))


def is_library(module: object) -> bool:
    """Whether it is one whose globals are known to hold nothing of a model."""
    return package_of(module) in _LIBRARIES


@functools.lru_cache(1024)
def is_installed(package: str) -> bool:
    file = str(getattr(sys.modules.get(package), "__spec__", None))
    return package in _LIBRARIES or "site-packages" in file or "dist-packages" in file
