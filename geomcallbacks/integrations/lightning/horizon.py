"""The step at which a fit will end."""

import math
from typing import Any, NamedTuple

from geomcallbacks.checks import is_a

NOT_SET = (None, -1)
_WORTH_TELLING = 0.02  # of the horizon
_FEWEST_BATCHES = 8


class Counts(NamedTuple):
    steps: int
    batches: int


class Horizon:
    """Works out the last step, exactly where the Trainer's settings tell it.

    Under manual optimisation, and for data that is reloaded or has no length, the epochs to come
    are taken to be like the latest.

    Attributes:
        step: ``None`` while it is unknown.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.step: int | None = None
        self._epoch_began: Counts | None = None
        self._latest_epoch: Counts | None = None

    def begin_epoch(self) -> None:
        now, began = self._counts(), self._epoch_began
        if began and now.batches > began.batches:
            self._latest_epoch = Counts(now.steps - began.steps, now.batches - began.batches)
        self._epoch_began = now

    def is_due(self) -> bool:
        """Whether to revise it after this batch. Manual optimisation shows its pace early on."""
        batches = self._counts().batches
        is_manual = not self._trainer.lightning_module.automatic_optimization
        is_unknown = is_manual and self._latest_epoch is None
        return is_unknown and batches >= _FEWEST_BATCHES and batches.bit_count() == 1

    def revised(self, done: int) -> int | None:
        """Returns it after ``done`` batches of this epoch. A pace that wavers changes it rarely."""
        epoch, estimate = self._trainer.current_epoch, self._estimate(done)
        is_exact = self._trainer.lightning_module.automatic_optimization
        is_landmark = not done and (epoch.bit_count() == 1 or epoch + 1 == self._epochs())
        if is_exact or is_landmark or not (estimate and self.step):
            return estimate
        return estimate if abs(estimate / self.step - 1) > _WORTH_TELLING else self.step

    def _estimate(self, done: int) -> int | None:
        trainer, epochs, batches = self._trainer, self._epochs(), self._trainer.num_training_batches
        limit = math.inf if trainer.max_steps in NOT_SET else trainer.max_steps
        if not math.isfinite(batches) and self._latest_epoch:
            batches = self._latest_epoch.batches
        if epochs is not None and math.isfinite(batches):
            is_manual = not trainer.lightning_module.automatic_optimization
            left = (self._manual if is_manual else self._automatic)(epochs, batches, done)
            limit = min(limit, trainer.global_step + max(0, left))
        return int(limit) if math.isfinite(limit) and limit > 0 else None

    def _automatic(self, epochs: int, batches: int, done: int) -> int:
        trainer, now = self._trainer, self._trainer.current_epoch
        found = (each for each in trainer.callbacks if is_a(each, "GradientAccumulationScheduler"))
        scheduler = next(found, None)
        changes = sorted(e for e in (scheduler.scheduling if scheduler else ()) if now < e < epochs)

        def accumulated(epoch: int) -> int:
            if scheduler is None:
                return trainer.accumulate_grad_batches
            return scheduler.get_accumulate_grad_batches(epoch)

        stretches = zip([now, *changes], [*changes, epochs], strict=True)
        whole = sum((end - at) * math.ceil(batches / accumulated(at)) for at, end in stretches)
        taken = done / accumulated(now)
        return whole - (math.ceil(taken) if done >= batches else math.floor(taken))

    def _manual(self, epochs: int, batches: int, done: int) -> int:
        seen = self._latest_epoch or self._counts()
        # global_step counts the steps of every optimizer.
        pace = seen.steps / seen.batches if seen.steps else max(1, len(self._trainer.optimizers))
        return round(pace * ((epochs - self._trainer.current_epoch) * batches - done))

    def _epochs(self) -> int | None:
        """Counts the epochs, without the one that weight averaging adds for BatchNorm."""
        if (epochs := self._trainer.max_epochs) in NOT_SET:
            return None
        return min([epochs, *(each.swa_end + 1 for each in stochastic_averagers(self._trainer))])

    def _counts(self) -> Counts:
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.total.processed
        return Counts(self._trainer.global_step, batches)


def stochastic_averagers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "StochasticWeightAveraging")]
