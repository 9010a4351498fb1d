"""A rank's slice of a weight, and the differentiable way from all ranks' slices to the whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError

from .team import Team


@dataclass(eq=False)
class Shard:
    """One of ``torch.chunk``'s pieces along ``axis``. The last ones may be short or empty."""

    local: Tensor
    listed: Tensor
    """What stands for the weight in ``parameters()``."""
    axis: int
    ranks: int
    device: torch.device

    @classmethod
    def of(
        cls, weight: Any, team: Team, convert: Callable[[Tensor], Tensor], is_leaf: bool
    ) -> "Shard":
        listed: Any = convert(weight.detach())
        if is_a(weight, "DTensor"):
            axis, local = weight.placements[_mesh_axis(weight)].dim, listed.to_local()
        else:
            rows = -(-len(torch.atleast_1d(weight)) // team.size)
            axis, local = 0, torch.atleast_1d(listed)[team.rank * rows :][:rows]
        return cls(local.detach().requires_grad_(is_leaf), listed, axis, team.size, team.device)

    @property
    def shape(self) -> list[int]:
        """Of the whole weight, with the sharded axis first."""
        sizes = list(self.listed.shape) or [1]
        return [sizes.pop(self.axis), *sizes]

    @property
    def length(self) -> int:
        """Of the longest piece, in numbers."""
        rows, *others = self.shape
        return -(-rows // self.ranks) * torch.Size(others).numel()

    def padded(self) -> Tensor:
        flat = self.local.movedim(self.axis, 0).flatten().to(self.device)
        return pad(flat, (0, self.length - len(flat)))

    def whole(self, pieces: Tensor) -> Tensor:
        """From every rank's padded piece, in memory of its own."""
        found = pieces.flatten()[: self.listed.numel()].view(self.shape).movedim(0, self.axis)
        return found.clone(memory_format=torch.contiguous_format).view(self.listed.shape)


def joined(shards: Sequence[Shard]) -> Tensor:
    return torch.cat([shard.padded() for shard in shards])


def gather_shards(shards: Sequence[Shard], team: Team, number: int) -> list[Tensor]:
    """The whole weights that the team serves under this number."""
    rows = GatherShards.apply(joined(shards), team, number, True)
    pieces = rows.split([shard.length for shard in shards], 1)
    return [shard.whole(own) for shard, own in zip(shards, pieces, strict=True)]


class GatherShards(torch.autograd.Function):
    """Every rank's piece as a row. It is linear, and ``SumShards`` is its transpose."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, team: Team, number: int, is_weights: bool) -> Tensor:
        ctx.place = team, number
        rows: Tensor
        if is_weights:
            rows = team.fetch(number)
        else:
            rows = piece.new_zeros(team.size, len(piece))
            rows[team.rank] = piece
            rows = team.sum(rows, 2 * number + 1)
        return rows

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> Any:
        return SumShards.apply(rows, *ctx.place), None, None, None


class SumShards(torch.autograd.Function):
    """This rank's row, summed over the ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, team: Team, number: int) -> Tensor:
        ctx.place = team, number
        return team.sum(rows.clone(), 2 * number + 2)[team.rank].clone()

    @staticmethod
    def backward(ctx: Any, piece: Tensor) -> Any:
        return GatherShards.apply(piece, *ctx.place, False), None, None


def shard_group(root: nn.Module) -> tuple[Any, torch.device]:
    """The processes that hold one copy of the model between them, and this one's device."""
    groups = {}
    for name, weight in root.named_parameters():
        if is_a(weight, "DTensor"):
            sharded: Any = weight
            kinds = [type(each).__name__ for each in sharded.placements if not each.is_replicate()]
            if kinds != ["Shard"] or type(sharded.detach().to_local()) is not Tensor:
                raise SetupError(f"{name!r} is quantised, or sharded by more than FSDP")
            mesh = sharded.device_mesh
            groups[mesh.get_group(_mesh_axis(weight))] = mesh.device_type
    if len(groups) != 1:
        raise SetupError("its weights are not all sharded over the same processes")
    [(group, kind)] = groups.items()
    return group, torch.empty(0, device=kind).device  # not the shards', which may be offloaded


def _mesh_axis(weight: Any) -> int:
    return next(axis for axis, each in enumerate(weight.placements) if each.is_shard())
