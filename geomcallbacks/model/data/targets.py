"""Targets, and the model's output lined up with them.

Classes are ``(examples, positions)`` integers and real values ``(examples, positions, outputs)``,
with a single position when there is one target per example. Yes-or-no labels are classes, with a
position for each label.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .batches import Leaf, fields_of, first_tensor, is_mask_of, plain

IGNORE = -100

LABEL_KEYS = ("labels", "label", "targets", "target", "y")


def usual_targets(batch: Any, inputs: int = 1) -> Leaf | None:
    """Where batches usually keep targets. ``inputs`` elements of a tuple go to forward."""
    fields = fields_of(batch)
    key: Any
    if fields is not None:
        key = next((key for key in LABEL_KEYS if key in fields), None)
        source = first_tensor([value for name, value in fields.items() if name != key])
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        key, source = inputs if inputs < len(batch) else 1, first_tensor(batch[0])
    else:
        return None
    found = None if key is None else Leaf((key,))(batch)
    if not isinstance(found, Tensor) or not found.ndim or is_mask_of(found, source):
        return None
    found, source = plain(found), source if source is None else plain(source)
    if found.is_floating_point() and source is not None and found.shape == source.shape:
        is_mask = are_zero_or_one(found) and not are_zero_or_one(source)
        return Leaf((key,)) if is_mask else None  # a second view
    return Leaf((key,))


def are_zero_or_one(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1) | (values == IGNORE) | values.isnan()).all())


def stacked(parts: list[Tensor | None]) -> Tensor | None:
    """The targets of all micro-batches on the CPU, or ``None`` if none of them counts."""
    found = [part.cpu() for part in parts if part is not None]
    if all((part == IGNORE).all() for part in found):
        return None
    filler = torch.nan if found[0].is_floating_point() else IGNORE
    longest, later_axes = max(part.shape[1] for part in found), (0, 0) * (found[0].ndim - 2)
    return torch.cat([pad(p, (*later_axes, 0, longest - p.shape[1]), value=filler) for p in found])


def has_target(targets: Tensor) -> Tensor:
    """Which of the ``(examples, positions)`` are neither padding nor ignored."""
    return ~targets.isnan().any(-1) if targets.is_floating_point() else targets != IGNORE


def main_output(output: Any) -> Tensor | None:
    """The output itself, its ``logits``, or its first element that isn't a scalar loss."""
    logits = (fields_of(output) or {}).get("logits", getattr(output, "logits", None))
    return logits if isinstance(logits, Tensor) else first_tensor(output)


def class_logits(logits: Tensor) -> Tensor:
    """One column per class: a single logit z becomes (0, z)."""
    return pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
