"""What a rehearsal can tell about a group's targets and the output that should match them."""

from typing import Any

import torch
from torch import Tensor, nn

from geomcallbacks.errors import SetupError

from .targets import IGNORE, aligned_logits


def stacked(parts: list[Tensor | None]) -> Tensor | None:
    """The targets of all micro-batches on the CPU, or ``None`` if none of them counts."""
    rows = [row for part in parts if part is not None for row in part.cpu()]
    if not rows or all((row == IGNORE).all() for row in rows):
        return None
    filler = torch.nan if rows[0].is_floating_point() else IGNORE
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)


def why_misfit(output: Any, batch_targets: Tensor | None, targets: Tensor | None) -> str | None:
    if batch_targets is None or targets is None:
        return None
    try:
        logits = aligned_logits(output, batch_targets)
    except SetupError as error:
        return str(error)
    if targets.is_floating_point():
        return None
    classes, scored = max(2, logits.shape[-1]), targets[targets != IGNORE]
    if not 0 <= scored.min() <= scored.max() < classes:
        return (
            f"The targets run from {int(scored.min())} to {int(scored.max())}, but the output has "
            f"{classes} classes. With HeldOut(targets=...), turn ignored positions into -100, or "
            "return floats if they are quantities."
        )
    return None


def doubt_about_loss(output: Any, targets: Tensor | None) -> str | None:
    if targets is None:
        return None
    if targets.is_floating_point():
        if ((targets == 0) | (targets == 1)).all():
            return (
                "targets of 0.0 and 1.0 are scored as real values; for classes, write "
                "HeldOut(targets=lambda batch: batch[1].long())"
            )
        return None
    logits = aligned_logits(output, targets).float()
    if logits.shape[-1] > 1 and logits.min() >= 0 and ((logits.sum(-1) - 1).abs() < 1e-3).all():
        return "the output looks like probabilities, but is scored as logits; give HeldOut a loss"
    return None
