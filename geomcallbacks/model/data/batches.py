"""Looking inside a batch, whatever its container."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def fields_of(batch: Any) -> Mapping[str, Any] | None:
    """The named parts of a mapping or dataclass, else ``None``."""
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Every tensor with at least one axis, in order."""
    if isinstance(value, Tensor):
        if value.ndim:
            yield value
    elif (fields := fields_of(value)) is not None:
        yield from tensors_in(list(fields.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)


def first_tensor(value: Any) -> Tensor | None:
    return next(tensors_in(value), None)


def count_examples(batch: Any) -> int:
    tensor = first_tensor(batch)
    return len(batch if tensor is None else tensor)


def take(batch: Any, indices: list[int], count: int) -> Any:
    """A copy of some of a batch's ``count`` examples. Parts of another length are kept whole."""
    if isinstance(batch, Tensor | np.ndarray):
        if batch.ndim and len(batch) == count:
            batch = batch[indices]
        return batch.detach() if isinstance(batch, Tensor) else batch
    if (fields := fields_of(batch)) is not None:
        parts = {name: take(part, indices, count) for name, part in fields.items()}
        if isinstance(batch, dict | Mapping):
            return parts if type(batch) is dict else _refilled(batch, parts)
        return dataclasses.replace(batch, **parts)
    if isinstance(batch, list | tuple):
        if len(batch) == count and first_tensor(batch) is None:  # such as each example's text
            return [batch[index] for index in indices]
        items = [take(part, indices, count) for part in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch


def _refilled(mapping: Any, parts: dict[str, Any]) -> Any:
    """Keeps the class of a mapping such as ``BatchEncoding``, for code that reads attributes."""
    if not hasattr(mapping, "update"):
        return parts
    refilled = copy.copy(mapping)
    refilled.update(parts)
    return refilled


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
