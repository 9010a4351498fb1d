"""Random numbers that training never notices were drawn."""

import functools
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAVES = (torch.Tensor, np.ndarray, str, int, float, type, ModuleType)
_SEARCH_DEPTH = 5
_LONGEST_SEARCHED_LIST = 64  # transforms and parts of a ConcatDataset, not examples


@contextmanager
def private_randomness(
    seed: int, owned: Iterable[Any] = (), devices: Iterable[torch.device] = ()
) -> Iterator[None]:
    """Seed the global CPU generators and the ``owned`` ones, and put all back afterwards.

    The generators of ``devices`` are not seeded, and are restored only if they moved, since
    setting CUDA's state makes cuDNN reseed its RNN dropout.
    """
    with ExitStack() as stack:
        for generator in (torch.default_generator, np.random, random, *owned):
            _seed_until_exit(stack, generator, seed)
        for device in devices:
            backend = getattr(torch, device.type, None)
            if device.type != "cpu" and hasattr(backend, "get_rng_state"):
                _restore_if_moved(stack, backend, device)
        yield


def _seed_until_exit(stack: ExitStack, generator: Any, seed: int) -> None:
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


def _restore_if_moved(stack: ExitStack, backend: Any, device: torch.device) -> None:
    state = backend.get_rng_state(device)

    @stack.callback
    def restore() -> None:
        if not torch.equal(state, backend.get_rng_state(device)):
            backend.set_rng_state(state, device)


def generators_of(owners: Iterable[object]) -> list[Any]:
    """The generators among these objects' own attributes."""
    attributes = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    return list({id(x): x for x in attributes if _is_generator(x.__class__)}.values())


@functools.cache
def _is_generator(kind: Any) -> bool:
    return issubclass(kind, _GENERATORS)


def generators_in(*owners: object, depth: int = _SEARCH_DEPTH) -> list[Any]:
    """The generators that datasets, transforms or collators keep anywhere within them."""
    seen: dict[int, object] = {}
    level = list(owners)
    for _ in range(depth + 1):
        fresh = {id(x): x for x in level if id(x) not in seen and not isinstance(x, _LEAVES)}
        seen |= fresh
        level = [part for owner in fresh.values() for part in _parts(owner)]
    return [found for found in seen.values() if isinstance(found, _GENERATORS)]


def _parts(owner: object) -> Iterable[object]:
    if isinstance(owner, list | tuple | dict):
        items = owner.values() if isinstance(owner, dict) else owner
        return items if len(items) <= _LONGEST_SEARCHED_LIST else ()
    return [getattr(owner, "__self__", None), *getattr(owner, "__dict__", {}).values()]
