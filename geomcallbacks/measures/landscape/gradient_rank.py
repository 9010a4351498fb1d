"""How many directions the examples pull the weights in."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from typing_extensions import Unpack

from geomcallbacks.checks import is_within, require
from geomcallbacks.errors import SetupError
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.landscape.gradients import (
    CountSketch,
    gradient_covariance_rank,
    gradient_rank,
)
from geomcallbacks.model.activations.layers import Layers
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.derivatives.landscape import Landscape, landscape_of
from geomcallbacks.model.derivatives.products import Part
from geomcallbacks.monitor.measuring import Reading

from ..base import Options
from ..shared_pass import SharedPass
from .base import GIB, LandscapeCallback, checking_settings, progress, with_caveats

_NARROWEST_SKETCH, _WIDEST_SKETCH = 2**10, 2**18
_ROWS_COMPARED, _COUPLING = 4, 0.05


class GradientRank(LandscapeCallback):
    """The effective rank of the examples' gradients, and of the micro-batches' covariance.

    Args:
        per_example: ``False`` gives only the covariance rank, which any loss has.
        memory_gb: Gradients that don't fit in this are sketched, with the ``HeldOut``'s seed.
        parameters: Names, globs or module types. Defaults to the trainable ones.
    """

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        per_example: bool = True,
        memory_gb: float = 1.0,
        parameters: Layers | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, parameters, **options)
        with checking_settings(self):
            require("memory_gb", memory_gb, is_within(memory_gb, 0), "a number of GiB")
        self.per_example, self.memory_gb = per_example, memory_gb

    def prepare(self, subject: Subject) -> str:
        description = super().prepare(subject)
        groups = [subject.groups[name] for name in self.groups]
        for group in groups:
            if self.per_example and (group.coupled or self._output_couples(subject, group)):
                raise SetupError(
                    f"The loss on group {group.name!r} couples the examples of a batch, so one "
                    "example has no gradient of its own. GradientRank(per_example=False) gives "
                    "the covariance rank of whole batches."
                )
        rows = max(group.examples for group in groups)
        sketched = self.per_example and self._width(rows) < self._size
        return f"{description}; sketched" if sketched else description

    def keys(self, group: str) -> list[str]:
        covariance = f"gradient_covariance_rank/{group}"
        return [f"gradient_rank/{group}", covariance] if self.per_example else [covariance]

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        group = shared.group
        with landscape_of(shared.subject, group.name, self._names) as landscape:
            counts = landscape.examples
            parts = [Part(index) for index in range(len(counts))]
            if self.per_example:
                parts = [Part(i, (row,)) for i, count in enumerate(counts) for row in range(count)]
            sums, weights = self._gradients(landscape, parts, group.name)
        if self.per_example:
            batch_sums = torch.stack([rows.sum(0) for rows in sums.split(counts)])
            batch_weights = torch.stack([rows.sum() for rows in weights.split(counts)])
            rank = gradient_rank(_means(sums, weights))
            yield f"gradient_rank/{group.name}", with_caveats(rank, group, self._blur(rank, sums))
            sums, weights = batch_sums, batch_weights
        rank = gradient_covariance_rank(_means(sums, weights), weights[weights > 0])
        key = f"gradient_covariance_rank/{group.name}"
        yield key, with_caveats(rank, group, self._blur(rank, sums))

    def _output_couples(self, subject: Subject, group: Group) -> bool:
        """A model that reports its own loss, such as CLIP, may compare examples in it."""
        if group.loss != "the output's loss":
            return False
        with landscape_of(subject, group.name, self._names) as landscape, torch.no_grad():
            rows = tuple(range(min(landscape.examples[0], _ROWS_COMPARED)))
            together = float(landscape.loss(0, rows).total)
            apart = float(sum(landscape.loss(0, (row,)).total for row in rows))
        return abs(together - apart) > _COUPLING * max(abs(together), abs(apart))

    def _gradients(
        self, landscape: Landscape, parts: Sequence[Part], group: str
    ) -> tuple[Tensor, Tensor]:
        """The gradient of each part's summed loss, and what the sum is over."""
        size, device, width = landscape.size, landscape.device, self._width(len(parts))
        sketch = CountSketch(size, width, self.held_out.seed, device) if width < size else None
        sums = torch.empty(len(parts), width, dtype=landscape.dtype, device=device)
        weights = sums.new_empty(len(parts))
        with progress(f"{self.label} of {group}", "gradient", len(parts)) as tick:
            for row, part in enumerate(parts):
                total, weights[row] = landscape.loss(*part)
                gradient = landscape.flat(landscape.gradient(total))
                sums[row] = gradient if sketch is None else sketch(gradient)
                del gradient
                tick(1)
        return sums, weights.detach()

    def _width(self, rows: int) -> int:
        fitting = int(self.memory_gb * GIB / (rows * torch.float32.itemsize))
        if fitting >= self._size:
            return self._size
        return min(max(fitting, _NARROWEST_SKETCH), _WIDEST_SKETCH, self._size)

    def _blur(self, rank: Estimate, rows: Tensor) -> str | None:
        # A random projection to m columns lowers a rank r by a factor of about exp(-r / 2m).
        loss = 1 - math.exp(-rank / (2 * rows.shape[1]))
        if rows.shape[1] < self._size and loss > 0.01:
            return f"the sketch lowers the rank by about {loss:.0%}; raise memory_gb"
        return None


def _means(sums: Tensor, weights: Tensor) -> Tensor:
    """In place, without the rows that have no targets."""
    kept = (weights > 0).nonzero().flatten().tolist()
    for place, row in enumerate(kept):
        torch.div(sums[row], weights[row], out=sums[place])
    return sums[: len(kept)]
