"""Each layer's dead units, the scale of its activations, and the sharpness of its attention."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import Collector, SharedPass
from geomcallbacks.functional.tensors import on_cpu
from geomcallbacks.model import Activation, Group, Layers, MicroBatch, Site
from geomcallbacks.model.activations.activity import ActivityWatch
from geomcallbacks.model.rounding import Rounding

from .base import BaseMeasure

_MOST_GROUPS, _MOST_BATCHES = 3, 4
_FEWEST_ROWS = 64  # with fewer, a unit that seldom responds would pass for dead


@dataclass(eq=False, kw_only=True)
class LayerHealth(BaseMeasure):
    """Measures dead units, the activations' scale, and attention's largest logit and entropy.

    It reads up to four micro-batches of up to three groups, and leaves fused attention on.

    Args:
        layers: Those whose scale is measured. Defaults to the repeated blocks. Units and attention
            are read wherever the model has them.
    """

    layers: Layers | None = None

    def prepare(self) -> str:
        self._sites = tuple(self.model.layers.select(self.layers))
        self.groups = {name: self.groups[name] for name in _spread(list(self.groups), _MOST_GROUPS)}
        return "dead units, scale and attention"

    def metric_names(self, group: Group) -> list[str]:
        return [f"scale_layers/{site.name}" for site in self._sites]

    def doubt_about(self, metric: str, group: Group) -> str | None:
        return group.forward_doubt  # nothing here is pooled

    def collect(self, shared: SharedPass) -> None:
        shared.request(Activity, self._sites)

    def compute(self, shared: SharedPass) -> Readings:
        found = shared.result(Activity, self._sites).by_layer()
        split = self.model.layers.split  # of these, a rank sees only its own units and heads
        for name, parts in found["scale"].items():
            yield f"scale_layers/{name}", np.sqrt(np.mean(np.square(parts)))
        for name, parts in found["silent"].items():
            if np.sum(found["rows"][name]) >= _FEWEST_ROWS and name not in split:
                yield f"dead_layers/{name}", np.min(parts, axis=0).mean()
        for name, parts in () if split else found["attention"].items():
            logits, entropies = np.transpose(parts)
            yield f"attention_logit_layers/{name}", logits.max()
            yield f"attention_entropy_layers/{name}", entropies.mean()


@dataclass(eq=False)
class Activity(Collector):
    """Collects small tensors by micro-batch, kind and layer."""

    layers: tuple[Site, ...]

    may_round = True

    def __post_init__(self) -> None:
        self._batches = _spread(range(len(self.model.drawn[self.group.name])), _MOST_BATCHES)

    @property
    def sites(self) -> Sequence[Site]:
        return self.layers

    def withstands(self, rounding: Rounding, shared: SharedPass) -> bool:
        return True

    @contextmanager
    def watching(self, batch: MicroBatch) -> Iterator[None]:
        if batch.index not in self._batches:
            yield
            return
        watch = ActivityWatch(self.model.root, reads_attention=batch.index == 0)
        with watch.watching():
            yield
        found = self.parts.setdefault(batch.index, [])
        for name, (silent, rows) in watch.silent.items():
            found += [
                ("silent", name, silent.float()),
                ("rows", name, torch.tensor(rows, device="cpu")),
            ]
        found += [("attention", n, x) for n, calls in watch.attention.items() for x in calls]

    def read(self, activation: Activation) -> None:
        values = activation.tensor
        if activation.batch.index in self._batches and values.numel():
            scale = torch.linalg.vector_norm(values.float()) / values.numel() ** 0.5
            found = self.parts.setdefault(activation.batch.index, [])
            found.append(("scale", activation.site.name, scale))

    def by_layer(self) -> dict[str, dict[str, list[Any]]]:
        """Returns the arrays of all micro-batches, by kind and layer."""
        listed = [each for part in self.in_order() for each in part]
        found: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for (kind, name, _), values in zip(listed, on_cpu([x for *_, x in listed]), strict=True):
            found[kind][name].append(values.double().numpy())
        return found


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    """Picks evenly spaced items, the first among them."""
    return list(items[:: -(-len(items) // most)])
