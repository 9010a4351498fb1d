"""What the rehearsal found out about one group of examples."""

from dataclasses import dataclass

from torch import Tensor

from .objective import Objective
from .task import Kind


@dataclass(frozen=True)
class Group:
    """Each doubt says what nothing has confirmed, and gives the remedy."""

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
    """The user's code that bears the task out."""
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
    def kind(self) -> Kind | None:
        """Of the targets, if the output can be scored against them."""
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
