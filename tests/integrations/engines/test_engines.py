"""DeepSpeed, FSDP and tensor parallelism on two gloo ranks, against one process."""

import functools
from importlib.util import find_spec

import pytest
import torch
from kit import needs
from processes import IN_PROCESSES, run_script

from geomcallbacks import History

pytestmark = [pytest.mark.slow, IN_PROCESSES, needs(torch="2.13", transformers="5.27")]

ENGINES = {
    "loop": ["fsdp1", "tp-fsdp2", "hand", "zero2", "zero3"],
    "lightning": ["fsdp1", "tp", "zero1", "zero3"],
    "transformers": ["tp", "fsdp1", "zero2", "zero3"],  # the last leaves torch patched
}
CASES = [
    f"{host}-{engine}"
    for host, engines in ENGINES.items()
    for engine in engines
    if find_spec("deepspeed") or "zero" not in engine
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("engines"), {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [{"RANK": rank, "LOCAL_RANK": rank, **size} for rank in "01"]
    run_script("integrations.engines.runs", *CASES, folder=folder, environments=ranks)
    return folder


@functools.cache
def in_one_process(host, is_split):
    from integrations.engines.runs import HOSTS

    HOSTS[host]("tp" if is_split else "none", "alone")
    return History.load("alone")


@pytest.mark.parametrize("case", [case for case in CASES if "hand" not in case])
def test_every_value_is_that_of_one_process(folder, case):
    alone, together = in_one_process(case.split("-")[0], "tp" in case), History.load(folder / case)
    assert set(together.keys()) == set(alone.keys())
    assert any(key.startswith("gradient_layers") for key in alone.keys())  # noqa: SIM118
    for key in alone.keys():  # noqa: SIM118
        steps, values = alone.series(key)
        assert together.series(key) == (steps, pytest.approx(values, rel=1e-3, abs=1e-6)), key


@pytest.mark.parametrize("case", CASES)
def test_training_is_bit_identical(folder, case):
    for rank in (0, 1):
        (losses, random), (measured, after) = torch.load(folder / f"{case}-{rank}.pt")
        assert losses == measured and torch.equal(random, after)


def test_a_layer_that_is_split_by_hand_is_never_read_as_a_whole_one(folder):
    alone, together = in_one_process("loop", False), History.load(folder / "loop-hand")
    assert alone.last("dead_layers/val/blocks.0.mlp.0")[1] == 0.25
    assert not [key for key in together.keys() if key.startswith(("dead", "hessian"))]  # noqa: SIM118
    assert not together.events
    for key in ("rankme/val", "heldout_loss/val", "gradient_layers/train/blocks.0.mlp.0"):
        assert together.series(key)[1] == pytest.approx(alone.series(key)[1], rel=1e-3)
