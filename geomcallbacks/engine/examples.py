"""Finding the examples that a ``HeldOut`` stands for: its own, or the training loop's."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from geomcallbacks.errors import SetupError, UnmeasurableError
from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.model import HeldOut, Host
from geomcallbacks.model.data.batches import copied, count_examples
from geomcallbacks.model.data.drawn import DrawnBatch
from geomcallbacks.model.data.held_out import is_loop_data
from geomcallbacks.model.data.sampling import draw
from geomcallbacks.model.host import Examples, moved

_MOST_KEPT, _USUAL_BATCH = 32, 32
_WAITS = 0.05  # of the run at most, for a stream's batches


class ExampleSource:
    """Draws examples. A ``HeldOut``'s own are drawn once, and serve every model.

    Attributes:
        lacks_validation: Whether training examples have had to stand in for held-out ones.
    """

    def __init__(self, is_training: bool) -> None:
        self._is_training, self.lacks_validation = is_training, False
        self._own: dict[Hashable, Examples] = {}
        self._kept: list[DrawnBatch] = []
        self._wanted: int | None = None

    def draw(self, spec: HeldOut, host: Host) -> Examples:
        if (identity := spec.identity()) not in self._own:
            sources = (spec.groups or {DEFAULT_GROUP: spec.data}).items()
            self._own[identity] = {n: draw(x, spec) for n, x in sources if not is_loop_data(x)}
        found = dict(self._own[identity])
        if spec.groups is None:
            return found or self._usual(spec, host)
        for name in (name for name in spec.groups if name not in found):
            found[name], *others = host.examples(spec.groups[name] is not None, spec).values()
            if others:
                raise SetupError(f"Group {name!r} stands for several loaders. Give it one of them.")
        return {name: found[name] for name in spec.groups}

    def awaits_batches(self, size: int, host: Host, horizon: int | None) -> bool:
        """Whether ``size`` examples have yet to be kept from training, as there are no others."""
        if self._wanted is None and not host.has_validation_data() and host.trains_on_a_stream():
            batch = host.ranks.from_first(host.batch_size()) or _USUAL_BATCH
            most = max(1, _WAITS * (horizon or math.inf))
            self._wanted = int(min(math.ceil(size / batch), most, _MOST_KEPT))
        return len(self._kept) < (self._wanted or 0)

    def keep(self, batch: Any) -> None:
        """Copies a batch that is about to be trained on. Reading a stream could use it up."""
        if len(self._kept) < (self._wanted or 0):
            data = moved(copied(batch), torch.device("cpu"))
            self._kept.append(DrawnBatch(data, count_examples(data), is_transferred=True))

    def _usual(self, spec: HeldOut, host: Host) -> Examples:
        try:
            if spec.data is not None or not self._is_training or host.has_validation_data():
                return host.examples(spec.data is not None, spec)
            found = self._kept or host.training_batches(spec)
        except SetupError as error:
            raise UnmeasurableError(str(error)) from None
        self.lacks_validation = True
        return {"train": found}
