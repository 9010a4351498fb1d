"""A group of examples: what is run on its micro-batches, and how targets and loss are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.errors import NotApplicableError

from .steps import Step, StepResult
from .task import CRITERIA, Loss, TargetKind, Targets, Task


@dataclass(frozen=True)
class Objective:
    """Says which steps are run on one group, and how its targets are read.

    Attributes:
        forward: The step whose layers and output are read.
        labels: What probes are fitted to, if that isn't the task's targets.
        loss: The step that reports the held-out loss. Without one, it is the task's usual loss.
        training: The step to differentiate, if that is another. It may likewise have no loss.
        scoring: The step whose logged ``scores`` are recorded.
        failures: By name, why the user's other steps can't be run on these examples.
    """

    forward: Step
    task: Task | None = None
    labels: Task | None = None
    loss: Step | None = None
    training: Step | None = None
    scoring: Step | None = None
    scores: Sequence[str] = ()
    failures: Mapping[str, str] = field(default_factory=dict)

    @property
    def differentiated(self) -> Step:
        return self.training or self.loss or self.forward

    def describe(self) -> dict[str, str]:
        facts = {"forward": self.forward.name, "targets": str(self.task or "none")}
        facts |= {"labels": f"{self.labels}, for probes alone"} if self.labels else {}
        facts |= {"your scores": ", ".join(self.scores)} if self.scores else {}
        facts |= {f"not {name}": why.partition("\n")[0] for name, why in self.failures.items()}
        usual = CRITERIA[self.task.kind] if self.task else "none"
        return facts | {"loss": f"that of {self.loss.name}" if self.loss else usual}

    def read_targets(self, batch: "MicroBatch", derived: dict[Task, Any]) -> "MicroBatch":
        """Returns the batch with its targets. ``derived`` keeps those that cost a step to read."""
        scored = exact = labels = None
        if task := self.task:
            if task.is_derived and task not in derived:
                derived[task] = task.read(batch.data)
            raw = derived[task] if task.is_derived else task.read(batch.data)
            scored, exact = task.targets(raw, batch.data, batch.examples)
            has_several = (
                task.kind is TargetKind.LABELS and exact is not None and exact.shape[-1] > 1
            )
            labels = exact if has_several else scored  # probes regress several labels of a row
        if task := self.labels:
            labels = task.targets(task.read(batch.data), batch.data, batch.examples).scored
        return replace(batch, objective=self, targets=scored, exact=exact, labels=labels)


@dataclass(frozen=True)
class MicroBatch:
    """Holds a private copy of some held-out examples on the model's device."""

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
    results: dict[Step, StepResult] = field(default_factory=dict, init=False)
    """Of the steps that have been run on it."""

    @property
    def weight(self) -> Tensor:
        """What a mean loss is taken to average over: the targets, or else the examples."""
        if self.targets is None:
            return torch.tensor(self.examples)
        task, targets = self._task()
        return task.weight(targets)

    def forward(self) -> Any:
        """Runs the model, and returns its output."""
        step = self.objective.forward
        self.results[step] = step.run(self.data)
        return self.results[step].output

    def logits(self, output: Any) -> Tensor:
        """Returns ``(examples, positions, classes)``, or predictions shaped like real targets."""
        task, targets = self._task()
        return task.logits(task.scores(output, self.data, targets))

    def best(self, output: Any) -> tuple[Tensor, Tensor]:
        """Returns the largest logit and its class, for each target."""
        task, targets = self._task()
        return task.best(task.scores(output, self.data, targets))

    def loss(self) -> Loss:
        """Runs the model for a loss that can be differentiated."""
        step = self.objective.differentiated
        return self.loss_in(step, step.run(self.data))

    def loss_in(self, step: Step, result: StepResult) -> Loss:
        """Returns the step's own loss, or else the usual loss of its output."""
        if step.loss:
            return step.loss_in(result, self.weight)
        task, targets = self._task()
        return task.loss(task.scores(result.output, self.data, targets), targets)

    def _task(self) -> tuple[Task, Targets]:
        if self.objective.task is None or self.targets is None:
            raise NotApplicableError(
                "There are no targets and the output has no loss. Write "
                "HeldOut(targets=lambda batch: ...) or HeldOut(loss=lambda module, batch: ...)."
            )
        return self.objective.task, Targets(self.targets, self.exact)


@dataclass(frozen=True)
class Group:
    """Holds what the dry run found out about one group of examples.

    Each doubt says what nothing has confirmed, and gives the remedy.
    """

    name: str
    examples: int
    targets: Tensor | None
    """All of them, on the CPU, with shorter sequences padded by -100 (classes) or NaN."""
    labels: Tensor | None
    """Likewise, what probes are fitted to."""
    objective: Objective
    misfit: str | None
    """Why the output can't be scored against the targets, if it can't."""
    coupled: bool
    """Whether an example's loss depends on the others in its micro-batch, as in InfoNCE."""
    is_separable: bool
    """Whether some examples can be taken out of a micro-batch, with a loss of their own."""
    checked_by: str | None
    """The user's code that confirms the task."""
    forward_doubt: str | None
    task_doubt: str | None
    loss_doubt: str | None
    columns: int
    """How many yes-or-no labels each row has. It is 1 for other tasks."""
    is_binary: bool
    """Whether each target is one of two."""
    gives_probabilities: bool
    """Whether the batch has its labels or classes as floats, which may be soft."""

    @property
    def has_loss(self) -> bool:
        return self.objective.loss is not None or self.targets is not None

    @property
    def loss_misfit(self) -> str | None:
        """Why the loss can't be computed from the targets, if it has to be."""
        return None if self.objective.loss else self.misfit

    @property
    def kind(self) -> TargetKind | None:
        """The kind of the targets, if the output can be scored against them."""
        task = self.objective.task
        return None if task is None or self.targets is None or self.misfit else task.kind

    @property
    def probes_its_task(self) -> bool:
        """Whether the model's own answers can be set beside a probe's."""
        return self.kind is not None and self.objective.labels is None and self.columns == 1

    @property
    def has_assumed_loss(self) -> bool:
        return self.has_loss and self.objective.loss is None and self.checked_by is None

    def describe(self) -> dict[str, str]:
        facts = self.objective.describe()
        if self.checked_by:
            return facts | {"checked against": self.checked_by}
        return facts | {"loss": f"{facts['loss']} (assumed)"} if self.has_assumed_loss else facts
