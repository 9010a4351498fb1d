"""The default way from a batch to a call of the model."""

import inspect
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import nn

from geomcallbacks.errors import SetupError

from .data.batches import fields_of, is_mask_of
from .data.targets import LABEL_KEYS
from .names import named_modules

_UNIMPLEMENTED = ("LightningModule.forward", "_forward_unimplemented")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class DefaultForward:
    """``module(**batch)``, ``module(batch[0])`` or ``module(batch)``, fitted to its signature."""

    def __init__(self, model: nn.Module) -> None:
        self._path, self.module = _runnable(model)
        forward = named_modules(self.module)[""].forward  # not that of torch.compile's wrapper
        scripted = isinstance(self.module, torch.jit.ScriptModule)
        self._parameters = {} if scripted else dict(inspect.signature(forward).parameters)

    def __call__(self, batch: Any) -> Any:
        if keywords := self._keywords(batch):
            return self.module(**keywords)
        if isinstance(batch, tuple | list):
            return self.module(*batch[: self._count_arguments(batch)])
        return self.module(batch)

    def describe(self, batch: Any) -> str:
        if keywords := self._keywords(batch):
            arguments = ", ".join(f"{name}=..." for name in keywords)
        elif isinstance(batch, tuple | list):
            arguments = ", ".join(f"batch[{i}]" for i in range(self._count_arguments(batch)))
        else:
            arguments = "batch"
        return f"{self._path}({arguments})"

    def count_inputs(self, batch: tuple[Any, ...] | list[Any]) -> int:
        """One, or as many as ``forward`` requires, and a padding mask that follows them."""
        positional = [p for p in self._parameters.values() if p.kind in _POSITIONAL]
        count = max(1, sum(p.default is p.empty for p in positional))
        if count < min(len(positional), len(batch) - 1) and is_mask_of(batch[count], batch[0]):
            count += 1
        return min(count, len(batch))

    def _count_arguments(self, batch: tuple[Any, ...] | list[Any]) -> int:
        """A model that takes the targets too, as nanoGPT's does, is given them."""
        count = self.count_inputs(batch)
        following = [name for name, p in self._parameters.items() if p.kind in _POSITIONAL][count:]
        return count + (count < len(batch) and bool(set(following[:1]) & set(LABEL_KEYS)))

    def _keywords(self, batch: Any) -> dict[str, Any]:
        fields = fields_of(batch) or {}
        required = [p for p in self._parameters.values() if p.default is p.empty]
        if not (isinstance(batch, Mapping) or is_dataclass(batch) or len(required) > 1):
            return {}  # a graph has a field called batch
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            return dict(fields)
        return {name: value for name, value in fields.items() if name in self._parameters}


def _runnable(module: nn.Module, path: str = "module") -> tuple[str, nn.Module]:
    if getattr(module.forward, "__qualname__", None) not in _UNIMPLEMENTED:
        return path, module
    children = {
        name: child
        for name, child in module.named_children()
        if any(True for _ in child.parameters())
    }
    if len(children) == 1:
        [(name, child)] = children.items()
        return _runnable(child, f"{path}.{name}")
    example = next(iter(children), "net")
    raise SetupError(
        f"{type(module).__name__} has no forward, and {len(children)} children with parameters "
        f"({', '.join(children)}). Say which to measure with HeldOut(model={example!r}), or how to "
        f"run it with HeldOut(forward=lambda module, batch: module.{example}(batch[0]))."
    )
