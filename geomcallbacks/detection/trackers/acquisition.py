"""Whether a task has been acquired."""

from ..settings import Criterion


class AcquisitionTracker:
    """Counts measurements in a row that meet the criterion.

    Attributes:
        step: Where the first long enough streak began.
        holds: Whether the task is acquired and the latest measurement still meets the criterion.
    """

    def __init__(self, criterion: Criterion) -> None:
        self.step: int | None = None
        self.holds = False
        self.streak: list[int] = []
        self._criterion = criterion

    def add(self, step: int, behavior: float, chance: float) -> bool:
        """True for the one measurement that confirms the acquisition."""
        met = self._criterion.is_met(behavior, chance)
        if self.step is not None:
            self.holds = met
            return False
        self.streak = [*self.streak, step] if met else []
        if len(self.streak) >= self._criterion.patience:
            self.step, self.holds = self.streak[0], True
        return self.holds
