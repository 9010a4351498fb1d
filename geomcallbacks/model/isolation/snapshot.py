"""Remembering everything that can be reached from some objects, and putting it back."""

import functools
import io
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .caches import places_of
from .randomness import GENERATORS

_COPIED_BYTES = 2**27  # of plain tensors and arrays; those beyond it are taken for data
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MISSING: Any = object()

# Their objects belong to the run or the process, and other threads may be working on them.
_MACHINERY = frozenset(
    """_io _pytest _queue _thread accelerate asyncio concurrent enum geomcallbacks lightning
    lightning_fabric logging mlflow multiprocessing pytorch_lightning queue rich socket tensorboard
    tensorboardX threading torch tqdm unittest wandb""".split()  # noqa: SIM905
)
_HELPERS = ("Callback", "AttributeDict", "SobolEngine")
_DATASETS = ("Dataset",)


class Snapshot:
    """Walks attributes, containers, bound methods and partials, and undoes all changes on exit.

    Containers and objects are restored in place, so whatever else refers to them still does.
    Tensors are replaced by stand-ins meanwhile, so the real ones are never written to. Functions
    aren't entered: closures and globals lie outside.

    Args:
        copies: Whether a parameter's stand-in needs storage of its own.
        longest: Longer containers are restored, but what they hold isn't looked at.
        guard: Given for data. It gets each object that can't be entered, and may replace it.

    Attributes:
        generators: The random generators that were met, or that the methods of ``kinds`` name.
        kinds: The classes of the objects that were entered.
    """

    def __init__(
        self,
        copies: Callable[[nn.Parameter], bool] = lambda _: False,
        longest: int = 2_000,
        guard: Callable[[Any, ExitStack], Any] | None = None,
    ) -> None:
        self.generators: list[Any] = []
        self.kinds: dict[type, None] = {}
        self._copies, self._longest, self._guard = copies, longest, guard
        self._room = _COPIED_BYTES
        self._met: dict[int, tuple[Any, Any]] = {}
        self._waiting: deque[Any] = deque()
        self._saved: list[tuple[Any, Any]] = []
        self._shared: list[Tensor] = []
        self._undo = ExitStack()

    @contextmanager
    def of(self, *roots: Any) -> Iterator[None]:
        with self._undo:
            self._undo.callback(self._restore)
            self._waiting.extend(root for root in roots if self._met_first(root, root))
            while self._waiting:
                self._enter(self._waiting.popleft())
            for place in places_of(tuple(self.kinds)):
                if issubclass(type(named := place.get()), GENERATORS):
                    self._stand_in(named)
            # Against a write that no rehearsal has shown. A large model can't spare the memory.
            if sum(weight.nbytes for weight in self._shared) <= _COPIED_BYTES:
                self._undo.callback(_restore_weights, [(w, w.clone()) for w in self._shared])
            yield

    def _met_first(self, value: Any, stand_in: Any) -> bool:
        is_new = id(value) not in self._met
        self._met.setdefault(id(value), (value, stand_in))  # held, so that its id isn't reused
        return is_new

    def _stand_in(self, value: Any) -> Any:
        """The value itself, unless it is a tensor, holds one immutably, or is guarded."""
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._met:
            self._met_first(value, self._meet(value))
        return self._met[id(value)][1]

    def _meet(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (Tensor, nn.Parameter):
            return self._tensor(value)
        if issubclass(kind, tuple) and len(value) <= self._longest:
            parts = [self._stand_in(part) for part in value]
            can_rebuild = kind is tuple or hasattr(kind, "_make")
            is_rebuilt = can_rebuild and not _are_same(parts, value)
            return getattr(kind, "_make", tuple)(parts) if is_rebuilt else value
        if issubclass(kind, GENERATORS):
            self.generators.append(value)
        elif _can_enter(kind, self._guard is not None):
            self._waiting.append(value)
        elif self._guard:
            return self._guard(value, self._undo)
        return value

    def _tensor(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            data = tensor.data
            if self._copies(tensor):
                data = data.clone()
            elif data.layout == torch.strided and not data.is_meta:
                self._shared.append(data)
            stand_in: Tensor = nn.Parameter(data, tensor.requires_grad)
        elif self._affords(tensor.numel() * tensor.element_size()):
            stand_in = tensor.detach().clone()
        else:
            return tensor
        vars(stand_in).update(vars(tensor))
        return stand_in

    def _affords(self, size: int) -> bool:
        affords = size <= self._room
        self._room -= size * affords
        return affords

    def _enter(self, value: Any) -> None:
        if type(value) is np.ndarray:
            if value.flags.writeable and self._affords(value.nbytes):
                self._undo.callback(_restore_array, value, value.copy())
        elif isinstance(value, MethodType):
            self._stand_in(value.__self__)
        elif isinstance(value, functools.partial):
            self._stand_in((value.func, value.args, value.keywords))
        elif isinstance(value, dict | list | deque | set | bytearray):
            self._enter_container(value)
            if getattr(value, "__dict__", None):
                self._enter_object(value)
        else:
            self._enter_object(value)

    def _enter_container(self, container: Any) -> None:
        is_mapping = isinstance(container, dict | _Slots)
        saved = dict(container.items()) if is_mapping else list(container)
        self._saved.append((container, saved))
        if len(saved) <= self._longest:
            for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
                if (stand_in := self._stand_in(value)) is not value and type(container) is not set:
                    container[key] = stand_in

    def _enter_object(self, value: Any) -> None:
        self.kinds[type(value)] = None
        if (slots := _Slots(value)).names:
            self._enter_container(slots)
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict) or not self._met_first(attributes, attributes):
            return
        if isinstance(value, nn.Module):
            self._enter_module(attributes)
        elif not any(map(_is_live_thread, attributes.values())):
            self._enter_container(attributes)
        elif self._guard:  # putting it back would undo the work of its thread
            for name, part in list(attributes.items()):
                if (guarded := self._guard(part, self._undo)) is not part:
                    self._undo.callback(attributes.__setitem__, name, part)
                    attributes[name] = guarded

    def _enter_module(self, attributes: dict[str, Any]) -> None:
        for name in ("_parameters", "_buffers"):
            if isinstance(real := attributes.get(name), dict):
                self._room += sum(each.nbytes for each in real.values() if _is_buffer(each))
                stand_ins = {key: self._stand_in(each) for key, each in real.items()}
                self._met_first(real, _StandIns(stand_ins, real))
        self._enter_container(attributes)

    def _restore(self) -> None:
        for container, saved in self._saved:
            if isinstance(saved, dict):
                _restore_mapping(container, saved)
            elif not _are_same(container, saved):
                container.clear()
                container.update(saved) if isinstance(container, set) else container.extend(saved)


class _StandIns(dict[str, Any]):
    """A module's slots. Another thread that lists them, as for a checkpoint, gets the real ones."""

    def __init__(self, stand_ins: dict[str, Any], real: dict[str, Any]) -> None:
        super().__init__(stand_ins)
        self._real, self._thread = real, threading.get_ident()

    def items(self) -> Any:
        return super().items() if threading.get_ident() == self._thread else self._real.items()

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)


class _Slots(MutableMapping[str, Any]):
    """The attributes of an object with ``__slots__``."""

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


@functools.lru_cache(4096)
def _can_enter(kind: Any, is_data: bool) -> bool:
    if issubclass(kind, nn.Module | MethodType | functools.partial) or kind is np.ndarray:
        return True
    if issubclass(kind, type | ModuleType | Tensor | np.ndarray | np.generic | io.IOBase):
        return False
    if kind.__module__ in ("builtins", "itertools", "functools"):
        return issubclass(kind, dict | list | set | bytearray)
    owners = {base.__name__: str(base.__module__).partition(".")[0] for base in kind.__mro__}
    if "geomcallbacks" not in owners.values() and owners.keys() & {*_HELPERS, *_DATASETS * is_data}:
        return True
    return _MACHINERY.isdisjoint(owners.values())


def _is_buffer(value: Any) -> bool:
    """Buffers are state, so they are copied whatever their size."""
    return type(value) is Tensor and not value.is_sparse


def _is_live_thread(value: Any) -> bool:
    return issubclass(type(value), threading.Thread) and value.is_alive()


def _are_same(now: Iterable[Any], saved: Iterable[Any]) -> bool:
    return list(map(id, now)) == list(map(id, saved))


def _restore_mapping(mapping: Any, saved: dict[Any, Any]) -> None:
    """Key by key where that is enough, so that another thread never finds it empty."""
    if not (mapping or saved):
        return
    for key in [key for key in mapping if key not in saved]:
        del mapping[key]
    if list(mapping) != list(saved):
        for key in list(mapping):
            del mapping[key]
    for key, value in saved.items():
        if mapping.get(key, _MISSING) is not value:
            mapping[key] = value


def _restore_weights(saved: list[tuple[Tensor, Tensor]]) -> None:
    """Each read waits for a device, so each device is asked once which weights changed."""
    for device in {weight.device for weight, _ in saved}:
        pairs = [pair for pair in saved if pair[0].device == device]
        changed = torch.stack([_differs(*pair) for pair in pairs]).tolist()
        for weight, before in itertools.compress(pairs, changed):
            weight.copy_(before)


def _differs(weight: Tensor, before: Tensor) -> Tensor:
    if type(weight) is Tensor:
        return weight.ne(before).any()
    return torch.tensor(not torch.equal(weight, before), device=weight.device)


def _restore_array(array: Any, saved: Any) -> None:
    if array.shape != saved.shape:
        array.resize(saved.shape, refcheck=False)
    if array.flags.writeable and array.tobytes() != saved.tobytes():
        np.copyto(array, saved)
