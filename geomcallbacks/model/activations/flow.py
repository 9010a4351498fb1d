"""Following tensors through a step: which parts of the batch and which weights they come from."""

import inspect
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..data.batches import Leaf, leaves_of, plain
from ..task import IGNORE

_MIXING = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "linear", "embedding", "lstm"}
_MIXING |= {"gru", "rnn_tanh", "rnn_relu", "scaled_dot_product_attention"}
_MIXING |= {"multi_head_attention_forward", "embedding_bag"}
_FIRST_ONLY = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_RESHAPING = {"reshape", "view", "flatten", "unflatten", "view_as", "reshape_as"}
_COMPARING = {"eq", "ne", "gt", "__eq__", "__ne__", "__gt__"}
_DRAWING = ("rand", "normal_", "uniform_", "bernoulli", "multinomial")
_CHECKED = (functional.cross_entropy, functional.nll_loss, functional.binary_cross_entropy)


class PickedPosition(NamedTuple):
    """Records that one position was taken from a sequence, as in ``states[:, 0]``."""

    shape: tuple[int, ...]
    axis: int
    pool: str | None
    """``"first"``, ``"last"``, or ``None`` for any other."""
    depth: int


class Origin(NamedTuple):
    """Records which parts of the batch and which weights a tensor comes from."""

    leaves: frozenset[Leaf] = frozenset()
    """The parts of the batch on which it depends."""
    row_inputs: frozenset[Leaf] = frozenset()
    """Those that went through weights to become its rows, and weren't only attended to."""
    features: int | None = None
    """The axis that weights last wrote."""
    added: tuple[int, int] = (0, 0)
    """Positions, such as a class token, that were put before and after the batch's."""
    weights: int = 0
    """Has a bit for each use of weights that led to it. Later uses have higher bits."""
    ops: int = 0
    """Likewise for each ``BinaryOp``."""
    is_random: bool = False
    is_noisy: bool = False
    """Whether random numbers are in its values, and didn't only choose among them."""
    is_squashed: bool = False
    """Whether a sigmoid or a softmax has come since the last weights."""
    picks: frozenset[PickedPosition] = frozenset()

    @property
    def depth(self) -> int:
        """The number of the latest use of weights that led to it, or 0."""
        return self.weights.bit_length()

    def follows(self, depth: int) -> bool:
        """Returns whether that use of weights led to it."""
        return bool(self.weights << 1 >> depth & 1)


class BinaryOp(NamedTuple):
    """Records an operation on an activation and another tensor, as in a loss."""

    name: str
    activation: Tensor
    origin: Origin
    other: Tensor
    other_origin: Origin
    options: Mapping[str, Any]
    bit: int
    number: int | None
    """Among the calls of this function, if ``activation`` is its first argument."""

    @property
    def is_loss(self) -> bool:
        return self.name.endswith(("_loss", "_entropy", "_with_logits"))

    @property
    def is_against_data(self) -> bool:
        """Whether it compares the activation with something that has been through no weights."""
        return (self.is_loss or "sub" in self.name) and not self.other_origin.weights


class DataFlow(TorchFunctionMode):
    """Gives an ``Origin`` to the result of every torch call in its block.

    Attributes:
        batch: The tensors of the batch, by their places before the step could change those.
        depth: How often weights have been used.
        fed: The parts of the batch that have reached weights.
        ops: The ``BinaryOp``s after which no weights have come.
        compared: The parts of the batch that were compared with an integer, and with which.
        detaches: Whether a gradient was taken that can't be differentiated again.
    """

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self.depth, self.detaches, self._count = 0, False, 0
        self._calls: Counter[str] = Counter()
        self.fed: frozenset[Leaf] = frozenset()
        self.ops: list[BinaryOp] = []
        self.compared: set[tuple[Leaf, int]] = set()
        self._origins: Any = WeakIdKeyDictionary()
        self._subclassed: Any = WeakIdKeyDictionary()
        self._from_weights: Any = WeakIdKeyDictionary()
        self.batch = dict(leaves_of(batch))
        for leaf, tensor in self.batch.items():  # one tensor may have two places
            self._give(tensor, Origin(self.of(tensor).leaves | {leaf}))

    def of(self, value: Any) -> Origin:
        return (self._find(value) if isinstance(value, Tensor) else None) or Origin()

    def leaves(self, value: Any) -> frozenset[Leaf]:
        """Returns those on which any tensor in a container depends."""
        found = [value] if isinstance(value, Tensor) else [each for _, each in leaves_of(value)]
        return frozenset().union(*(self.of(each).leaves for each in found))

    def mark(self, tensor: Tensor, features: int) -> None:
        """Notes the output of a weighted layer, whose kernel may not be one of torch's."""
        origin = self.of(tensor)
        origin = origin._replace(features=features, row_inputs=origin.row_inputs or origin.leaves)
        self._give(tensor, self._weighted(origin))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self.detaches |= func is torch.autograd.grad and not kwargs.get("create_graph")
        if func in _CHECKED:
            _require_in_range(func, inspect.signature(func).bind(*args, **kwargs).arguments)
        result = func(*args, **kwargs)
        self._calls[name] += 1
        made = args[:1] if name == "__setitem__" else list(_tensors([result]))
        if name == "copy_" and result._base is not None:  # as in padding images to one size
            made = [result, result._base]
            args = (*args, result._base)
        if name.startswith(_DRAWING) or name == "normal":
            self._origins.update(dict.fromkeys(made, Origin(is_random=True, is_noisy=True)))
        elif made and not (name.startswith("new_") or name.endswith("_like")):
            given = list(_tensors(args[:1] if name in _FIRST_ONLY else [*args, *kwargs.values()]))
            self._follow(name, args, kwargs, given, made)
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, given: list[Tensor], made: Any) -> None:
        known = [(each, origin) for each in given if (origin := self._find(each))]
        has_weights = any(
            isinstance(x, torch.nn.Parameter) or x in self._from_weights for x in given
        )
        mixes = name in _MIXING or name.startswith("conv")
        if not known and not (mixes and has_weights):
            self._from_weights.update(dict.fromkeys(made if has_weights else ()))
            return
        if known and name in _COMPARING and type(args[-1]) is int and not known[0][1].row_inputs:
            self.compared |= {(leaf, args[-1]) for leaf in known[0][1].leaves}
        bit = self._note_op(name, known, kwargs)
        origins = [_derived(name, known, tensor, mixes and has_weights) for tensor in made]
        weights = self._weighted(origins[0]).weights if mixes and has_weights else None
        for tensor, origin in zip(made, origins, strict=True):
            origin = origin._replace(ops=origin.ops | bit)
            if weights:
                origin = origin._replace(weights=weights, is_squashed=False)
            elif name in ("cat", "concat", "concatenate"):
                origin = self._joined(origin, given, tensor)
            elif name == "__getitem__" and (pick := _pick(args[0], args[1], origin.depth)):
                origin = origin._replace(picks=origin.picks | {pick})
            self._give(tensor, origin)

    def _give(self, tensor: Tensor, origin: Origin) -> None:
        self._origins[tensor] = origin
        if type(tensor) is not Tensor and (memory := _memory_of(tensor)) is not None:
            self._subclassed[memory] = origin

    def _find(self, tensor: Tensor) -> Origin | None:
        """Returns a tensor's origin. Modes miss ``as_subclass``, so its results go by memory."""
        if (found := self._origins.get(tensor)) or not self._subclassed:
            return found
        return None if (memory := _memory_of(tensor)) is None else self._subclassed.get(memory)

    def _weighted(self, origin: Origin) -> Origin:
        self.ops = [each for each in self.ops if not origin.follows(each.origin.depth)]
        self.depth, self.fed = self.depth + 1, self.fed | origin.leaves
        return origin._replace(weights=origin.weights | 1 << self.depth - 1, is_squashed=False)

    def _note_op(self, name: str, known: list[tuple[Tensor, Origin]], options: Any) -> int:
        first = next((each for each in known if each[1].weights), None)
        if first and (other := next((each for each in known if each is not first), None)):
            self._count += 1
            number = self._calls[name] - 1 if first is known[0] else None
            self.ops.append(BinaryOp(name, *first, *other, options, 1 << self._count, number))
            return 1 << self._count
        return 0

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


def _require_in_range(loss: Any, arguments: Mapping[str, Any]) -> None:
    """Raises if a loss's arguments are out of range, which on a GPU would end the process."""
    scores, targets = plain(arguments["input"]), plain(arguments["target"])
    if loss is functional.binary_cross_entropy:
        holds = all(((x >= 0) & (x <= 1)).all() for x in (scores, targets))
    else:
        is_class = (targets >= 0) & (targets < scores.shape[min(1, scores.ndim - 1)])
        is_ignored = targets == arguments.get("ignore_index", IGNORE)
        holds = targets.is_floating_point() or bool((is_class | is_ignored).all())
    if not holds:
        raise ValueError(f"the arguments of its {loss.__name__} are out of range")


def _memory_of(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction(), suppress(RuntimeError, NotImplementedError):
        return tensor.untyped_storage()
    return None


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _pick(source: Tensor, index: Any, depth: int) -> PickedPosition | None:
    parts = index if isinstance(index, tuple) else (index,)
    axis = next((n for n, x in enumerate(parts) if not isinstance(x, slice)), None)
    if not depth or source.ndim != 3 or axis is None or type(parts[axis]) is not int:
        return None
    return PickedPosition(
        tuple(source.shape), axis, {0: "first", -1: "last"}.get(parts[axis]), depth
    )


def _derived(
    name: str, known: list[tuple[Tensor, Origin]], result: Tensor, uses_weights: bool
) -> Origin:
    origins = [origin for _, origin in known]
    main = next((origin for origin in origins if origin.row_inputs), (origins or [Origin()])[0])
    is_squashing = "sigmoid" in name or "softmax" in name
    found = Origin(
        frozenset().union(*(origin.leaves for origin in origins)),
        added=main.added,
        weights=reduce(operator.or_, (origin.weights for origin in origins), 0),
        ops=reduce(operator.or_, (origin.ops for origin in origins), 0),
        is_random=any(origin.is_random for origin in origins),
        is_noisy=any(origin.is_noisy and x.is_floating_point() for x, origin in known),
        is_squashed=is_squashing or any(origin.is_squashed for origin in origins),
        picks=frozenset().union(*(origin.picks for origin in origins)),
    )
    if uses_weights or (name in _MIXING and main.row_inputs):
        features = 1 if name.startswith("conv") else result.ndim - 1
        return found._replace(row_inputs=main.row_inputs or main.leaves, features=features)
    row_inputs = frozenset().union(*(origin.row_inputs for origin in origins))
    sources = [(each, origin.features) for each, origin in known if origin.features is not None]
    largest = max((each.numel() for each, _ in sources), default=0)
    axes = {_axis(name, each, axis, result) for each, axis in sources if each.numel() == largest}
    return found._replace(
        row_inputs=main.row_inputs if name == "einsum" else row_inputs,
        features=axes.pop() if len(axes) == 1 else None,
    )


def _axis(name: str, source: Tensor, axis: int, result: Tensor) -> int | None:
    """Returns where an axis of the source is in the result."""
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
    return (memory := _memory_of(source)) is not None and memory is _memory_of(result)
