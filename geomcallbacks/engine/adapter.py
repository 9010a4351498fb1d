"""What a training loop's adapter tells the engine, and what it is told to do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple, SupportsInt

from torch import Tensor

from geomcallbacks.reporting.dashboards.board import Logger


class Loop(NamedTuple):
    """Describes what stays the same throughout a run.

    Attributes:
        folder: Returns where the history goes, unless a measure names a ``dirpath``.
        loggers: Returns the loggers. It is called once they are needed, on the first rank.
        should_stop: Returns whether the loop has been asked to stop, as a handler may at any time.
        was_told_to_end: Returns whether a signal is ending the loop. Ranks may differ in this.
        writes: Whether the history goes to a file at all.
        is_training: If not, there is no file, dashboard, alert or stop.
        has_own_work: Whether it must go on if the model can't be measured.
    """

    folder: Callable[[], str | None] = lambda: None
    loggers: Callable[[], Sequence[Logger]] = tuple
    should_stop: Callable[[], bool] = bool
    was_told_to_end: Callable[[], bool] = bool
    writes: bool = True
    is_training: bool = True
    has_own_work: bool = True


ANALYSIS = Loop(is_training=False, has_own_work=False)
"""Stands for no training at all: the model is there only to be measured."""


@dataclass
class StepInfo:
    """Says where training stands. It must be the same on every rank, except for the numbers.

    Attributes:
        horizon: The step at which training will end, if that is known.
        logger_step: The x-axis of the user's own curves, if it isn't ``step``. It is -1 if that
            axis has no place for step 0.
        finished_epochs: How many are over, if one has just ended.
        is_last: Whether the weights won't be trained further.
        loss: That of the batch just trained on. Those of one step's batches add up.
        metrics: The user's own numbers that are new, and are to be recorded.
        metric_names: All that the user has logged so far.
        has_logged_all: Whether it is late enough to warn of a metric that hasn't come.
        reads: The keys that the loop is about to read, as early stopping does.
        may_measure: False while the weights may not be the training's own.
        may_stop: False while the loop has a minimum to reach.
    """

    step: int
    horizon: int | None = None
    logger_step: SupportsInt | None = None
    finished_epochs: int | None = None
    is_last: bool = False
    loss: Tensor | float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    metric_names: Collection[str] = ()
    has_logged_all: bool = False
    reads: Collection[str] = ()
    may_measure: bool = True
    may_stop: bool = True


@dataclass
class Actions:
    """Says what the loop is to do, in this order. It is the same on every rank.

    Attributes:
        values: For the loop's own monitors: what is new, and what it ``reads``. ``None`` is a gap.
        phase: A few words for a progress bar.
        save: The reason for each checkpoint to save.
        stop: Whether training is to end.
    """

    values: dict[str, float | None] = field(default_factory=dict)
    phase: str | None = None
    save: list[str] = field(default_factory=list)
    stop: bool = False


def as_loss(given: object) -> Tensor | float | None:
    """Returns what a step gave if that is one number, without waiting for its device."""
    if isinstance(given, Tensor):
        return given.detach() if given.numel() == 1 else None
    return float(given) if isinstance(given, Real) else None
