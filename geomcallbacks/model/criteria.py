"""The standard losses, each with the kind of targets that it implies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Kind(Enum):
    """The values are what the user is told."""

    CLASSES = "classes"
    LABELS = "yes-or-no labels"
    VALUES = "real values"


@dataclass(frozen=True, eq=False)
class Criterion:
    """A function of ``torch.nn.functional``, with the options that the user's step gives it."""

    name: str
    kind: Kind
    function: Callable[..., Tensor]
    accepts: tuple[str, ...] = ()
    takes_probabilities: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} with {' and '.join(self.options)}" if self.options else self.name

    def each(self, scores: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row of classes, or of each label or value."""
        options = {
            name: value.to(scores) if isinstance(value, Tensor) else value
            for name, value in self.options.items()
        }
        return self.function(scores, targets, reduction="none", **options)


def _nll_of_probabilities(scores: Tensor, targets: Tensor, **options: Any) -> Tensor:
    logs = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
    return functional.cross_entropy(logs, targets, **options)


CROSS_ENTROPY = Criterion(
    "cross-entropy", Kind.CLASSES, functional.cross_entropy, ("weight", "label_smoothing")
)
OF_PROBABILITIES = Criterion(
    "cross-entropy of probabilities", Kind.CLASSES, _nll_of_probabilities, ("weight",), True
)
BINARY = Criterion(
    "binary cross-entropy",
    Kind.LABELS,
    functional.binary_cross_entropy_with_logits,
    ("weight", "pos_weight"),
)
BINARY_OF_PROBABILITIES = Criterion(
    "binary cross-entropy of probabilities",
    Kind.LABELS,
    functional.binary_cross_entropy,
    ("weight",),
    True,
)
SQUARED_ERROR = Criterion("mean squared error", Kind.VALUES, functional.mse_loss)
CRITERIA = (
    CROSS_ENTROPY,
    OF_PROBABILITIES,
    Criterion("negative log-likelihood", Kind.CLASSES, functional.nll_loss, ("weight",)),
    BINARY,
    BINARY_OF_PROBABILITIES,
    SQUARED_ERROR,
    Criterion("mean absolute error", Kind.VALUES, functional.l1_loss),
    Criterion("smooth L1 loss", Kind.VALUES, functional.smooth_l1_loss, ("beta",)),
    Criterion("Huber loss", Kind.VALUES, functional.huber_loss, ("delta",)),
)
