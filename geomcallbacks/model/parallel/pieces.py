"""This rank's piece of each weight, as FSDP, DeepSpeed and tensor parallelism lay them out."""

import gc
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from geomcallbacks.checks import is_a

from .engines import unsupported

Positions = NDArray[np.int64]
Slot = tuple[nn.Module, str]

_NOTHING = torch.empty(0, requires_grad=True, device="cpu")
_outer_wrappers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Piece:
    """Holds a parameter that is whole on this rank.

    Attributes:
        parameter: What an optimizer steps.
        shape, device: Of the whole weight, as the model computes with it.
        shards: How many different pieces the ranks hold.
    """

    parameter: Any
    shape: torch.Size
    device: torch.device
    shards: int = 1

    def values(self) -> Tensor:
        return self.parameter

    def gradient(self) -> Tensor | None:
        gradient = self.parameter.grad
        return (
            gradient.coalesce().values()
            if gradient is not None and gradient.is_sparse
            else gradient
        )

    def locate(self, positions: Positions) -> Positions:
        """Returns where those of these flat positions that it holds are among its ``values``."""
        return positions

    def whole(self) -> Tensor:
        """Returns the weight in memory of its own. All ranks must call this together."""
        return self.parameter.detach().clone()


class _Box(Piece):
    """Holds a ``DTensor``, as of FSDP2 or tensor parallelism."""

    def values(self) -> Tensor:
        return self.parameter.detach().to_local()

    def gradient(self) -> Tensor | None:
        gradient = self.parameter.grad
        if gradient is not None and gradient.placements != self.parameter.placements:
            # That of a norm under sequence parallelism is still to be summed over the ranks.
            gradient = gradient.redistribute(placements=self.parameter.placements)
        return None if gradient is None else gradient.to_local()

    def locate(self, positions: Positions) -> Positions:
        if not (self.shape and (own := self.values()).numel()):
            return positions[: self.values().numel()]
        corner = self.parameter.__create_chunk_list__()[0].offsets
        places = np.transpose(np.unravel_index(positions, self.shape)) - corner
        is_own = ((places >= 0) & (places < own.shape)).all(1)
        return np.ravel_multi_index(tuple(places[is_own].T), own.shape)

    def whole(self) -> Tensor:
        whole = self.parameter.detach().to(self.device).full_tensor()
        return whole if self.shards > 1 else whole.clone()


@dataclass(eq=False, kw_only=True)
class _Span(Piece):
    """Holds ``count`` values, at ``start`` in a flat buffer and at ``offset`` in the weight."""

    buffer: Tensor
    start: int
    count: int
    offset: int
    group: Any
    strides: tuple[int, ...] | None = None

    def values(self) -> Tensor:
        # After an evaluation, the outermost buffer of FSDP1 still shows its gathered values.
        return self._own(getattr(self.buffer, "_local_shard", self.buffer))

    def gradient(self) -> Tensor | None:
        return None if self.buffer.grad is None else self._own(self.buffer.grad)

    def locate(self, positions: Positions) -> Positions:
        places = positions - self.offset
        return places[(places >= 0) & (places < self.count)]

    def whole(self) -> Tensor:
        flat = torch.zeros(self.shape.numel(), dtype=self.buffer.dtype, device=self.device)
        flat[self.offset : self.offset + self.count] = self.values()
        if self.shards > 1:
            dist.all_reduce(flat, group=self.group)
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)

    def _own(self, flat: Tensor) -> Tensor:
        return flat.detach()[self.start : self.start + self.count]


def spread_weights(root: nn.Module) -> dict[Slot, Piece]:
    """Returns the pieces of the weights that an engine has spread. Tied ones share theirs."""
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    found = {slot: piece for each in _fsdp1_wrappers(root) for slot, piece in _of_fsdp1(each)}
    known: dict[int, Piece] = {}
    for module in root.modules():
        for name, weight in module._parameters.items():
            if is_a(weight, "DTensor") or hasattr(weight, "ds_id"):
                piece = _of_dtensor(weight) if is_a(weight, "DTensor") else _of_zero3(weight)
                found[module, name] = known.setdefault(id(weight), piece)
    return found


def as_stepped(piece: Piece) -> Piece:
    """Returns the piece that the optimizer steps. DeepSpeed's is in a float32 copy of its own."""
    parameter = piece.parameter
    if isinstance(piece, _Span) and (zero3 := getattr(parameter, "_z3_optimizer", None)):
        if parameter.requires_grad and not zero3.swap_optimizer:
            number, start, _ = zero3.grad_position[zero3.get_param_id(parameter)]
            master = zero3.fp32_partitioned_groups_flat[number]
            return replace(piece, parameter=master, buffer=master, start=start)
    elif hasattr(parameter, "_hp_mapping"):
        master, start, count, offset = _NOTHING, 0, 0, 0
        if own := parameter._hp_mapping:
            master, offset = own.hp_fragment._base, own.lp_fragment_address.start
            start, count = own.hp_fragment_address.start, own.hp_fragment_address.numel
        group = parameter._dp_group
        place = {"start": start, "count": count, "offset": offset, "group": group}
        return _Span(master, piece.shape, piece.device, group.size(), buffer=master, **place)
    return piece


def _of_dtensor(weight: Any) -> Piece:
    mesh = weight.device_mesh
    axes = zip(mesh.shape, weight.placements, strict=True)
    shards = math.prod(size for size, placement in axes if not placement.is_replicate())
    device = torch.empty(0, device=mesh.device_type).device  # its own values may be offloaded
    return _Box(weight, weight.shape, device, shards)


def _of_zero3(weight: Any) -> Piece:
    own, group = weight.ds_tensor, weight.ds_process_group
    if own.final_location == "nvme" or hasattr(own, "ds_quant_scale"):
        raise unsupported("ZeRO-3 with weights that are quantised or on NVMe")
    offset = min(dist.get_rank(group) * len(own), weight.ds_numel)
    count = min(len(own), weight.ds_numel - offset)
    whole = weight.ds_shape, weight.device, dist.get_world_size(group)
    return _Span(weight, *whole, buffer=own, start=0, count=count, offset=offset, group=group)


def _of_fsdp1(wrapper: Any) -> Iterator[tuple[Slot, Piece]]:
    if (handle := wrapper._handle) is None:
        return
    flat, pieces = handle.flat_param, dict[Slot, Piece]()
    if any(flat._param_extensions):
        raise unsupported("FSDP1 over tensor parallelism")
    shards = handle.world_size if handle.uses_sharded_strategy else 1
    for n, (info, own) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        pieces[info.module, info.param_name] = _Span(
            flat._params[n] if flat._params else flat,
            flat._shapes[n],
            handle.device,
            shards,
            buffer=flat,
            start=own.offset_in_shard or 0,
            count=own.numel_in_shard or 0,
            offset=own.intra_param_start_idx or 0,
            group=handle.process_group,
            strides=None if flat._contiguities[n] else flat._strides[n],
        )
    for tied in flat._shared_param_infos:
        pieces[tied.module, tied.param_name] = pieces[tied.prim_module, tied.prim_param_name]
    yield from pieces.items()


def _fsdp1_wrappers(root: nn.Module) -> list[Any]:
    """Returns those within the model, and the one around it, of which it knows nothing."""
    found = [each for each in root.modules() if is_a(each, "FullyShardedDataParallel")]
    if not hasattr(root, "_is_fsdp_managed_module") or is_a(root, "FSDPModule"):
        return found
    if root not in _outer_wrappers:
        every = (x for x in gc.get_objects() if issubclass(type(x), nn.Module))
        outer = (x for x in every if is_a(x, "FullyShardedDataParallel") and x.module is root)
        _outer_wrappers[root] = [weakref.ref(each) for each in outer]
    return [*found, *(each for ref in _outer_wrappers[root] if (each := ref()) is not None)]
