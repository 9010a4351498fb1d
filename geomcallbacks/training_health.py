"""The training loss, the gradients and the weights, watched at every step."""

from dataclasses import dataclass

from .credentials import Secret
from .engine.schedules import Budget, Epochs, Every, Schedule, as_schedule
from .engine.watching.watcher import AnyWatcher
from .integrations.lightning.callback import Callback
from .phase_detector import PhaseDetector


@dataclass(eq=False, kw_only=True)
class TrainingHealth(Callback, AnyWatcher):
    """Watches the training loss, and each layer's gradient, update and distance from the start.

    It runs none of your code, so it works on any model. ``PhaseDetector`` turns what it finds
    into events; a run without one gets a detector for those alone.

    Args:
        every: When values are recorded: a number of steps, a list of steps or ``LogSpaced``. The
            default is the measures' planned schedule. Every step is watched regardless.
        dirpath: Where the run's ``geometry.jsonl`` goes, instead of the logger's folder.
        strict: Raise when watching fails, instead of giving it up.
    """

    every: Every | None = None
    dirpath: Secret | str | None = None
    strict: bool = False

    def check_settings(self) -> None:
        self.schedule  # noqa: B018 (to refuse a wrong one now)

    @property
    def schedule(self) -> Schedule | None:
        # An update is recorded only at a step that is known in advance.
        schedule = None if self.every is None else as_schedule(self.every)
        return None if isinstance(schedule, Epochs | Budget) else schedule

    def detector(self) -> PhaseDetector:
        detector = PhaseDetector(signal=None, behavior=None, strict=self.strict)
        detector.is_default = True
        return detector
