"""Remembering everything that can be reached from some objects, and putting it back."""

import copy
import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .containers import CONTAINERS, ModuleStandIns, Refusal, Slots, are_same, guarded, put, restore
from .introspection import (
    ATOMS,
    INFRASTRUCTURE,
    CachedFunction,
    attributes_of,
    can_enter,
    is_dataset,
    is_native,
    names_in,
    names_in_methods,
    package_of,
    package_of_code,
    unwrapped,
)
from .randomness import GENERATORS
from .tensors import TensorStandIns
from .threads import OtherThreads, can_redirect
from .variables import SavedVariables, cached_values, caches_kept

_LONG = 2_000  # items
_USUALLY_EMPTY = frozenset({dict, OrderedDict, set})  # a module has a dozen, for its hooks
_FIXED = (tuple, Tensor, np.ndarray, FunctionType, MethodType, functools.partial)
_HOOKS = [name for name in vars(nn.Module()) if name.endswith("hooks")]


class _Route(NamedTuple):
    """Says how a value was reached."""

    name: str | None
    """The last attribute on the way. ``None`` within data that is known to be used."""
    is_shared: bool = False
    """Whether another thread can get there too."""

    def to(self, name: Any) -> "_Route":
        return self if self.name is None else _Route(name, self.is_shared)


class Snapshot:
    """Walks attributes, containers and the user's code, and undoes all changes on exit.

    Containers and objects are restored in place. Tensors, streams and whatever another thread holds
    are replaced by stand-ins meanwhile. Datasets and long containers take long to walk, so they are
    entered only if some method names their attribute.

    Args:
        refusal: The error for taking from a stream that can't be copied.
        copied: The ids of the weights and large tensors whose stand-ins need their own storage.
        stand_ins: Those that are given, by the ids of what they stand for.
        is_data: Enter every dataset and long container.

    Attributes:
        generators: The random generators that were met, or that the methods of ``classes`` name.
        classes: Those of the objects that were entered.
        variables: The globals, class attributes and closures that are restored.
    """

    def __init__(
        self,
        refusal: Refusal,
        copied: Collection[int] = (),
        stand_ins: Mapping[int, Any] | None = None,
        is_data: bool = False,
    ) -> None:
        self.generators: list[Any] = []
        self.classes: dict[type, None] = {}
        self._refusal, self._is_data, self._undo = refusal, is_data, ExitStack()
        self.tensors = TensorStandIns(copied, self._undo)
        self._visited = {key: (None, each) for key, each in (stand_ins or {}).items()}
        self._saved: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        self._names = {"_modules"}
        self._waiting: deque[tuple[Any, _Route]] = deque()
        self._bulky: list[tuple[_Route, Callable[[_Route], None]]] = []

    @contextmanager
    def of(self, *roots: Any) -> Iterator[None]:
        self._threads = OtherThreads()
        self.variables = SavedVariables(roots, self._threads, self._undo)
        with self._undo:
            try:
                for root in roots:
                    self._visit_root(root, _Route(None if self._is_data else ""))
                self._walk()
                self._guard_libraries()
                with caches_kept(self.variables.found.values()), self.tensors.kept():
                    yield
            finally:
                self._restore()

    def _restore(self) -> None:
        self._bulky.clear()  # a cycle, which would keep the stand-ins' memory
        for container in filter(None, self._empty):
            container.clear()
        remaining = iter(self._saved)
        try:
            for container, saved in remaining:
                restore(container, saved)
        except Exception:  # the others are still to be restored
            self._saved = list(remaining)
            self._restore()
            raise

    def _visit_root(self, root: Any, route: _Route) -> None:
        is_shared = id(root) in self._threads.held
        if issubclass(type(root), _FIXED) or type(root) in ATOMS:
            self._keep_in_place([root], route)
        elif (can_redirect(root) or not is_shared) and self._first_visit(root, root):
            self._waiting.append((root, _Route(route.name, is_shared)))
            if is_shared:
                self._undo.enter_context(self._threads.redirected(root))

    def _keep_in_place(self, values: Iterable[Any], route: _Route) -> None:
        """Protects values that can have no stand-in, such as the arguments of a partial."""
        for value in values:
            if type(value) is Tensor:
                self.tensors.guard.watch(value)
            elif issubclass(type(value), np.ndarray):
                self.tensors.array(value, route.is_shared, is_fixed=True)
            else:
                self._stand_in(value, route)

    def _guard_libraries(self) -> None:
        """Notes the generators, and guards the streams, among the globals of libraries."""
        for variable in self.variables.add_rest(self.classes):
            kind: Any = type(value := variable.get())
            if issubclass(kind, GENERATORS):
                self._stand_in(value, _Route(None))
            elif not can_enter(kind):
                self.variables.put(variable, guarded(value, self._undo, self._refusal))

    def _walk(self) -> None:
        while self._waiting:
            while self._waiting:
                self._enter(*self._waiting.popleft())
            bulky, self._bulky = self._bulky, []
            for route, enter in bulky:
                if route.name is None or route.name in self._names:
                    enter(_Route(None, route.is_shared))
                else:
                    self._bulky.append((route, enter))

    def _first_visit(self, value: Any, stand_in: Any) -> bool:
        is_new = id(value) not in self._visited
        self._visited.setdefault(id(value), (value, stand_in))  # held, so that its id isn't reused
        return is_new

    def _stand_in(self, value: Any, route: _Route, is_buffer: bool = False) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) not in self._visited:
            route = _Route(route.name, True) if id(value) in self._threads.held else route
            self._first_visit(value, self._visit(value, route, is_buffer))
        return self._visited[id(value)][1]

    def _visit(self, value: Any, route: _Route, is_buffer: bool) -> Any:
        kind: Any = type(value)
        if kind in _USUALLY_EMPTY and not value and not route.is_shared:
            self._empty.append(value)
            return value
        if issubclass(kind, Tensor):
            return self._tensor(value, route, is_buffer)
        if issubclass(kind, np.ndarray):
            if value.dtype == object:
                self._bulky.append((route, functools.partial(self._keep_in_place, value.flat)))
            return self.tensors.array(value, route.is_shared, is_fixed=False)
        if issubclass(kind, tuple):
            parts = [self._stand_in(part, route) for part in value]
            is_rebuilt = (kind is tuple or hasattr(kind, "_make")) and not are_same(parts, value)
            return getattr(kind, "_make", tuple)(parts) if is_rebuilt else value
        if issubclass(kind, GENERATORS):
            self.generators.append(own := copy.deepcopy(value) if route.is_shared else value)
            return own
        if kind in (BuiltinMethodType, MethodWrapperType):
            owner = self._stand_in(value.__self__, route)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is MethodType:
            self._keep_in_place([value.__func__, value.__self__], route)
        elif kind is functools.partial:
            self._keep_in_place([value.func, *value.args, value.keywords], route)
        elif issubclass(kind, type | FunctionType | CachedFunction):
            self._waiting.append((value, route))
        elif not can_enter(kind):
            return guarded(value, self._undo, self._refusal, route.is_shared)
        else:
            return self._object(value, route)
        return value

    def _object(self, value: Any, route: _Route) -> Any:
        kind: Any = type(value)
        if route.is_shared and can_redirect(value):
            self._undo.enter_context(self._threads.redirected(value))
        elif route.is_shared and (kind is SimpleNamespace or not is_native(kind)):
            value = copy.copy(value)
        if is_dataset(kind):
            self._bulky.append((route, lambda route: self._waiting.append((value, route))))
        else:
            self._waiting.append((value, route))
        return value

    def _tensor(self, tensor: Tensor, route: _Route, is_buffer: bool) -> Tensor:
        is_plain = type(tensor) in (Tensor, nn.Parameter) or is_lazy(tensor)
        if not is_plain and package_of(type(tensor).__module__) == "torch":
            return tensor  # a shard, which FSDP looks after
        stand_in = self.tensors.stand_in(tensor, is_buffer, route.is_shared)
        if stand_in is tensor or vars(tensor):  # a quantised weight keeps its scales there
            vars(stand_in).update(vars(tensor))
            self._waiting.append((stand_in, route))
        return stand_in

    def _enter(self, value: Any, route: _Route) -> None:
        if issubclass(type(value), type | FunctionType | CachedFunction):
            self._enter_code(value, route)
            return
        if issubclass(type(value), CONTAINERS):
            self._enter_container(value, route)
        if type(value) not in CONTAINERS:
            self._enter_object(value, route)

    def _enter_container(self, container: Any, route: _Route, are_attributes: bool = False) -> None:
        saved = self._save(container)

        def replace_items(route: _Route) -> None:
            for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
                if type(value) not in ATOMS:
                    stand_in = self._stand_in(value, route.to(key) if are_attributes else route)
                    if stand_in is not value and not isinstance(container, set):
                        put(container, key, stand_in)

        if len(saved) > _LONG and not are_attributes:
            self._bulky.append((route, replace_items))
        else:
            replace_items(route)

    def _save(self, container: Any) -> dict[Any, Any] | list[Any]:
        saved = dict(container.items()) if isinstance(container, dict | Slots) else list(container)
        self._saved.append((container, saved))
        return saved

    def _enter_object(self, value: Any, route: _Route) -> None:
        kind: Any = type(value)
        if kind not in self.classes:
            self.classes[kind] = None
            self._names |= names_in_methods(kind)
            self._stand_in(kind, _Route(""))
        if (slots := Slots(value)).names:
            self._enter_container(slots, route, are_attributes=True)
        attributes = attributes_of(value)
        if not isinstance(attributes, dict) or not self._first_visit(attributes, attributes):
            return
        if isinstance(value, nn.Module):
            self._enter_module(value, attributes, route)
        self._enter_container(attributes, route, are_attributes=True)

    def _enter_module(self, module: nn.Module, attributes: dict[str, Any], route: _Route) -> None:
        self._undo.callback(_restore_class, module, type(module))  # a lazy module changes its own
        for name in ("_parameters", "_buffers"):
            if isinstance(real := attributes.get(name), dict):
                own = {k: self._stand_in(v, route, name == "_buffers") for k, v in real.items()}
                self._first_visit(real, ModuleStandIns(own, real))
        # The pass gets copies of these, but a hook's handle removes it from the real one.
        for name in _HOOKS if route.is_shared else ():
            if isinstance(hooks := attributes.get(name), dict):
                self._save(hooks)

    def _enter_code(self, code: Any, route: _Route) -> None:
        """Walks the variables, defaults and bases of a class or a function."""
        route = _Route(route.name)
        if type(code) is CachedFunction:
            self._keep_in_place([code.__wrapped__, *cached_values(code)], route)
            return
        if isinstance(code, type):
            self._stand_in(code.__bases__, route)
        elif package_of_code(code) in INFRASTRUCTURE:
            self._stand_in(getattr(code, "__wrapped__", None), route)
            return
        else:
            self._names |= names_in(code.__code__)
            self._keep_in_place(
                [*(code.__defaults__ or ()), code.__kwdefaults__, vars(code)], route
            )
        for variable in self.variables.keep(code):
            self._stand_in(unwrapped(value := variable.get()), route.to(variable.name))
            self.variables.put(variable, self._stand_in(value, route.to(variable.name)))


def _restore_class(module: nn.Module, kind: type) -> None:
    if type(module) is not kind:
        module.__class__ = kind
