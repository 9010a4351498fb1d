"""A micro-batch's loss as a sum and a count, so that unequal batches add up correctly."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from geomcallbacks.errors import SetupError

from .data.targets import IGNORE, aligned_logits, class_logits


class LossSource(Enum):
    """Where a group's loss comes from. The values are what the user is told."""

    FUNCTION = "your function"
    VALIDATION_STEP = "validation_step"
    OUTPUT = "the output's loss"
    CROSS_ENTROPY = "cross-entropy"
    SQUARED_ERROR = "mean squared error"

    @property
    def is_guessed(self) -> bool:
        """Whether it is chosen from the kind of targets alone."""
        return self in (LossSource.CROSS_ENTROPY, LossSource.SQUARED_ERROR)


class Loss(NamedTuple):
    total: Tensor
    weight: Tensor


def reported_loss(output: Any) -> Tensor | None:
    """The ``loss`` that an output carries, if any."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def from_mean(mean: Tensor, weight: Tensor) -> Loss:
    # The mean over a micro-batch without targets is NaN, and weighs nothing.
    mean = _at_least_float32(mean).reshape(())
    weight = weight.to(mean.device)
    return Loss(torch.where(weight > 0, mean, 0) * weight, weight)


def from_user(result: Any, weight: Tensor) -> Loss:
    """Read what ``HeldOut(loss=...)`` returned. A mean gets the given ``weight``."""
    if isinstance(result, tuple) and len(result) == 2:
        total = _at_least_float32(torch.as_tensor(result[0]))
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


def summed_loss(output: Any, targets: Tensor) -> Tensor:
    """Cross-entropy for classes and squared error for real values, summed over the targets."""
    logits = _at_least_float32(aligned_logits(output, targets))
    if targets.is_floating_point():
        return (logits - targets).square().sum()
    return cross_entropy(
        class_logits(logits).flatten(0, 1), targets.flatten(), ignore_index=IGNORE, reduction="sum"
    )


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
