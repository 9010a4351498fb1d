"""Finding out what a forward pass does besides computing."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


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
        self._owners = defaultdict(list)
        for parameter in model.parameters():
            self._owners[_address(parameter.data)].append(parameter)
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


def _address(tensor: Any) -> int | None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        return int(tensor.untyped_storage().data_ptr())
    return None
