"""One rehearsal of the forward pass, to learn which modules run and what they produce."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..data.batches import first_tensor
from ..names import named_modules

OUTPUT = "output"
INPUT_SUFFIX = ".input"


@dataclass(eq=False)
class Site:
    """A place where activations can be read: a module's output or input, or the model's output."""

    name: str
    module: nn.Module | None
    is_input: bool
    shape: tuple[int, ...]
    channels_first: bool
    time_first: bool
    calls: int = 1


@dataclass
class Trace:
    """The sites that gave a floating-point tensor, in the order in which they first did."""

    examples: int
    sites: dict[str, Site] = field(default_factory=dict)
    last_leaf: nn.Module | None = None
    _last_weighted: nn.Module | None = None

    def record(self, name: str, module: nn.Module | None, is_input: bool, value: Any) -> None:
        tensor = first_tensor(value)
        if tensor is None or not tensor.is_floating_point():
            return
        if module is not None and not is_input:
            if is_weighted(module):
                self._last_weighted = module
            if is_weighted(module) or not any(module.children()):
                self.last_leaf = module
        if name in self.sites:
            self.sites[name].calls += 1
            return
        channels_first = self._is_channels_first(tensor)
        time_first = not channels_first and self._is_time_first(tensor, module)
        self.sites[name] = Site(
            name, module, is_input, tuple(tensor.shape), channels_first, time_first
        )

    def _is_channels_first(self, tensor: Tensor) -> bool:
        if tensor.ndim < 3:
            return False
        if getattr(self._last_weighted, "out_channels", None) == tensor.shape[1]:
            return True
        # ConvNeXt's blocks end in a Linear, and then move its features back to the front.
        features = getattr(self._last_weighted, "out_features", None)
        return tensor.ndim > 3 and features != tensor.shape[-1]

    def _is_time_first(self, tensor: Tensor, module: nn.Module | None) -> bool:
        if tensor.ndim != 3 or tensor.shape[1] != self.examples:
            return False
        if tensor.shape[0] != self.examples:
            return True
        # As many tokens as examples: only the layer itself can tell.
        parts = () if module is None else module.modules()
        return any(getattr(part, "batch_first", True) is False for part in parts)


def is_weighted(module: nn.Module) -> bool:
    """True for a layer that mixes features (linear, convolution, recurrent), unlike a norm."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    if isinstance(module, nn.Linear | nn.RNNBase) or hasattr(module, "out_channels"):
        return not any(isinstance(child, nn.modules.conv._ConvNd) for child in module.children())
    return not any(module.children()) and any(p.ndim > 1 for p in module.parameters())


@contextmanager
def hooked(module: nn.Module, is_input: bool, read: Callable[[Any], None]) -> Iterator[None]:
    """Call ``read`` with what goes into or comes out of ``module``."""
    if is_input:
        handle = module.register_forward_pre_hook(
            lambda _, args, kwargs: read((args, kwargs)), with_kwargs=True
        )
    else:
        handle = module.register_forward_hook(lambda _, __, output: read(output))
    with handle:
        yield


@contextmanager
def traced(model: nn.Module, examples: int) -> Iterator[Trace]:
    trace = Trace(examples)
    modules = named_modules(model)
    with ExitStack() as stack:
        for name, module in modules.items():
            if not name or isinstance(module, torch.jit.ScriptModule):
                continue
            stack.enter_context(hooked(module, False, partial(trace.record, name, module, False)))
            if (input_name := name + INPUT_SUFFIX) not in modules:
                read = partial(trace.record, input_name, module, True)
                stack.enter_context(hooked(module, True, read))
        yield trace
