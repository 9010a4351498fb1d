"""Watching leaves training bit-identical, however it steps, and finds no fault in it."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from health.runs import HELD_OUT, X, Y, found, seeded
from kit import last
from processes import IN_PROCESSES, run_script
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import geomcallbacks as g

STEPS = 45


def with_scaler(net, fused=False):
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=5)

    def step(x, y):
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(net(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step


def two_optimizers(net):
    both = torch.optim.SGD(net[0].parameters(), 0.1, 0.9), torch.optim.Adam(net[1:].parameters())

    def step(x, y):
        for part in (slice(16), slice(16, None)):
            (loss := cross_entropy(net(x[part]), y[part])).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        return [each.step() for each in both] and loss

    return step


def with_closure(net):
    optimizer = torch.optim.LBFGS(net.parameters(), 0.1, max_iter=2)

    def step(x, y):
        def closure():
            optimizer.zero_grad()
            (loss := cross_entropy(net(X), Y)).backward()
            return loss

        return optimizer.step(closure)

    return step


def by_hand(net):
    def step(x, y):
        (loss := cross_entropy(net(x), y)).backward()
        for parameter in net.parameters():
            parameter.data -= 0.1 * parameter.grad
        return loss

    return step


def plain(net, wrap=lambda each: each, wrap_step=lambda each: each):
    model = wrap(net)
    update = wrap_step(torch.optim.AdamW(net.parameters(), 0.01).step)

    def step(x, y):
        (loss := cross_entropy(model(x), y)).backward()
        update()
        return loss

    return step


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def sharded(net):
    mesh = init_device_mesh("cpu", (2,))
    return [fully_shard(each, mesh=mesh) for each in (net[0], net[2], net)][-1]


WAYS = {
    "scaler": with_scaler,
    "fused scaler": lambda net: with_scaler(net, fused=True),
    "two optimizers, accumulation and clipping": two_optimizers,
    "closure": with_closure,
    "by hand": by_hand,
    "compiled": lambda net: plain(net, compiled, compiled),
}
ON_RANKS = {
    "ddp": lambda net: plain(net, DistributedDataParallel),
    "fsdp2": lambda net: plain(net, sharded),
    "unwrapped": plain,
}


def train(way, is_watched, rank=0, ranks=1):
    net, suite = seeded(), g.geometry_suite(HELD_OUT, every=15, strict=True)
    step = way(net)
    with g.Monitor(net, suite, total_steps=STEPS) if is_watched else contextlib.nullcontext() as m:
        for _ in range(STEPS):
            rows = torch.randint(len(X), (32,))[rank::ranks]
            net.zero_grad()
            loss = step(X[rows], Y[rows])
            if m:
                m.step({"loss": loss})
    weights = [getattr(p, "to_local", p.clone)().detach() for p in net.parameters()]
    return (weights, torch.get_rng_state()), suite[0].history.entries


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_in_one_process(way):
    (watched, entries), (bare, _) = (train(WAYS[way], each) for each in (True, False))
    torch.testing.assert_close(watched, bare, rtol=0, atol=0)
    assert found(history := g.History(entries)) == []
    assert last(history, "distance_layers/train/2") > 0


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    ranks = [{"WORLD_SIZE": "2", "RANK": rank} for rank in "01"]
    run_script("health.test_unchanged", folder=folder, environments=ranks)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in "01"]


@pytest.mark.slow
@IN_PROCESSES
@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_two_ranks_record_what_one_process_does(way, two_ranks):
    alone = g.History(train(plain, True)[1])
    for (watched, entries), (bare, _) in (each[way] for each in two_ranks):
        torch.testing.assert_close(watched, bare, rtol=0, atol=0)
        assert found(history := g.History(entries)) == []
        for key in ("step_loss/train", "gradient_layers/train/2", "distance_layers/train/4"):
            assert last(history, key) == pytest.approx(last(alone, key), rel=1e-3)


@pytest.mark.slow
@IN_PROCESSES
def test_replicas_that_are_not_kept_in_step(two_ranks):
    for each in two_ranks:
        assert found(g.History(each["unwrapped"][0][1])) == [("replicas_differ", None)]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = int(os.environ["RANK"])
    runs = {name: [train(way, x, rank, 2) for x in (True, False)] for name, way in ON_RANKS.items()}
    torch.save(runs, f"{rank}.pt")
    dist.destroy_process_group()
