"""How well the model does each task."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from geomcallbacks.checks import require
from geomcallbacks.errors import SetupError
from geomcallbacks.functional import Estimate, accuracy, chance_level
from geomcallbacks.functional.accuracy import Unit, check_unit
from geomcallbacks.functional.precision import require_finite
from geomcallbacks.functional.probe import r_squared
from geomcallbacks.model import Group, HeldOut, MicroBatch, Ranks
from geomcallbacks.model.data.targets import aligned_logits, has_target

from .base import BaseMeasure, Readings
from .collectors import NO_TARGETS, Predictions
from .shared_pass import Collector, SharedPass

_EXACT = (dim_zero_sum, dim_zero_cat, dim_zero_max, dim_zero_min)
_COUPLED = "the loss couples examples, so it is defined per fixed micro-batch"


@dataclass(eq=False, kw_only=True)
class TaskAccuracy(BaseMeasure):
    """The held-out loss, the accuracy and its chance level; for real-valued targets, R².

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
        return NO_TARGETS if group.targets is None and group.loss is None else None

    def prepare(self) -> str:
        self._chance = {}
        for group in self.groups.values():
            if group.misfit and not self.model.objective.has_own_loss:
                raise SetupError(group.misfit)
            if self._kind(group) == "classes":
                assert group.targets is not None
                self._chance[group.name] = chance_level(group.targets, self.unit)
        return {
            "metric": f"{type(self.metric).__name__} and loss",
            "classes": f"accuracy per {self.unit} and loss",
            "values": "R² and loss",
            "loss": "loss alone, since the output can't be scored against targets",
        }[self._kind(next(iter(self.groups.values())))]

    def metric_names(self, group: Group) -> list[str]:
        names = {"values": ["r2"], "loss": []}.get(self._kind(group), ["accuracy", "chance"])
        return [f"{self.split}_{name}" for name in (*names, "loss")]

    def collect(self, shared: SharedPass) -> None:
        shared.request(MeanLoss)
        if (kind := self._kind(shared.group)) == "metric":
            shared.request(CustomMetric, self.metric)
        elif kind != "loss":
            shared.request(Predictions)

    def compute(self, shared: SharedPass) -> Readings:
        group, targets, kind = shared.group, shared.group.targets, self._kind(shared.group)
        if kind == "metric":
            metric = shared.result(CustomMetric, self.metric)
            yield f"{self.split}_accuracy", metric.value()
            yield f"{self.split}_chance", metric.chance()
        elif kind == "classes" and targets is not None:
            predictions = shared.result(Predictions).all()
            yield f"{self.split}_accuracy", accuracy(predictions, targets, self.unit)
            yield f"{self.split}_chance", self._chance[group.name]
        elif kind == "values" and targets is not None:
            known = has_target(targets)
            score = r_squared(shared.result(Predictions).all()[known], targets[known])
            yield f"{self.split}_r2", Estimate(score, score.note, group.doubt)
        loss, note = shared.result(MeanLoss).mean(), _COUPLED if group.coupled else None
        yield f"{self.split}_loss", Estimate(loss, note, group.doubt)

    def _kind(self, group: Group) -> str:
        if group.targets is None or group.misfit:
            return "loss"
        if self.metric is not None:
            return "metric"
        return "values" if group.targets.is_floating_point() else "classes"


class TrainingAccuracy(TaskAccuracy):
    """``TaskAccuracy`` on training examples, which shows the forecast what is memorised.

    Its ``held_out`` defaults to a sample of the loop's training data. With several tasks, give
    it groups of the same names.
    """

    split = "train"

    def __post_init__(self) -> None:
        self.held_out = HeldOut("train", size=256) if self.held_out is None else self.held_out
        super().__post_init__()


class MeanLoss(Collector):
    def score(self, batch: MicroBatch, output: Any) -> None:
        if self.model.objective.has_own_loss:
            batch = self.model.fresh_copy(batch)  # the forward pass may have modified it
        total, weight = self.model.objective.loss(batch, output)
        self.parts[batch.index] = torch.stack([total, weight.to(total)])

    def mean(self) -> float:
        total, weight = torch.stack([part.cpu() for part in self.in_order()]).double().sum(0)
        require_finite(total, "The losses")
        return float(total / weight)


@dataclass(eq=False)
class CustomMetric(Collector):
    """Updates two private copies of a metric: with the model's output, and a constant guess."""

    metric: Metric

    def __post_init__(self) -> None:
        metric = self.metric
        self._scored, self._guess = _private_copy(metric), _private_copy(metric)
        self._binary = type(metric).__name__.startswith("Binary")
        self._by_sequence = type(metric).__name__ == "Perplexity"
        targets = self.group.targets
        assert targets is not None
        if targets.is_floating_point():
            self._constant = targets.flatten(0, 1).nanmean(0)
        else:
            self._constant = targets[has_target(targets)].mode().values

    def score(self, batch: MicroBatch, output: Any) -> None:
        assert batch.targets is not None
        logits, targets = aligned_logits(output, batch.targets).float(), batch.targets
        scored = has_target(targets)
        logits, targets = logits[scored], targets[scored]
        if not len(targets):
            return
        constant = self._constant.to(logits.device)
        if not targets.is_floating_point():
            columns = logits.shape[-1]
            constant = 2.0 * one_hot(constant, max(2, columns))[-columns:] - 1
        for metric, given in ((self._scored, logits), (self._guess, constant.expand_as(logits))):
            metric.to(logits.device).update(*self._arguments(given, targets))

    def _arguments(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self._by_sequence:
            return logits[None], targets[None]
        if self._binary:  # torchmetrics would guess from their range whether these are logits
            odds = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            return odds.sigmoid(), targets.flatten().long()
        if targets.is_floating_point():
            return logits.squeeze(-1), targets.squeeze(-1)
        return logits.softmax(-1), targets

    def finish(self, ranks: Ranks) -> None:
        """A metric whose states can't be merged sees all the examples on the first rank."""
        metric = self.metric
        adds_up = all(each in _EXACT for each in metric._reductions.values())
        merges = adds_up and metric.full_state_update is False and not metric.dist_sync_on_step
        if ranks.size == 1 or merges:
            return
        self._scored, self._guess = _private_copy(metric), _private_copy(metric)
        if ranks.is_first:
            with self.model.isolated():
                for batch in self.model.micro_batches(self.group.name):
                    self.score(batch, self.model.objective.forward(batch))

    def state(self) -> Any:
        return [m.metric_state if m.update_called else None for m in (self._scored, self._guess)]

    def merge(self, state: Any) -> None:
        for metric, incoming in zip((self._scored, self._guess), state, strict=True):
            if incoming is not None:
                metric.cpu().merge_state(incoming)

    def value(self) -> float:
        return _scalar(self._scored)

    def chance(self) -> float:
        return _scalar(self._guess)


def _private_copy(metric: Metric) -> Metric:
    copy = metric.clone()
    copy.reset()
    copy.sync_on_compute = copy._to_sync = False  # only the first rank computes
    return copy


def _scalar(metric: Metric) -> float:
    value = metric.compute()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise SetupError(
            f"{type(metric).__name__} must give one number. Choose an average, such as "
            "average='macro'."
        )
    return float(value)
