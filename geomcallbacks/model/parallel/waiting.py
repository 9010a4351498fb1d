"""Waiting for other ranks through the process group's store, where no timeout ends the job."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

_PULSES = "geomcallbacks/pulses"
_PULSE, _SILENCE = 1.0, 30.0  # seconds


def until_all_have_come(place: str, ranks: int) -> Iterator[float]:
    """Yields the seconds that this rank has waited, now and then, until all have called it."""
    store, key, began = _store(), f"geomcallbacks/{place}", time.monotonic()
    everyone = -(-store.add(key, 1) // ranks) * ranks
    while store.add(key, 0) < everyone:
        waited = time.monotonic() - began
        time.sleep(min(1e-4 + waited / 20, _PULSE / 2))
        yield waited


class Patience:
    """Ranks that are at work give a pulse, and the others wait for as long as there is one."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._is_waiting = ranks, False

    @contextmanager
    def working(self) -> Iterator[None]:
        is_over = threading.Event()

        def pulse() -> None:
            while not is_over.wait(_PULSE):
                if not self._is_waiting:
                    _store().add(_PULSES, 1)

        threading.Thread(target=pulse, name="pulse", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def wait(self) -> None:
        """After a long silence it returns, and the next collective tells what became of a rank."""
        self._is_waiting, pulses, heard = True, None, 0.0
        for waited in until_all_have_come("waiting", self._ranks):
            if waited > _PULSE and (count := _store().add(_PULSES, 0)) != pulses:
                pulses, heard = count, waited
            elif waited > heard + _SILENCE:
                break
        self._is_waiting = False


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()
