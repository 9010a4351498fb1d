"""LiDAR, from augmented views of the held-out examples."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.checks import require, require_count
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import Collector, SharedPass
from geomcallbacks.errors import SetupError
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.lidar import lidar_of_moments, view_moments
from geomcallbacks.model import Group, Layer, MicroBatch, Site
from geomcallbacks.model.isolation.contexts import isolated_data

from .base import BaseMeasure


@dataclass(eq=False, kw_only=True)
class LiDAR(BaseMeasure):
    """Measures how many directions tell examples apart better than an example's own views.

    It needs no labels, and unlike RankMe it isn't raised by directions that hold only noise.

    Args:
        augment: ``augment(batch)`` returns a random view of a batch, in the same form.
        views: How many to take of each example. Each costs a forward pass.
        layer: As in ``RankMe``.
    """

    augment: Callable[..., Any]
    views: int = 10
    layer: Layer | None = None

    def check_settings(self) -> None:
        require("augment", self.augment, callable(self.augment), "a function of a batch")
        require_count("views", self.views, least=2)

    def prepare(self) -> str:
        self._site = self.model.layers.headline(self.layer)
        return f"{self.describe_sites([self._site])}; {self.views} views"

    def metric_names(self, group: Group) -> list[str]:
        return ["lidar"]

    def collect(self, shared: SharedPass) -> None:
        shared.request(ViewMoments, self._site, self)

    def compute(self, shared: SharedPass) -> Readings:
        yield "lidar", shared.result(ViewMoments, self._site, self).lidar()


@dataclass(eq=False)
class ViewMoments(Collector):
    """Collects the moments of augmented views, which are seeded alike at every step."""

    site: Site
    settings: LiDAR
    scatter: Tensor | float = 0.0

    def score(self, batch: MicroBatch, output: Any) -> None:
        batch, augment = self.model.fresh_copy(batch), self.settings.augment
        with isolated_data(augment, seed=self.model.spec.seed + batch.first):
            views = [self._rows(self._view(batch)) for _ in range(self.settings.views)]
        self.parts[batch.index], scatter = view_moments(torch.stack(views, 1))
        self.scatter += scatter

    def state(self) -> Any:
        return self.parts, self.scatter

    def merge(self, state: Any) -> None:
        parts, scatter = state
        self.parts |= parts
        self.scatter = torch.as_tensor(self.scatter).cpu() + torch.as_tensor(scatter).cpu()

    def lidar(self) -> Estimate:
        scatter = torch.as_tensor(self.scatter)
        means = torch.cat([part.to(scatter) for part in self.in_order()])
        return lidar_of_moments(means, scatter, self.settings.views)

    def _view(self, batch: MicroBatch) -> MicroBatch:
        data = self.settings.augment(copy.deepcopy(batch.data))
        if isinstance(data, Tensor) != isinstance(batch.data, Tensor):
            raise SetupError(
                f"augment got a {type(batch.data).__name__} and returned a {type(data).__name__}. "
                "Return the whole batch, as in augment=lambda batch: (crop(batch[0]), batch[1])."
            )
        return replace(batch, data=data)

    def _rows(self, batch: MicroBatch) -> Tensor:
        """Returns the layer's pooled rows, from its last call if it runs several times."""
        found, pool = [], self.model.pool(self.site)
        self.model.run(batch, [self.site], lambda activation: found.append(activation.rows(pool)))
        return found[-1]
