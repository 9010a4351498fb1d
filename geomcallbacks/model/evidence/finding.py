"""What the evidence comes to."""

from dataclasses import dataclass

from ..objective import Objective

GIVE_FORWARD = "forward=lambda module, batch: ..."
GIVE_LOSS = "loss=lambda module, batch: ..."
GIVE_TARGETS = "targets=lambda batch: ..."


@dataclass(frozen=True)
class Finding:
    """An objective, with what about it is unconfirmed, and the remedy.

    Attributes:
        checked_by: The user's code that bears it out.
        runs_steps: Whether measuring will run a step of theirs.
        is_exact: Whether that code's own numbers were reproduced, so no other need be asked.
    """

    objective: Objective
    checked_by: str | None = None
    runs_steps: bool = False
    is_exact: bool = False
    refusal: str | None = None
    forward_doubt: str | None = None
    task_doubt: str | None = None
    loss_doubt: str | None = None

    @property
    def is_final(self) -> bool:
        """A mask that the training step applies may pick the training examples."""
        task = self.objective.task
        return not any(self.shortcomings) and task is not None and task.mask is None

    @property
    def has_doubts(self) -> bool:
        return bool(self.forward_doubt or self.task_doubt or self.loss_doubt)

    @property
    def shortcomings(self) -> tuple[bool, ...]:
        """The gravest first."""
        faults = (self.refusal, self.forward_doubt, not self.checked_by, self.task_doubt)
        return tuple(map(bool, (*faults, self.loss_doubt, not self.is_exact)))
