"""The values that are recorded of a window's last step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from geomcallbacks.history import Measurement
from geomcallbacks.history.metrics import TRAINING_GROUP, key_of
from geomcallbacks.model.watching.weights import Floats, Weights
from geomcallbacks.notes import Note, NoteKind

from .window import Window

_NOT_FINITE = NoteKind(
    "training_not_finite",
    "it was NaN or infinite in training",
    "Read the run's events, which say where that began.",
)
_LATE_START = NoteKind(
    "late_start",
    "the distance is from step {step}, where watching began",
    "Read it as the distance since that step.",
)
_FEW_MOVED = NoteKind(
    "few_moved",
    "only {count} of the table's sampled values have moved, so this is rough",
    "Read the layer's gradient, which is exact.",
)
_ENOUGH_MOVED = 16


def loss_row(window: Window) -> Measurement:
    """Returns the loss and the highest learning rate."""
    found = {} if window.losses[-1] is None else {"step_loss": window.losses[-1]}
    if np.isfinite(window.rate):
        found["learning_rate"] = window.rate
    return _as_row(window, found)


def layer_row(window: Window, weights: Weights, began: int) -> Measurement:
    """Returns each layer's gradient, update and distance from the step at which watching began."""
    stretch, movement, total = window.stretch, window.movement, weights.by_layer
    is_trainable = weights.is_trainable
    is_mask = ~(is_trainable | np.isfinite(stretch.weights[-1]))
    size, start = (total(np.where(is_mask, 0, x)) for x in (movement.size, movement.size_at_start))

    def norms(metric: str, squares: Floats, of: Any, where: Any = True) -> dict[str, float]:
        sums = total(squares)
        values = np.sqrt(np.where(sums == 0, 0, sums / of))
        listed = np.broadcast(np.array(weights.layers), values, where)
        return {f"{metric}/{layer}": value for layer, value, is_known in listed if is_known}

    is_stepped = total(stretch.is_in_last_step) > 0
    found = norms("gradient_layers", stretch.gradients[-1], 1.0, is_stepped)
    if movement.update is not None:
        found |= norms("update_layers", movement.update, size, total(is_trainable) > 0)
    # A layer that starts at zero, as LoRA's second matrix does, has come all the way.
    found |= norms("distance_layers", movement.since_start, np.where(start, start, size))
    row = _as_row(window, found)
    is_trained_table = weights.is_table & ((stretch.gradients != 0) & (stretch.rates > 0)).any(0)
    moved = total(movement.moved)
    for layer, tables, count in zip(weights.layers, total(is_trained_table), moved, strict=True):
        few = _FEW_MOVED(count=round(count)) if tables and count < _ENOUGH_MOVED else None
        if note := Note(_LATE_START(step=began) if began else None, few):
            row.notes.setdefault(key_of(f"distance_layers/{layer}", TRAINING_GROUP), note)
    return row


def _as_row(window: Window, found: Mapping[str, Any]) -> Measurement:
    values = {
        key_of(name, TRAINING_GROUP): float(f"{value:.6g}") if np.isfinite(value) else None
        for name, value in found.items()
    }
    gaps: dict[str, str] = {key: _NOT_FINITE() for key in values if values[key] is None}
    return Measurement(window.steps[-1], values, gaps)
