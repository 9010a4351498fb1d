"""Collectors of the model's answers and its loss."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomcallbacks.functional.precision import require_finite
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.targets import IGNORE, aligned_logits, class_logits
from geomcallbacks.model.objective import MicroBatch

from .shared_pass import Collector


class Predictions(Collector):
    """The predicted classes or values, in the layout of the group's targets."""

    def __init__(self, subject: Subject, group: Group) -> None:
        super().__init__(subject, group)
        self._parts: dict[int, Tensor] = {}

    def score(self, batch: MicroBatch, output: Any) -> None:
        assert batch.targets is not None
        logits = aligned_logits(output, batch.targets)
        if batch.targets.is_floating_point():
            self._parts[batch.first] = logits.to(torch.float32, copy=True)
            return
        top, classes = class_logits(logits).max(-1)
        # As floats, to carry a NaN along: it would otherwise pass for a prediction of class 0.
        self._parts[batch.first] = classes.float().where(top.isfinite(), torch.nan)

    def state(self) -> Any:
        return self._parts

    def merge(self, state: Any) -> None:
        self._parts |= state

    def all(self) -> Tensor:
        targets = self.group.targets
        assert targets is not None
        later_axes = (0, 0) * (targets.ndim - 2)
        parts = [self._parts[first].cpu() for first in sorted(self._parts)]
        found = torch.cat([pad(p, (*later_axes, 0, targets.shape[1] - p.shape[1])) for p in parts])
        scored = ~targets.isnan() if targets.is_floating_point() else targets != IGNORE
        require_finite(found[scored], "The model's outputs")
        return found if targets.is_floating_point() else found.where(scored, 0).long()


class MeanLoss(Collector):
    def __init__(self, subject: Subject, group: Group) -> None:
        super().__init__(subject, group)
        self._parts: list[Tensor] = []

    def score(self, batch: MicroBatch, output: Any) -> None:
        if self.subject.objective.has_own_loss:
            batch = self.subject.fresh_copy(batch)  # the forward pass may have modified it
        total, weight = self.subject.objective.loss(batch, output)
        self._parts.append(torch.stack([total, weight.to(total)]))

    def state(self) -> Any:
        return self._parts

    def merge(self, state: Any) -> None:
        self._parts += state

    def mean(self) -> float:
        total, weight = torch.stack([part.cpu() for part in self._parts]).double().sum(0)
        require_finite(total, "The losses")
        return float(total / weight)
