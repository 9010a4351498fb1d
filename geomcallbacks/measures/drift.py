"""How much each layer's features have changed since the start."""

import math
from dataclasses import dataclass

from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.functional import Estimate, NoteKind
from geomcallbacks.functional.cka import alignment, similarities
from geomcallbacks.functional.tensors import on_cpu
from geomcallbacks.history import Info, topics
from geomcallbacks.history.encoding import packed, unpacked
from geomcallbacks.model import Group, Layers

from .base import BaseMeasure
from .collectors import RowSample

_ROWS, _FEWEST_ROWS = 128, 32
_LATE_START = NoteKind(
    "drift_late_start",
    "it is compared with step {step}, where it was first measured",
    "Read it as the drift since that step.",
)


@dataclass(eq=False, kw_only=True)
class Drift(BaseMeasure):
    """Measures each layer's linear CKA with its own features at the start. 1 is unchanged.

    The start is kept in the history, as the similarities of at most 128 rows, so it survives a
    resume.

    Args:
        layers: Names, globs or module types. Defaults to the repeated blocks.
    """

    layers: Layers | None = None
    is_detail = True

    def prepare(self) -> str:
        self._sites = self.model.layers.select(self.layers)
        # So that what is stored grows little with the number of groups.
        self._rows = max(_FEWEST_ROWS, round(_ROWS / math.sqrt(len(self.groups))))
        return self.describe_sites(self._sites)

    def metric_names(self, group: Group) -> list[str]:
        return [f"cka_layers/{site.name}" for site in self._sites]

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        return True  # which rows are sampled does

    def collect(self, shared: SharedPass) -> None:
        for site in self._sites:
            shared.request(RowSample, site, self._rows)

    def compute(self, shared: SharedPass) -> Readings:
        history, group = self.history, shared.group
        starts = {info.data["key"]: info for info in history.info(topics.FEATURES)}
        began = history.entries[0].step if history.info(topics.ANALYSIS) else 0
        samples = on_cpu([shared.result(RowSample, x, self._rows).rows() for x in self._sites])
        for name, rows in zip(self.metric_names(group), samples, strict=True):
            key = self.key(name, group.name)
            now, start = packed(similarities(rows.double().numpy()), "<f2"), starts.get(key)
            if start is None or start.data["rows"] != len(rows) or not history.baseline(key):
                stored = {"key": key, "rows": len(rows), "similarities": now}
                yield name, (start := Info(shared.step, topics.FEATURES, stored))
            then = unpacked(start.data["similarities"], "<f2")
            value = alignment(then, unpacked(now, "<f2"), len(rows))
            late = _LATE_START(step=start.step) if start.step > began else None
            yield name, Estimate(value, value.note, late)
