"""Protecting tensors and arrays: by a copy while that is cheap, and else as they are written."""

import functools
import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

COPIED_BYTES = 2**27  # of weights, and as many of plain tensors and arrays
_TINY = 4096  # bytes; a copy costs no more than an alias
_LOCKED = "read-only"  # in the error of any library that would write to such an array
_locked_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_written_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
P = ParamSpec("P")
T = TypeVar("T")
_OPERATORS = "add and floordiv lshift mod mul or pow rshift sub truediv xor".split()  # noqa: SIM905
# NumPy gets the memory itself, and what it then writes can't be seen.
_WRITING = {"__setitem__", "__array__", "numpy", *(f"__i{name}__" for name in _OPERATORS)}


class TensorStandIns:
    """Makes the stand-ins of one snapshot, and has ``undo`` put back what still gets through.

    Args:
        copied: The ids of the weights and large tensors whose stand-ins need their own storage.

    Attributes:
        large: The plain tensors that weren't copied.
    """

    def __init__(self, copied: Collection[int], undo: ExitStack) -> None:
        self._copied, self._undo, self._room = copied, undo, COPIED_BYTES
        self._weights: list[Tensor] = []
        self._locked: dict[int, Any] = {}
        self.guard = WriteGuard()
        self.large: list[Tensor] = []

    def stand_in(self, tensor: Any, is_buffer: bool, is_shared: bool) -> Tensor:
        """Returns a tensor's stand-in. A parameter's shares its storage.

        A subclass stays in place, since only it can make another of its kind.
        """
        kind: Any = type(tensor)
        if is_lazy(tensor):
            return kind(tensor.requires_grad, tensor.data.device, tensor.data.dtype)
        if kind is Tensor and _is_freed(tensor):
            return tensor
        if kind is Tensor:
            is_copied = is_buffer or tensor.layout != torch.strided or self._affords(tensor.nbytes)
            if is_copied or id(tensor) in self._copied:
                return tensor.detach().clone()
            self.large.append(tensor)
            return self.guard.watch(tensor.data)
        if kind is nn.Parameter and id(tensor) in self._copied:
            return nn.Parameter(tensor.data.clone(), tensor.requires_grad)
        if (data := plain_data(tensor)) is not None:
            # Comparing them afterwards would undo what another thread or process has learnt.
            is_shared |= data.is_cpu and data.is_shared()
            self.guard.watch(data) if is_shared else self._weights.append(_comparable(data))
        if kind is nn.Parameter:
            return nn.Parameter(tensor.data, tensor.requires_grad)
        self._undo.callback(_restore_subclass, tensor, data, tensor.requires_grad)
        return tensor

    def array(self, array: Any, is_shared: bool, is_fixed: bool) -> Any:
        """Returns an array's stand-in.

        That of a large one is a read-only view, until ``retry_if_read_only`` finds that it is
        written.
        """
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) in _locked_arrays and not array.flags.writeable:
            array.flags.writeable = True  # our stand-in, which val_dataloader put in a Dataset
        if not array.flags.writeable or isinstance(array, np.memmap):  # that is a file
            return array
        if not (is_fixed or self._affords(array.nbytes) or id(owner) in _written_arrays):
            self._locked[id(owner)] = _locked_arrays[id(owner)] = owner
            self.guard.watch_array(owner)
            (locked := array.view()).flags.writeable = False
            return locked
        # Memory that NumPy and torch don't own may be another process's too.
        if not is_fixed and (is_shared or not isinstance(owner.base, Tensor | None)):
            return array.copy()
        self._undo.callback(_restore_array, array, array.copy())
        return array

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes the block's writes. Enter it once all stand-ins are made."""
        with ExitStack() as stack:
            if sum(weight.nbytes for weight in self._weights) <= COPIED_BYTES:
                stack.callback(_restore_weights, [(w, w.clone()) for w in self._weights])
            else:
                for weight in self._weights:
                    self.guard.watch(weight)
            if self._locked:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            stack.enter_context(self.guard.undoing())
            try:
                yield
            except Exception as error:
                if _LOCKED in str(error):
                    _written_arrays.update(self._locked)
                raise

    def _affords(self, size: int) -> bool:
        affords = size <= max(self._room, _TINY)
        self._room -= size * affords
        return affords


def retry_if_read_only(action: Callable[P, T]) -> Callable[P, T]:
    """Repeats an action that failed to write to a large array. It then gets a copy."""

    @functools.wraps(action)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        known = dict(_written_arrays)  # which keeps them, or a new one might take an old id
        try:
            return action(*args, **kwargs)
        except Exception:
            if known.keys() >= set(_written_arrays):
                raise
        return action(*args, **kwargs)

    return run


def _is_freed(tensor: Tensor) -> bool:
    """Returns whether it is a view of memory that FSDP has given back. Reading it would crash."""
    return _address(tensor) == 0 and tensor.numel() > 0 and not tensor.is_meta


def _restore_subclass(tensor: Tensor, data: Tensor | None, requires_grad: bool) -> None:
    now = plain_data(tensor)
    if data is not None and now is not None and form_of(now) != form_of(data):
        tensor.requires_grad_(False).data = data
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)


def _comparable(data: Tensor) -> Tensor:
    """Views one-byte types as ``uint8``, since few kernels take those of four bits."""
    return data.view(torch.uint8) if data.itemsize == 1 and not data.is_quantized else data


def _restore_weights(saved: list[tuple[Tensor, Tensor]]) -> None:
    """Puts back the weights that changed. Each device is asked once, as each read waits."""
    for device in {weight.device for weight, _ in saved}:
        pairs = [pair for pair in saved if pair[0].device == device]
        changed = torch.stack([weight.ne(before).any() for weight, before in pairs]).tolist()
        for weight, before in itertools.compress(pairs, changed):
            weight.copy_(before)


def _restore_array(array: Any, saved: Any) -> None:
    if array.shape != saved.shape:
        array.resize(saved.shape, refcheck=False)
    if array.flags.writeable and array.tobytes() != saved.tobytes():
        array[...] = saved


class WriteWatch(TorchDispatchMode):
    """Finds the parameters that a forward pass writes to, and sends those writes elsewhere.

    ``Embedding(max_norm=...)`` and ``weight.data.clamp_()`` write even in eval mode. One watched
    dry run tells later passes which parameters to copy, and whether the pass talks to other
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
        """Watches a read-only array, to which ``torch.from_numpy`` could still write."""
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
    """Returns a plain tensor on the same memory, unless it is sparse or has none of its own."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    plain = tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor)
    return plain.data if _address(plain) else None


def form_of(data: Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for tensors that show the same memory in the same way."""
    return data.data_ptr(), data.dtype, data.shape, data.stride()


def _address(tensor: Any) -> int | None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        with suppress(RuntimeError):  # it is batched by vmap
            return int(tensor.untyped_storage().data_ptr())
    return None
