"""Work spread over the cores, by processes that inherit its large inputs."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_job: tuple[Callable[[Any], Any], Sequence[Any]]


def in_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    global _job
    _job = work, items
    torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool() as pool:
        return pool.map(_do, range(len(items)), chunksize=1 + len(items) // 200)


def _do(index: int) -> Any:
    work, items = _job
    return work(items[index])
