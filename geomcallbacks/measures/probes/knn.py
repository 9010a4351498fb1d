"""Whether examples of one class lie near each other in a layer."""

from dataclasses import dataclass

from geomcallbacks.checks import require_count
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.functional import knn_accuracy
from geomcallbacks.model import Group, Layer

from ..base import BaseMeasure
from ..collectors import NO_LABELS
from .rows import ProbeRows, choose_rows


@dataclass(eq=False, kw_only=True)
class KNNProbe(BaseMeasure):
    """Measures the accuracy of a vote among each held-out example's nearest neighbours.

    Nothing is fitted, so it costs less than ``LinearProbe``, and it shows what a search by cosine
    similarity would find.

    Args:
        layer: As in ``RankMe``.
        k: How many neighbours vote.
        max_classes, max_rows: As in ``LinearProbe``.
    """

    layer: Layer | None = None
    k: int = 20
    max_classes: int = 100
    max_rows: int = 2048

    def check_settings(self) -> None:
        require_count("k", self.k)
        require_count("max_classes", self.max_classes, least=2)
        require_count("max_rows", self.max_rows, least=4)

    def why_not(self, group: Group) -> str | None:
        if group.labels is None:
            return NO_LABELS
        if group.labels.is_floating_point():
            return "Neighbours vote on one class a row. For other targets, use LinearProbe()."
        return None

    def prepare(self) -> str:
        self._site = self.model.layers.headline(self.layer)
        self._choices = {
            name: choose_rows(group.labels, self.model.spec, self.max_classes, self.max_rows)
            for name, group in self.groups.items()
            if group.labels is not None
        }
        return self.describe_sites([self._site])

    def metric_names(self, group: Group) -> list[str]:
        return ["knn_accuracy", "knn_accuracy_chance"]

    def collect(self, shared: SharedPass) -> None:
        shared.request(ProbeRows, self._site, self._choices[shared.group.name])

    def compute(self, shared: SharedPass) -> Readings:
        choice = self._choices[shared.group.name]
        rows, labels = shared.result(ProbeRows, self._site, choice).rows, choice.labels
        yield "knn_accuracy", knn_accuracy(rows, labels, self.k, choice.examples)
        yield "knn_accuracy_chance", labels.unique(return_counts=True)[1].max() / len(labels)
