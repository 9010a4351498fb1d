"""Which axis of a tensor holds the examples, and which the features."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor


class RowOrder(Enum):
    """Says how several rows of each example share one axis."""

    BY_EXAMPLE = auto()
    """One example's rows, and then the next one's."""
    BY_POSITION = auto()
    BY_SEGMENT = auto()
    """Each has its own number of rows, as graphs have nodes."""
    UNKNOWN = auto()
    """No row can be traced to its example."""


@dataclass(frozen=True)
class Layout:
    """Names the axes of the examples and the features. The rest hold tokens, pixels or the like.

    Attributes:
        features: -1 is the last axis that isn't the examples'. ``None`` means a single feature.
    """

    examples: int = 0
    features: int | None = -1
    order: RowOrder = RowOrder.BY_EXAMPLE

    @staticmethod
    def by_segment(shape: Sequence[int], count: int, segments: Tensor | None) -> "Layout | None":
        """Returns the layout of a row for each node, or for each token of a flattened batch."""
        if segments is None:
            return None
        if tuple(shape[:2]) == (1, len(segments)):
            return Layout(1, order=RowOrder.BY_SEGMENT)
        return Layout(order=RowOrder.BY_SEGMENT) if shape[0] == len(segments) != count else None

    def states(
        self, tensor: Tensor, count: int, segments: Tensor | None = None, filler: float = 0
    ) -> Tensor:
        """Arranges a tensor of ``count`` examples as ``(examples, positions, features)``.

        Examples:
            >>> Layout(examples=1).states(torch.zeros(7, 4, 16), 4).shape
            torch.Size([4, 7, 16])
        """
        if self.features is None or tensor.ndim == 1:
            tensor = tensor.movedim(self.examples, 0)[..., None]
        elif self.features == -1:
            tensor = tensor.movedim(self.examples, 0)
        else:
            tensor = tensor.movedim((self.examples, self.features), (0, -1))
        if self.order is RowOrder.BY_SEGMENT and segments is not None:
            real = nodes_mask(segments, count)
            nodes, tensor = tensor, tensor.new_full((*real.shape, *tensor.shape[1:]), filler)
            tensor[real] = nodes
        elif self.order is RowOrder.BY_POSITION:
            tensor = tensor.unflatten(0, (-1, count)).transpose(0, 1)
        elif self.order is RowOrder.BY_EXAMPLE and not len(tensor) % count:
            tensor = tensor.unflatten(0, (count, -1))
        return tensor.reshape(len(tensor), tensor.shape[1:-1].numel(), tensor.shape[-1])


def nodes_mask(segments: Tensor, count: int) -> Tensor:
    """Returns which ``(graphs, positions)`` hold a node."""
    sizes = segments.bincount(minlength=count)
    return torch.arange(int(sizes.max()), device=sizes.device) < sizes[:, None]


def growing_axis(shape: tuple[int, ...], larger: tuple[int, ...], count: int) -> int | None:
    """Returns the examples' axis, from the shapes with ``count`` examples and with one more.

    Examples:
        >>> growing_axis((8, 8, 8), (8, 9, 8), 8), growing_axis((24, 8), (27, 8), 8)
        (1, 0)
    """
    pairs = enumerate(zip(shape, larger, strict=False))
    return next((axis for axis, (a, b) in pairs if a and a * (count + 1) == b * count), None)
