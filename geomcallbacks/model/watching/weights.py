"""A model's weights, read by their norms and by a small fixed sample of each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..derivatives.parameters import is_flattened
from ..names import named_modules, uncompiled

Floats = NDArray[np.float64]
Norms = list[tuple[list[int], Tensor]]
"""Places in the list of parameters, with their norms, still on their device."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAMPLED, _FEWEST, _MOST = 2**15, 16, 512  # values in all, and of one tensor
_MOST_LAYERS = 64
_OF_ANY_MODULE, _MOST_HELD = vars(nn.Module()).keys(), 256


class Weights:
    """Lists the parameters that can be read. Every array has an entry for each, in this order.

    Attributes:
        shares: What this rank's squares count for, when those of all ranks are added.
        owners: The module that holds each.
        biases: The places of those beside a trained weight, whose gradient tells much the same.
        is_table: Whether it may be looked up by row. A sample may miss the few rows that move.
        layers: The names under which they are recorded: their modules, or blocks of those.
    """

    def __init__(self, model: nn.Module, ranks: int) -> None:
        modules = named_modules(model)
        for module in modules.values():
            if isinstance(module, FSDPModule):
                module.reshard()  # after an evaluation, the root still shows its gathered weights
        found = {uncompiled(name): p for name, p in model.named_parameters()}
        self._registered = [id(parameter) for parameter in found.values()]
        found = {} if any(map(is_flattened, found.values())) else found
        found |= _unregistered(modules, found.values()) if found else {}
        self.names = [name for name, parameter in found.items() if _is_readable(parameter)]
        self.parameters = [found[name] for name in self.names]
        self.owners = [modules.get(name.rpartition(".")[0]) for name in self.names]
        weights = (name.removesuffix("bias") + "weight" for name in self.names)
        self.biases = {
            n for n, name in enumerate(weights) if name in found and found[name].requires_grad
        }
        self.is_table = np.array([*map(_is_table, self.names, self.parameters, self.owners)], bool)
        self.place = {id(parameter): n for n, parameter in enumerate(self.parameters)}
        self._is_uniform = len(_alike(enumerate(self.parameters))) == 1
        shards = np.array([_shards(parameter) for parameter in self.parameters])
        self.is_sharded, self.shares = shards > 1, shards / ranks
        layers = _layer_names(self.names)
        self.layers = list(dict.fromkeys(layers))
        self._layer_of = np.array([self.layers.index(layer) for layer in layers], int)
        most = min(_MOST, max(_FEWEST, _SAMPLED // max(1, len(self.names))))
        counts = np.array([local(parameter).numel() for parameter in self.parameters], int)
        self.sizes = np.minimum(counts, np.ceil(most / shards)).astype(int)
        self._stands_for = counts / np.maximum(self.sizes, 1)
        self._starts = np.cumsum(self.sizes) - self.sizes

    def is_of(self, model: nn.Module) -> bool:
        """Checks quickly that the model still has these parameters, and no others."""
        return self._registered == [id(parameter) for parameter in model.parameters()]

    def is_same(self, other: "Weights") -> bool:
        return self.place == other.place and np.array_equal(self.sizes, other.sizes)

    @torch.no_grad()
    def norms(self, tensors: Mapping[int, Tensor]) -> Norms:
        """Takes the norms of weights or gradients, by their places, and doesn't wait for them."""
        kinds = [list(tensors)] if self._is_uniform and tensors else _alike(tensors.items())
        dense = ([local(tensors[n]) for n in places] for places in kinds)
        return [(k, torch.stack(torch._foreach_norm(x))) for k, x in zip(kinds, dense, strict=True)]

    @torch.no_grad()
    def sample(self) -> list[Tensor]:
        """Returns the same few values of each weight. It doesn't wait for the device."""
        pairs = zip(map(local, self.parameters), self.sizes.tolist(), strict=True)
        return [x.take(_positions(x.numel(), size, x.device)) for x, size in pairs]

    def squares(self, sampled: Floats) -> Floats:
        """Estimates each tensor's sum of squares on this rank, from its sampled values."""
        return self.totals(sampled**2) * self._stands_for

    def totals(self, sampled: NDArray[np.generic]) -> Floats:
        sums = np.add.reduceat(np.append(sampled, 0.0), self._starts) if self.names else np.zeros(0)
        return np.where(self.sizes > 0, sums, 0.0)

    def by_layer(self, values: NDArray[np.generic]) -> Floats:
        """Adds up the last axis over the parameters of each layer."""
        totals = np.zeros((*values.shape[:-1], len(self.layers)))
        np.add.at(totals.T, self._layer_of, values.T)
        return totals


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's values, as a dense tensor."""
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor.to_local() if type(tensor) is DTensor else tensor


def fetch(tensors: Sequence[Tensor]) -> list[Floats]:
    """Brings flat tensors to the host, and waits once for each device and dtype."""
    found: dict[int, Floats] = {}
    for places in _alike(enumerate(tensors)):
        joined, start = torch.cat([tensors[n] for n in places]).cpu().double().numpy(), 0
        for n in places:
            found[n] = joined[start : (start := start + tensors[n].numel())]
    return [found[n] for n in range(len(tensors))]


def _alike(tensors: Iterable[tuple[int, Tensor]]) -> list[list[int]]:
    places = defaultdict(list)
    for place, tensor in tensors:
        places[tensor.device, tensor.dtype].append(place)
    return list(places.values())


def _unregistered(modules: Mapping[str, nn.Module], known: Iterable[Tensor]) -> dict[str, Any]:
    """Finds trainable weights that ``parameters()`` misses, as in a plain list of layers."""
    found: dict[str, Tensor] = {}
    for path, module in modules.items():
        for attribute in sorted(vars(module).keys() - _OF_ANY_MODULE):
            held, name = vars(module)[attribute], f"{path}.{attribute}".lstrip(".")
            if type(held) in (list, tuple, dict) and len(held) <= _MOST_HELD:
                items = held.items() if isinstance(held, dict) else enumerate(held)
                for key, each in (item for item in items if isinstance(item[1], nn.Module)):
                    found |= each.named_parameters(f"{name}.{key}")
    registered = {id(each) for each in known}
    return {n: x for n, x in found.items() if x.requires_grad and id(x) not in registered}


def _is_table(name: str, parameter: Tensor, owner: nn.Module | None) -> bool:
    is_bare = parameter.ndim == 2 and "weight" not in name.rpartition(".")[2]
    return is_bare or isinstance(owner, nn.Embedding | nn.EmbeddingBag)


def _is_readable(parameter: nn.Parameter) -> bool:
    """Whether it holds plain numbers, unlike a quantised, lazy or offloaded weight."""
    is_plain = type(parameter) in (nn.Parameter, Tensor, DTensor) and not parameter.is_meta
    return is_plain and parameter.dtype in _DTYPES and parameter.layout == torch.strided


def _shards(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


@cache
def _positions(count: int, size: int, device: torch.device) -> Tensor:
    chosen = np.random.default_rng(count).choice(count, size, replace=False, shuffle=False)
    return torch.from_numpy(np.sort(chosen)).to(device)


def _layer_names(names: Sequence[str]) -> list[str]:
    """Names each parameter's module, or its block where there would be too many layers."""
    paths = [(name.rpartition(".")[0] or name).split(".") for name in names]

    def cut(depth: int) -> list[str]:
        return [".".join(path[:depth]) for path in paths]

    depth = max(map(len, paths), default=1)
    # A model with more blocks than the limit still gets a name for each.
    while len(set(cut(depth))) > _MOST_LAYERS and len(set(cut(depth - 1))) > _MOST_LAYERS / 8:
        depth -= 1
    return cut(depth)
