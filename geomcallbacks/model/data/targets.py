"""Targets, and the model's output lined up with them.

Classes are ``(examples, positions)`` integers and real values ``(examples, positions, outputs)``,
with a single position when there is one target per example.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomcallbacks.errors import SetupError

from .batches import fields_of, first_tensor, is_mask_of

IGNORE = -100

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")


def find_targets(batch: Any, inputs: int = 1) -> tuple[str, Tensor] | None:
    """Where a batch keeps its targets, and those. ``inputs`` elements of a tuple go to forward."""
    fields = fields_of(batch)
    if fields is not None:
        key = next((key for key in _LABEL_KEYS if key in fields), None)
        if key is None:
            return None
        where, found = f"batch[{key!r}]", fields[key]
        source = first_tensor([value for name, value in fields.items() if name != key])
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        index = inputs if inputs < len(batch) else 1
        where, found, source = f"batch[{index}]", batch[index], first_tensor(batch[0])
    else:
        return None
    if not isinstance(found, Tensor) or not found.ndim or is_mask_of(found, source):
        return None
    second_view = found.is_floating_point() and source is not None and found.shape == source.shape
    return None if second_view else (where, found)


def standardise(targets: Any, examples: int, shift: bool) -> Tensor:
    """Targets in this module's layout. With ``shift``, each position holds the next one's."""
    targets = torch.as_tensor(targets)
    if not targets.ndim or len(targets) % examples:
        raise SetupError(
            f"A batch of {examples} examples has targets of shape {tuple(targets.shape)}. "
            "Return one row per example from HeldOut(targets=...), or pass targets=False."
        )
    if targets.is_floating_point():
        if shift:
            raise SetupError("HeldOut(shift=True) needs integer targets. Shift real ones yourself.")
        return targets.reshape(examples, targets.shape[1] if targets.ndim == 3 else 1, -1).clone()
    targets = targets.reshape(examples, -1).to(torch.int64, copy=True)
    return pad(targets[:, 1:], (0, 1), value=IGNORE) if shift else targets


def has_target(targets: Tensor) -> Tensor:
    """Which of the ``(examples, positions)`` are neither padding nor ignored."""
    return ~targets.isnan().any(-1) if targets.is_floating_point() else targets != IGNORE


def count_targets(targets: Tensor) -> Tensor:
    return (
        torch.tensor(targets.numel()) if targets.is_floating_point() else (targets != IGNORE).sum()
    )


def main_output(output: Any) -> Tensor | None:
    """The output itself, its ``logits``, or its first element that isn't a scalar loss."""
    logits = (fields_of(output) or {}).get("logits", getattr(output, "logits", None))
    return logits if isinstance(logits, Tensor) else first_tensor(output)


def aligned_logits(output: Any, targets: Tensor) -> Tensor:
    """``(examples, positions, classes)`` logits, or predictions shaped like real targets.

    A binary classifier's single logit stays a single column.
    """
    logits = main_output(output)
    if logits is not None and logits.is_floating_point():
        examples, positions = targets.shape[:2]
        shape = logits.shape
        if logits.numel() == targets.numel() and shape[0] == examples:
            return logits.reshape(examples, positions, -1)
        if not targets.is_floating_point():
            if shape[:-1] == (examples * positions,):
                return logits.reshape(examples, positions, -1)
            if shape[0] == examples and math.prod(shape[1:-1]) == positions:
                return logits.reshape(examples, positions, -1)
            if shape[0] == examples and math.prod(shape[2:]) == positions and len(shape) > 2:
                return logits.flatten(2).transpose(1, 2)
            if shape[:-1] == (positions, examples):
                return logits.transpose(0, 1)
    found = "no tensor" if logits is None else f"{logits.dtype} of shape {tuple(logits.shape)}"
    raise SetupError(
        f"The model's output ({found}) doesn't fit targets of shape "
        f"{tuple(targets.squeeze(1).shape)}. Return logits for every target with "
        "HeldOut(forward=lambda module, batch: module(*batch)), pick the targets with "
        "HeldOut(targets=lambda batch: batch[-1]), or pass HeldOut(targets=False)."
    )


def class_logits(logits: Tensor) -> Tensor:
    """One column per class: a single logit z becomes (0, z)."""
    return pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
