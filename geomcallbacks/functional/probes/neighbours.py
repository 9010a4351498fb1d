"""The k-nearest-neighbour probe of self-supervised learning (Wu et al., arXiv 1805.01978)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ..estimate import Estimate
from ..tensors import as_float64, require_finite
from .linear import few_rows_note

_TEMPERATURE = 0.07


def knn_accuracy(z: Tensor, y: Tensor, k: int = 20, examples: Tensor | None = None) -> Estimate:
    """Returns how often a row's class wins the vote of its ``k`` nearest others, by cosine.

    A vote weighs ``exp(similarity / 0.07)``.

    Args:
        z, y: ``(rows, columns)`` features, and each row's class.
        examples: The example of each row. Rows of one example don't vote on each other.

    Examples:
        >>> z = torch.tensor([[1.0, 0], [2, 0.1], [0, 1], [0.1, 3]])
        >>> float(knn_accuracy(z, torch.tensor([0, 0, 1, 1]), k=1))
        1.0
    """
    unit = normalize(as_float64(z), dim=1, eps=1e-300)
    require_finite(unit, "The activations")
    owners = (torch.arange(len(z)) if examples is None else examples).to(unit.device)
    classes, y = y.to(unit.device).unique(return_inverse=True)
    similarity = (unit @ unit.T).masked_fill(owners[:, None] == owners, -torch.inf)
    # Ties all vote, so that the order of the rows can't pass for knowledge of their classes.
    least = similarity.topk(min(k, len(z) - 1)).values[:, -1:]
    weights = (similarity / _TEMPERATURE).exp().where(similarity >= least, 0)
    votes = weights @ one_hot(y, len(classes)).to(weights)
    return Estimate(float((votes.argmax(1) == y).double().mean()), few_rows_note(len(z)))
