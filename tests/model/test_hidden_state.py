"""State that is large, lies outside the module, or is shared with another thread."""

import array
import functools
import hashlib
import itertools
import queue
import threading
from collections import deque
from unittest import mock

import numpy as np
import pytest
import torch
from kit import Classifier, blobs, last, make_trainer
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, Dataset

import geomcallbacks as g
from geomcallbacks.model.isolation import tensors

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")
X, Y = blobs().tensors
CALLS = 0


class Net(nn.Module):
    """Its activations are scaled by ``use(state)``, which changes that state."""

    def __init__(self, state=None, use=lambda _: 1):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.state, self.use = nn.Linear(8, 16), nn.Linear(16, 3), state, use

    def forward(self, x):
        return self.head(self.body(x).tanh() * (1 + float(self.use(self.state)) / 100))


def trained(net, measures=(), data=None):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    held_out = g.HeldOut(data or (X, Y))
    with g.Monitor(net, [make(held_out, every=1) for make in measures]) as monitor:
        for _ in range(3):
            optimizer.zero_grad()
            cross_entropy(net(X), Y).backward()
            optimizer.step()
            monitor.step()
    return [each.tolist() for each in net.parameters()], monitor.history


def assert_measured_and_unchanged(make):
    weights, history = trained(make(), [g.RankMe])
    assert history.series("rankme/val")[0] == [0, 1, 2, 3]
    assert weights == trained(make())[0]


@pytest.fixture
def no_room(monkeypatch):
    """Everything counts as too large to copy."""
    monkeypatch.setattr(tensors, "COPIED_BYTES", 0)


class Counting(Dataset):
    def __init__(self):
        self.reads = [[0] for _ in range(3000)]

    def __getitem__(self, index):
        self.reads[index][0] += 1
        return self.reads[index][0]


def bump(items):
    items[7] += 1
    return items[7]


def global_counter():
    global CALLS
    CALLS = 0

    def use(_):
        global CALLS
        return (CALLS := CALLS + 1)

    return None, use


def closure_counter():
    calls = 0

    def use(_):
        nonlocal calls
        return (calls := calls + 1)

    return None, use


def class_counter():
    class Base:
        calls = 0

    class Counter(Base):
        def tick(self):
            type(self).calls += 1
            return self.calls

    return Counter(), Counter.tick


def bounded_cache():
    @functools.lru_cache(8)
    def noise(size, *, scale):
        return scale * torch.rand(size).sum()

    torch.manual_seed(0)
    noise(1, scale=1)
    sizes = itertools.count(1)
    return None, lambda _: noise(1, scale=1) + noise(next(sizes), scale=2)


def cached_generator():
    (generator := functools.cache(lambda: np.random.default_rng(0)))()
    return None, lambda _: generator().random()


class Mirrored(dict):
    """Like Hugging Face's outputs, it has its items as attributes too, and refuses to delete."""

    def __init__(self, a):
        self["a"] = a

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self)[key] = value

    def set(self, key):
        self[key] = 1

    __delitem__ = None


def filled_queue():
    found = queue.Queue()
    for number in range(99):
        found.put(number)
    return found


STATES = {
    "long dict": lambda: ({n: torch.zeros(()) for n in range(2001)}, lambda d: d[7].add_(1)),
    "long list": lambda: ([np.zeros(8) for _ in range(2001)], lambda items: bump(items[7])),
    "dataset": lambda: (Counting(), lambda data: data[7]),
    "array.array": lambda: (array.array("i", range(9)), bump),
    "count": lambda: (itertools.count(), next),
    "cycle": lambda: (itertools.cycle(range(7)), next),
    "nested iterators": lambda: (map(abs, itertools.islice(iter(range(99)), 50)), next),
    "outgoing queue": lambda: (queue.Queue(), lambda out: out.put(1) or out.qsize()),
    "partial": lambda: (functools.partial(bump, torch.zeros(9)), lambda use: use()),
    "default": lambda: (None, lambda _, counts=[0] * 9: bump(counts)),
    "keyword default": lambda: (None, lambda _, *, counts=[0] * 9: bump(counts)),
    "built-in method": lambda: (itertools.count().__next__, lambda use: use()),
    "deque's iterator": lambda: (iter(deque(range(99))), next),
    "thread-local": lambda: (threading.local(), lambda x: bump(vars(x).setdefault("n", [0] * 9))),
    "mirrored": lambda: (Mirrored(a=torch.zeros(9)), lambda x: x.set("b") or bump(x.a)),
    "cached generator": cached_generator,
    "global": global_counter,
    "closure": closure_counter,
    "class": class_counter,
    "bounded cache": bounded_cache,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_state_is_put_back_wherever_it_lies(name):
    assert_measured_and_unchanged(lambda: Net(*STATES[name]()))


WRITES = {
    "item": bump,
    "view": lambda bank: bank[5:][2].add_(1),
    "out": lambda bank: torch.add(bank, 1, out=bank)[7],
    "foreach": lambda bank: [torch._foreach_add_([bank], 1), bank[7]][1],
    "operator": lambda bank: torch.ops.aten.add_.Scalar(bank, 1)[7],
    "data": lambda bank: bump(bank.data),
    "TorchScript": torch.jit.CompilationUnit("def f(x):\n  return x.add_(1)[7]\n").f,
    "numpy": lambda bank: bump(bank.numpy()),
}


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITES)
def test_a_tensor_that_is_too_large_to_copy(write, no_room):
    assert_measured_and_unchanged(lambda: Net(torch.zeros(2000), WRITES[write]))


@pytest.mark.filterwarnings("error:The given NumPy array")
@pytest.mark.parametrize("write", [bump, lambda bank: bump(torch.from_numpy(bank[1:]))])
def test_an_array_that_is_too_large_to_copy(write, no_room):
    assert_measured_and_unchanged(lambda: Net(np.zeros(2000), write))


def test_what_is_large_and_only_read_is_not_copied(no_room):
    bank, table, seen = torch.ones(2000), np.ones(2000), mock.Mock(return_value=1)
    trained(Net((bank, table), lambda s: seen(s[0].data_ptr(), s[1].ctypes.data)), [g.RankMe])
    assert {call.args for call in seen.call_args_list} == {(bank.data_ptr(), table.ctypes.data)}


def test_a_large_dataset_that_changes_its_examples_as_they_are_read(no_room):
    class Scaling(Dataset):
        def __init__(self):
            self.x = np.ones((300, 8), np.float32)

        def __len__(self):
            return 300

        def __getitem__(self, index):
            self.x[index] *= index
            return self.x[index], 0

    history = trained(Net(), [g.RankMe], data := Scaling())[1]
    assert (data.x == 1).all() and last(history, "rankme/val") > 1


@pytest.mark.slow
def test_a_datamodules_large_array_that_its_dataset_writes_to(no_room):
    class Halving(Dataset):
        def __init__(self, x):
            self.x = x

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            self.x[index] /= 2
            return self.x[index], 0

    class Data(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(blobs(), 16)

        def val_dataloader(self):
            return DataLoader(Halving(self.x[10:]), 16)

    (data := Data()).x = np.ones((300, 8), np.float32)
    trainer = make_trainer([rank := g.RankMe(strict=True)], max_steps=1, num_sanity_val_steps=0)
    trainer.fit(Classifier(), datamodule=data)
    assert (data.x == 1).all() and "rankme/val" in rank.history


def test_a_flag_that_guards_what_can_be_done_only_once_stays_set():
    is_ready, register = False, mock.Mock(side_effect=[None, *[RuntimeError("twice")] * 9])

    def use(_):
        nonlocal is_ready
        if not is_ready:
            register()
            is_ready = True
        return 1

    weights, history = trained(Net(None, use), [g.RankMe])
    assert weights == trained(Net())[0] and history.series("rankme/val")[0] == [0, 1, 2, 3]


def test_a_large_model_that_begins_to_write_to_its_weights_late(no_room):
    net, is_late = Net(), mock.Mock(return_value=False)

    @net.body.register_forward_pre_hook
    def erase(module, _):
        if is_late():
            module.weight.data.zero_()

    true, rank = net.body.weight.tolist(), g.RankMe(g.HeldOut((X, Y)), every=1)
    with g.Monitor(net, rank) as monitor:
        is_late.return_value = True
        monitor.step()
    assert rank.history.last("rankme/val") == (1, pytest.approx(1))
    assert net.body.weight.tolist() == true


def test_a_lazy_branch_that_only_the_measures_run_stays_lazy():
    net = Net()
    net.extra = nn.LazyLinear(8)
    held_out = g.HeldOut((X, Y), forward=lambda net, batch: net(net.extra(batch[0])))
    with g.Monitor(net, g.RankMe(held_out, every=1, strict=True)) as monitor:
        monitor.step()
    assert "rankme/val" in monitor.history
    assert type(net.extra) is nn.LazyLinear and net.extra.has_uninitialized_params()
    assert net.extra(torch.ones(2, 5)).shape == (2, 8)


def test_parametrizations_keep_their_cache_and_their_power_iteration():
    def run(measures):
        nn.utils.parametrizations.spectral_norm((net := Net()).body)
        monitor = g.Monitor(net, measures)
        with parametrize.cached():
            monitor.step()
            cross_entropy(net(X), Y).backward()
        return [each.grad.tolist() for each in net.parameters()]

    assert run(g.RankMe(g.HeldOut((X, Y)), every=1)) == run([])


@pytest.mark.parametrize("make", [lambda: (n for n in range(99)), filled_queue])
def test_a_model_that_takes_from_a_stream_is_left_alone(make):
    def take(stream):
        return stream.get() if hasattr(stream, "get") else next(stream)

    measures = [g.RankMe, g.TaskAccuracy, lambda *_, **__: g.PhaseDetector()]
    with pytest.warns(g.MeasurementWarning, match="RankMe, TaskAccuracy can't run .* takes items"):
        weights, history = trained(Net(make(), take), measures)
    assert weights == trained(Net(make(), take))[0] and not history.keys()
    with pytest.raises(g.SetupError, match="takes items"):
        trained(Net(make(), take), [functools.partial(g.RankMe, strict=True)])

    class Remedied(Net):
        def forward(self, x):
            return super().forward(x) if self.training else self.head(self.body(x))

    assert_measured_and_unchanged(lambda: Remedied(make(), take))


def test_state_that_is_kept_in_c_is_noticed():
    def use(digest):
        digest.update(b"x")
        return digest.digest()[0]

    with pytest.warns(g.MeasurementWarning, match="can't be put back, probably in its HASH"):
        assert not trained(Net(hashlib.sha256(), use), [g.RankMe])[1].keys()


class Replay:
    def __init__(self):
        self.items, self.rows, self.size = deque(), np.zeros(999), 0

    def push(self):
        self.items.append(self.size)
        self.rows[self.size], self.size = 1, self.size + 1


@pytest.mark.slow
@pytest.mark.parametrize("holds", ["the module", "its parts"])
def test_what_another_thread_does_during_a_pass_is_kept_and_ours_is_not(holds):
    turn, done = threading.Semaphore(0), threading.Semaphore(0)
    count, modes, is_over = mock.Mock(), mock.Mock(), threading.Event()

    class Shared(Net):
        def forward(self, x):
            if not self.training:
                self.log.append("ours")
                self.replay.push()
                turn.release()
                assert done.acquire(timeout=20)
            return super().forward(x)

    def act(net, log, replay, visits):
        while turn.acquire() and not is_over.is_set():
            if net:
                log, replay, visits = net.log, net.replay, net.visits
                net.steps += 1
                modes(net.training, bool(net.head._forward_pre_hooks or net.head._forward_hooks))
            log.append("theirs"), replay.push(), visits.add_(1), count()
            done.release()

    net = Shared()
    net.log, net.replay, net.visits, net.steps = [], Replay(), torch.zeros(()), 0
    parts = [net.log, net.replay, net.visits]
    given = [net, None, None, None] if holds == "the module" else [None, *parts]
    (thread := threading.Thread(target=act, args=given, daemon=True)).start()
    weights, history = trained(net, [g.RankMe])
    is_over.set(), turn.release(), thread.join()
    turns = count.call_count
    assert turns > 12 and weights == trained(Net())[0]
    assert history.series("rankme/val") == trained(Net(), [g.RankMe])[1].series("rankme/val")
    assert net.log == ["theirs"] * turns and list(net.replay.items) == list(range(turns))
    assert net.replay.size == net.replay.rows.sum() == net.visits == turns
    if holds == "the module":
        assert net.steps == turns and {call.args for call in modes.mock_calls} == {(True, False)}
    assert "__getattribute__" not in vars(nn.Module)


def test_a_write_is_retried_although_an_array_that_was_written_earlier_is_freed_meanwhile():
    earlier, now, written = [np.ones(3)], np.ones(3), tensors._written_arrays
    written[id(earlier[0])] = earlier[0]

    @tensors.retry_if_read_only
    def write():
        if id(now) not in written:
            earlier.clear()
            written[id(now)] = now
            raise ValueError("output array is read-only")
        return "written"

    assert write() == "written"
