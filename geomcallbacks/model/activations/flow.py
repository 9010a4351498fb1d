"""Following tensors through a pass: which parts of the batch they come from, and how."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..data.batches import Leaf, leaves_of

_MIXING = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "embedding", "lstm"}
_MIXING |= {"gru", "rnn_tanh", "rnn_relu", "scaled_dot_product_attention"}
_MIXING |= {"multi_head_attention_forward", "embedding_bag"}
_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_RESHAPING = {"reshape", "view", "flatten", "unflatten", "view_as", "reshape_as"}
_COMPARING = {"eq", "ne", "gt", "__eq__", "__ne__", "__gt__"}


class Origin(NamedTuple):
    """What is known of a tensor."""

    leaves: frozenset[Leaf] = frozenset()
    """The parts of the batch on which it depends."""
    stream: frozenset[Leaf] = frozenset()
    """Those that went through weights to become its rows, and weren't only attended to."""
    features: int | None = None
    """The axis that weights last wrote."""
    added: tuple[int, int] = (0, 0)
    """Positions, such as a class token, that were put before and after the batch's."""


class Flow(TorchFunctionMode):
    """Gives an ``Origin`` to the result of every torch call in its block.

    Attributes:
        compared: The parts of the batch that were compared with an integer, and with which.
    """

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self.compared: set[tuple[Leaf, int]] = set()
        self._origins: Any = WeakTensorKeyDictionary()
        for leaf, tensor in leaves_of(batch):  # one tensor may have two places
            self._origins[tensor] = Origin(self.of(tensor).leaves | {leaf})

    def of(self, value: Any) -> Origin:
        return self._origins.get(value, Origin()) if isinstance(value, Tensor) else Origin()

    def leaves(self, value: Any) -> frozenset[Leaf]:
        """Those on which any tensor in a container depends."""
        found = [value] if isinstance(value, Tensor) else [each for _, each in leaves_of(value)]
        return frozenset().union(*(self.of(each).leaves for each in found))

    def mark(self, tensor: Tensor, features: int) -> None:
        """For the output of a layer whose kernel isn't one of torch's."""
        origin = self.of(tensor)
        stream = origin.stream or origin.leaves
        self._origins[tensor] = origin._replace(features=features, stream=stream)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name = getattr(func, "__name__", "")
        made = args[:1] if name == "__setitem__" else list(_tensors([result]))
        if not made or name.startswith("new_") or name.endswith("_like"):
            return result
        given = list(_tensors(args[:1] if name in _FIRST_ONLY else [*args, *kwargs.values()]))
        known = [(each, self._origins[each]) for each in given if each in self._origins]
        if known and name in _COMPARING and type(args[-1]) is int and not known[0][1].stream:
            self.compared |= {(leaf, args[-1]) for leaf in known[0][1].leaves}
        for tensor in made if known or name in _MIXING else ():
            origin = _derived(name, known, tensor, _has_weights(given))
            if name in ("cat", "concat", "concatenate"):
                origin = self._joined(origin, list(given), tensor)
            self._origins[tensor] = origin
        return result

    def _joined(self, origin: Origin, parts: list[Tensor], whole: Tensor) -> Origin:
        shapes = zip(parts[0].shape, whole.shape, strict=False)
        axis = next((axis for axis, (a, b) in enumerate(shapes) if a != b), None)
        own = [n for n, part in enumerate(parts) if self.of(part).leaves]
        if axis in (None, origin.features) or len(own) != 1:
            return origin
        sizes = [part.shape[axis] if part.ndim == whole.ndim else 0 for part in parts]
        before, after = origin.added
        added = before + sum(sizes[: own[0]]), after + sum(sizes[own[0] + 1 :])
        return origin._replace(added=added)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _has_weights(given: list[Tensor]) -> bool:
    return any(isinstance(each, torch.nn.Parameter) for each in given)


def _derived(
    name: str, known: list[tuple[Tensor, Origin]], result: Tensor, has_weights: bool
) -> Origin:
    origins = [origin for _, origin in known]
    leaves = frozenset().union(*(origin.leaves for origin in origins))
    main = next((origin for origin in origins if origin.stream), (origins or [Origin()])[0])
    is_convolution = name.startswith("conv") and has_weights
    if is_convolution or (name in _MIXING and (has_weights or main.stream)):
        features = 1 if is_convolution else result.ndim - 1
        return Origin(leaves, main.stream or main.leaves, features, main.added)
    stream = frozenset().union(*(origin.stream for origin in origins))
    stream = main.stream if name == "einsum" else stream
    sources = [(each, origin.features) for each, origin in known if origin.features is not None]
    largest = max((each.numel() for each, _ in sources), default=0)
    axes = {_follow(name, each, axis, result) for each, axis in sources if each.numel() == largest}
    return Origin(leaves, stream, axes.pop() if len(axes) == 1 else None, main.added)


def _follow(name: str, source: Tensor, axis: int, result: Tensor) -> int | None:
    """Where an axis of the source is in the result."""
    if source.is_nested or result.is_nested or axis >= source.ndim:
        return None
    size, axes = source.shape[axis], range(result.ndim)
    found = [each for each in axes if result.shape[each] == size]
    if name in _RESHAPING:
        inner = math.prod(source.shape[axis + 1 :])
        ends = [each for each in axes if math.prod(result.shape[each + 1 :]) == inner]
        found = [each for each in ends if (result.shape[each] > 1) == (size > 1)] or found
    elif _is_view(source, result) and size > 1:
        found = [n for n in axes if result.stride(n) == source.stride(axis) and result.shape[n] > 1]
    elif result.ndim == source.ndim and (axis in found or name != "einsum") and size > 1:
        found = [axis]
    return found[0] if len(found) == 1 else axis if size == 1 and axis in found else None


def _is_view(source: Tensor, result: Tensor) -> bool:
    if not all(type(each) is Tensor and each.layout == torch.strided for each in (source, result)):
        return False
    try:
        return source.untyped_storage().data_ptr() == result.untyped_storage().data_ptr()
    except RuntimeError:  # within vmap
        return False
