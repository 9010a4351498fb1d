"""How well the model does each task."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torchmetrics import Metric

from geomcallbacks.checks import require
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import Collector, SharedPass
from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.functional import Estimate, NoteKind, accuracy, chance_level
from geomcallbacks.functional.accuracy import Unit, average_precision, check_unit, prevalence
from geomcallbacks.functional.estimate import MORE_EXAMPLES
from geomcallbacks.functional.probes.linear import r_squared
from geomcallbacks.functional.tensors import on_cpu, require_finite
from geomcallbacks.history.metrics import METRICS
from geomcallbacks.model import Group, HeldOut, MicroBatch
from geomcallbacks.model.data.batches import plain
from geomcallbacks.model.logged import combined, is_accuracy
from geomcallbacks.model.task import TargetKind, class_logits, has_target
from geomcallbacks.notes import UNCONFIRMED

from .base import BaseMeasure
from .collectors import NO_TARGETS, Predictions
from .custom_metric import CustomMetric

_FEW_EXAMPLES = 30  # with fewer, an accuracy's standard error can pass 0.09
_RARE = 0.8  # the accuracy of guessing, above which accuracy says little
_AGREES = 0.05  # a mean over batches or classes differs a little from one over targets
_FEW = NoteKind("few_examples", "scored on only {examples} examples", MORE_EXAMPLES)
_TRAINED_ON = NoteKind(
    "trained_on",
    "not held out: the model trains on these examples too",
    "Read it as a training score, which memorising can reach.",
)
_COUPLED = NoteKind(
    "coupled_loss",
    "the loss couples examples, so it is defined per fixed micro-batch",
    "Compare it only at the same batch_size.",
)
_NOT_LOGGED = NoteKind("not_logged", "the step didn't log it", "Log it for every batch.")
_DISAGREES = NoteKind(
    UNCONFIRMED.code,
    "unconfirmed: it is {ours:.3g}, and your step's {name} is {theirs:.3g}. Follow that with "
    "PhaseDetector(behavior={name!r})",
    "Follow your step's accuracy, or give HeldOut your own targets.",
)


@dataclass(eq=False, kw_only=True)
class TaskAccuracy(BaseMeasure):
    """Measures the held-out loss, and the accuracy with its chance level, or R² for real targets.

    Yes-or-no labels, and two classes, also get an average precision with its own chance level.
    Labels that are floats, and may be soft, also get the R² of the model's probabilities.
    The numbers that your evaluation step logs are recorded too, as ``<name>/<group>``.

    Args:
        unit: Count each ``"token"``, or each ``"sequence"`` that is right throughout.
        metric: A torchmetrics Metric to record as the accuracy instead. It is copied, and its
            chance level is what it gives for always guessing the commonest target.
    """

    unit: Unit = "token"
    metric: Metric | None = None

    split: ClassVar[str] = "heldout"
    """What its keys begin with."""

    def check_settings(self) -> None:
        check_unit(self.unit)
        is_metric = isinstance(self.metric, Metric | None)
        require("metric", self.metric, is_metric, "a torchmetrics Metric")
        if self.metric is not None and self.unit != "token":
            raise SetupError("A metric sees each target on its own. Pass either metric or unit.")

    def why_not(self, group: Group) -> str | None:
        return None if group.has_loss or self._scores(group) else NO_TARGETS

    def prepare(self) -> str:
        self._chance = {}
        for group in self.groups.values():
            if group.loss_misfit:
                raise NotApplicableError(group.loss_misfit)
            if self._kind(group) == "classes":
                assert group.targets is not None
                self._chance[group.name] = chance_level(
                    group.targets, self._unit(group), group.columns
                )
        ranked = all(map(self._is_ranked, self.groups.values()))
        if ranked and self.unit == "token" and max(self._chance.values()) > _RARE:
            self.scores_by = f"{self.split}_average_precision"
        first = next(iter(self.groups.values()))
        has_several = first.targets is not None and first.targets[0].numel() > first.columns
        per = f" per {self._unit(first)}" if has_several or self.unit != "token" else ""
        return {
            "metric": f"{type(self.metric).__name__} and loss",
            "classes": f"accuracy{per}{', average precision' * ranked} and loss",
            "values": "R² and loss",
            "loss": "loss alone, since the output can't be scored against targets",
        }[self._kind(first)]

    def metric_names(self, group: Group) -> list[str]:
        names = {"values": ["r2"], "loss": []}.get(self._kind(group), ["accuracy", "chance"])
        names += ["average_precision", "average_precision_chance"] * self._is_ranked(group)
        names += ["r2"] * group.gives_probabilities
        names += ["loss"] * group.has_loss
        return [*(f"{self.split}_{name}" for name in names), *self._scores(group)]

    def key(self, metric: str, group: str) -> str:
        is_logged = metric in self._scores(self.groups[group])
        return self.prefixed(f"{metric}/{group}") if is_logged else super().key(metric, group)

    def doubt_about(self, metric: str, group: Group) -> str | None:
        if metric in self._scores(group):
            return group.forward_doubt
        own = group.loss_doubt if metric == f"{self.split}_loss" else group.task_doubt
        return own or group.forward_doubt

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        return group.coupled and metric == f"{self.split}_loss"

    def collect(self, shared: SharedPass) -> None:
        if shared.group.has_loss:
            shared.request(MeanLoss)
        if self._scores(shared.group):
            shared.request(Scores)
        if (kind := self._kind(shared.group)) == "metric":
            shared.request(CustomMetric, self.metric)
        elif kind != "loss":
            shared.request(Predictions)
        if self._is_ranked(shared.group):
            shared.request(Odds)
        if shared.group.gives_probabilities:
            shared.request(Probabilities)

    def compute(self, shared: SharedPass) -> Readings:
        examples = shared.group.examples
        few = _FEW(examples=examples) if examples < _FEW_EXAMPLES else None
        is_seen = self.split == "heldout" and shared.group.name in self.model.spec.trained_on
        for name, value in self._readings(shared):
            seen = _TRAINED_ON() if is_seen and not name.endswith("_chance") else None
            is_score = not name.endswith(("_chance", "_loss"))
            own = getattr(value, "note", None)
            yield name, Estimate(value, own, seen, few if is_score else None)
        for name in self._scores(shared.group):
            yield name, shared.result(Scores).value(name)

    def _readings(self, shared: SharedPass) -> Readings:
        group, targets, kind = shared.group, shared.group.targets, self._kind(shared.group)
        if kind == "metric":
            metric = shared.result(CustomMetric, self.metric)
            yield f"{self.split}_accuracy", metric.value()
            yield f"{self.split}_chance", metric.chance()
        elif kind == "classes" and targets is not None:
            predictions = shared.result(Predictions).all()
            units: dict[Unit, None] = {self._unit(group): None, "token": None}
            ours, *others = (accuracy(predictions, targets, unit) for unit in units)
            doubt = self._disagreement(shared, [ours, *others])
            yield f"{self.split}_accuracy", Estimate(ours, doubt)
            yield f"{self.split}_chance", self._chance[group.name]
            if self._is_ranked(group):
                odds, labels = shared.result(Odds).all(), targets.reshape(-1, group.columns)
                yield (
                    f"{self.split}_average_precision",
                    average_precision(odds.view_as(labels), labels),
                )
                yield f"{self.split}_average_precision_chance", prevalence(labels)
        elif kind == "values" and targets is not None:
            known = has_target(targets)
            score = r_squared(shared.result(Predictions).all()[known], targets[known])
            yield f"{self.split}_r2", score
        if group.gives_probabilities:
            yield f"{self.split}_r2", shared.result(Probabilities).r_squared()
        if group.has_loss:
            loss, note = shared.result(MeanLoss).mean(), _COUPLED() if group.coupled else None
            yield f"{self.split}_loss", Estimate(loss, note)

    def _scores(self, group: Group) -> tuple[str, ...]:
        names = group.objective.scores if self.split == "heldout" else ()
        return _recordable(tuple(names), group.name)

    def _disagreement(self, shared: SharedPass, ours: list[float]) -> str | None:
        """Returns a doubt if the step logs accuracies, and none of them is near ours."""
        theirs = {}
        for name in filter(is_accuracy, self._scores(shared.group)):
            with suppress(Exception):  # its own key will say why
                theirs[name] = shared.result(Scores).value(name)
        shares = [x / unit for x in theirs.values() for unit in (1, 100)[: 1 + (x > 1)]]
        if not theirs or any(abs(a - b) <= _AGREES for a in ours for b in shares):
            return None
        name, value = next(iter(theirs.items()))
        return _DISAGREES(ours=ours[0], name=name, theirs=value)

    def _unit(self, group: Group) -> Unit:
        return "sequence" if group.objective.task and group.objective.task.is_joint else self.unit

    def _kind(self, group: Group) -> str:
        if group.kind is None:
            return "loss"
        if self.metric is not None:
            return "metric"
        return "values" if group.kind is TargetKind.VALUES else "classes"

    def _is_ranked(self, group: Group) -> bool:
        return self._kind(group) == "classes" and group.is_binary


@cache  # keys are asked for at every step
def _recordable(names: tuple[str, ...], group: str) -> tuple[str, ...]:
    """Returns the names that the user's step logs, except those that mean something else."""
    return tuple(
        name
        for name in names
        if not (METRICS.keys() & name.split("/") or f"{name}/{group}" in names)
    )


class TrainingAccuracy(TaskAccuracy):
    """Measures accuracy and loss on training examples, which shows what is only memorised.

    Its ``held_out`` defaults to a sample of the loop's training data. With several tasks, give
    it groups of the same names.
    """

    split = "train"

    def __post_init__(self) -> None:
        self.held_out = HeldOut("train", size=256) if self.held_out is None else self.held_out
        super().__post_init__()


class Odds(Predictions):
    """Collects the log-odds of yes, or of the second of two classes."""

    def score(self, batch: MicroBatch, output: Any) -> None:
        self.parts[batch.index] = class_logits(batch.logits(output).float()).diff()[..., 0]

    def all(self) -> torch.Tensor:
        return self.joined()


class Probabilities(Collector):
    """Collects the model's probabilities, beside those that the targets give."""

    may_round = True

    def score(self, batch: MicroBatch, output: Any) -> None:
        assert batch.exact is not None
        logits, known = batch.logits(output).float(), has_target(batch.exact)
        own = logits.sigmoid() if self.group.kind is TargetKind.LABELS else logits.softmax(-1)
        self.parts[batch.index] = own.reshape(batch.exact.shape)[known], batch.exact[known]

    def r_squared(self) -> Estimate:
        columns = zip(*self.in_order(), strict=True)
        return r_squared(*(torch.cat(on_cpu(each)) for each in columns))


class Scores(Collector):
    """Collects what the user's step logs."""

    may_round = True

    def score(self, batch: MicroBatch, output: Any) -> None:
        assert batch.objective.scoring
        logged = self.model.result_of(batch, batch.objective.scoring).logged
        self.parts[batch.index] = {
            name: (state or plain(value).detach().float().reshape(()), weight or batch.examples)
            for name, (value, weight, state) in logged.items()
        }

    def value(self, name: str) -> float:
        assert self.group.objective.scoring
        if not (found := [part[name] for part in self.in_order() if name in part]):
            return Estimate.gap(_NOT_LOGGED())
        states, weights = zip(*found, strict=True)
        return combined(states, weights, self.group.objective.scoring.metrics.get(name))


class MeanLoss(Collector):
    may_round = True

    def score(self, batch: MicroBatch, output: Any) -> None:
        total, weight = self.model.loss(batch)
        self.parts[batch.index] = torch.stack([total, weight.to(total)]).detach()

    def mean(self) -> float:
        total, weight = torch.stack(on_cpu(self.in_order())).double().sum(0)
        require_finite(total, "The losses")
        return float(total / weight)
