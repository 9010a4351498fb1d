"""How many directions the examples pull the weights in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from geomcallbacks.checks import is_within, require
from geomcallbacks.console import progress
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.errors import SetupError
from geomcallbacks.functional import Estimate, NoteKind, gradient_covariance_rank, gradient_rank
from geomcallbacks.functional.landscape.gradients import CountSketch
from geomcallbacks.model import Group, Ranks
from geomcallbacks.model.derivatives.landscape import Landscape, Part, landscape_of
from geomcallbacks.model.parallel.ranks import is_first_rank

from .base import GIB, JointReadings, LandscapeMeasure, space_of, with_caveats

_NARROWEST_SKETCH, _WIDEST_SKETCH = 2**10, 2**18
_ROWS_COMPARED, _COUPLING = 4, 0.05
_CPU = torch.device("cpu")
_BLURRED = NoteKind(
    "sketched_gradients",
    "the sketch lowers the rank by about {share:.0%}",
    "Raise memory_gb.",
    inline=True,
)


@dataclass(eq=False, kw_only=True)
class GradientRank(LandscapeMeasure):
    """Measures in how many directions the examples' gradients point.

    It records their effective rank, and that of the micro-batches' covariance.

    Args:
        per_example: ``False`` gives only the covariance rank, which any loss has.
        memory_gb: Gradients that don't fit in this are sketched, with the ``HeldOut``'s seed.
        parameters: Names, globs or module types. Defaults to the trainable ones.
    """

    per_example: bool = True
    memory_gb: float = 1.0

    incidental = ("memory_gb",)

    def check_settings(self) -> None:
        require("memory_gb", self.memory_gb, is_within(self.memory_gb, 0), "a number of GiB")

    def prepare(self) -> str:
        description = super().prepare()
        for group in self.groups.values():
            if self.per_example and (not group.is_separable or self._output_couples(group)):
                raise SetupError(
                    f"The loss on group {group.name!r} couples the examples of a batch, or its "
                    "batches can't be taken apart, so one example has no gradient of its own. "
                    "GradientRank(per_example=False) gives the covariance rank of whole batches."
                )
        rows = max(group.examples for group in self.groups.values())
        sketched = self.per_example and self._width(rows, self.size) < self.size
        return f"{description}; sketched" if sketched else description

    def metric_names(self, group: Group) -> list[str]:
        return ["gradient_rank"] * self.per_example + ["gradient_covariance_rank"]

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        return metric == "gradient_covariance_rank"

    def collect(self, shared: SharedPass) -> None:
        shared.request(JointReadings, self._measure)

    def compute(self, shared: SharedPass) -> Readings:
        yield from shared.result(JointReadings, self._measure).readings

    def _measure(self, group: Group, ranks: Ranks) -> Readings:
        names, size = self.weight_names, self.size
        with landscape_of(self.model, group.name, names, ranks=ranks) as landscape:
            counts, parts, space = landscape.examples, landscape.whole, space_of(landscape)
            if self.per_example:
                parts = [Part(i, (row,)) for i, count in enumerate(counts) for row in range(count)]
            sums, weights = self._gradients(landscape, parts, group.name)
            columns, found = space.size(sums), {}
            if self.per_example:
                batch_sums = torch.stack([rows.sum(0) for rows in sums.split(counts)])
                batch_weights = torch.stack([rows.sum() for rows in weights.split(counts)])
                found["gradient_rank"] = gradient_rank(_means(sums, weights), space=space)
                sums, weights = batch_sums, batch_weights
            found["gradient_covariance_rank"] = gradient_covariance_rank(
                _means(sums, weights), weights[weights > 0], space=space
            )
        for name, rank in found.items():
            yield (
                name,
                with_caveats(rank, group, _sketch_note(rank, columns) if columns < size else None),
            )

    def _output_couples(self, group: Group) -> bool:
        """Returns whether a model that reports its own loss, such as CLIP, compares examples."""
        if not (group.objective.loss and group.objective.differentiated.returns_output):
            return False
        with landscape_of(self.model, group.name, self.weight_names) as landscape, torch.no_grad():
            rows = tuple(range(min(landscape.examples[0], _ROWS_COMPARED)))
            together = float(landscape.loss(0, rows).total)
            apart = float(sum(landscape.loss(0, (row,)).total for row in rows))
        return abs(together - apart) > _COUPLING * max(abs(together), abs(apart))

    def _gradients(
        self, landscape: Landscape, parts: Sequence[Part], group: str
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradient of each part's summed loss, and what the sum is over."""
        size, device, comm = landscape.size, landscape.device, landscape.comm
        width, seed = self._width(len(parts), size), self.model.spec.seed
        sketch = None
        if width < size:
            sketch = CountSketch(size, width, space_of(landscape).generator(seed, _CPU), device)
        sums = torch.zeros(len(parts), width, dtype=landscape.dtype, device=device)
        weights = sums.new_zeros(len(parts))
        # A sharded gradient is a sum over the ranks, so there they all take the same example.
        rows = range(len(parts)) if landscape.gathering else range(comm.rank, len(parts), comm.size)
        share = 1 / comm.size if landscape.gathering else 1.0
        with progress(f"{self.label} of {group}", "gradient", len(rows), is_first_rank()) as tick:
            for row in rows:
                (_, weights[row]), found = landscape.loss_and_grad(parts[row]._replace(share=share))
                sums[row] = found if sketch is None else sketch(found)
                del found
                tick(1)
        return sums if landscape.gathering else comm.sum(sums), comm.sum(weights)

    def _width(self, rows: int, size: int) -> int:
        fitting = int(self.memory_gb * GIB / (rows * torch.float32.itemsize))
        if fitting >= size:
            return size
        return min(max(fitting, _NARROWEST_SKETCH), _WIDEST_SKETCH, size)


def _sketch_note(rank: Estimate, columns: int) -> str | None:
    # A random projection to m columns lowers a rank r by a factor of about exp(-r / 2m).
    loss = 1 - math.exp(-rank / (2 * columns))
    return _BLURRED(share=loss) if loss > 0.01 else None


def _means(sums: Tensor, weights: Tensor) -> Tensor:
    """Divides the sums by their weights in place, and drops the rows without targets."""
    kept = (weights > 0).nonzero().flatten().tolist()
    for place, row in enumerate(kept):
        torch.div(sums[row], weights[row], out=sums[place])
    return sums[: len(kept)]
