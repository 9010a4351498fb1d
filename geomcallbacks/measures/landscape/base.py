"""The base of the measures that take derivatives of the loss."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.schedules import LogSpaced
from geomcallbacks.engine.shared_pass import Collector
from geomcallbacks.errors import UnmeasurableError
from geomcallbacks.functional import Estimate, NoteKind
from geomcallbacks.functional.landscape.vectors import WHOLE, Space
from geomcallbacks.model import Group, Layers, Ranks
from geomcallbacks.model.derivatives.landscape import Landscape
from geomcallbacks.model.derivatives.parameters import (
    follow_parameters,
    select_parameters,
    unparametrised,
)
from geomcallbacks.model.names import uncompiled
from geomcallbacks.model.parallel.engines import WAY_OUT

from ..base import BaseMeasure

GIB = 2**30
_ASSUMED = NoteKind(
    "assumed_loss",
    "the loss is assumed to be {loss}",
    "If it isn't, give HeldOut(loss=lambda module, batch: ...).",
    inline=True,
)
_COUPLED = NoteKind(
    "coupled_landscape",
    "the loss couples examples, so it is that of these fixed micro-batches",
    "Compare it only at the same batch_size.",
)
_NO_LOSS = (
    "There is no loss to differentiate: the data has no targets and the output has no loss. Write "
    "HeldOut(targets=lambda batch: ...) or HeldOut(loss=lambda module, batch: ...), or "
    "HeldOut(loss='training_step')."
)


@dataclass(eq=False, kw_only=True)
class LandscapeMeasure(BaseMeasure):
    """Differentiates the loss, at the cost of hundreds of training steps.

    Args:
        parameters: Names, globs or module types. Defaults to the trainable ones.
    """

    parameters: Layers | None = None

    default_schedule = LogSpaced(per_decade=3, max_gap=None, start=100)
    works_alone = runs_on_all_ranks = True

    def why_not(self, group: Group) -> str | None:
        return group.loss_misfit if group.has_loss else _NO_LOSS

    def prepare(self) -> str:
        module = self.model.module
        if reason := self.model.why_lockstep:
            raise UnmeasurableError(f"The model can't be differentiated: {reason}. {WAY_OUT}")
        self._chosen = select_parameters(module, self.parameters, self.model.spec.model)
        size, total = self.size, sum(parameter.numel() for parameter in module.parameters())
        return f"{'all' if size == total else f'{size:,} of'} {total:,} weights"

    def doubt_about(self, metric: str, group: Group) -> str | None:
        return group.loss_doubt or (None if self.model.spec.loss else group.forward_doubt)

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        return group.coupled

    def definition(self) -> dict[str, Any]:
        names = sorted({uncompiled(unparametrised(name)) for name in self._chosen})
        chosen = f"{len(names)} tensors ({zlib.crc32(ascii(names).encode()):08x})"
        return super().definition() | {"parameters": chosen}

    @property
    def weight_names(self) -> list[str]:
        """The names of the weights that are differentiated.

        They are chosen at the start. Pruning, for one, renames them in the midst of training.
        """
        return follow_parameters(self.model.module, self._chosen)

    @property
    def size(self) -> int:
        """The number of weights that are differentiated."""
        return sum(self.model.module.get_parameter(name).numel() for name in self.weight_names)


@dataclass(eq=False)
class JointReadings(Collector):
    """Collects readings that all ranks work on, and all arrive at."""

    work: Callable[[Group, Ranks], Readings]
    """Takes a group, and the ranks to share it with."""

    needs_forward = False

    def finish(self, ranks: Ranks) -> None:
        self.readings = list(self.work(self.group, ranks))


def space_of(landscape: Landscape) -> Space:
    """Returns how a landscape's vectors are sliced over the ranks."""
    comm = landscape.comm
    return Space(comm.sum, comm.rank, comm.size) if landscape.gathering else WHOLE


def with_caveats(value: float, group: Group, *notes: str | None) -> Estimate:
    """Adds to a value's notes what is doubtful about the group's loss."""
    is_assumed = group.has_assumed_loss and not group.loss_doubt
    assumed = _ASSUMED(loss=group.objective.describe()["loss"]) if is_assumed else None
    own = getattr(value, "note", None)
    return Estimate(value, own, *notes, assumed, _COUPLED() if group.coupled else None)
