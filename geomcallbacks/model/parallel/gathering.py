"""A rank's slice of a weight, and the differentiable way from all ranks' slices to the whole."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from typing_extensions import Self

from geomcallbacks.checks import is_a

from .communicator import Communicator
from .fsdp import mesh_axis

_FSDP = "torch.distributed.fsdp"


@dataclass(eq=False)
class Shard:
    """Holds one of ``torch.chunk``'s pieces along ``axis``. The last ones may be short or empty."""

    local: Tensor
    listed: Tensor
    """What stands for the weight in ``parameters()``."""
    axis: int
    ranks: int
    device: torch.device

    @classmethod
    def of(
        cls, weight: Any, comm: Communicator, convert: Callable[[Tensor], Tensor], is_leaf: bool
    ) -> "Shard":
        listed: Any = convert(weight.detach())
        if is_a(weight, "DTensor"):
            axis, local = weight.placements[mesh_axis(weight)].dim, listed.to_local()
        else:
            rows = -(-len(torch.atleast_1d(weight)) // comm.size)
            axis, local = 0, torch.atleast_1d(listed)[comm.rank * rows :][:rows]
        return cls(local.detach().requires_grad_(is_leaf), listed, axis, comm.size, comm.device)

    @property
    def shape(self) -> list[int]:
        """The whole weight's shape, with the sharded axis first."""
        sizes = list(self.listed.shape) or [1]
        return [sizes.pop(self.axis), *sizes]

    @property
    def length(self) -> int:
        """The number of elements in the longest piece."""
        rows, *others = self.shape
        return -(-rows // self.ranks) * torch.Size(others).numel()

    def padded(self) -> Tensor:
        flat = self.local.movedim(self.axis, 0).flatten().to(self.device)
        return pad(flat, (0, self.length - len(flat)))

    def whole(self, pieces: Tensor) -> Tensor:
        """Builds the weight from every rank's padded piece, in memory of its own."""
        found = pieces.flatten()[: self.listed.numel()].view(self.shape).movedim(0, self.axis)
        return found.clone(memory_format=torch.contiguous_format).view(self.listed.shape)


def joined(shards: Sequence[Shard]) -> Tensor:
    return torch.cat([shard.padded() for shard in shards])


def gather_shards(shards: Sequence[Shard], comm: Communicator, number: int) -> list[Tensor]:
    """Returns the whole weights that the ranks serve under this number."""
    rows = GatherShards.apply(joined(shards), comm, number, True)
    pieces = rows.split([shard.length for shard in shards], 1)
    return [shard.whole(own) for shard, own in zip(shards, pieces, strict=True)]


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
    """Holds weights that are gathered together: of one module and dtype, all or none chosen."""

    path: str
    shards: list[Shard] = field(default_factory=list)


class _View(NamedTuple):
    """Holds what autograd keeps of a gathered weight, in place of its values."""

    unit: int
    place: int
    layout: tuple[Any, ...]


class Gathering:
    """Gathers an isolated model's weights in FSDP's place. Isolation undoes its changes.

    Args:
        chosen: The parameters to differentiate. Those that FSDP doesn't shard are sharded here.
        convert: Applied to each shard.

    Attributes:
        leaves: This rank's shards of the chosen parameters.
    """

    def __init__(
        self,
        root: nn.Module,
        comm: Communicator,
        chosen: list[nn.Parameter],
        convert: Callable[[Tensor], Tensor] = lambda shard: shard,
    ) -> None:
        self.comm, comm.serve = comm, self._serve
        self._held: dict[int, list[Tensor]] = {}
        self._addresses: dict[int, tuple[int, int]] = {}
        shards: dict[int, Shard] = {}
        units: dict[tuple[Any, ...], _Unit] = {}
        wanted = set(map(id, chosen))
        places: defaultdict[nn.Module, dict[str, tuple[int, int]]] = defaultdict(dict)
        for path, module, name, parameter in _slots(root):
            is_chosen = id(parameter) in wanted
            if is_chosen or is_a(parameter, "DTensor"):
                if id(parameter) not in shards:
                    shards[id(parameter)] = Shard.of(parameter, self.comm, convert, is_chosen)
                shard = shards[id(parameter)]
                unit = units.setdefault(key := (path, shard.local.dtype, is_chosen), _Unit(path))
                if shard not in unit.shards:
                    unit.shards.append(shard)
                places[module][name] = list(units).index(key), unit.shards.index(shard)
        self._units = list(units.values())
        self.leaves = [shards[id(parameter)].local for parameter in chosen]
        for module, own in places.items():
            vars(module)["_parameters"] = _Slots(module._parameters, own, self._weight, shards)
        for module in root.modules():
            _silence_fsdp(module)
        comm.wait()  # a rank that has failed by now can't serve its shards

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.forget()  # a cycle through the communicator would keep the weights alive

    def forget(self) -> None:
        """Drops the gathered weights, which are in the last pass's graph. Call before each pass."""
        self._held, self._addresses = {}, {}

    def pack(self, tensor: Tensor) -> Tensor | _View:
        """Saves a gathered weight as a reference, so that no graph holds every module's weights."""
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            place = self._addresses.get(tensor.untyped_storage().data_ptr())
            if place and tensor.dtype == self._held[place[0]][place[1]].dtype:
                return _View(*place, (tensor.shape, tensor.stride(), tensor.storage_offset()))
        return tensor.detach()  # a saved output would otherwise keep its own graph alive

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, _View):
            return packed
        return self._weight(packed.unit, packed.place).detach().as_strided(*packed.layout)

    def _weight(self, number: int, place: int) -> Tensor:
        if number not in self._held:
            unit = self._units[number]
            # The modules around this one may still be running.
            self._held = {
                n: held
                for n, held in self._held.items()
                if unit.path.startswith(self._units[n].path)
            }
            with torch.enable_grad():
                self._held[number] = gather_shards(unit.shards, self.comm, number)
            self._addresses = {
                weight.untyped_storage().data_ptr(): (n, index)
                for n, weights in self._held.items()
                for index, weight in enumerate(weights)
                if weight.numel()
            }
        return self._held[number][place]

    def _serve(self, number: int) -> Tensor:
        with torch.no_grad():
            return self.comm.stacked(joined(self._units[number].shards))


class _Slots(dict[str, Any]):
    """Gathers a parameter when it is read. Listing them gives the sharded ones, as in training."""

    def __init__(
        self,
        slots: dict[str, Any],
        places: dict[str, tuple[int, int]],
        weight: Callable[[int, int], Tensor],
        shards: dict[int, Shard],
    ) -> None:
        super().__init__(slots)
        self.update({name: shards[id(slots[name])].listed for name in places})
        self._places, self._weight = places, weight

    def __getitem__(self, name: str) -> Any:
        place = self._places.get(name)
        return self._weight(*place) if place else super().__getitem__(name)


def _slots(module: nn.Module, path: str = "", unit: str = "") -> Iterator[tuple[Any, ...]]:
    """Yields each parameter, with its innermost sharded module's path, its owner and its name."""
    unit = path if is_a(module, "FSDPModule") else unit
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        yield unit, module, name, parameter
    for name, child in module.named_children():
        yield from _slots(child, f"{path}{name}.", unit)


def _silence_fsdp(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in list(hooks.items()):
            if str(getattr(hook, "__module__", None)).startswith(_FSDP):
                del hooks[key]
    for name, value in list(vars(module).items()):  # from register_fsdp_forward_method
        if inspect.ismethod(value) and value.__func__.__globals__["__name__"].startswith(_FSDP):
            del vars(module)[name]
