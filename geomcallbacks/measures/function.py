"""A function of the user's, measured like the built-in ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from geomcallbacks.checks import require
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import Collector, SharedPass
from geomcallbacks.errors import SetupError
from geomcallbacks.interrupts import signals_deferred
from geomcallbacks.model import Group, Ranks

from .base import BaseMeasure


@dataclass(eq=False, kw_only=True)
class Measure(BaseMeasure):
    """Records what ``function(module, batches)`` returns for each group.

    The function runs in eval mode, without gradients and with seeded randomness, and nothing that
    it does to the module reaches training. Every rank runs it on all the batches, so it may
    communicate, and the first rank's result is recorded.

    Args:
        function: Gets the module and a list of one group's batches on its device. It returns a
            mapping from each of ``metrics`` to a number, which may be an ``Estimate``. Any other
            entry is a curve: a mapping from column names to sequences of numbers.
        metrics: The names, the headline first. ``"margin"`` is recorded as ``margin/<group>``,
            and ``"loss_at/3"`` as ``loss_at/<group>/3``.
        copy_weights: ``False`` saves that memory, if the function never writes to a weight.
    """

    function: Callable[..., Any]
    metrics: str | Sequence[str]
    copy_weights: bool = True

    works_alone = True
    incidental = ("metrics", "copy_weights")

    def check_settings(self) -> None:
        require("function", self.function, callable(self.function), "a function(module, batches)")
        names = self.metrics if isinstance(self.metrics, list | tuple) else [self.metrics]
        if not names or not all(isinstance(n, str) and all(n.split("/")) for n in names):
            raise SetupError(
                f"metrics must list the names that the function returns, not {self.metrics!r}."
            )
        self.metrics = list(dict.fromkeys(map(str, names)))

    @property
    def label(self) -> str:
        return self.prefixed(f"Measure({self.metrics[0]})")

    def prepare(self) -> str:
        return ", ".join(dict.fromkeys(name.partition("/")[0] for name in self.metrics))

    def metric_names(self, group: Group) -> Sequence[str]:
        return self.metrics

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        return True

    def collect(self, shared: SharedPass) -> None:
        shared.request(_Call, self)

    def compute(self, shared: SharedPass) -> Readings:
        returned = shared.result(_Call, self).returned
        self._check(returned)
        yield from returned.items()

    def _check(self, returned: Any) -> None:
        if not isinstance(returned, Mapping):
            raise SetupError(
                f"The function returned a {type(returned).__name__}. It must return a mapping, "
                f"such as {{{self.metrics[0]!r}: value}}."
            )
        numbers = [name for name, value in returned.items() if not isinstance(value, Mapping)]
        if set(numbers) != set(self.metrics):
            raise SetupError(
                f"The function returned numbers for {numbers}, but metrics is {self.metrics}. "
                "Make them the same. For a missing value, return Estimate.gap(reason)."
            )


@dataclass(eq=False)
class _Call(Collector):
    measure: Measure

    needs_forward = False

    def finish(self, ranks: Ranks) -> None:
        model, measure = self.model, self.measure
        copied = model.module.parameters() if measure.copy_weights else ()
        # One rank can't leave a function that may be talking to the others.
        is_alone = ranks.size == 1 and not model.lockstep
        with signals_deferred(None if is_alone else ()), model.isolated(copied):
            batches = [batch.data for batch in model.micro_batches(self.group.name)]
            with signals_deferred(at_once=is_alone):
                self.returned = measure.function(model.module, batches)
