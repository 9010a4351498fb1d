"""Random numbers that training never notices were drawn."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from geomcallbacks.interrupts import signals_deferred

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_SEEDERS = {"cuda": "manual_seed_all", "xpu": "manual_seed_all", "mps": "manual_seed"}


@contextmanager
def private_randomness(
    seed: int, owned: Iterable[Any] = (), devices: Iterable[torch.device] = ()
) -> Iterator[None]:
    """Seeds the global generators, the ``owned`` ones and the ``devices``', and puts all back."""
    with signals_deferred(), ExitStack() as stack:
        for generator in (torch.default_generator, np.random, random, *owned):
            _seed(stack, generator, seed)
        for device in devices:
            _seed_device(stack, device, seed)
        yield


def reseed(seed: int, device: torch.device) -> None:
    """Seeds torch's generators. Call within ``private_randomness``, which restores them."""
    torch.default_generator.manual_seed(seed)
    _seed_device(ExitStack(), device, seed)


def _seed(stack: ExitStack, generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif hasattr(generator, "get_state"):
        stack.callback(generator.set_state, generator.get_state())
        generator.seed(seed % 2**32)
    elif not isinstance(generator, random.SystemRandom):
        stack.callback(generator.setstate, generator.getstate())
        generator.seed(seed)


def _seed_device(stack: ExitStack, device: torch.device, seed: int) -> None:
    backend: Any = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(backend, "get_rng_state"):
        return
    own = torch.Generator(device).manual_seed(seed)
    if device.type == "cuda":
        # Swapped and not set, since setting the state makes cuDNN reseed its RNNs' dropout.
        default = backend.default_generators[device.index or 0]
        stack.callback(default.graphsafe_set_state, default.graphsafe_get_state())
        default.graphsafe_set_state(own)
    else:
        stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        backend.set_rng_state(own.get_state(), device)


@contextmanager
def devices_kept() -> Iterator[None]:
    """Protects every device's generator, since the user's code may draw on or seed any."""
    with ExitStack() as stack:
        for kind, seeder in _SEEDERS.items():
            backend = getattr(torch, kind)
            # A seed for a device that hasn't started is queued, where it can't be taken back.
            stack.callback(setattr, backend, seeder, getattr(backend, seeder))
            setattr(backend, seeder, lambda seed: None)
            if getattr(backend, "is_initialized", backend.is_available)():
                for index in range(backend.device_count()):
                    stack.callback(_restore_if_moved, backend, index, backend.get_rng_state(index))
        yield


def _restore_if_moved(backend: Any, index: int, state: torch.Tensor) -> None:
    if not torch.equal(state, backend.get_rng_state(index)):
        backend.set_rng_state(state, index)
