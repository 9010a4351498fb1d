"""The base of the callbacks that take derivatives of the loss."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tqdm.auto import tqdm
from typing_extensions import Unpack

from geomcallbacks.console import printable
from geomcallbacks.errors import SetupError
from geomcallbacks.functional import Estimate
from geomcallbacks.model.activations.layers import Layers
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.derivatives.parameters import select_parameters

from ..base import MeasuringCallback, Options
from ..schedules import LogSpaced

GIB = 2**30

_NO_LOSS = (
    "There is no loss to differentiate: the data has no targets and the output has no loss. Write "
    "HeldOut(targets=lambda batch: ...) or HeldOut(loss=lambda module, batch: ...)."
)
_SECONDS_BEFORE_PROGRESS, _SECONDS_BETWEEN_LOG_LINES = 3, 10


class LandscapeCallback(MeasuringCallback):
    """One measurement costs hundreds of training steps, so the default schedule is sparse."""

    works_alone = True

    def __init__(
        self, held_out: HeldOut | None, parameters: Layers | None, **options: Unpack[Options]
    ) -> None:
        if options.get("every") is None:
            options["every"] = LogSpaced(per_decade=3, max_gap=None, start=100)
        super().__init__(held_out, **options)
        self.parameters = parameters

    def why_not(self, group: Group) -> str | None:
        if group.loss is None:
            return _NO_LOSS
        return group.misfit if group.loss in ("cross-entropy", "mean squared error") else None

    def prepare(self, subject: Subject) -> str:
        self._names = tuple(select_parameters(subject.model, self.parameters, subject.spec.model))
        self._size = sum(subject.model.get_parameter(name).numel() for name in self._names)
        total = sum(parameter.numel() for parameter in subject.model.parameters())
        return f"{'all' if self._size == total else f'{self._size:,} of'} {total:,} weights"


@contextmanager
def checking_settings(callback: MeasuringCallback) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SetupError(f"{type(callback).__name__}'s {error}") from None


def with_caveats(value: float, group: Group, *notes: str | None) -> Estimate:
    """A value with what is doubtful about the group's loss."""
    coupled = "the loss couples examples, so it is that of these fixed micro-batches"
    own = getattr(value, "note", None)
    return Estimate(value, own, *notes, group.doubt, coupled if group.coupled else None)


@contextmanager
def progress(
    title: str, unit: str, total: int | None = None, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Counts work, in a bar that appears only if the work takes long."""
    live = getattr(sys.stderr, "isatty", bool)()  # otherwise it is a log, which should stay short
    bar = tqdm(
        desc=printable(title),
        total=total,
        unit=unit,
        delay=_SECONDS_BEFORE_PROGRESS,
        mininterval=0.1 if live else _SECONDS_BETWEEN_LOG_LINES,
        leave=False,
        **({} if shown else {"disable": True}),  # or TQDM_DISABLE would be overruled
    )

    def tick(count: int) -> None:
        with suppress(OSError, ValueError):  # a closed pipe is no reason to lose the result
            bar.update(count)

    try:
        yield tick
    finally:
        with suppress(OSError, ValueError):
            bar.close()
