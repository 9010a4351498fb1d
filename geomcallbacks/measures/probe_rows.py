"""Which rows a probe sees, and the collector that gathers them from a layer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.model.activations.pooling import Activation
from geomcallbacks.model.activations.tracing import Site
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.targets import IGNORE

from .shared_pass import Collector

_TRAIN_SHARE = 0.7
_FEWEST_EXAMPLES = 4


@dataclass(frozen=True, eq=False)
class RowChoice:
    """Positions with a target, chosen once from the targets alone, and ordered by example."""

    examples: Tensor
    positions: Tensor
    labels: Tensor
    is_train: Tensor
    shuffled: Tensor
    """The training labels in a random order, for the control."""
    coverage: float
    """The share of all targets that belongs to the classes kept."""


def choose_rows(
    targets: Tensor, *, first_only: bool, max_classes: int, max_rows: int, seed: int
) -> RowChoice:
    generator = torch.Generator().manual_seed(seed)
    real = targets.is_floating_point()
    scored = ~targets.isnan().any(-1) if real else targets != IGNORE
    if first_only:
        scored &= scored.cumsum(1) == 1
    total = int(scored.sum())
    if not real:
        classes, counts = targets[scored].unique(return_counts=True)
        commonest = classes[counts.argsort(descending=True, stable=True)[:max_classes]]
        scored &= torch.isin(targets, commonest)
    coverage = int(scored.sum()) / max(total, 1)
    places = scored.nonzero()
    places = places[torch.randperm(len(places), generator=generator)[:max_rows].sort().values]
    examples, positions = places.unbind(1)

    # Tokens of one example resemble each other, so they stay on one side of the split.
    distinct = examples.unique()
    if len(distinct) < _FEWEST_EXAMPLES:
        raise NotApplicableError(
            f"A probe needs {_FEWEST_EXAMPLES} examples with targets, and a group has only "
            f"{len(distinct)}. Give it more."
        )
    order = distinct[torch.randperm(len(distinct), generator=generator)]
    is_train = torch.isin(examples, order[: int(_TRAIN_SHARE * len(order))])
    labels = targets[examples, positions]
    shuffled = labels[is_train][torch.randperm(int(is_train.sum()), generator=generator)]
    return RowChoice(examples, positions, labels, is_train, shuffled, coverage)


class ProbeRows(Collector):
    def __init__(self, subject: Subject, group: Group, site: Site, choice: RowChoice) -> None:
        super().__init__(subject, group)
        self.sites = (site,)
        self._choice = choice
        self._parts: dict[int, Tensor] = {}

    def read(self, activation: Activation) -> None:
        batch, choice = activation.batch, self._choice
        inside = (choice.examples >= batch.first) & (choice.examples < batch.first + batch.examples)
        examples = choice.examples[inside] - batch.first
        # A layer that runs several times is read at its last call.
        self._parts[batch.first] = self._states(activation)[examples, choice.positions[inside]]

    def _states(self, activation: Activation) -> Tensor:
        """``(examples, positions, features)``, with the positions of the targets."""
        targets = activation.batch.targets
        assert targets is not None
        if activation.states.shape[:2] == targets.shape[:2]:
            return activation.states
        pool = self.subject.pool(activation.site)
        if targets.shape[1] == 1:
            rows = activation.rows("mean" if pool == "tokens" else pool)
            if len(rows) == len(targets):
                return rows[:, None]
        elif len(activation.tensor) == targets.shape[:2].numel() and activation.tensor.ndim == 2:
            return activation.tensor.unflatten(0, targets.shape[:2])
        raise SetupError(
            f"Layer {activation.site.name!r} gives shape {tuple(activation.tensor.shape)}, which "
            f"has no row for each target of {tuple(targets.shape[:2])}. Choose another with "
            "LinearProbe(layers=...)."
        )

    def state(self) -> Any:
        return self._parts

    def merge(self, state: Any) -> None:
        self._parts |= state

    def rows(self) -> Tensor:
        device = next(iter(self._parts.values())).device
        return torch.cat([self._parts[first].to(device) for first in sorted(self._parts)])
