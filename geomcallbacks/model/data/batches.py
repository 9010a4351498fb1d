"""Looking inside a batch, whatever its container."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from geomcallbacks.checks import is_a


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Takes the tensor at one path from a batch, or from a model's output."""

    path: tuple[Any, ...]

    def __call__(self, value: Any) -> Any:
        for key in self.path:
            value = (fields_of(value) or value)[key]
        return value

    def __str__(self) -> str:
        return "".join(f"[{key!r}]" for key in self.path)


def fields_of(batch: Any) -> Mapping[str, Any] | None:
    """Returns the named parts of a mapping, dataclass, graph or plain object, else ``None``."""
    if type(batch) in (tuple, list):  # most often, and quickly
        return None
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if is_graph(batch):
        return batch.to_dict()
    if isinstance(batch, Iterable | nn.Module) or hasattr(batch, "__getitem__"):
        return None
    attributes = getattr(batch, "__dict__", {})
    return attributes if any(isinstance(each, Tensor) for each in attributes.values()) else None


def is_graph(batch: Any) -> bool:
    """Returns whether it is a graph, or a batch of graphs, of PyTorch Geometric."""
    return is_a(batch, "BaseData")


def leaves_of(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Leaf, Tensor]]:
    """Yields every tensor that has at least one axis, in order and with its path."""
    if isinstance(value, Tensor):
        if value.ndim:
            yield Leaf(path), value
    elif (fields := fields_of(value)) is not None or isinstance(value, list | tuple):
        for key, part in enumerate(value) if fields is None else fields.items():
            yield from leaves_of(part, (*path, key))


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (tensor for _, tensor in leaves_of(value))


def first_tensor(value: Any) -> Tensor | None:
    return next(tensors_in(value), None)


def plain(tensor: Tensor) -> Tensor:
    """Returns the same values without a subclass, which may keep records that slicing breaks.

    Only a model that talks to other ranks gives a ``DTensor``, and then all come here together.
    """
    if type(tensor) is not Tensor and is_a(tensor, "DTensor"):
        return tensor.full_tensor()  # type: ignore[attr-defined]
    if type(tensor) is not Tensor and is_a(tensor, "AsyncCollectiveTensor"):
        return tensor.wait()  # type: ignore[attr-defined]
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor if type(tensor) is Tensor or is_wrapper else tensor.as_subclass(Tensor)


def copied(batch: Any) -> Any:
    """Returns a deep copy. A tensor's own takes ten times as long, and all that it is a view of."""
    bare = (each for each in tensors_in(batch) if type(each) is Tensor and not vars(each))
    clones = {id(x): x.detach().clone().requires_grad_(x.requires_grad and x.is_leaf) for x in bare}
    return copy.deepcopy(batch, clones)


def count_sequences(batch: Any) -> int | None:
    """Counts those of a batch of tokens, which may be flattened or hold several an example."""
    if not isinstance(tokens := (fields_of(batch) or {}).get("input_ids"), Tensor):
        return None
    segments = segments_of(batch)
    return len(tokens) if segments is None else int(segments[-1]) + 1


def count_examples(batch: Any) -> int:
    if is_graph(batch):
        return getattr(batch, "num_graphs", 1)
    tensor = first_tensor(batch)
    return count_sequences(batch) or len(batch if tensor is None else tensor)


def segments_of(batch: Any) -> Tensor | None:
    """Returns the graph of each node, or the sequence of each token in a flattened batch."""
    if (packing := _packing(batch)) and len(packing[0]) == 1:
        places = packing[1]
        return (places[0] == places[0, 0]).cumsum(0) - 1 if places.ndim == 2 else None
    for part in batch if isinstance(batch, list | tuple) else [batch]:
        if is_graph(part) and isinstance(found := part.to_dict().get("batch"), Tensor):
            return found
    return None


def packed_ends(batch: Any) -> Tensor | None:
    """Marks the last token of each sequence, in rows that hold several and may end in padding."""
    if not (packing := _packing(batch)):
        return None
    tokens, places = packing
    if tokens.shape != places.shape or len(tokens) == 1:
        return None
    rest = (tokens != tokens[:, -1:]).flip(1).cumsum(1).flip(1)
    is_padding = ((rest == 0) & (places == 0)).cumsum(1) > 0  # a sequence of one repeated token
    return (places == 0).roll(-1, 1) & ~is_padding


def is_flattened(batch: Any) -> bool:
    """Returns whether all its sequences of tokens are in one row."""
    return isinstance(batch, Mapping) and segments_of(batch) is not None


def _packing(batch: Any) -> tuple[Tensor, Tensor] | None:
    """Returns the tokens and their positions, if those alone tell the sequences apart."""
    if not isinstance(batch, Mapping) or "attention_mask" in batch:
        return None
    tokens, places = batch.get("input_ids"), batch.get("position_ids")
    return (tokens, places) if isinstance(tokens, Tensor) and isinstance(places, Tensor) else None


def can_split(batch: Any, count: int, axes: Mapping[Leaf, int]) -> bool:
    """Returns whether ``take`` surely gives what the collator would make of fewer examples."""

    def holds(value: Any, *path: Any) -> bool:
        if isinstance(value, Tensor):
            size = value.shape[axes.get(Leaf(path), 0)] if value.ndim else count
            return type(value) is Tensor and size == count
        if is_graph(value):
            return True
        if (fields := fields_of(value)) is not None:
            return all(holds(each, *path, key) for key, each in fields.items())
        if isinstance(value, list | tuple):
            is_by_example = bool(path) and len(value) == count and first_tensor(value) is not None
            return not is_by_example and all(holds(x, *path, n) for n, x in enumerate(value))
        return isinstance(value, str | bytes | int | float | np.ndarray | np.generic | None)

    return holds(batch)


def take(batch: Any, indices: list[int], count: int, axes: Mapping[Leaf, int] | None = None) -> Any:
    """Copies some of a batch's ``count`` examples. Parts of another length are kept whole.

    Args:
        axes: The examples' axis, of the tensors where it isn't the first.
    """
    chosen = np.array(indices, np.int64)  # torch takes ten times as long to read a list

    def part_of(value: Any, *path: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            axis = (axes or {}).get(Leaf(path), 0)
            if value.ndim and value.shape[axis] == count:
                rows: Any = (*[slice(None)] * axis, chosen)
                value = value[rows]
            return value.detach() if isinstance(value, Tensor) else value
        if is_graph(value):
            graphs = value.index_select(indices) if hasattr(value, "index_select") else None
            return value.clone() if graphs is None else _as_graph_batch(value, graphs)
        if (fields := fields_of(value)) is not None:
            return _rebuilt(value, {key: part_of(each, *path, key) for key, each in fields.items()})
        if isinstance(value, list | tuple):
            if len(value) == count and first_tensor(value) is None:  # such as each example's text
                return [value[index] for index in indices]
            items = [part_of(each, *path, key) for key, each in enumerate(value)]
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        return value

    return part_of(batch)


def _as_graph_batch(like: Any, graphs: list[Any]) -> Any:
    plain: Any = next(kind for kind in type(like).__mro__ if kind.__name__ == "Batch")
    return plain.from_data_list(graphs)


def _rebuilt(batch: Any, parts: dict[str, Any]) -> Any:
    """Returns a batch of the same class, since code may read a ``BatchEncoding``'s attributes."""
    if type(batch) is dict or (isinstance(batch, Mapping) and not hasattr(batch, "update")):
        return parts
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type | Mapping):
        return dataclasses.replace(batch, **parts)
    rebuilt: Any = copy.copy(batch)
    (rebuilt if isinstance(batch, Mapping) else vars(rebuilt)).update(parts)
    return rebuilt


def from_numpy(batch: Any) -> Any:
    """Arrays at the top of a batch as tensors, as a DataLoader would deliver them."""
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        return torch.as_tensor(batch)
    if type(batch) in (tuple, list):
        return type(batch)(map(from_numpy, batch))
    if type(batch) is dict:
        return {name: from_numpy(part) for name, part in batch.items()}
    return batch


def is_mask_of(candidate: Any, inputs: Any) -> bool:
    return (
        isinstance(candidate, Tensor)
        and isinstance(inputs, Tensor)
        and candidate.dtype == torch.bool
        and candidate.ndim == 2
        and candidate.shape == inputs.shape[:2]
    )
