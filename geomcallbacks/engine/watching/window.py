"""What the steps since the last look showed, on one rank and on all."""

import zlib
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from geomcallbacks.model.watching.movement import Movement
from geomcallbacks.model.watching.optimizers import Stretch
from geomcallbacks.model.watching.weights import Floats, Weights

_SAME = 1e-5  # of a sample's norm; replicas are equal to the last bit


class Window(NamedTuple):
    """Holds some steps, each with its loss if the loop gave one.

    Attributes:
        layout: Is the same on ranks that list the same parameters.
        differing: The parameters that should be equal on all ranks, and aren't.
    """

    steps: list[int]
    losses: list[float | None]
    stretch: Stretch
    movement: Movement
    layout: int
    differing: Sequence[str] = ()

    @property
    def rate(self) -> float:
        """The last step's highest learning rate, which isn't finite if there was none."""
        return float(np.fmax.reduce(self.stretch.rates[-1], initial=np.nan))

    def without_norms(self) -> "Window":
        """Drops what is the same on all ranks that hold whole weights, which is most of it."""
        none = np.zeros(0)
        return self._replace(
            stretch=self.stretch._replace(gradients=none, weights=none, rates=none)
        )


def layout_of(weights: Weights) -> int:
    return zlib.crc32(repr(weights.names).encode())


def of_all_ranks(windows: Sequence[Window], weights: Weights, talks: bool) -> Window:
    """Averages the losses, and adds up the shards of each parameter.

    Args:
        talks: Whether the model talks to other ranks. Weights that differ are then its own shards.
    """
    first = windows[0]
    if len(windows) == 1:
        return first
    by_step = zip(*(each.losses for each in windows), strict=True)
    known = ([loss for loss in losses if loss is not None] for losses in by_step)
    first = first._replace(losses=[sum(x) / len(x) if x else None for x in known])
    if any(each.layout != first.layout for each in windows):  # as in a pipeline
        return first
    checksums = np.sort([each.movement.checksum for each in windows], axis=0)
    kinds = np.where(weights.is_sharded, 1, 1 + (np.diff(checksums, axis=0) > _SAME).sum(0))
    if not talks:
        differs = (kinds > 1) & weights.is_trainable
        first = first._replace(differing=list(compress(weights.names, differs)))
    if not (talks or weights.is_sharded.any()):
        return first
    shares = weights.shares * (kinds if talks else 1)

    def added(parts: Sequence[NamedTuple], *names: str) -> dict[str, Floats]:
        present = (name for name in names if getattr(parts[0], name) is not None)
        return {n: sum(getattr(part, n) for part in parts) * shares for n in present}

    stretches = [each.stretch for each in windows]
    stretch = added(stretches, "gradients", "weights") | {
        name: np.fmax.reduce([getattr(each, name) for each in stretches])
        for name in ("rates", "has_gradient", "is_in_last_step")
    }
    sums = ("size", "size_at_start", "since_start", "since_last", "update", "moved")
    return first._replace(
        stretch=first.stretch._replace(**stretch),  # type: ignore[arg-type]
        movement=first.movement._replace(**added([each.movement for each in windows], *sums)),
    )
