"""Drawing the held-out examples leaves the user's data as it was."""

import functools
import itertools
import queue
from unittest import mock

import pytest
import torch
from kit import Classifier, blobs, fit, last, loaders, reference_rankme, small_mlp
from model import stores
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    get_worker_info,
)

from geomcallbacks import (
    HeldOut,
    MeasurementWarning,
    Monitor,
    RankMe,
    TaskAccuracy,
    geometry_suite,
)


def weights_after(callbacks, data, **options):
    return fit(callbacks, data=data, **options).lightning_module.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "start"),
    [(stores.Raw, "fork"), (stores.Hdf5, "fork"), (stores.Lmdb, "fork"), (stores.Lmdb, "spawn")],
)
def test_stores_that_open_on_first_use_train_bit_identically(kind, start):
    kind("store").write()

    def train(measured):
        data = kind("store")
        workers = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
        own, held_out = Subset(data, range(448)), Subset(data, range(448, 512))
        # Every spawned worker imports torch, so those runs validate nothing.
        forked = [RankMe(strict=True)] if start == "fork" else []
        measures = [*forked, TaskAccuracy(HeldOut(held_out), strict=True)] if measured else []
        if measured and not forked:
            measures.append(RankMe(HeldOut(DataLoader(held_out, 32, **workers)), strict=True))
        validation = [DataLoader(held_out, 32, **workers)] if forked else []
        both = DataLoader(own, 32, shuffle=True, **workers), *validation
        weights = weights_after(measures, both, max_epochs=2 if forked else 1)
        assert data.handle is None
        assert not measured or last(measures[0].history, "rankme/val") > 1
        return weights

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source.get, None) if isinstance(self.source, queue.Queue) else self.source


def endless():
    return (example for _ in itertools.count() for example in blobs())


def filled_queue():
    found = queue.Queue()
    for example in blobs():
        found.put(example)
    return found


@pytest.mark.parametrize("make", [endless, filled_queue, lambda: itertools.cycle(endless())])
def test_a_stream_that_reading_would_consume_is_refused_untouched(make):
    stream = Stream(make())
    with pytest.warns(
        MeasurementWarning, match=r"HeldOut\(list\(itertools.islice\(new_stream, 512"
    ):
        fit([RankMe()], data=(loaders()[0], DataLoader(stream, 16)), limit_val_batches=0)
    assert torch.equal(next(iter(stream))[0], blobs()[0][0])


def test_a_built_in_iterator_is_copied():
    stream = Stream(itertools.cycle(blobs()))
    history = Monitor(net := small_mlp(), RankMe(HeldOut(stream, size=64))).history
    expected = reference_rankme(net[:-1](blobs().tensors[0][:64]))
    assert last(history, "rankme/val") == pytest.approx(expected, rel=1e-4)
    assert torch.equal(next(iter(stream))[0], blobs()[0][0])


@pytest.mark.slow
def test_the_line_that_the_refusal_gives_works():
    def train(callbacks):
        both = [DataLoader(Stream(endless()), 16)] * 2
        return weights_after(callbacks, both, limit_train_batches=3, limit_val_batches=2)

    suite = geometry_suite(HeldOut(list(itertools.islice(endless(), 512))), strict=True)
    torch.testing.assert_close(train(suite), train([]), rtol=0, atol=0)
    assert last(suite[0].history, "heldout_accuracy/val") > 0.6


def test_an_open_file_is_wound_back():
    (data := stores.Raw("store")).write()
    data[3]
    with data.handle:
        Monitor(small_mlp(), RankMe(HeldOut(data)))
        assert data.handle.tell() == 160


def test_a_dataset_that_needs_its_workers_setup_gets_it():
    class Prepared(stores.Raw):
        open = None

    def prepare(_):
        data = get_worker_info().dataset
        data.handle = stores.Raw.open(data)

    (data := Prepared("store")).write()
    loader = DataLoader(data, 32, num_workers=1, worker_init_fn=prepare)
    rank = RankMe(HeldOut(loader))
    Monitor(small_mlp(), rank)
    assert last(rank.history, "rankme/val") > 1


def test_a_cache_of_augmented_examples_is_not_filled_by_us():
    class Cached(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        @functools.cache  # noqa: B019
        def __getitem__(self, index):
            return torch.randn(8), index % 3

    Monitor(small_mlp(), RankMe(HeldOut(Cached())))
    assert Cached.__getitem__.cache_info().currsize == 0


def test_a_dataset_that_seeds_torch_does_not_reseed_the_devices():
    class Seeding(torch.utils.data.Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            torch.manual_seed(index)
            return torch.randn(8), index % 3

    with mock.patch("torch.cuda.manual_seed_all") as seeded:
        Monitor(small_mlp(), RankMe(HeldOut(Seeding())))
        assert not seeded.called
        Seeding()[0]
        assert seeded.called


@pytest.mark.slow
def test_a_datamodules_state_is_restored():
    import lightning.pytorch as pl

    class Data(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.calls = {"loader": 0, "transfer": 0}

        def train_dataloader(self):
            return loaders()[0]

        def val_dataloader(self):
            self.calls["loader"] += 1
            return loaders()[1]

        def on_after_batch_transfer(self, batch, _):
            self.calls["transfer"] += 1
            return batch

    plain, measured = Data(), Data()
    fit([], Classifier(), [plain])
    fit([RankMe(every=1, strict=True)], Classifier(), [measured])
    assert measured.calls == plain.calls


@pytest.mark.parametrize(
    "sampler",
    [SequentialSampler(range(20)), RandomSampler(range(20)), DistributedSampler(range(20), 2, 1)],
)
def test_a_sampler_over_a_part_of_the_dataset_gives_that_part(sampler):
    net, rank = small_mlp(), RankMe(HeldOut(DataLoader(blobs(), 8, sampler=sampler)))
    expected = reference_rankme(net[:-1](blobs().tensors[0][:20]))
    assert last(Monitor(net, rank).history, "rankme/val") == pytest.approx(expected, rel=1e-4)


def test_a_loader_that_changes_its_batches_is_measured_on_those_and_left_as_it_was():
    class Shifting(DataLoader):
        def __iter__(self):
            return ([x + 5, y] for x, y in super().__iter__())

    before = (generator := torch.Generator()).get_state()
    net, loader = small_mlp(), Shifting(blobs(), 32, shuffle=True, generator=generator)
    history = Monitor(net, RankMe(HeldOut(loader))).history
    assert torch.equal(generator.get_state(), before)
    expected = reference_rankme(net[:-1](blobs().tensors[0] + 5))
    assert last(history, "rankme/val") == pytest.approx(expected, rel=1e-4)
