"""The processes of a distributed run. With a single one, everything here is a no-op."""

import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

T = TypeVar("T")
_BEATS = "geomcallbacks/heartbeats"
_INTERVAL, _SILENCE = 1.0, 30.0  # seconds
_GATHERED_BYTES = 2**27  # at once


@dataclass(frozen=True)
class Ranks:
    """Passes values between ranks. All must make the same calls, so none may raise in between."""

    rank: int = 0
    size: int = 1
    heartbeat: "Heartbeat | None" = None
    device: torch.device | None = None
    """This rank's, if its loop may not have made it the current one."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def with_heartbeat(self) -> Iterator["Ranks"]:
        """Yields the same ranks, for work in which one may keep the others waiting for hours."""
        if self.size == 1:
            yield self
            return
        heartbeat = Heartbeat(self.size)
        with heartbeat.working():
            yield replace(self, heartbeat=heartbeat)

    def wait(self) -> None:
        """Waits for all ranks if there is a heartbeat, since a collective would time out."""
        if self.heartbeat:
            self.heartbeat.wait()

    def from_first(self, value: T) -> T:
        """Returns the first rank's ``value``, on every rank."""
        if self.size == 1:
            return value
        self.wait()
        box: list[Any] = [_on_cpu(value) if self.is_first else None]
        with made_current(self.device):
            dist.broadcast_object_list(box, src=0)
        return value if self.is_first else box[0]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's ``value`` on the first rank, and an empty list on the others."""
        if self.size == 1:
            return [value]
        self.wait()
        own = b"" if self.is_first else pickle.dumps(_on_cpu(value))
        lengths: list[Any] = [0] * self.size
        parts: list[Any] = [b""] * self.size
        received, room = [bytearray() for _ in parts], _GATHERED_BYTES // self.size
        with made_current(self.device):
            dist.all_gather_object(lengths, len(own))
            # In turns, since NCCL puts all that it gathers on the first rank's card.
            for start in range(0, max(lengths), room):
                dist.gather_object(own[start : start + room], parts if self.is_first else None)
                for whole, part in zip(received, parts, strict=True):
                    whole += part
        return [value, *map(pickle.loads, received[1:])] if self.is_first else []

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's ``value``, on every rank."""
        return self.from_first(self.gather(value))


ALONE = Ranks()


def is_first_rank() -> bool:
    """Returns whether this is the job's first process, for code that works as if alone."""
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


def made_current(device: torch.device | None) -> AbstractContextManager[Any]:
    """Selects the card on which NCCL sends objects. Two ranks on one card would fail."""
    return torch.cuda.device(device) if device and device.type == "cuda" else nullcontext()


def _on_cpu(value: Any) -> Any:
    # A pickled tensor would be rebuilt on the sender's GPU.
    return apply_to_collection(value, Tensor, Tensor.cpu, allow_frozen=True)


def wait_for_all(place: str, ranks: int) -> Iterator[float]:
    """Yields the seconds that this rank has waited, now and then, until all have called it."""
    store, key, began = _store(), f"geomcallbacks/{place}", time.monotonic()
    everyone = -(-store.add(key, 1) // ranks) * ranks
    while store.add(key, 0) < everyone:
        waited = time.monotonic() - began
        time.sleep(min(1e-4 + waited / 20, _INTERVAL / 2))
        yield waited


class Heartbeat:
    """Waits for ranks for as long as they show life, through the store, which has no timeout."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._is_waiting = ranks, False

    @contextmanager
    def working(self) -> Iterator[None]:
        is_over = threading.Event()

        def beat() -> None:
            while not is_over.wait(_INTERVAL):
                if not self._is_waiting:
                    _store().add(_BEATS, 1)

        threading.Thread(target=beat, name="heartbeat", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def wait(self) -> None:
        """Waits for all, or until a long silence. The next collective then tells what happened."""
        self._is_waiting, beats, heard = True, None, 0.0
        for waited in wait_for_all("waiting", self._ranks):
            if waited > _INTERVAL and (count := _store().add(_BEATS, 0)) != beats:
                beats, heard = count, waited
            elif waited > heard + _SILENCE:
                break
        self._is_waiting = False


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()
