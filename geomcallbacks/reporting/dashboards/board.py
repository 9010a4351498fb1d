"""What a logger's dashboard is asked to show."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from geomcallbacks.history import History

from ..view import RunView


@dataclass(frozen=True)
class Drawing:
    kind: str
    group: str
    pixels: NDArray[np.uint8]


class Board(ABC):
    """Every ``step`` is the logger's own, as for the scalars."""

    name: ClassVar[str]

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def tag(self, key: str) -> str:
        """With the logger's prefix, which it adds only to what goes through ``log_metrics``."""
        prefix = self.logger._prefix
        return f"{prefix}{self.logger.LOGGER_JOIN_CHAR}{key}" if prefix else key

    @abstractmethod
    def lay_out(self, view: RunView) -> None:
        """Called once, after the first measurement."""

    @abstractmethod
    def show_events(self, history: History, step: int) -> None:
        """Called whenever there are new ones, so it has to be cheap."""

    @abstractmethod
    def show_tables(self, view: RunView, step: int) -> None: ...

    @abstractmethod
    def show_figures(self, drawings: Sequence[Drawing], step: int) -> None: ...
