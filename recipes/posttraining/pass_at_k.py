"""The chance that at least one of k sampled answers is right."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .answers import Batch, is_right, log_probability, sample_answers


def estimate_pass_at_k(right: Tensor, samples: int, k: int) -> Tensor:
    """Returns the unbiased ``1 - C(samples - right, k) / C(samples, k)`` for each problem.

    ``1 - (1 - right / samples) ** k`` would read too low.
    """
    drawn = torch.arange(k, dtype=torch.float64)
    wrong_again = (samples - right.cpu()[:, None] - drawn).clamp(min=0) / (samples - drawn)
    return 1 - wrong_again.prod(1)


class ExactPassAtK:
    """Computes pass@k without noise, from the probability of a problem's one right answer."""

    def __init__(self, ks: Sequence[int]) -> None:
        self._ks = {f"pass_at/{k}": k for k in ks}
        self.metrics = list(self._ks)

    def __call__(self, net: nn.Module, batches: Sequence[Batch]) -> dict[str, Tensor]:
        right = torch.cat([log_probability(net, batch) for batch in batches]).cpu().double().exp()
        return {name: (1 - (1 - right) ** k).mean() for name, k in self._ks.items()}


class SampledPassAtK:
    """Estimates pass@k from ``samples`` answers to each problem, for each k up to that."""

    def __init__(self, ks: Sequence[int], samples: int, end: int) -> None:
        self._ks = {f"sampled_pass_at/{k}": k for k in ks if k <= samples}
        self._samples, self._end = samples, end
        self.metrics = list(self._ks)

    def __call__(self, net: nn.Module, batches: Sequence[Batch]) -> dict[str, Tensor]:
        right = torch.cat([self._count_right(net, batch) for batch in batches])
        return {
            name: estimate_pass_at_k(right, self._samples, k).mean() for name, k in self._ks.items()
        }

    def _count_right(self, net: nn.Module, batch: Batch) -> Tensor:
        noise = torch.rand(self._samples, *batch[0].shape).to(batch[0].device)
        tries = [is_right(sample_answers(net, batch, self._end, each), batch) for each in noise]
        return torch.stack(tries).sum(0)
