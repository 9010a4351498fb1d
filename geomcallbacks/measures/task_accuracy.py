"""How well the model does each task."""

from collections.abc import Iterator

from torchmetrics import Metric
from typing_extensions import Unpack

from geomcallbacks.errors import SetupError
from geomcallbacks.functional import Estimate, accuracy, chance_level
from geomcallbacks.functional.accuracy import Unit, check_unit
from geomcallbacks.functional.probe import r_squared
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.monitor.measuring import Reading

from .base import MeasuringCallback, Options
from .custom_metric import CustomMetric
from .scores import MeanLoss, Predictions
from .shared_pass import SharedPass

NO_TARGETS = "The data has no targets. If it does, write HeldOut(targets=lambda batch: ...)."
_COUPLED = "the loss couples examples, so it is defined per fixed micro-batch"


class TaskAccuracy(MeasuringCallback):
    """The held-out loss, the accuracy and its chance level; for real-valued targets, R².

    Args:
        unit: Count each ``"token"``, or each ``"sequence"`` that is right throughout.
        metric: A torchmetrics Metric to record as the accuracy instead. It is copied, and its
            chance level is what it gives for always guessing the commonest target.
    """

    split = "heldout"
    """What its keys begin with."""

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        unit: Unit = "token",
        metric: Metric | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, **options)
        if not isinstance(metric, Metric | None):
            raise SetupError(f"metric must be a torchmetrics Metric, not {metric!r}.")
        if metric is not None and unit != "token":
            raise SetupError("A metric sees each target on its own. Pass either metric or unit.")
        self.unit, self.metric = check_unit(unit), metric

    def why_not(self, group: Group) -> str | None:
        return NO_TARGETS if group.targets is None and group.loss is None else None

    def prepare(self, subject: Subject) -> str:
        self._chance = {}
        for group in (subject.groups[name] for name in self.groups):
            if group.misfit and not subject.objective.has_own_loss:
                raise SetupError(group.misfit)
            if self._kind(group) == "classes":
                assert group.targets is not None
                self._chance[group.name] = chance_level(group.targets, self.unit)
        return {
            "metric": f"{type(self.metric).__name__} and loss",
            "classes": f"accuracy per {self.unit} and loss",
            "values": "R² and loss",
            "loss": "loss alone, since the output can't be scored against targets",
        }[self._kind(subject.groups[self.groups[0]])]

    def keys(self, group: str) -> list[str]:
        kind = self._kind(self.subject.groups[group])
        names = {"values": ["r2"], "loss": []}.get(kind, ["accuracy", "chance"])
        return [f"{self.split}_{name}/{group}" for name in (*names, "loss")]

    def request(self, shared: SharedPass) -> None:
        shared.request(MeanLoss)
        if (kind := self._kind(shared.group)) == "metric":
            shared.request(CustomMetric, self.metric)
        elif kind != "loss":
            shared.request(Predictions)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        group, targets, kind = shared.group.name, shared.group.targets, self._kind(shared.group)
        if kind == "metric":
            metric = shared.result(CustomMetric, self.metric)
            yield f"{self.split}_accuracy/{group}", metric.value()
            yield f"{self.split}_chance/{group}", metric.chance()
        elif kind == "classes" and targets is not None:
            predictions = shared.result(Predictions).all()
            yield f"{self.split}_accuracy/{group}", accuracy(predictions, targets, self.unit)
            yield f"{self.split}_chance/{group}", self._chance[group]
        elif kind == "values" and targets is not None:
            known = ~targets.isnan().any(-1)
            score = r_squared(shared.result(Predictions).all()[known], targets[known])
            yield f"{self.split}_r2/{group}", Estimate(score, score.note, shared.group.doubt)
        note = _COUPLED if shared.group.coupled else None
        loss = shared.result(MeanLoss).mean()
        yield f"{self.split}_loss/{group}", Estimate(loss, note, shared.group.doubt)

    def _kind(self, group: Group) -> str:
        if group.targets is None or group.misfit:
            return "loss"
        if self.metric is not None:
            return "metric"
        return "values" if group.targets.is_floating_point() else "classes"


class TrainingAccuracy(TaskAccuracy):
    """``TaskAccuracy`` on training examples, which shows the forecast what is memorised.

    Its ``held_out`` defaults to a sample of the Trainer's training data. With several tasks, give
    it groups of the same names.
    """

    split = "train"

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        unit: Unit = "token",
        metric: Metric | None = None,
        **options: Unpack[Options],
    ) -> None:
        given = HeldOut("train", size=256) if held_out is None else held_out
        super().__init__(given, unit=unit, metric=metric, **options)
