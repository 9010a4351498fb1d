"""What a linear map can read from the layers, beside what the model itself answers."""

from collections.abc import Iterator

import torch
from torch import Tensor
from typing_extensions import Unpack

from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.probe import ProbeFeatures, r_squared
from geomcallbacks.functional.ridge import ridge_readout
from geomcallbacks.model.activations.layers import Layers
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.monitor.measuring import Reading

from .base import MeasuringCallback, Options, describe_sites
from .probe_rows import ProbeRows, RowChoice, choose_rows
from .scores import Predictions
from .shared_pass import SharedPass
from .task_accuracy import NO_TARGETS

_WIDE = 256
_RIDGE_ROWS = 512  # as in the runs that the forecast was fitted on


class LinearProbe(MeasuringCallback):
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

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        layers: Layers | None = None,
        max_classes: int = 100,
        max_rows: int = 2048,
        l2: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, **options)
        if max_classes < 2 or max_rows < 4 or (l2 is not None and l2 <= 0):
            raise SetupError("LinearProbe needs max_classes >= 2, max_rows >= 4 and l2 > 0.")
        self.layers, self.max_classes, self.max_rows, self.l2 = layers, max_classes, max_rows, l2

    def why_not(self, group: Group) -> str | None:
        return NO_TARGETS if group.targets is None else None

    def prepare(self, subject: Subject) -> str:
        self._starts: dict[str, Tensor] = {}
        self._choices = {
            group.name: choose_rows(
                group.targets,
                first_only=subject.spec.pool == "prompt",
                max_classes=self.max_classes,
                max_rows=self.max_rows,
                seed=subject.spec.seed,
            )
            for group in subject.groups.values()
            if group.targets is not None
        }
        self._sites = subject.layers.select(self.layers)
        if self.layers is None:
            self._sites = [site for site in self._sites if subject.lines_up_with_targets(site)]
        if not self._sites:
            raise NotApplicableError(
                "No default layer has a row for each target. Name one with LinearProbe(layers=...)."
            )
        return describe_sites(subject, self._sites).partition(";")[0]

    def keys(self, group: str) -> list[str]:
        score = self._score_name(group)
        names = [score, "initial", "control", "coverage"]
        if not self.subject.groups[group].misfit:
            names += [f"model_{score}", "gap"]
        layers = [f"probe_layers/{group}/{site.name}" for site in self._sites]
        ridge = [f"ridge_{name}/{group}" for name in dict.fromkeys(["r2", score])]
        return [*(f"probe_{name}/{group}" for name in names), *layers, *ridge]

    def request(self, shared: SharedPass) -> None:
        for site in self._sites:
            shared.request(ProbeRows, site, self._choices[shared.group.name])
        if not shared.group.misfit:
            shared.request(Predictions)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        group = shared.group.name
        choice, name = self._choices[group], self._score_name(group)
        yield f"probe_coverage/{group}", choice.coverage
        for site in self._sites:
            rows = shared.result(ProbeRows, site, choice).rows()
            l2 = self.l2 or (1.0 if rows.shape[1] <= _WIDE else rows.shape[1] / 5)
            features = ProbeFeatures(rows[choice.is_train], rows[~choice.is_train], l2=l2)
            key = f"probe_layers/{group}/{site.name}"
            score = self._fit(features, choice.labels[choice.is_train], choice, key)
            yield key, score
        yield f"probe_{name}/{group}", score
        yield f"probe_initial/{group}", self._initial(f"probe_{name}/{group}", score, shared.step)
        key = f"probe_control/{group}"
        yield key, self._fit(features, choice.shuffled, choice, key)
        if not shared.group.misfit:
            own = _model_score(shared.result(Predictions).all(), choice)
            yield f"probe_model_{name}/{group}", own
            yield f"probe_gap/{group}", Estimate(score - own, score.note)
        sample = torch.linspace(0, len(rows) - 1, min(len(rows), _RIDGE_ROWS)).round().long()
        readout = ridge_readout(rows[sample], choice.labels[sample])
        yield f"ridge_r2/{group}", readout.r2
        if readout.accuracy is not None:
            yield f"ridge_accuracy/{group}", readout.accuracy

    def _fit(
        self, features: ProbeFeatures, labels: Tensor, choice: RowChoice, key: str
    ) -> Estimate:
        test_labels = choice.labels[~choice.is_train]
        if labels.is_floating_point():
            return features.regress(labels, test_labels).score
        result = features.classify(labels, test_labels, self._starts.get(key))
        self._starts[key] = result.weights
        return result.score

    def _initial(self, key: str, score: float, step: int) -> Estimate:
        step, score = self.history.first(self.prefixed(key)) or (step, score)
        return Estimate(score, f"first measured at step {step}, not 0" if step else None)

    def _score_name(self, group: str) -> str:
        return "r2" if self._choices[group].labels.is_floating_point() else "accuracy"


def _model_score(predictions: Tensor, choice: RowChoice) -> float:
    test = ~choice.is_train
    given, labels = predictions[choice.examples[test], choice.positions[test]], choice.labels[test]
    if labels.is_floating_point():
        return r_squared(given, labels)
    return float((given == labels).double().mean())
