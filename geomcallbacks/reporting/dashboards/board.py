"""A logger of any training loop, and what its dashboard is asked to show."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from geomcallbacks.history import History

from ..view import RunView


@dataclass(frozen=True)
class Logger:
    """Describes somewhere to send values.

    Attributes:
        log: Takes values by key, and a step.
        experiment: Gives the ``SummaryWriter`` or W&B run, for a logger of that ``kind``.
        prefix: What ``log`` puts before each key, and ``experiment`` doesn't.
        step_axis: The key under which a W&B run has the step.
    """

    name: str
    log: Callable[[Mapping[str, Any], int], Any]
    kind: Literal["tensorboard", "wandb"] | None = None
    experiment: Callable[[], Any] = object
    prefix: str = ""
    step_axis: str = "trainer/global_step"


class Drawing(NamedTuple):
    kind: str
    group: str
    pixels: Any


class Board(Protocol):
    """Shows a run in a dashboard. It is laid out once, and gets events as they come."""

    logger: Logger

    def lay_out(self, view: RunView) -> None: ...
    def show_events(self, history: History, step: int) -> None: ...
    def show_tables(self, view: RunView, step: int) -> None: ...
    def show_figures(self, drawings: Sequence[Drawing], step: int) -> None: ...
