"""What a prediction gets right, from coarse to exact. Each gives a truth value for each query."""

import torch
from torch import Tensor

from .chemistry import DISTANCES, REWARD_LEVELS
from .encodings import Batch

_NEIGHBOURS = torch.from_numpy(DISTANCES == 1)
_ADJACENT_REWARDS = torch.from_numpy(abs(REWARD_LEVELS[:, None] - REWARD_LEVELS) == 1)


def in_chemistry(logits: Tensor, batch: Batch) -> Tensor:
    """Tells whether the prediction is one of the chemistry's eight stones (event A)."""
    return _predicted_corner(logits, batch).any(-1)


def plausible(logits: Tensor, batch: Batch) -> Tensor:
    """Tells whether the prediction is reachable in that many hops (event B).

    For one hop, it tells whether it is in the target's half of the cube.
    """
    return (_predicted_corner(logits, batch) & batch["plausible"]).any(-1)


def exact(logits: Tensor, batch: Batch) -> Tensor:
    """Tells whether the prediction is the answer (event C)."""
    return logits.argmax(-1) == batch["labels"]


def adjacent_in_reward(logits: Tensor, batch: Batch) -> Tensor:
    """Tells whether the prediction is a stone of the chemistry, one reward level from the query."""
    return _related(_ADJACENT_REWARDS, logits, batch)


def adjacent_on_cube(logits: Tensor, batch: Batch) -> Tensor:
    """Tells whether the prediction is one edge from the query, which implies an adjacent reward."""
    return _related(_NEIGHBOURS, logits, batch)


STAGES = {"A": in_chemistry, "B": plausible, "C": exact}
STAGE_LABELS = {"A": "P[A]", "B": "P[B|A]", "C": "P[C|A∩B]"}


def _predicted_corner(logits: Tensor, batch: Batch) -> Tensor:
    """Returns the predicted corner as one-hot, all false for a stone from another chemistry."""
    return logits.argmax(-1, keepdim=True) == batch["stones"][:, None]


def _related(relation: Tensor, logits: Tensor, batch: Batch) -> Tensor:
    related = relation.to(logits.device)[batch["starts"]]
    return (_predicted_corner(logits, batch) & related).any(-1)
