"""Accuracy per token or per sequence, and the accuracy of guessing."""

from typing import Literal

import torch
from torch import Tensor
from torchmetrics.functional.classification import (
    binary_average_precision,
    multiclass_accuracy,
    multiclass_exact_match,
)

from geomcallbacks.notes import NoteKind

from .estimate import Estimate

Unit = Literal["token", "sequence"]

IGNORE = -100
_ONE_VALUE = NoteKind(
    "one_sided_labels",
    "no label has both a yes and a no among these examples",
    "Use examples of both.",
)


def check_unit(unit: Unit) -> Unit:
    if unit not in ("token", "sequence"):
        raise ValueError(f"unit must be 'token' or 'sequence', not {unit!r}.")
    return unit


def accuracy(predictions: Tensor, targets: Tensor, unit: Unit = "token") -> float:
    """Returns the share of targets predicted, or of sequences with every target predicted.

    Args:
        predictions: Class indices, ``(examples,)`` or ``(examples, positions)``.
        targets: The same shape. Positions that hold -100 don't count.
        unit: ``"token"`` or ``"sequence"``.

    Examples:
        >>> predictions, targets = torch.tensor([[1, 2], [3, 0]]), torch.tensor([[1, 9], [3, -100]])
        >>> round(accuracy(predictions, targets), 4), accuracy(predictions, targets, "sequence")
        (0.6667, 0.5)
    """
    if predictions.shape != targets.shape:
        raise ValueError(
            f"Predictions {tuple(predictions.shape)} and targets {tuple(targets.shape)} must have "
            "the same shape. Pass class indices, not logits."
        )
    scored, targets = _scored_examples(targets)
    predictions = predictions.reshape(len(scored), -1)[scored]
    classes = max(2, int(torch.maximum(predictions, targets).max()) + 1)
    if check_unit(unit) == "sequence":
        score = multiclass_exact_match(
            predictions, targets, classes, ignore_index=IGNORE, validate_args=False
        )
    else:
        score = multiclass_accuracy(
            predictions, targets, classes, "micro", ignore_index=IGNORE, validate_args=False
        )
    return float(score)


def chance_level(targets: Tensor, unit: Unit = "token", labels: int = 1) -> float:
    """Returns the accuracy of always giving the commonest target, or the commonest whole answer.

    Args:
        labels: So many yes-or-no labels take turns in a row, each with its own commonest value.

    Examples:
        >>> chance_level(torch.tensor([0, 0, 0, 1]))
        0.75
    """
    _, targets = _scored_examples(targets)
    if check_unit(unit) == "token" and labels > 1:
        yes, no = ((targets.reshape(-1, labels) == value).sum(0) for value in (1, 0))
        return int(torch.maximum(yes, no).sum()) / int((yes + no).sum())
    if unit == "token":
        counts = targets[targets != IGNORE].unique(return_counts=True)[1]
    else:
        # An answer is the same answer wherever in the sequence it stands.
        to_front = (targets == IGNORE).int().argsort(dim=1, stable=True)
        counts = targets.gather(1, to_front).unique(dim=0, return_counts=True)[1]
    return int(counts.max()) / int(counts.sum())


def average_precision(scores: Tensor, labels: Tensor) -> Estimate:
    """Returns the area under the precision-recall curve, averaged over labels with both values.

    Args:
        scores: ``(rows, labels)``, higher for yes.
        labels: The same shape: 0, 1, or -100 for those that don't count.

    Examples:
        >>> scores, labels = torch.tensor([[3.0], [2], [1]]), torch.tensor([[1], [0], [1]])
        >>> round(average_precision(scores, labels), 4)
        0.8333
    """
    found = []
    for column in _varying(labels).nonzero().flatten().tolist():
        counts = labels[:, column] != IGNORE
        # Ranks, since torchmetrics would pass scores through a sigmoid, where large ones tie.
        ranks = scores[counts, column].unique(return_inverse=True)[1].double()
        found.append(binary_average_precision(ranks / len(ranks), labels[counts, column]))
    return Estimate(float(torch.stack(found).mean())) if found else Estimate.gap(_ONE_VALUE())


def prevalence(labels: Tensor) -> Estimate:
    """Returns the average precision of scores that are all the same: the mean share of yes."""
    shares = ((labels == 1).sum(0) / (labels != IGNORE).sum(0))[_varying(labels)]
    return Estimate(float(shares.mean())) if len(shares) else Estimate.gap(_ONE_VALUE())


def _varying(labels: Tensor) -> Tensor:
    return (labels == 1).any(0) & (labels == 0).any(0)


def _scored_examples(targets: Tensor) -> tuple[Tensor, Tensor]:
    targets = targets.reshape(len(targets), -1)
    scored = (targets != IGNORE).any(1)
    if not scored.any():
        raise ValueError("Every target is -100, so there is nothing to score.")
    return scored, targets[scored]
