"""What is run on a group's micro-batches: a forward pass, a task and a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomcallbacks.errors import NotApplicableError

from .criteria import Kind
from .losses import Loss, LossSource, from_mean, from_user, reported_loss
from .task import Targets, Task


class Program(NamedTuple):
    """The user's code as a function of a batch, with what they are told of it."""

    name: str
    run: Callable[[Any], Any]


@dataclass(frozen=True)
class Objective:
    """One group's.

    Attributes:
        own_loss: Runs the model by itself.
        labels: What probes are fitted to, if that isn't the task's targets.
        head: What the step does to the main output before its loss, as a projector does.
    """

    forward: Program
    task: Task | None = None
    own_loss: Program | None = None
    reports_loss: bool = False
    labels: Task | None = None
    head: Program | None = None

    @property
    def loss_source(self) -> LossSource | None:
        """``None`` if there is no loss to compute."""
        if self.own_loss or self.reports_loss:
            return LossSource.PROGRAM if self.own_loss else LossSource.OUTPUT
        return LossSource.CRITERION if self.task else None

    def describe(self) -> dict[str, str]:
        loss = self.task.criterion if self.task else "none"
        loss = "the output's loss" if self.reports_loss else loss
        facts = {"forward": self.forward.name, "targets": str(self.task or "none")}
        facts |= {"labels": f"{self.labels}, for probes alone"} if self.labels else {}
        facts |= {"projector": self.head.name} if self.head else {}
        return facts | {"loss": self.own_loss.name if self.own_loss else str(loss)}

    def read_targets(self, batch: "MicroBatch") -> "MicroBatch":
        scored = exact = labels = None
        if self.task:
            labels = scored = (found := self.task.targets(batch.data, batch.examples)).scored
            exact = found.exact
            if self.task.kind is Kind.LABELS and exact is not None and exact.shape[-1] > 1:
                labels = exact  # a row has several, so probes regress them
        if self.labels:
            labels = self.labels.targets(batch.data, batch.examples).scored
        return replace(batch, objective=self, targets=scored, exact=exact, labels=labels)


@dataclass(frozen=True)
class MicroBatch:
    """A private copy of some held-out examples on the model's device."""

    data: Any
    examples: int
    targets: Tensor | None
    first: int
    """The index of its first example in the group."""
    group_index: int
    index: int
    """Its place among the group's micro-batches."""
    objective: Objective
    scored: Tensor | None = None
    """Which positions have a class target. It is on the CPU, so using it waits for no device."""
    exact: Tensor | None = None
    labels: Tensor | None = None
    """What probes are fitted to."""

    @property
    def weight(self) -> Tensor:
        """What a mean loss is taken to average over: the targets, or else the examples."""
        if self.targets is None:
            return torch.tensor(self.examples)
        task, targets = self._task()
        return task.weight(targets)

    def forward(self) -> Any:
        return self.objective.forward.run(self.data)

    def logits(self, output: Any) -> Tensor:
        """``(examples, positions, classes)``, or predictions shaped like real targets."""
        task, targets = self._task()
        return task.logits(task.scores(output, self.data, targets))

    def loss(self, output: Any = None) -> Loss:
        """It reuses the ``output``, unless the loss is a program of the user's."""
        if self.objective.own_loss:
            return from_user(self.objective.own_loss.run(self.data), self.weight)
        output = self.forward() if output is None else output
        if self.objective.reports_loss and (mean := reported_loss(output)) is not None:
            return from_mean(mean, self.weight)
        task, targets = self._task()
        return task.loss(task.scores(output, self.data, targets), targets)

    def _task(self) -> tuple[Task, Targets]:
        if self.objective.task is None or self.targets is None:
            raise NotApplicableError(
                "There are no targets and the output has no loss. Write "
                "HeldOut(targets=lambda batch: ...) or HeldOut(loss=lambda module, batch: ...)."
            )
        return self.objective.task, Targets(self.targets, self.exact)
