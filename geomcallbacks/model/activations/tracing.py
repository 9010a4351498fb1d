"""Tracing one run of a step, to learn which modules run and what they produce."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..data.batches import first_tensor, plain
from ..data.layout import Layout, RowOrder
from ..names import named_modules
from ..steps import Call, forward_watched
from .flow import DataFlow, Origin

OUTPUT = "output"
INPUT_SUFFIX = ".input"
POOL_IT = "Say how to pool it with HeldOut(pool=lambda output, batch: ...)"


@dataclass(eq=False)
class Site:
    """Describes where activations are read: a module's output or input, or the model's output.

    Attributes:
        shape, positions: In the dry run. ``positions`` is ``None`` for one row an example.
        is_preactivation: Whether no activation or norm came after the last weights that led to it.
        calls: How often it is read in a step.
        read: Which of its calls those are, if it also runs for another view or model.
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
    is_preactivation: bool = False
    calls: int = 1
    read: range | None = None
    layout: Layout = field(default_factory=Layout)
    positions: int | None = None
    foreign_masks: frozenset[Any] = frozenset()
    follows_output: bool = True
    is_padding_lost: bool = False
    doubt: str | None = None

    @property
    def width(self) -> int:
        others = [size for axis, size in enumerate(self.shape) if axis != self.layout.examples]
        features = self.layout.features
        return (others or [1])[-1] if features in (None, -1) else self.shape[features or 0]

    @property
    def is_flat(self) -> bool:
        """Whether it has one row of features for each example, whatever the batch."""
        has_features = self.origin.features is not None or len(self.shape) == 1
        return self.positions is None and self.layout.order is not RowOrder.UNKNOWN and has_features

    def why_not_pooled(self, pool: str) -> str | None:
        if self.is_padding_lost and not (pool in ("answer", "prompt") and self.follows_output):
            return f"the padding can't be located in layer {self.name!r}. {POOL_IT}"
        if self.layout.order is not RowOrder.UNKNOWN or self.is_packed or pool == "tokens":
            return None
        return (
            f"the rows of layer {self.name!r} can't be traced to examples, so all count. {POOL_IT}"
        )


class ModuleCall(NamedTuple):
    """Records a call that a step makes itself, or a call of a module that is to be kept.

    Attributes:
        given: The origin of its first argument.
        depth, layers: How often weights had been used by its end, and how often within it.
        is_piece, is_as_drawn: Whether it got a piece of a tensor of the batch, or that tensor.
    """

    name: str
    call: Call
    output: Any
    given: Origin
    depth: int
    layers: int
    is_outermost: bool
    is_trained: bool
    is_piece: bool
    is_as_drawn: bool


@dataclass
class Trace:
    """Records the sites that gave a floating-point tensor, in the order of their first calls.

    Attributes:
        sums: Of each site's slices along its first axis, by which two passes are compared.
        widths: For each site, that of the latest weighted layer.
        writers: By ``Origin.depth``, the weighted layer whose output has it.
        last_leaves: Likewise, the last module without parts or weights whose output has it.
    """

    flow: DataFlow
    most_layers: float
    untrained: Collection[nn.Module]
    sites: dict[str, Site] = field(default_factory=dict)
    sums: dict[str, Tensor] = field(default_factory=dict)
    widths: dict[str, int | None] = field(default_factory=dict)
    writers: dict[int, nn.Module] = field(default_factory=dict)
    last_leaves: dict[int, nn.Module] = field(default_factory=dict)
    calls: list[ModuleCall] = field(default_factory=list)
    last_layer: ModuleCall | None = None
    _counts: Counter[nn.Module] = field(default_factory=Counter)
    _entered: list[int] = field(default_factory=list)
    _views: dict[str, dict[int, Site]] = field(default_factory=dict)
    _outer_call: int = 0
    _width: int | None = None

    @property
    def is_in_pieces(self) -> bool:
        """Whether the step cuts the batch up, and runs the model on each piece."""
        main = self.main_call
        own = [
            x for x in self.calls if main and x.is_outermost and x.call.module is main.call.module
        ]
        return len(own) > 1 and any(each.is_piece for each in own)

    @property
    def main_call(self) -> ModuleCall | None:
        """The step's largest call of a module that it trains."""
        calls = [each for each in self.calls if each.is_outermost]
        return max(calls, key=lambda each: (each.is_trained, each.layers), default=None)

    def keep_views_behind(self, end: Origin) -> None:
        """Limits each site that several of the step's calls run to the first that leads here."""
        for name, by_call in self._views.items():
            if len(views := list(by_call.values())) > 1:
                n = next((n for n, x in enumerate(views) if end.follows(x.origin.depth)), 0)
                first = sum(each.calls for each in views[:n])
                self.sites[name] = replace(views[n], read=range(first, first + views[n].calls))

    def writer_of(self, origin: Origin) -> nn.Module | None:
        """Returns the last weighted layer that had a part in a tensor."""
        return next((x for n, x in reversed(self.writers.items()) if origin.follows(n)), None)

    def ends_in_weights(self, origin: Origin) -> bool:
        """Returns whether no activation or norm followed the last weights behind a tensor."""
        return origin.depth not in self.last_leaves

    def record(self, name: str, module: nn.Module | None, is_input: bool, value: Any) -> None:
        tensor = first_tensor(value)
        if tensor is None or not tensor.is_floating_point():
            return
        origin = self.flow.of(tensor)
        if module is not None and is_weighted(module):
            origin = self._at_weights(module, tensor, is_input)
        elif module is not None and not is_input and not [*module.children()]:
            self.last_leaves[origin.depth] = module
        views = self._views.setdefault(name, {})
        if self._outer_call not in views:
            facts = packed_in(value) is not None, self.ends_in_weights(origin)
            views[self._outer_call] = Site(
                name, module, is_input, tuple(tensor.shape), origin, *facts, 0
            )
        views[self._outer_call].calls += 1
        if site := self.sites.get(name):
            site.calls += 1
            return
        self.sites[name], self.widths[name] = replace(views[self._outer_call]), self._width
        if type(bare := plain(tensor)) is Tensor and bare.layout == torch.strided and bare.numel():
            with torch._C.DisableTorchFunction():  # or following these would take half the time
                self.sums[name] = bare.detach().abs().reshape(len(bare), -1).float().sum(1)

    def enter(self) -> None:
        self._outer_call += not self._entered
        self._entered.append(self.flow.depth)

    def leave(self, name: str, module: nn.Module, is_kept: bool, given: Any, output: Any) -> None:
        call, began = Call(module, self._counts[module]), self._entered.pop()
        self._counts[module] += 1
        if self._entered and not (is_kept or is_weighted(module)):
            return
        origin, depth = self.flow.of(first := first_tensor(given)), self.flow.depth
        sizes = [self.flow.batch[leaf].numel() for leaf in origin.leaves if not origin.weights]
        is_piece = first is not None and first.numel() < max(sizes, default=0)
        is_as_drawn = any(first is each for each in self.flow.batch.values())
        is_trained = module not in self.untrained and any(
            x.requires_grad for x in module.parameters()
        )
        facts = depth, depth - began, not self._entered, is_trained, is_piece, is_as_drawn
        made = ModuleCall(name, call, output, origin, *facts)
        self.calls += [made] if is_kept or not self._entered else []
        self.last_layer = made if is_weighted(module) else self.last_layer

    def _at_weights(self, module: nn.Module, tensor: Tensor, is_input: bool) -> Origin:
        origin = self.flow.of(tensor)
        is_convolution = hasattr(module, "kernel_size") and hasattr(module, "out_channels")
        axis = 1 if is_convolution and tensor.ndim > 1 else tensor.ndim - 1
        features = axis if origin.features is None else origin.features
        if is_input:
            return origin._replace(features=features)
        if len(self.writers) >= self.most_layers:
            raise RuntimeError("it runs the model far more often than a training step does")
        self.flow.mark(tensor, features)
        self.writers[self.flow.depth], self._width = module, tensor.shape[features]
        return self.flow.of(tensor)


def packed_in(value: Any) -> PackedSequence | None:
    """Returns the packed sequence that comes first in a module's input or output, if any."""
    while isinstance(value, tuple | list) and value and not isinstance(value, PackedSequence):
        value = value[0]
    return value if isinstance(value, PackedSequence) else None


def is_weighted(module: nn.Module) -> bool:
    """Returns whether a layer mixes features (linear, convolution, recurrent), unlike a norm."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    if isinstance(module, nn.Linear | nn.RNNBase) or hasattr(module, "out_channels"):
        parts = [*module.modules()][1:]  # whole networks have ``out_channels`` too
        return not any(isinstance(each, nn.modules.conv._ConvNd | nn.ModuleList) for each in parts)
    return not [*module.children()] and any(p.ndim > 1 for p in module.parameters())


@contextmanager
def hooked(module: nn.Module, is_input: bool, read: Callable[[Any], None]) -> Iterator[None]:
    """Calls ``read`` with what goes into or comes out of ``module``."""
    if is_input:
        handle = module.register_forward_pre_hook(
            lambda _, args, kwargs: read((args, kwargs)), with_kwargs=True
        )
    else:
        handle = module.register_forward_hook(lambda _, __, output: read(output))
    with handle:
        yield


@contextmanager
def traced(
    model: nn.Module,
    batch: Any,
    kept: Collection[Any],
    most_layers: float,
    untrained: Collection[nn.Module],
) -> Iterator[Trace]:
    """Traces what the block does with a model. The results of ``kept`` modules are kept too."""
    trace = Trace(DataFlow(batch), most_layers, untrained)
    modules = named_modules(model)
    with ExitStack() as stack:
        for name, module in modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if next(module.parameters(), None) is not None:
                leave = partial(trace.leave, name, module, module in kept)
                stack.enter_context(forward_watched(module, leave, trace.enter))
            if name:
                stack.enter_context(
                    hooked(module, False, partial(trace.record, name, module, False))
                )
            if name and (input_name := name + INPUT_SUFFIX) not in modules:
                read = partial(trace.record, input_name, module, True)
                stack.enter_context(hooked(module, True, read))
        with trace.flow:
            yield trace
