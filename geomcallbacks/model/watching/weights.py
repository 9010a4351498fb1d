"""A model's weights, read by their norms and by a small fixed sample of each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from geomcallbacks.errors import UnmeasurableError

from ..devices import sent
from ..names import named_modules, uncompiled
from ..parallel.gathering import listed
from ..parallel.pieces import Piece, Positions, as_stepped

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
        pieces: This rank's, as the optimizer steps them.
        shares: What this rank's squares count for, when those of all ranks are added.
        owners: The module that holds each.
        places: Theirs, by the id of what an optimizer steps.
        biases: The places of those beside a trained weight, whose gradient tells much the same.
        is_table: Whether it may be looked up by row. A sample may miss the few rows that move.
        layers: The names under which they are recorded: their modules, or blocks of those.
        sampled: How many of its values are sampled. They are the same on any number of ranks.
    """

    def __init__(self, model: nn.Module, ranks: int) -> None:
        modules = named_modules(model)
        found = _pieces_of(model, modules)
        self._registered = [id(parameter) for parameter in model.parameters()]
        self.names = [name for name, piece in found.items() if _is_readable(piece.values())]
        self.pieces = [found[name] for name in self.names]
        self.owners = [modules.get(name.rpartition(".")[0]) for name in self.names]
        weights = (found.get(name.removesuffix("bias") + "weight") for name in self.names)
        self.biases = {n for n, each in enumerate(weights) if each and each.parameter.requires_grad}
        self.is_table = np.array([*map(_is_table, self.names, self.pieces, self.owners)], bool)
        self.places: dict[int, list[int]] = {}
        for place, piece in enumerate(self.pieces):
            self.places.setdefault(id(piece.parameter), []).append(place)
        self._is_uniform = len(_alike(self.values().items())) == 1
        shards = np.array([piece.shards for piece in self.pieces])
        self.is_sharded, self.shares = shards > 1, shards / ranks
        layers = _layer_names(self.names)
        self.layers = list(dict.fromkeys(layers))
        self._layer_of = np.array([self.layers.index(layer) for layer in layers], int)
        most = min(_MOST, max(_FEWEST, _SAMPLED // max(1, len(self.names))))
        self._counts = np.array([piece.shape.numel() for piece in self.pieces], int)
        self.sampled = np.minimum(self._counts, most)

    @property
    def is_trainable(self) -> NDArray[np.bool_]:
        return np.array([x.parameter.requires_grad for x in self.pieces], bool) & (self._counts > 0)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """How many of the sampled values this rank holds."""
        return np.array([len(each) for each in self._positions], int)

    @cached_property
    def _positions(self) -> list[Tensor]:
        chosen = map(_chosen, self._counts.tolist(), self.sampled.tolist())
        own = (piece.locate(each) for piece, each in zip(self.pieces, chosen, strict=True))
        pairs = zip(own, self.values().values(), strict=True)
        return [sent(torch.from_numpy(each), values.device) for each, values in pairs]

    def is_of(self, model: nn.Module) -> bool:
        """Checks quickly that the model still has these parameters, and no others."""
        return self._registered == [id(parameter) for parameter in model.parameters()]

    def is_same(self, other: "Weights") -> bool:
        forms = ([(x.shape, x.values().device) for x in each.pieces] for each in (self, other))
        return self.places == other.places and next(forms) == next(forms)

    def values(self) -> dict[int, Tensor]:
        return {place: piece.values() for place, piece in enumerate(self.pieces)}

    @torch.no_grad()
    def norms(self, tensors: Mapping[int, Tensor]) -> Norms:
        """Takes the norms of weights or gradients, by their places, and doesn't wait for them."""
        kinds = [list(tensors)] if self._is_uniform and tensors else _alike(tensors.items())
        return [(k, torch.stack(torch._foreach_norm([tensors[n] for n in k]))) for k in kinds]

    @torch.no_grad()
    def sample(self) -> list[Tensor]:
        """Returns the same few values of each weight. It doesn't wait for the device."""
        pairs = zip(self.pieces, self._positions, strict=True)
        return [piece.values().take(positions) for piece, positions in pairs]

    def squares(self, sampled: Floats) -> Floats:
        """Estimates each tensor's sum of squares on this rank, from its sampled values."""
        return self.totals(sampled**2) * self._counts / np.maximum(self.sampled, 1)

    def totals(self, sampled: NDArray[np.generic]) -> Floats:
        starts = np.cumsum(self.sizes) - self.sizes
        sums = np.add.reduceat(np.append(sampled, 0.0), starts) if self.names else np.zeros(0)
        return np.where(self.sizes > 0, sums, 0.0)

    def by_layer(self, values: NDArray[np.generic]) -> Floats:
        """Adds up the last axis over the parameters of each layer."""
        totals = np.zeros((*values.shape[:-1], len(self.layers)))
        np.add.at(totals.T, self._layer_of, values.T)
        return totals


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


def _pieces_of(model: nn.Module, modules: Mapping[str, nn.Module]) -> dict[str, Piece]:
    with suppress(UnmeasurableError), listed(model) as listing:
        found = {uncompiled(name): p for name, p in model.named_parameters() if not is_lazy(p)}
        found |= _unregistered(modules, found.values()) if found else {}
        return {
            name: as_stepped(listing.pieces.get(id(p)) or Piece(p, p.shape, p.device))
            for name, p in found.items()
        }
    return {}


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


def _is_table(name: str, piece: Piece, owner: nn.Module | None) -> bool:
    is_bare = len(piece.shape) == 2 and "weight" not in name.rpartition(".")[2]
    return is_bare or isinstance(owner, nn.Embedding | nn.EmbeddingBag)


def _is_readable(parameter: Tensor) -> bool:
    """Whether it holds plain numbers, unlike a quantised, lazy or offloaded weight."""
    is_plain = type(parameter) in (nn.Parameter, Tensor) and not parameter.is_meta
    return is_plain and parameter.dtype in _DTYPES and parameter.layout == torch.strided


@cache
def _chosen(count: int, size: int) -> Positions:
    return np.sort(np.random.default_rng(count).choice(count, size, replace=False, shuffle=False))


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
