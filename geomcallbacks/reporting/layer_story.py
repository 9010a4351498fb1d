"""Which layers training has changed: whose weights moved, and how far their features drifted."""

from collections.abc import Iterator

from geomcallbacks.detection.layer_names import merged
from geomcallbacks.history.metrics import TRAINING_GROUP
from geomcallbacks.notes import Note

from .view import RunView
from .wording import count, listing, number

_MOST_LAYERS, _MOST_GROUPS = 12, 3


def moved_weights(view: RunView) -> Iterator[str]:
    history = view.history
    keys = view.catalog.layers.get("distance_layers", {}).get(TRAINING_GROUP, {})
    latest = {layer: history.measurements(key)[-1] for layer, key in keys.items()}
    distances = {layer: row.values[keys[layer]] for layer, row in latest.items()}
    if not distances or None in distances.values():
        return
    moved = [x for x in keys if distances[x] or _is_doubted(latest[x].notes.get(keys[x]))]
    if not moved:
        yield "None has moved."
        return
    if len(moved) < len(keys):
        yield f"Only those of {listing(merged(moved, keys), _MOST_LAYERS)} moved."
    else:
        yield f"Those of all {count(len(keys), 'layer')} moved."
    farthest = max(moved, key=lambda layer: distances[layer] or 0)
    yield f"{farthest} went farthest, by {number(distances[farthest])} times its norm at the start."


def drift(view: RunView) -> Iterator[str]:
    groups = view.catalog.layers.get("cka_layers", {}) if view.has_course else {}
    for group, keys in list(groups.items())[:_MOST_GROUPS]:
        last = {
            layer: view.history.measurements(key)[-1].values[key] for layer, key in keys.items()
        }
        known = {layer: value for layer, value in last.items() if value is not None}
        lowest = sorted(known, key=known.__getitem__)[:_MOST_LAYERS]
        if listed := [
            f"{value:.2f} in {layer}" for layer, value in known.items() if layer in lowest
        ]:
            where = f" on {group}" if len(groups) > 1 else ""
            rest = ", and higher elsewhere" if len(known) > len(lowest) else ""
            yield f"The CKA with the start{where} is {listing(listed, _MOST_LAYERS)}{rest}."


def _is_doubted(note: str | None) -> bool:
    """Whether a distance of zero may only mean that the sample missed what moved."""
    return any(kind.code == "few_moved" for kind, _ in Note(note).reasons)
