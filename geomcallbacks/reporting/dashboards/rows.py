"""Putting our rows into a logger so that they displace nothing, and nothing displaces them."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .board import Logger

Values = Mapping[str, Any]


class Rows:
    """Sends rows to a logger, on its own axis.

    Lightning's has step 1 at x = 0. So step 0 waits, and goes to -1 if that place is taken.

    Args:
        step: Gives the training step.
    """

    def __init__(self, logger: Logger, step: Callable[[], int]) -> None:
        self.logger, self._step = logger, step
        self._early: dict[str, Any] = {}

    def add(self, values: Values, x: int) -> None:
        if x < 0:
            self._early |= values
        else:
            self._release(-1 if x == 0 else 0)
            self.logger.log(values, x)

    @property
    def is_waiting(self) -> bool:
        return bool(self._early)

    def settle(self, x: int) -> None:
        """Sends what was waiting for its place. It is called before each step."""
        if x > 0:
            self._release(0)

    def close(self) -> None:
        self._release(0)

    def _release(self, x: int) -> None:
        early, self._early = self._early, {}
        if early:
            self.logger.log(early, x)


@dataclass
class _Row:
    values: dict[str, Any]
    x: int
    step: int
    slot: int = -1


class WandbRows(Rows):
    """Sends rows to W&B, which counts them and drops any ``step=`` that its counter has passed.

    So a row of ours is left open, for the user's or the loop's row of the same step to join. We
    close it only if that leaves the counter at or below the training step. Step 0 takes the
    place of step 1, so each row after it waits for the next place, until the schedule has a gap.
    """

    def __init__(self, logger: Logger, step: Callable[[], int]) -> None:
        super().__init__(logger, step)
        self._run = logger.experiment()
        self._queue: deque[_Row] = deque()
        self._open: _Row | None = None
        self._latest = _Row({}, -1, -1)

    def add(self, values: Values, x: int) -> None:
        latest, step = self._latest, self._step()
        values = {self.logger.prefix + key: value for key, value in values.items()}
        if step == latest.step and self._queue:
            latest.values |= values
        else:
            self._latest = _Row(values, max(0, x), step)
            self._queue.append(self._latest)
        self._open_next()

    @property
    def is_waiting(self) -> bool:
        return bool(self._queue or self._open)

    def settle(self, x: int) -> None:
        self._open_next()
        while self._open and not self._step() <= self._open.slot <= self._step() + 1:
            self._commit()

    def close(self) -> None:
        """Sends what is queued. W&B itself closes the last row, in which the user may yet log."""
        self._open_next()
        while self._queue:
            self._commit()
        self.settle(0)

    def _commit(self) -> None:
        self._run.log({}, commit=True)
        self._open = None
        self._open_next()

    def _open_next(self) -> None:
        slot = self._run.step if self.is_waiting else -1
        if self._open and self._open.slot != slot:  # a row of someone else's has closed it
            self._open = None
        if self._queue and (self._open is None or self._open.step == self._queue[0].step):
            row = self._open = self._queue.popleft()
            row.slot = slot
            self._run.log({**row.values, self.logger.step_axis: row.x}, commit=False)


def rows_of(logger: Logger, step: Callable[[], int]) -> Rows:
    if logger.kind == "wandb":
        settings = logger.experiment().settings
        # In the other modes W&B takes no step from the user.
        if (
            settings.mode in ("online", "offline", "dryrun", "run")
            and not settings.sync_tensorboard
        ):
            return WandbRows(logger, step)
    return Rows(logger, step)
