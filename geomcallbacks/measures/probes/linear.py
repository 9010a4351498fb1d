"""What a linear map can read from the layers, beside what the model itself answers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from geomcallbacks.checks import is_within, require, require_count
from geomcallbacks.errors import NotApplicableError
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.probe import ProbeFeatures, r_squared
from geomcallbacks.functional.ridge import ridge_readout
from geomcallbacks.model import Group, Layers

from ..base import BaseMeasure, Readings
from ..collectors import NO_LABELS, Predictions
from ..shared_pass import SharedPass
from .rows import ProbeRows, RowChoice, choose_rows

_WIDE = 256
_RIDGE_ROWS = 512  # as in the runs that the forecast was fitted on


@dataclass(eq=False, kw_only=True)
class LinearProbe(BaseMeasure):
    """Logistic regression from each layer to the targets; for real-valued ones, ridge regression.

    It is fitted on 70% of the examples and scored on the rest. The last layer's score is the
    headline. Beside it stand its first value, a control fitted to shuffled labels, the model's
    own score on the same rows, and the gap between the probe and the model. A ridge regression
    on the last layer, scored on each row left out in turn, is a steadier second opinion.

    Args:
        layers: Names, globs or module types. Defaults to the repeated blocks.
        max_classes: Only targets of this many commonest classes are probed.
        max_rows: At most this many targets are sampled for each group.
        l2: The penalty, which is ``1 / C`` in scikit-learn. Defaults to 1, or for a layer
            wider than 256, where that overfits and converges slowly, to a fifth of the width.
    """

    layers: Layers | None = None
    max_classes: int = 100
    max_rows: int = 2048
    l2: float | None = None

    def check_settings(self) -> None:
        require_count("max_classes", self.max_classes, least=2)
        require_count("max_rows", self.max_rows, least=4)
        require("l2", self.l2, self.l2 is None or is_within(self.l2, 1e-300), "positive")

    def why_not(self, group: Group) -> str | None:
        return NO_LABELS if group.labels is None else None

    def prepare(self) -> str:
        model, spec = self.model, self.model.spec
        self._starts: dict[tuple[str, str], Tensor] = {}
        self._choices = {
            name: choose_rows(group.labels, spec, self.max_classes, self.max_rows)
            for name, group in self.groups.items()
            if group.labels is not None
        }
        self._sites = model.layers.select(self.layers)
        if self.layers is None:
            self._sites = [site for site in self._sites if model.lines_up_with_labels(site)]
        if not self._sites:
            raise NotApplicableError(
                "No default layer has a row for each target. Name one with LinearProbe(layers=...)."
            )
        return self.describe_sites(self._sites)

    def metric_names(self, group: Group) -> list[str]:
        score = self._choices[group.name].score
        names = [score, "initial", "control", "coverage"]
        names += [f"model_{score}", "gap"] if group.probes_its_task else []
        names += [f"layers/{site.name}" for site in self._sites]
        ridge = [f"ridge_{name}" for name in dict.fromkeys(["r2", score])]
        return [*(f"probe_{name}" for name in names), *ridge]

    def doubt_about(self, metric: str, group: Group) -> str | None:
        is_of_model = metric.startswith(("probe_model_", "probe_gap"))
        return super().doubt_about(metric, group) or (group.task_doubt if is_of_model else None)

    def collect(self, shared: SharedPass) -> None:
        for site in self._sites:
            shared.request(ProbeRows, site, self._choices[shared.group.name])
        if shared.group.probes_its_task:
            shared.request(Predictions)

    def compute(self, shared: SharedPass) -> Readings:
        group, choice = shared.group.name, self._choices[shared.group.name]
        yield "probe_coverage", choice.coverage
        for site in self._sites:
            rows = shared.result(ProbeRows, site, choice).rows()
            l2 = self.l2 or (1.0 if rows.shape[1] <= _WIDE else rows.shape[1] / 5)
            features = ProbeFeatures(rows[choice.is_train], rows[~choice.is_train], l2=l2)
            name = f"probe_layers/{site.name}"
            score = self._fit(features, choice.labels[choice.is_train], group, name)
            yield name, score
        yield (headline := f"probe_{choice.score}"), score
        step, first = self.history.baseline(self.key(headline, group)) or (shared.step, score)
        note = f"first measured at step {step}, not 0" if step else None
        yield "probe_initial", Estimate(first, note)
        yield "probe_control", self._fit(features, choice.shuffled, group, "probe_control")
        if shared.group.probes_its_task:
            own = _model_score(shared.result(Predictions).all(), choice)
            yield f"probe_model_{choice.score}", own
            yield "probe_gap", Estimate(score - own, score.note)
        sample = torch.linspace(0, len(rows) - 1, min(len(rows), _RIDGE_ROWS)).round().long()
        readout = ridge_readout(rows[sample], choice.labels[sample])
        yield "ridge_r2", readout.r2
        if readout.accuracy is not None:
            yield "ridge_accuracy", readout.accuracy

    def _fit(self, features: ProbeFeatures, labels: Tensor, group: str, name: str) -> Estimate:
        choice = self._choices[group]
        test_labels = choice.labels[~choice.is_train]
        if labels.is_floating_point():
            return features.regress(labels, test_labels).score
        result = features.classify(labels, test_labels, self._starts.get((group, name)))
        self._starts[group, name] = result.weights
        return result.score


def _model_score(predictions: Tensor, choice: RowChoice) -> float:
    test = ~choice.is_train
    given, labels = predictions[choice.examples[test], choice.positions[test]], choice.labels[test]
    if labels.is_floating_point():
        return r_squared(given, labels)
    return float((given == labels).double().mean())
