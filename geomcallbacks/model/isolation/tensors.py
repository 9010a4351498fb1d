"""Protecting tensors and arrays: by a copy while that is cheap, and else as they are written."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .writes import WriteGuard, form_of, plain_data

COPIED_BYTES = 2**27  # of weights, and as many of plain tensors and arrays
_TINY = 4096  # bytes; a copy costs no more than an alias
_LOCKED = "read-only"  # in the error of any library that would write to such an array

_locked_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_written_arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
P = ParamSpec("P")
T = TypeVar("T")


class Tensors:
    """Makes the stand-ins of one snapshot, and has ``undo`` put back what still gets through.

    Args:
        copies: Whether the stand-in of a weight or a large tensor needs storage of its own.

    Attributes:
        large: The plain tensors that weren't copied.
    """

    def __init__(self, copies: Callable[[Tensor], bool], undo: ExitStack) -> None:
        self._copies, self._undo, self._room = copies, undo, COPIED_BYTES
        self._weights: list[Tensor] = []
        self._locked: dict[int, Any] = {}
        self.guard = WriteGuard()
        self.large: list[Tensor] = []

    def stand_in(self, tensor: Any, is_buffer: bool, is_shared: bool) -> Tensor:
        """A parameter's shares its storage. A subclass has none, since only it can make another."""
        kind: Any = type(tensor)
        if is_lazy(tensor):
            return kind(tensor.requires_grad, tensor.data.device, tensor.data.dtype)
        if kind is Tensor:
            is_copied = is_buffer or tensor.layout != torch.strided or self._affords(tensor.nbytes)
            if is_copied or self._copies(tensor):
                return tensor.detach().clone()
            self.large.append(tensor)
            return self.guard.watch(tensor.data)
        if kind is nn.Parameter and self._copies(tensor):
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
        """A large one stands in read-only, until ``again_if_locked`` finds that it is written."""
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
        """Call once all stand-ins are made."""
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


def again_if_locked(action: Callable[P, T]) -> Callable[P, T]:
    """Repeats an action that failed to write to a large array. It then gets a copy."""

    @functools.wraps(action)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        known = len(_written_arrays)
        try:
            return action(*args, **kwargs)
        except Exception:
            if len(_written_arrays) <= known:
                raise
        return action(*args, **kwargs)

    return run


def _restore_subclass(tensor: Tensor, data: Tensor | None, requires_grad: bool) -> None:
    now = plain_data(tensor)
    if data is not None and now is not None and form_of(now) != form_of(data):
        tensor.requires_grad_(False).data = data
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)


def _comparable(data: Tensor) -> Tensor:
    """Few kernels take the types of four bits."""
    return data.view(torch.uint8) if data.itemsize == 1 and not data.is_quantized else data


def _restore_weights(saved: list[tuple[Tensor, Tensor]]) -> None:
    """Each read waits for a device, so each device is asked once which weights changed."""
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
