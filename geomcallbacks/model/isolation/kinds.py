"""What a snapshot needs to know of a class."""

import functools
import inspect
import io
import threading
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from .containers import CONTAINERS
from .places import is_library, names_in, package_of, sets_up, unwrapped

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Their objects belong to the run or the process, and other threads may be working on them.
MACHINERY = frozenset(
    """_abc _io _pytest _queue _thread accelerate asyncio concurrent enum geomcallbacks lightning
    lightning_fabric logging mlflow multiprocessing pytorch_lightning queue re rich socket
    tensorboard tensorboardX threading torch tqdm typing unittest wandb""".split()  # noqa: SIM905
)
_HELPERS = {"AttributeDict", "Callback", "Dataset", "SobolEngine", "_local"}


def is_machinery(module: object) -> bool:
    return is_library(module) or package_of(module) in MACHINERY


@functools.lru_cache(4096)
def can_enter(kind: Any) -> bool:
    """Whether its objects may hold state of the user's."""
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
    return MACHINERY.isdisjoint(owners.values()) and owners.get("Trainer") != "transformers"


@functools.lru_cache(4096)
def is_dataset(kind: Any) -> bool:
    return any(base.__name__ == "Dataset" for base in kind.__mro__)


@functools.lru_cache(4096)
def is_native(kind: Any) -> bool:
    """Whether it is written in C or the like, and may keep state where Python can't see it."""
    members = (member for base in kind.__mro__[:-1] for member in vars(base).values())
    is_compiled = any(type(each) in (BuiltinFunctionType, MethodDescriptorType) for each in members)
    return is_compiled and not issubclass(kind, (*CONTAINERS, Tensor))


@functools.lru_cache(4096)
def names_in_methods(kind: Any) -> frozenset[str]:
    """The attributes and globals that its methods may use in a pass."""
    bases = [base for base in kind.__mro__ if not is_machinery(base.__module__)]
    members = (
        unwrapped(m) for base in bases for name, m in vars(base).items() if not sets_up(name)
    )
    methods = (inspect.unwrap(each) for each in members if type(each) is FunctionType)
    return frozenset().union(*(names_in(m.__code__) for m in methods if type(m) is FunctionType))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Its ``__dict__``, without asking a ``__getattr__``, which may raise anything."""
    kind = type(value)
    return vars(value) if kind.__dictoffset__ or issubclass(kind, threading.local) else None
