"""Reading classes and bytecode, to tell which objects and variables a pass may change."""

import dis
import functools
import inspect
import io
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .containers import CONTAINERS

_LIBRARIES = sys.stdlib_module_names | {"geomcallbacks", "numpy", "torch", "torchmetrics"}
_LIBRARIES |= {"lightning", "lightning_fabric", "pytorch_lightning", "peft", "transformers"}
_SETTING_UP = ("__init__", "__post_init__", "setup", "prepare_data", "configure_")
_GLOBAL = ("_GLOBAL", "LOAD_NAME", "STORE_NAME")
_NO_STATE = (FunctionType, type, ModuleType, property, staticmethod, classmethod, str)
CachedFunction = type(functools.cache(id))
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Their objects belong to the run or the process, and other threads may be working on them.
INFRASTRUCTURE = frozenset(
    """_abc _io _pytest _queue _thread accelerate asyncio concurrent deepspeed enum geomcallbacks
    lightning lightning_fabric logging mlflow multiprocessing pytorch_lightning queue re rich
    socket tensorboard tensorboardX threading torch tqdm typing unittest wandb""".split()  # noqa: SIM905
)
_HELPERS = {"AttributeDict", "Callback", "Dataset", "SobolEngine", "_local"}


class Variable(NamedTuple):
    """Gets and sets a global, a class attribute, or a variable of a closure."""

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
def variables_of(classes: tuple[type, ...]) -> list[Variable]:
    """Returns the variables that the classes' methods name, directly or through other code."""
    variables: dict[tuple[int, str], Variable] = {}
    waiting: list[Any] = [base for kind in classes for base in kind.__mro__]
    seen = set()
    while waiting:
        if id(found := unwrapped(waiting.pop())) in seen:
            continue
        seen.add(id(found))
        if issubclass(type(found), type | FunctionType) and not is_library(found.__module__):
            for variable in named_by(found):
                variables[id(variable.owner), variable.name] = variable
                waiting.append(variable.get())
    return [
        variable
        for variable in variables.values()
        if not issubclass(type(variable.get()), _NO_STATE)
    ]


def unwrapped(member: Any) -> Any:
    """Returns the function behind a cache, a property or the like, or else the value itself."""
    kind = type(member)
    if kind in (CachedFunction, staticmethod, classmethod):
        return unwrapped(member.__wrapped__)
    if kind in (functools.partial, functools.cached_property):
        return unwrapped(member.func)
    return member.fget if kind is property else member


def named_by(found: Any) -> Iterator[Variable]:
    """Yields a class's attributes, or a function's closure and the globals that it names."""
    if isinstance(found, type):
        is_code = (FunctionType, CachedFunction)
        members = vars(found).items()
        yield from (Variable(found, n) for n, m in members if n[:2] != "__" or type(m) in is_code)
        return
    yield from (Variable(cell, "cell_contents") for cell in found.__closure__ or ())
    yield from globals_named(found.__code__, found.__globals__)


def globals_named(code: CodeType, scope: dict[str, Any]) -> Iterator[Variable]:
    names = names_in(code)
    for name in (name for name in globals_in(code) if name in scope):
        yield Variable(scope, name)
        if type(module := scope[name]) is ModuleType and not is_library(module.__name__):
            yield from (Variable(vars(module), inner) for inner in names if inner in vars(module))


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Returns the globals and attributes that some code may use, by ``getattr`` too."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(name for name in (*code.co_names, *texts) if name[:2] != "__").union(*inner)


@functools.lru_cache(4096)
def globals_in(code: CodeType) -> frozenset[str]:
    inner = (globals_in(each) for each in code.co_consts if isinstance(each, CodeType))
    steps = (step for step in dis.get_instructions(code) if step.opname.endswith(_GLOBAL))
    return frozenset(step.argval for step in steps if step.argval[:2] != "__").union(*inner)


def sets_up(method: str) -> bool:
    """Returns whether a method only builds a model or its data, and so has no part in a pass."""
    return method.startswith(_SETTING_UP) or method.endswith("_dataloader")


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def package_of_code(code: Any) -> str:
    """Returns its package. A function's goes by its globals, since wrappers copy ``__module__``."""
    is_class = isinstance(code, type)
    return package_of(code.__module__ if is_class else code.__globals__.get("__name__"))


def is_library(module: object) -> bool:
    """Returns whether it is one whose globals are known to hold nothing of a model."""
    return package_of(module) in _LIBRARIES


@functools.lru_cache(1024)
def is_installed(package: str) -> bool:
    file = str(getattr(sys.modules.get(package), "__spec__", None))
    return package in _LIBRARIES or "site-packages" in file or "dist-packages" in file


def is_infrastructure(module: object) -> bool:
    return is_library(module) or package_of(module) in INFRASTRUCTURE


@functools.lru_cache(4096)
def can_enter(kind: Any) -> bool:
    """Returns whether its objects may hold state of the user's."""
    if issubclass(kind, nn.Module | MethodType | functools.partial):
        return True
    if issubclass(kind, type | ModuleType | Tensor | np.ndarray | np.generic | io.IOBase):
        return False
    if kind.__module__ in ("builtins", "itertools", "functools"):
        return issubclass(kind, CONTAINERS)
    if isinstance(getattr(kind, "__next__", None), WrapperDescriptorType):
        return False  # an iterator that is written in C
    owners = {base.__name__: package_of(base.__module__) for base in kind.__mro__}
    if "geomcallbacks" not in owners.values() and owners.keys() & _HELPERS:
        return True
    return INFRASTRUCTURE.isdisjoint(owners.values()) and owners.get("Trainer") != "transformers"


@functools.lru_cache(4096)
def is_dataset(kind: Any) -> bool:
    return any(base.__name__ == "Dataset" for base in kind.__mro__)


@functools.lru_cache(4096)
def is_native(kind: Any) -> bool:
    """Returns whether it is written in C or the like, and may keep state that Python can't see."""
    members = (member for base in kind.__mro__[:-1] for member in vars(base).values())
    is_compiled = any(type(each) in (BuiltinFunctionType, MethodDescriptorType) for each in members)
    return is_compiled and not issubclass(kind, (*CONTAINERS, Tensor))


@functools.lru_cache(4096)
def names_in_methods(kind: Any) -> frozenset[str]:
    """Returns the attributes and globals that its methods may use in a pass."""
    bases = [base for base in kind.__mro__ if not is_infrastructure(base.__module__)]
    members = (
        unwrapped(m) for base in bases for name, m in vars(base).items() if not sets_up(name)
    )
    methods = (inspect.unwrap(each) for each in members if type(each) is FunctionType)
    return frozenset().union(*(names_in(m.__code__) for m in methods if type(m) is FunctionType))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Returns its ``__dict__``, without asking a ``__getattr__``, which may raise anything."""
    kind = type(value)
    return vars(value) if kind.__dictoffset__ or issubclass(kind, threading.local) else None
