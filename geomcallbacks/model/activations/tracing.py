"""One rehearsal of the forward pass, to learn which modules run and what they produce."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..data.batches import first_tensor
from ..data.layout import Fold, Layout
from ..names import named_modules
from .flow import Flow, Origin

OUTPUT = "output"
INPUT_SUFFIX = ".input"
POOL_IT = "Say how to pool it with HeldOut(pool=lambda output, batch: ...)"


@dataclass(eq=False)
class Site:
    """A place where activations can be read: a module's output or input, or the model's output.

    Attributes:
        shape, positions: In the rehearsal. ``positions`` is ``None`` for one row an example.
        foreign_masks: Those that belong to another sequence than this site's.
        follows_output: Whether its positions are those of the output. An encoder's aren't.
        doubt: Why its rows may be pooled wrongly, and the remedy.
    """

    name: str
    module: nn.Module | None
    is_input: bool
    shape: tuple[int, ...]
    origin: Origin
    is_packed: bool = False
    calls: int = 1
    layout: Layout = field(default_factory=Layout)
    positions: int | None = None
    foreign_masks: frozenset[Any] = frozenset()
    follows_output: bool = True
    doubt: str | None = None

    @property
    def width(self) -> int:
        others = [size for axis, size in enumerate(self.shape) if axis != self.layout.examples]
        features = self.layout.features
        return (others or [1])[-1] if features in (None, -1) else self.shape[features or 0]

    def why_not_pooled(self, pool: str) -> str | None:
        if self.layout.fold is not Fold.UNKNOWN or self.is_packed or pool == "tokens":
            return None
        return (
            f"the rows of layer {self.name!r} can't be traced to examples, so all count. {POOL_IT}"
        )


@dataclass
class Trace:
    """The sites that gave a floating-point tensor, in the order in which they first did.

    Attributes:
        sums: Of each site's slices along its first axis, by which two passes are compared.
        widths: For each site, that of the latest weighted layer.
    """

    flow: Flow
    sites: dict[str, Site] = field(default_factory=dict)
    sums: dict[str, Tensor] = field(default_factory=dict)
    widths: dict[str, int | None] = field(default_factory=dict)
    last_leaf: nn.Module | None = None
    last_weighted: nn.Module | None = None
    _width: int | None = None

    def record(self, name: str, module: nn.Module | None, is_input: bool, value: Any) -> None:
        tensor = first_tensor(value)
        if tensor is None or not tensor.is_floating_point():
            return
        origin = self.flow.of(tensor)
        if module is not None and is_weighted(module):
            axis = 1 if is_convolution(module) and tensor.ndim > 1 else tensor.ndim - 1
            if is_input:
                origin = origin._replace(features=axis) if origin.features is None else origin
            else:
                self.flow.mark(tensor, axis if origin.features is None else origin.features)
                origin, self.last_weighted = self.flow.of(tensor), module
                self._width = tensor.shape[origin.features or 0]
        if (
            module is not None
            and not is_input
            and (is_weighted(module) or not [*module.children()])
        ):
            self.last_leaf = module
        if name in self.sites:
            self.sites[name].calls += 1
            return
        is_packed = packed_in(value) is not None
        self.sites[name] = Site(name, module, is_input, tuple(tensor.shape), origin, is_packed)
        self.widths[name] = self._width
        if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
            self.sums[name] = tensor.detach().abs().reshape(len(tensor), -1).float().sum(1)


def packed_in(value: Any) -> PackedSequence | None:
    """If that is the first thing in what a module takes or gives."""
    while isinstance(value, tuple | list) and value and not isinstance(value, PackedSequence):
        value = value[0]
    return value if isinstance(value, PackedSequence) else None


def is_convolution(module: nn.Module) -> bool:
    return hasattr(module, "kernel_size") and hasattr(module, "out_channels")


def is_weighted(module: nn.Module) -> bool:
    """True for a layer that mixes features (linear, convolution, recurrent), unlike a norm."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    if isinstance(module, nn.Linear | nn.RNNBase) or hasattr(module, "out_channels"):
        return not any(isinstance(child, nn.modules.conv._ConvNd) for child in module.children())
    return not [*module.children()] and any(p.ndim > 1 for p in module.parameters())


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
def traced(model: nn.Module, batch: Any) -> Iterator[Trace]:
    trace = Trace(Flow(batch))
    modules = named_modules(model)
    with ExitStack() as stack:
        for name, module in modules.items():
            if not name or isinstance(module, torch.jit.ScriptModule):
                continue
            stack.enter_context(hooked(module, False, partial(trace.record, name, module, False)))
            if (input_name := name + INPUT_SUFFIX) not in modules:
                read = partial(trace.record, input_name, module, True)
                stack.enter_context(hooked(module, True, read))
        with trace.flow:
            yield trace
