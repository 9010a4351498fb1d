"""Seeing what a forward pass writes: closely in a rehearsal, and cheaply in every pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_OPERATORS = "add and floordiv lshift mod mul or pow rshift sub truediv xor".split()  # noqa: SIM905
# NumPy gets the memory itself, and what it then writes can't be seen.
_WRITING = {"__setitem__", "__array__", "numpy", *(f"__i{name}__" for name in _OPERATORS)}


class WriteWatch(TorchDispatchMode):
    """Finds the parameters that a forward pass writes to, and sends those writes elsewhere.

    ``Embedding(max_norm=...)`` and ``weight.data.clamp_()`` write even in eval mode. One watched
    rehearsal tells later passes which parameters to copy, and whether the pass talks to other
    processes. Create it outside ``isolated``.
    """

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.written: set[int] = set()
        self.collectives = 0
        self._owners: defaultdict[int | None, list[Tensor]] = defaultdict(list)
        self.watch(model.parameters())

    def watch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._owners[_address(tensor.data)].append(tensor)
        self._owners.pop(None, None)

    @property
    def saw_collective(self) -> bool:
        return self.collectives > 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # flex_attention compiles itself, and refuses a mode that would watch that

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        given, kwargs = list(args), dict(kwargs or {})
        self.collectives += "c10d" in getattr(func, "namespace", "")
        declared = func._schema.arguments if hasattr(func, "_schema") else []
        for index, argument in enumerate(declared):
            if argument.alias_info is not None and argument.alias_info.is_write:
                if index < len(given):
                    given[index] = self._diverted(given[index])
                elif argument.name in kwargs:
                    kwargs[argument.name] = self._diverted(kwargs[argument.name])
        return func(*given, **kwargs)

    def _diverted(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._diverted(part) for part in value]
        owners = self._owners.get(_address(value), ())
        self.written.update(map(id, owners))
        return value.clone() if owners else value


if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
    # Older releases of torch refuse flex_attention under a mode that has no rule for it.
    _flex = torch.ops.higher_order.flex_attention
    _flex.py_impl(WriteWatch)(lambda _, *args, **kwargs: _flex(*args, **kwargs))


class WriteGuard(TorchFunctionMode):
    """Copies a part of a watched tensor just before it is written, and puts that back at the end.

    It goes by the names of torch's functions, which costs a tenth of what ``WriteWatch`` does.
    """

    def __init__(self) -> None:
        super().__init__()
        self._storages: set[int | None] = set()
        self._arrays: list[range] = []
        self._before: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def watch(self, tensor: Tensor) -> Tensor:
        self._storages.add(_address(tensor))
        return tensor

    def watch_array(self, array: Any) -> None:
        """``torch.from_numpy`` writes even to an array that is read-only."""
        self._arrays.append(range(array.ctypes.data, array.ctypes.data + array.nbytes))

    @contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            with self if self._storages or self._arrays else nullcontext():
                yield
        finally:
            for data, before in reversed(self._before.values()):
                data.copy_(before)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_in_place = name[-1:] == "_" != name[-2:-1] and name != "requires_grad_"
        if is_in_place or name in _WRITING or kwargs.get("inplace"):
            self._keep([*args, *kwargs.values()][:1])
        elif kwargs.get("max_norm") or getattr(getattr(func, "_schema", None), "is_mutable", False):
            self._keep([*args, *kwargs.values()])
        elif "out" in kwargs:
            self._keep([kwargs["out"]])
        return func(*args, **kwargs)

    def _keep(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._keep(value)
            elif isinstance(value, Tensor) and self._is_watched(data := plain_data(value)):
                assert data is not None
                data = data[tuple(slice(None if stride else 1) for stride in data.stride())]
                if (form := form_of(data)) not in self._before:
                    self._before[form] = data, data.to("cpu", copy=True)
            elif isinstance(value, Tensor):  # a quantised weight holds plain tensors
                self._keep(part for part in vars(value).values() if type(part) is Tensor)

    def _is_watched(self, data: Tensor | None) -> bool:
        if (address := _address(data)) is None:
            return False
        return address in self._storages or any(address in span for span in self._arrays)


def plain_data(tensor: Tensor) -> Tensor | None:
    """A plain tensor on the same memory, unless it is sparse, or has no memory of its own."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    plain = tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor)
    return plain.data if _address(plain) else None


def form_of(data: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that show the same memory in the same way."""
    return data.data_ptr(), data.dtype, data.shape, data.stride()


def _address(tensor: Any) -> int | None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        with suppress(RuntimeError):  # it is batched by vmap
            return int(tensor.untyped_storage().data_ptr())
    return None
