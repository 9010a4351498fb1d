"""From a layer's output to the rows of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from geomcallbacks.errors import SetupError

from ..data.batches import packed_ends, segments_of
from ..data.layout import RowOrder, nodes_mask
from ..objective import MicroBatch
from ..task import IGNORE
from .flow import Origin
from .padding import Masks, fitting_mask
from .tracing import Site

Pool = str | Callable[..., Any]


@dataclass(frozen=True)
class Activation:
    """Holds what a site gave for one micro-batch. It is valid only until the model runs on."""

    site: Site
    tensor: Tensor
    batch: MicroBatch
    masks: Masks
    """Those of this site's sequence that were seen so far."""
    packed: PackedSequence | None = None

    @cached_property
    def states(self) -> Tensor:
        """The tensor as ``(examples, positions, features)``."""
        batch = self.batch
        if self.packed is None:
            return self.site.layout.states(self.tensor, batch.examples, segments_of(batch.data))
        states = pad_packed_sequence(self.packed, batch_first=True)[0].detach()
        widths = [each.shape[1] for each in (batch.targets, batch.labels) if each is not None]
        return pad(states, (0, 0, 0, max([states.shape[1], *widths]) - states.shape[1]))

    def rows(self, pool: Pool) -> Tensor:
        """Returns a ``(rows, features)`` copy, safe from in-place operations further on."""
        if callable(pool):
            return self._pooled_by(pool)
        states = self.states
        if self.site.positions is None:
            return states.flatten(0, 1).clone()
        if pool in ("answer", "prompt") and not self.site.follows_output:
            pool = "mean"  # the targets' positions aren't an encoder's
        if pool in ("answer", "prompt"):
            scored = self._scored(pool)
            if pool == "prompt":
                scored = scored & (scored.cumsum(1) == 1)
            return states[scored.nonzero(as_tuple=True)]
        ends = packed_ends(self.batch.data) if pool == "last" else None
        if ends is not None and ends.shape == states.shape[:2]:
            return states[ends]
        real = self.real_positions()
        if pool == "tokens" and real is None:
            return states.flatten(0, 1).clone()
        if pool in ("first", "last") and real is None:
            return states[:, 0 if pool == "first" else -1].clone()
        real = states.new_ones(states.shape[:2], dtype=torch.bool) if real is None else real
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

    def real_positions(self) -> Tensor | None:
        """Returns an ``(examples, positions)`` mask, or ``None`` if no padding is known."""
        batch, shape, device = self.batch, self.states.shape[:2], self.tensor.device
        if self.packed is not None:
            lengths = pad_packed_sequence(self.packed)[1]
            return (torch.arange(shape[1]) < lengths[:, None]).to(device)
        segments = segments_of(batch.data)
        if self.site.layout.order is RowOrder.BY_SEGMENT and segments is not None:
            return nodes_mask(segments, batch.examples)
        mask = fitting_mask(self.site, self.masks, shape)
        is_decoder = self.site.foreign_masks and self.site.follows_output
        if mask is None and is_decoder and batch.scored is not None and batch.scored.shape == shape:
            mask = batch.scored.flip(1).cumsum(1).flip(1) > 0  # up to the last target
        return None if mask is None else mask.to(device)

    def _scored(self, pool: str) -> Tensor:
        targets = self.batch.targets
        if targets is None or targets.shape != self.states.shape[:2]:
            raise SetupError(
                f"pool={pool!r} needs a class target at each position of layer "
                f"{self.site.name!r}. Give HeldOut(targets=...), or use pool='mean' or 'last'."
            )
        return (targets != IGNORE).cpu() if self.batch.scored is None else self.batch.scored


def lines_up(site: Site, targets: Tensor) -> bool:
    """Returns whether the site has a row for each target, pooled if there is one an example."""
    examples, positions = targets.shape[:2]
    if site.positions is None:
        return positions == 1 and site.shape[site.layout.examples] == examples
    is_ragged = site.is_packed or site.layout.order is RowOrder.BY_SEGMENT
    return positions == 1 or (site.follows_output and (is_ragged or positions == site.positions))


def choose_pool(site: Site, targets: Tensor | None, causal: bool, end: Origin, dense: bool) -> str:
    """Returns what ``pool="auto"`` means for a site: the rows that the head reads.

    Args:
        targets: Those of the dry run's micro-batch.
        end: The origin of the output.
        dense: Whether that output is fitted at each pixel.
    """
    if len(site.shape) <= 2:
        return "tokens"
    if site.layout.features != -1 or len(site.shape) != 3 or not site.follows_output:
        return "tokens" if dense else "mean"
    if causal:
        return "last"
    if targets is not None and targets.shape[1:] == (site.positions,):
        return "answer"
    picks = {
        pick.pool
        for pick in end.picks
        if pick.shape[:2] == site.shape[:2] and pick.axis == 1 - site.layout.examples
        if pick.depth >= site.origin.depth
    }
    return "tokens" if dense else (picks.pop() if len(picks) == 1 else None) or "mean"
