"""Drawing the held-out examples once, without touching the user's loader."""

import copy
import inspect
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
    get_worker_info,
)

from geomcallbacks.errors import SetupError
from geomcallbacks.interrupts import give_way

from ..isolation.contexts import isolated_data
from ..isolation.introspection import package_of
from ..isolation.tensors import retry_if_read_only
from .batches import (
    copied,
    count_examples,
    count_sequences,
    fields_of,
    first_tensor,
    from_numpy,
    is_flattened,
    leaves_of,
    take,
)
from .drawn import DrawnBatch, chunks_of
from .held_out import HeldOut
from .layout import growing_axis

_DEFAULT_BATCH_SIZE = 32
_MOST_PARTS = 4  # of a batch, that are alike
_LONGEST_SAMPLER = 1_000_000  # samplers can be endless
# Their loaders override __iter__ to place, prefetch or resume batches, and not to change them.
_PLAIN_ITERATION = ("accelerate", "litdata", "timm", "torch", "torchdata")


@retry_if_read_only
def draw(source: Any, spec: HeldOut) -> list[DrawnBatch]:
    """Draws up to ``spec.size`` examples from the user's data, the same on every call."""
    if _holds_examples(source):
        source = DataLoader(source, _DEFAULT_BATCH_SIZE)
    if _is_batch(source, spec):
        return list(_from_batch(from_numpy(source), spec))
    with isolated_data(*_parts_of(source), spec.collate_fn, seed=spec.seed):
        if isinstance(source, DataLoader):
            return list(_from_loader(source, spec))
        if isinstance(source, IterableDataset) or _is_indexed(source):
            return list(_from_loader(DataLoader(source, _DEFAULT_BATCH_SIZE), spec))
        if isinstance(source, Iterable) and not isinstance(source, str | bytes):
            return list(_from_batches(source, spec))
        if callable(source):
            return list(_from_batches(_calls_of(source), spec))
    raise SetupError(
        f"Can't draw examples from a {type(source).__name__}. "
        "Give HeldOut a batch, a Dataset, a DataLoader, or a function that returns a batch."
    )


@retry_if_read_only
def draw_batches(loader: Any, spec: HeldOut) -> list[DrawnBatch]:
    """Draws from something that is known to yield batches, such as validation data."""
    if isinstance(loader, DataLoader):
        return draw(loader, spec)
    with isolated_data(loader, seed=spec.seed):
        return list(_from_batches(loader, spec))


def _calls_of(get_batch: Callable[..., Any]) -> Iterator[Any]:
    """Calls a function for ever. One that needs a ``split``, as nanoGPT's does, gets ``"val"``."""
    split = inspect.signature(get_batch).parameters.get("split")
    while True:
        yield get_batch(split="val") if split and split.default is split.empty else get_batch()


def _parts_of(source: Any) -> list[Any]:
    if isinstance(source, DataLoader):
        usual = vars(DataLoader(Dataset[Any](), sampler=()))
        own = [value for name, value in vars(source).items() if name not in usual]
        return [source.dataset, source.collate_fn, *own]
    # An iterator that is handed to HeldOut is ours to use up.
    is_ours = isinstance(source, Iterator) and not isinstance(source, IterableDataset)
    return [] if is_ours else [source]


def _holds_examples(source: Any) -> bool:
    """Returns whether it is a list of like tensors, and not ``[inputs, targets]`` or views."""
    if not isinstance(source, list) or len(source) <= _MOST_PARTS:
        return False
    are_arrays = all(isinstance(each, Tensor | np.ndarray) for each in source)
    return are_arrays and len({(each.dtype, each.shape) for each in source}) == 1


def _is_batch(source: Any, spec: HeldOut) -> bool:
    if isinstance(source, DataLoader):
        return False
    if isinstance(source, list):  # [inputs, targets], or a list of examples
        return spec.collate_fn is None and any(isinstance(x, Tensor | np.ndarray) for x in source)
    return isinstance(source, Tensor | np.ndarray | tuple) or (
        fields_of(source) is not None
        and not isinstance(source, IterableDataset)
        and first_tensor(from_numpy(source)) is not None
    )


def _is_indexed(source: Any) -> bool:
    return (
        isinstance(source, Sized)
        and hasattr(source, "__getitem__")
        and not isinstance(source, IterableDataset | str | bytes | dict)
    )


def _sample(population: Sequence[Any], size: int, seed: int) -> list[Any]:
    """Returns a random subset in random order, or everything in its own order if it all fits."""
    if len(population) <= size:
        return list(population)
    chosen = np.random.default_rng(seed).choice(len(population), size, replace=False)
    return [population[index] for index in chosen.tolist()]


def _from_batch(batch: Any, spec: HeldOut) -> Iterator[DrawnBatch]:
    count = count_examples(batch)
    if is_flattened(batch):
        yield DrawnBatch(batch, count)
        return
    chosen = _sample(range(count), spec.size, spec.seed)
    for indices in chunks_of(chosen, spec.batch_size or _DEFAULT_BATCH_SIZE):
        yield DrawnBatch(take(batch, indices, count), len(indices))


def _from_batches(batches: Iterable[Any], spec: HeldOut) -> Iterator[DrawnBatch]:
    """Takes the first examples of ready-made batches, which are never merged."""
    left = spec.size
    for batch in batches:
        if count := count_examples(batch):
            yield from DrawnBatch(copied(batch), count).split(spec.batch_size or count, left)
        left -= count
        if left <= 0:
            return


def _from_loader(loader: DataLoader[Any], spec: HeldOut) -> Iterator[DrawnBatch]:
    # Iterating the loader itself would advance its generator and rewind persistent workers.
    if package_of(type(loader).__iter__.__module__) not in _PLAIN_ITERATION:
        return _from_batches(_private(loader, spec.seed), spec)
    dataset, plan = loader.dataset, None
    if _is_indexed(dataset) and loader.batch_sampler is None:
        plan = _sample(_visited(loader.sampler, dataset), spec.size, spec.seed)
    elif _is_indexed(dataset):
        plan = list(_index_batches(loader, spec))
    collate = spec.collate_fn or loader.collate_fn or default_collate
    sizes = HeldOut(size=spec.size, batch_size=spec.batch_size)
    is_batched = loader.batch_sampler is not None
    read = partial(_read, plan, collate, sizes, is_batched and (loader.batch_size or 1))
    return in_a_worker(loader, read, spec.seed) if loader.num_workers else read(dataset)


def _private(loader: DataLoader[Any], seed: int) -> DataLoader[Any]:
    """Copies a loader that must be iterated, since its ``__iter__`` may change the batches."""
    dataset, generator = loader.dataset, torch.Generator().manual_seed(seed)
    shared = {id(dataset): dataset} | (
        {id(loader.generator): generator} if loader.generator else {}
    )
    samplers = copy.deepcopy((loader.sampler, loader.batch_sampler), shared)
    private = copy.copy(loader)
    vars(private).update(zip(("sampler", "batch_sampler"), samplers, strict=True))
    vars(private).update(generator=generator, persistent_workers=False)
    return private


def _read(
    plan: Sequence[Any] | None,
    collate: Callable[..., Any],
    spec: HeldOut,
    batch_size: int,
    dataset: Any,
) -> Iterator[DrawnBatch]:
    """Reads the indices in ``plan``, or else from the start.

    With no ``batch_size``, the dataset's items are batches.
    """
    if not batch_size:
        items = dataset if plan is None else (dataset[index] for index in plan)
        yield from _from_batches(map(collate, items), spec)
        return
    if plan is None:
        chunks = chunks_of(itertools.islice(dataset, spec.size), spec.batch_size or batch_size)
    else:
        fetch = getattr(dataset, "__getitems__", None)
        chunks = (fetch(each) if fetch else [dataset[index] for index in each] for each in plan)
    drawn, spare = [], None
    for number, chunk in enumerate(chunks):
        give_way()
        if not number and collate is not default_collate and isinstance(chunk, list):
            with suppress(Exception):
                spare = [*copy.deepcopy(chunk), copy.deepcopy(chunk[0])]  # it may be modified
        drawn.append(DrawnBatch(collate(chunk), len(chunk if plan is None else plan[number])))
    yield from map(_by_sequence, drawn if spare is None else _with_axes(drawn, collate, spare))


def _by_sequence(drawn: DrawnBatch) -> DrawnBatch:
    """Recounts a batch by sequences: a collator may pack examples, or make two of one."""
    count = None if drawn.axes else count_sequences(drawn.data)
    if count in (None, drawn.examples) and not is_flattened(drawn.data):
        return drawn
    return DrawnBatch(drawn.data, count or drawn.examples, is_indivisible=True)


def _with_axes(
    drawn: list[DrawnBatch], collate: Callable[..., Any], more: list[Any]
) -> list[DrawnBatch]:
    """Finds the examples' axes by collating one more. That comes last, as it may draw numbers."""
    try:
        larger = collate(more)
    except Exception:
        return drawn
    first, grown = drawn[0], dict(leaves_of(larger))
    axes = {
        leaf: axis
        for leaf, tensor in leaves_of(first.data)
        if leaf in grown and (axis := growing_axis(tensor.shape, grown[leaf].shape, first.examples))
    }
    return [replace(each, axes=axes, larger=None if n else larger) for n, each in enumerate(drawn)]


def _index_batches(loader: DataLoader[Any], spec: HeldOut) -> Iterator[list[Any]]:
    batcher = loader.batch_sampler
    if type(batcher) is BatchSampler:
        chosen = _sample(_visited(batcher.sampler, loader.dataset), spec.size, spec.seed)
        yield from chunks_of(chosen, spec.batch_size or batcher.batch_size)
        return
    # A custom batcher may group examples by shape, so its batches stay together.
    batches = _visited(batcher, loader.dataset)
    left = spec.size
    for index in np.random.default_rng(spec.seed).permutation(len(batches)).tolist():
        indices = list(batches[index])[:left]
        yield from chunks_of(indices, spec.batch_size or spec.size)
        left -= len(indices)
        if not left:
            return


def _visited(sampler: Any, dataset: Any) -> Sequence[Any]:
    """Returns what a sampler yields, which may be only the dataset's validation split."""
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    private = copy.deepcopy(sampler, {id(dataset): dataset})
    visited = list(itertools.islice(private, _LONGEST_SAMPLER))
    if all(np.ndim(index) == 0 and not isinstance(index, str) for index in visited):
        return sorted({int(index) for index in visited})
    return visited


def in_a_worker(loader: DataLoader[Any], read: Callable[[Any], Any], seed: int) -> Iterator[Any]:
    """Yields from ``read(dataset)`` in a worker, so that what it opens goes with the worker."""
    private = DataLoader(
        _WorkerDataset(loader.dataset, loader.worker_init_fn, read, seed),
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
class _WorkerDataset(IterableDataset[bytes]):
    """Reads in a worker, and sends bytes, since each shared tensor would hold a file descriptor."""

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

    @retry_if_read_only
    def _results(self) -> list[bytes]:
        with isolated_data(self.dataset, self.read, seed=self.seed):
            return [pickle.dumps(each) for each in self.read(self.dataset)]
