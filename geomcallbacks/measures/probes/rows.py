"""The rows that probes read: which targets are sampled, and a layer's states there."""

from dataclasses import dataclass

import torch
from torch import Tensor

from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.model import Activation, HeldOut
from geomcallbacks.model.data.targets import has_target

from ..shared_pass import LayerCollector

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

    @property
    def score(self) -> str:
        return "r2" if self.labels.is_floating_point() else "accuracy"


def choose_rows(targets: Tensor, spec: HeldOut, max_classes: int, max_rows: int) -> RowChoice:
    generator = torch.Generator().manual_seed(spec.seed)
    real = targets.is_floating_point()
    scored = has_target(targets)
    if spec.pool == "prompt":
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


@dataclass(eq=False)
class ProbeRows(LayerCollector):
    choice: RowChoice

    def read(self, activation: Activation) -> None:
        batch, choice = activation.batch, self.choice
        inside = (choice.examples >= batch.first) & (choice.examples < batch.first + batch.examples)
        examples = choice.examples[inside] - batch.first
        # A layer that runs several times is read at its last call.
        self.parts[batch.index] = self._states(activation)[examples, choice.positions[inside]]

    def rows(self) -> Tensor:
        parts = self.in_order()
        return torch.cat([part.to(parts[0].device) for part in parts])

    def _states(self, activation: Activation) -> Tensor:
        """``(examples, positions, features)``, with the positions of the targets."""
        targets = activation.batch.labels
        assert targets is not None
        if activation.states.shape[:2] == targets.shape[:2]:
            return activation.states
        pool = self.model.pool(activation.site)
        if targets.shape[1] == 1:
            rows = activation.rows("mean" if pool == "tokens" else pool)
            if len(rows) == len(targets):
                return rows[:, None]
        raise SetupError(
            f"Layer {activation.site.name!r} gives shape {tuple(activation.tensor.shape)}, which "
            f"has no row for each target of {tuple(targets.shape[:2])}. Give the probe "
            "another layer."
        )
