"""Sampling and scoring answers. A batch is inputs and targets, with targets on the answer alone."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..algorithmic.spelling import IGNORE

Batch = tuple[Tensor, Tensor]


def log_probability(net: nn.Module, batch: Batch) -> Tensor:
    """Returns the log-probability of each whole answer, with its end."""
    inputs, targets = batch
    return -cross_entropy(net(inputs).float().mT, targets, reduction="none").sum(1)


@torch.no_grad()
def sample_answers(net: nn.Module, batch: Batch, end: int, noise: Tensor) -> Batch:
    """Returns the batch with answers drawn at temperature 1.

    ``noise`` is uniform, and shaped like the batch's inputs.

    An answer stops at ``end``, or where the batch does, which is never too soon for the right one.
    """
    inputs, targets = batch[0].clone(), torch.full_like(batch[1], IGNORE)
    starts = (batch[1] != IGNORE).int().argmax(1)
    unfinished = torch.ones_like(starts, dtype=torch.bool)
    for position in range(int(starts.min()), inputs.shape[1]):
        cumulative = net(inputs[:, : position + 1])[:, -1].float().softmax(-1).cumsum(-1)
        drawn = (cumulative[:, :-1] < noise[:, position, None]).sum(-1)
        writing = unfinished & (starts <= position)
        targets[:, position] = drawn.where(writing, IGNORE)
        if position + 1 < inputs.shape[1]:
            inputs[:, position + 1] = drawn.where(writing, inputs[:, position + 1])
        unfinished &= ~(writing & (drawn == end))
    return inputs, targets


def is_right(sampled: Batch, batch: Batch) -> Tensor:
    return (sampled[1] == batch[1]).all(1)


def repeated(batch: Batch, times: int) -> Batch:
    return batch[0].repeat_interleave(times, 0), batch[1].repeat_interleave(times, 0)


def answer_loss(net: nn.Module, batch: Batch) -> Tensor:
    """Returns the cross-entropy of the right answers, whichever objective is trained."""
    return cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten())
