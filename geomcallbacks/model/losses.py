"""A micro-batch's loss as a sum and a count, so that unequal batches add up correctly."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError


class LossSource(Enum):
    """Where a group's loss comes from."""

    PROGRAM = auto()
    """The user's function or step, which runs the model by itself."""
    OUTPUT = auto()
    CRITERION = auto()


class Loss(NamedTuple):
    total: Tensor
    weight: Tensor


def reported_loss(output: Any) -> Tensor | None:
    """The ``loss`` that an output carries, if any."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def from_mean(mean: Tensor, weight: Tensor) -> Loss:
    # The mean over a micro-batch without targets is NaN, and weighs nothing.
    mean = at_least_float32(mean).reshape(())
    weight = weight.to(mean.device)
    return Loss(torch.where(weight > 0, mean, 0) * weight, weight)


def from_user(result: Any, weight: Tensor) -> Loss:
    """Read what ``HeldOut(loss=...)`` returned. A mean gets the given ``weight``."""
    if isinstance(result, tuple) and len(result) == 2:
        total = at_least_float32(torch.as_tensor(result[0]))
        return Loss(total.reshape(()), torch.as_tensor(result[1], device=total.device))
    mean = reported_loss(result)
    if mean is None and isinstance(result, Tensor | float):
        mean = torch.as_tensor(result)
    if mean is None or mean.numel() != 1:
        found = f"shape {tuple(mean.shape)}" if mean is not None else type(result).__name__
        raise SetupError(
            f"HeldOut's loss returned {found}. It must return a scalar mean or (sum, count)."
        )
    return from_mean(mean, weight)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
