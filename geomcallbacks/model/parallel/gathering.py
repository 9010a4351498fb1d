"""Showing a model whole weights, a few at a time, although each rank holds only pieces of them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from typing_extensions import Self

from geomcallbacks.checks import is_a

from ..isolation.containers import ModuleStandIns
from .communicator import Communicator
from .engines import fsdp2_modules, resharded
from .pieces import Piece, spread_weights

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Listing(NamedTuple):
    """Holds the placeholders of a model's spread weights.

    Attributes:
        pieces: By the id of each placeholder.
        stand_ins: The placeholders, by their own ids and by those of what they stand for.
    """

    pieces: dict[int, Piece]
    stand_ins: dict[int, Tensor]


@contextmanager
def listed(root: nn.Module) -> Iterator[Listing]:
    """Makes ``parameters()`` list each spread weight by a placeholder of its whole shape."""
    with ExitStack() as stack:
        stack.enter_context(resharded(fsdp2_modules(root)))
        placeholders: dict[Piece, Tensor] = {}
        slots: defaultdict[nn.Module, dict[str, Any]] = defaultdict(dict)
        stand_ins: dict[int, Tensor] = {}
        for (module, name), piece in spread_weights(root).items():
            if piece not in placeholders:
                placeholders[piece] = _placeholder(piece, piece.values().dtype)
            own = slots[module][name] = placeholders[piece]
            stand_ins |= {id(own): own, id(piece.parameter): own}
            if name in vars(module):  # FSDP1's view, whose memory may have been freed
                stack.callback(vars(module).__setitem__, name, vars(module).pop(name))
        for module in root.modules() if slots else ():
            real = module._parameters
            kept = {name: x for name, x in real.items() if not hasattr(x, "_is_flat_param")}
            stack.callback(vars(module).__setitem__, "_parameters", real)
            vars(module)["_parameters"] = ModuleStandIns(kept | slots.get(module, {}), real)
        yield Listing({id(x): piece for piece, x in placeholders.items()}, stand_ins)


def _placeholder(piece: Piece, dtype: torch.dtype) -> Tensor:
    """Returns a parameter that takes no memory. It is NaN, so that nothing false comes of it."""
    one = torch.full((), torch.nan, device=piece.device).to(dtype)
    return nn.Parameter(one.expand(piece.shape), piece.parameter.requires_grad)


@dataclass(eq=False)
class Slice:
    """Holds this rank's share of a weight that is differentiated, whatever its piece is."""

    leaf: Tensor
    shape: torch.Size
    length: int
    """Of the longest rank's."""

    @classmethod
    def of(cls, whole: Tensor, comm: Communicator) -> "Slice":
        length = -(-whole.numel() // comm.size)
        own = whole.detach().flatten()[comm.rank * length :][:length]
        return cls(own.to(comm.device, copy=True).requires_grad_(), whole.shape, length)

    def whole(self, rows: Tensor) -> Tensor:
        """Builds the weight from every rank's padded slice, in memory of its own."""
        return rows.flatten()[: self.shape.numel()].clone().view(self.shape)


def joined(slices: Sequence[Slice]) -> Tensor:
    return torch.cat([pad(each.leaf, (0, each.length - len(each.leaf))) for each in slices])


class GatherShards(torch.autograd.Function):
    """Stacks every rank's piece as a row. It is linear, and ``SumShards`` is its transpose."""

    @staticmethod
    def forward(
        ctx: Any, piece: Tensor, comm: Communicator, number: int, is_weights: bool
    ) -> Tensor:
        ctx.place = comm, number
        rows: Tensor
        if is_weights:
            rows = comm.fetch(number)
        else:
            rows = piece.new_zeros(comm.size, len(piece))
            rows[comm.rank] = piece
            rows = comm.sum(rows, 2 * number + 1)
        return rows

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> Any:
        return SumShards.apply(rows, *ctx.place), None, None, None


class SumShards(torch.autograd.Function):
    """Sums this rank's row over the ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, comm: Communicator, number: int) -> Tensor:
        ctx.place = comm, number
        return comm.sum(rows.clone(), 2 * number + 2)[comm.rank].clone()

    @staticmethod
    def backward(ctx: Any, piece: Tensor) -> Any:
        return GatherShards.apply(piece, *ctx.place, False), None, None


@dataclass
class _Unit:
    """Holds weights that are gathered together: of one block and dtype, all or none sliced."""

    path: str
    weights: list[Any] = field(default_factory=list)


class _View(NamedTuple):
    """Holds what autograd keeps of a gathered weight, in place of its values."""

    unit: int
    place: int
    layout: tuple[Any, ...]


class Gathering:
    """Gathers the weights of an isolated, listed model as it reads them.

    Args:
        pieces: By the id of each placeholder.
    """

    def __init__(self, root: nn.Module, comm: Communicator, pieces: Mapping[int, Piece]) -> None:
        self.comm, comm.serve = comm, self._serve
        self._slots, self._pieces = list(_slots(root)), pieces
        self._convert: Callable[[Tensor], Tensor] | None = None
        self.forget()
        self._install({})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()  # a cycle through the communicator would keep the weights alive

    def differentiate(
        self, chosen: Sequence[Tensor], convert: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Slices these parameters over the ranks, freezes the rest, and returns the own slices."""
        slices, self._convert = {}, convert
        for parameter in chosen:
            self.comm.wait()
            piece = self._pieces.get(id(parameter))
            whole = convert(piece.whole() if piece else parameter)
            slices[id(parameter)] = Slice.of(whole, self.comm)
        self.forget()
        self._install(slices)
        return [each.leaf for each in slices.values()]

    def forget(self) -> None:
        """Drops the gathered weights, which are in the last pass's graph. Call before each pass."""
        self._held: dict[int, list[Tensor]] = {}
        self._addresses: dict[int, tuple[int, int]] = {}

    def pack(self, tensor: Tensor) -> Tensor | _View:
        """Saves a gathered weight as a reference, so that no graph holds every module's weights."""
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            place = self._addresses.get(tensor.untyped_storage().data_ptr())
            if place and tensor.dtype == self._held[place[0]][place[1]].dtype:
                return _View(*place, (tensor.shape, tensor.stride(), tensor.storage_offset()))
        return tensor.detach()  # a saved output would otherwise keep its own graph alive

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, _View):
            return packed
        return self._weight(packed.unit, packed.place).detach().as_strided(*packed.layout)

    def _install(self, slices: Mapping[int, Slice]) -> None:
        units: dict[tuple[Any, ...], _Unit] = {}
        places: defaultdict[nn.Module, dict[str, tuple[int, int]]] = defaultdict(dict)
        for path, module, name, parameter in self._slots:
            piece = self._pieces.get(id(parameter))
            if weight := slices.get(id(parameter), piece):
                key = path, parameter.dtype, weight is piece
                unit = units.setdefault(key, _Unit(path))
                unit.weights += [weight] * (weight not in unit.weights)
                places[module][name] = list(units).index(key), unit.weights.index(weight)
            if piece and self._convert:  # a model may cast its inputs to the dtype that is listed
                dtype = self._convert(parameter.new_empty(0)).dtype
                module._parameters[name] = _placeholder(piece, dtype)
        self._units = list(units.values())
        for module, own in places.items():
            vars(module)["_parameters"] = _Slots(module._parameters, own, self._weight)
        self.comm.wait()  # a rank that has failed by now can't serve its pieces

    def _weight(self, number: int, place: int) -> Tensor:
        if number not in self._held:
            unit = self._units[number]
            # The modules around this one may still be running.
            self._held = {
                n: held
                for n, held in self._held.items()
                if unit.path.startswith(self._units[n].path)
            }
            self._held[number] = self._gathered(number)
            self._addresses = {
                weight.untyped_storage().data_ptr(): (n, index)
                for n, weights in self._held.items()
                for index, weight in enumerate(weights)
                if weight.numel()
            }
        return self._held[number][place]

    def _gathered(self, number: int) -> list[Tensor]:
        if isinstance((slices := self._units[number].weights)[0], Piece):
            return self.comm.fetch(number)
        with torch.enable_grad():
            rows = GatherShards.apply(joined(slices), self.comm, number, True)
            parts = rows.split([each.length for each in slices], 1)
            return [each.whole(own) for each, own in zip(slices, parts, strict=True)]

    @torch.no_grad()
    def _serve(self, number: int) -> Any:
        if isinstance((weights := self._units[number].weights)[0], Slice):
            return self.comm.stacked(joined(weights))
        if self._convert:
            return [self._convert(piece.whole()) for piece in weights]
        return [nn.Parameter(piece.whole(), piece.parameter.requires_grad) for piece in weights]


class _Slots(ModuleStandIns):
    """Gathers a parameter when it is read. Listing them gives the placeholders."""

    def __init__(
        self,
        slots: dict[str, Any],
        places: dict[str, tuple[int, int]],
        weight: Callable[[int, int], Tensor],
    ) -> None:
        super().__init__(dict(slots.items()), slots)
        self._places, self._weight = places, weight

    def __getitem__(self, name: str) -> Any:
        place = self._places.get(name)
        return self._weight(*place) if place else super().__getitem__(name)


def _slots(module: nn.Module, path: str = "", block: str = "") -> Iterator[tuple[Any, ...]]:
    """Yields each parameter, with the path of its innermost block, its owner and its name."""
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield block, module, name, parameter
    for name, child in module.named_children():
        is_block = isinstance(module, _LISTS) or is_a(
            child, "FSDPModule", "FullyShardedDataParallel"
        )
        yield from _slots(child, f"{path}{name}.", f"{path}{name}." if is_block else block)
