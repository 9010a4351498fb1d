"""Which predictor the model is close to, and what has become of its layer norms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .tasks import Tasks

_COLLAPSED = 0.1


class Behavior:
    """Scores in-context regression, as the function of a ``Measure``.

    Distances are mean squared differences of predictions.
    """

    def __init__(self, tasks: Tasks, net: nn.Module) -> None:
        self._tasks = tasks
        self.metrics = [
            "in_context_score",
            "zero_distance",
            "ridge_distance",
            "ridge_loss",
            *(f"loss_at/{pair + 1}" for pair in range(tasks.pairs)),
            *_norm_weights(net),
        ]

    def __call__(self, net: nn.Module, batches: Sequence[Sequence[Tensor]]) -> dict[str, Tensor]:
        tokens, y = (torch.cat(parts).cpu().double() for parts in zip(*batches, strict=True))
        predicted = torch.cat([net(inputs) for inputs, _ in batches]).cpu().double()
        ridge = self._tasks.ridge(tokens)
        losses = (predicted - y).square().mean((0, 2))
        return {
            "in_context_score": losses[-1] - losses[0],
            "zero_distance": predicted.square().mean(),
            "ridge_distance": (predicted - ridge).square().mean(),
            "ridge_loss": (ridge - y).square().mean(),
            **{f"loss_at/{pair + 1}": loss for pair, loss in enumerate(losses)},
            **_norm_weights(net),
        }


def _norm_weights(net: nn.Module) -> dict[str, Tensor]:
    found = {}
    for name, module in net.named_modules():
        if isinstance(module, nn.LayerNorm):
            sizes = module.weight.detach().float().abs()
            found[f"norm_weight/{name}"] = sizes.mean()
            found[f"norm_collapsed/{name}"] = (sizes < _COLLAPSED).float().mean()
    return found
