"""The three ways to post-train."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from geomcallbacks import SetupError

from ..algorithmic.spelling import IGNORE
from .answers import Batch, is_right, log_probability, repeated


class Models(NamedTuple):
    policy: nn.Module
    reference: nn.Module
    """The checkpoint that post-training started from, frozen."""
    sample: Callable[[nn.Module, Batch], Batch]


class Objective(ABC):
    @abstractmethod
    def loss(self, models: Models, batch: Batch) -> Tensor:
        """Returns the loss on a batch that holds the right answers."""


class SFT(Objective):
    """Minimises the cross-entropy of the right answers."""

    def loss(self, models: Models, batch: Batch) -> Tensor:
        return -log_probability(models.policy, batch).sum() / (batch[1] != IGNORE).sum()


class DPO(Objective):
    """Prefers the right answer to a wrong one that the reference gave.

    Args:
        beta: The higher, the closer the policy stays to the reference.
    """

    def __init__(self, beta: float = 0.5) -> None:
        if beta <= 0:
            raise SetupError(f"DPO's beta must be positive, not {beta}.")
        self.beta = beta

    def loss(self, models: Models, batch: Batch) -> Tensor:
        rejected = models.sample(models.reference, batch)
        chosen_gain, rejected_gain = (
            log_probability(models.policy, answers) - log_probability(models.reference, answers)
            for answers in (batch, rejected)
        )
        wrong = ~is_right(rejected, batch)
        losses = -logsigmoid(self.beta * (chosen_gain - rejected_gain))
        return losses.where(wrong, 0).sum() / wrong.sum().clamp(min=1)


class RL(Objective):
    """Runs on-policy GRPO without a KL penalty. The reward is 1 for the right answer, else 0.

    Args:
        rollouts: Answers sampled for each problem. Their rewards are standardised together.
    """

    def __init__(self, rollouts: int = 8) -> None:
        if rollouts < 2:
            raise SetupError(f"RL compares a problem's rollouts, so it needs 2, not {rollouts}.")
        self.rollouts = rollouts

    def loss(self, models: Models, batch: Batch) -> Tensor:
        problems = repeated(batch, self.rollouts)
        sampled = models.sample(models.policy, problems)
        rewards = is_right(sampled, problems).float().view(-1, self.rollouts)
        advantages = rewards - rewards.mean(1, keepdim=True)
        advantages = advantages / rewards.std(1, keepdim=True).clamp(min=1e-6)
        return -(advantages.flatten() * log_probability(models.policy, sampled)).mean()
