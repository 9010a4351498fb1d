"""A function of the user's, measured like the built-in ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from geomcallbacks.errors import SetupError
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.ranks import Ranks
from geomcallbacks.monitor.measuring import Columns, Reading

from .base import MeasuringCallback, Options
from .shared_pass import Collector, SharedPass


class Measure(MeasuringCallback):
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

    works_alone = True

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        function: Callable[..., Any],
        metrics: str | Sequence[str],
        copy_weights: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, **options)
        if not callable(function):
            raise SetupError(f"function must be a function(module, batches), not {function!r}.")
        names = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
        if not names or not all(isinstance(n, str) and all(n.split("/")) for n in names):
            raise SetupError(
                f"metrics must list the names that the function returns, not {metrics!r}."
            )
        self.function, self.copy_weights = function, copy_weights
        self.metrics = list(dict.fromkeys(map(str, names)))

    @property
    def label(self) -> str:
        return self.prefixed(f"Measure({self.metrics[0]})")

    def prepare(self, subject: Subject) -> str:
        return ", ".join(dict.fromkeys(name.partition("/")[0] for name in self.metrics))

    def keys(self, group: str) -> list[str]:
        return [_key(name, group) for name in self.metrics]

    def request(self, shared: SharedPass) -> None:
        shared.request(_Call, self)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        returned = shared.result(_Call, self).returned
        self._check(returned)
        for name, value in returned.items():
            yield _key(name, shared.group.name), _as_numbers(name, value)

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


class _Call(Collector):
    needs_forward = False

    def __init__(self, subject: Subject, group: Group, measure: Measure) -> None:
        super().__init__(subject, group)
        self._measure = measure
        self.returned: Any = None

    def finish(self, ranks: Ranks) -> None:
        subject = self.subject
        with subject.isolated(subject.model.parameters() if self._measure.copy_weights else ()):
            batches = [batch.data for batch in subject.micro_batches(self.group.name)]
            self.returned = self._measure.function(subject.model, batches)

    def state(self) -> None:
        """The first rank has the whole result."""

    def merge(self, state: None) -> None:
        pass


def _key(name: str, group: str) -> str:
    metric, *parts = name.split("/")
    return "/".join([metric, group, *parts])


def _as_numbers(name: str, value: Any) -> float | Columns:
    try:
        if isinstance(value, Mapping):
            return {str(column): [*map(_number, numbers)] for column, numbers in value.items()}
        return _number(value)
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise SetupError(
            f"The function's {name!r} must be one number, or a mapping of columns of numbers "
            f"({error})."
        ) from error


def _number(value: Any) -> float:
    if isinstance(value, float):  # an Estimate keeps its note
        return value
    return float(value if isinstance(value, int) else value.item())
