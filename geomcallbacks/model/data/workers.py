"""Reading a dataset in a worker process, if that is where its own loader reads it."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from geomcallbacks.errors import SetupError

from ..isolation.datasets import undisturbed
from ..isolation.tensors import again_if_locked


def in_a_worker(loader: DataLoader[Any], read: Callable[[Any], Any], seed: int) -> Iterator[Any]:
    """What ``read(dataset)`` yields there. Whatever it opens, or fills, goes with the process."""
    private = DataLoader(
        _Errand(loader.dataset, loader.worker_init_fn, read, seed),
        batch_size=None,
        num_workers=1,
        collate_fn=bytes,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator().manual_seed(seed),
        timeout=loader.timeout,
    )
    for message in private:
        if isinstance(found := pickle.loads(message), SetupError):
            raise found
        yield found


@dataclass
class _Errand(IterableDataset[bytes]):
    """Its results travel as bytes, since each shared tensor would hold a file descriptor."""

    dataset: Any
    prepare: Callable[[int], None] | None
    read: Callable[[Any], Any]
    seed: int

    def __iter__(self) -> Iterator[bytes]:
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # as worker_init_fn expects
        if self.prepare:
            self.prepare(0)
        try:
            found = self._results()
        except SetupError as error:
            found = [pickle.dumps(error)]
        yield from found

    @again_if_locked
    def _results(self) -> list[bytes]:
        with undisturbed(self.dataset, self.read, seed=self.seed):
            return [pickle.dumps(each) for each in self.read(self.dataset)]
