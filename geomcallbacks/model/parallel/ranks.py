"""The processes of a distributed run. With a single one, everything here is a no-op."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from .waiting import Patience

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Every rank must make the same calls in the same order, so none may raise in between."""

    rank: int = 0
    size: int = 1
    patience: Patience | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def patient(self) -> Iterator["Ranks"]:
        """Yields the same ranks, for work in which one may keep the others waiting for hours."""
        if self.size == 1:
            yield self
            return
        patience = Patience(self.size)
        with patience.working():
            yield replace(self, patience=patience)

    def wait(self) -> None:
        """If patient, for all ranks. A collective that waits too long ends the job."""
        if self.patience:
            self.patience.wait()

    def from_first(self, value: T) -> T:
        """The first rank's ``value``, on every rank."""
        if self.size == 1:
            return value
        self.wait()
        box: list[Any] = [_on_cpu(value) if self.is_first else None]
        dist.broadcast_object_list(box, src=0)
        return value if self.is_first else box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's ``value`` on the first rank. The others get an empty list."""
        if self.size == 1:
            return [value]
        self.wait()
        values: list[Any] = [None] * self.size
        dist.gather_object(_on_cpu(value), values if self.is_first else None, dst=0)
        return values if self.is_first else []

    def everyones(self, value: T) -> list[T]:
        """Every rank's ``value``, on every rank."""
        return self.from_first(self.gather(value))


def is_first_rank() -> bool:
    """Of the whole job, for code that works as if alone."""
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


def _on_cpu(value: Any) -> Any:
    # A pickled tensor would be rebuilt on the sender's GPU.
    return apply_to_collection(value, Tensor, Tensor.cpu, allow_frozen=True)
