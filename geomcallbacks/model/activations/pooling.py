"""From a layer's output to the rows of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError

from ..data.targets import IGNORE
from ..objective import MicroBatch
from .tracing import Site

Pool = str | Callable[..., Any]


@dataclass(frozen=True)
class Activation:
    """What a site gave for one micro-batch. It is valid only until the model runs on."""

    site: Site
    tensor: Tensor
    batch: MicroBatch
    masks: list[Tensor]
    """The ``(examples, positions)`` masks of real tokens seen so far, latest last."""

    @property
    def states(self) -> Tensor:
        """``(examples, positions, features)``."""
        tensor = self.tensor
        if tensor.ndim <= 2:
            return tensor.reshape(len(tensor), 1, -1)
        if self.site.channels_first:
            return tensor.flatten(2).transpose(1, 2)
        return tensor.transpose(0, 1) if self.site.time_first else tensor.flatten(1, -2)

    def rows(self, pool: Pool) -> Tensor:
        """A ``(rows, features)`` copy, safe from in-place operations further on."""
        if callable(pool):
            return self._pooled_by(pool)
        states = self.states
        if self.tensor.ndim <= 2:
            return states[:, 0].clone()
        if pool in ("answer", "prompt"):
            scored = self._scored(pool)
            if pool == "prompt":
                scored = scored & (scored.cumsum(1) == 1)
            return states[scored.nonzero(as_tuple=True)]
        if pool == "tokens" and not self.masks:
            return states.flatten(0, 1).clone()
        real = self._real_positions()
        if pool == "tokens":
            return states[real]
        if pool == "mean":
            wide = torch.promote_types(states.dtype, torch.float32)
            total = states.where(real[..., None], 0).sum(1, dtype=wide)  # padding may hold NaN
            return (total / real.sum(1, keepdim=True).clamp(min=1)).to(states.dtype)
        counts = real.cumsum(1)
        index = counts.argmax(1) if pool == "last" else (counts > 0).int().argmax(1)
        return states[torch.arange(len(states), device=states.device), index]

    def _pooled_by(self, pool: Callable[..., Any]) -> Tensor:
        rows = pool(self.tensor.clone(), self.batch.data)
        if not isinstance(rows, Tensor) or rows.ndim != 2:
            found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
            raise SetupError(
                f"HeldOut's pool(output, batch) returned {found} for layer {self.site.name!r}. "
                "It must return a (rows, features) tensor."
            )
        return rows.clone()  # a view would keep every token's activations alive

    def _real_positions(self) -> Tensor:
        shape = self.states.shape[:2]
        for mask in reversed(self.masks):
            if mask.shape == shape:
                return mask.to(self.tensor.device)
        return torch.ones(shape, dtype=torch.bool, device=self.tensor.device)

    def _scored(self, pool: str) -> Tensor:
        targets = self.batch.targets
        if targets is None or targets.shape != self.states.shape[:2]:
            raise SetupError(
                f"pool={pool!r} needs a class target at each position of layer "
                f"{self.site.name!r}. Give HeldOut(targets=...), or use pool='mean' or 'last'."
            )
        return (targets != IGNORE).cpu() if self.batch.scored is None else self.batch.scored


def count_positions(site: Site) -> int:
    """How many tokens or pixels per example the site had in the rehearsal."""
    if len(site.shape) <= 2:
        return 1
    if site.time_first:
        return site.shape[0]
    return torch.Size(site.shape[2:] if site.channels_first else site.shape[1:-1]).numel()


def lines_up(site: Site, targets: Tensor) -> bool:
    examples, positions = targets.shape[:2]
    if len(site.shape) <= 2:
        return site.shape[0] == examples * positions
    return site.shape[int(site.time_first)] == examples and positions in (1, count_positions(site))


def choose_pool(site: Site, batch: MicroBatch, causal: bool) -> str:
    """What ``pool="auto"`` means for a site, given the rehearsed micro-batch."""
    if site.channels_first or len(site.shape) != 3:
        return "mean"
    if causal:
        return "last"
    targets = batch.targets
    per_token = targets is not None and targets.shape[1:] == (count_positions(site),)
    return "answer" if per_token else "mean"
