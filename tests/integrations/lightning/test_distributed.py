"""Two gloo ranks on loopback, against one process."""

import io
import math
import re

import pandas as pd
import pytest
import torch
from integrations.lightning import sharded_models, two_ranks
from kit import Classifier, fit
from processes import IN_PROCESSES, run_script

from geomcallbacks import History

pytestmark = [pytest.mark.slow, IN_PROCESSES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_script(two_ranks.__name__, folder=folder, environments=[{"LOCAL_RANK": r} for r in "01"])
    return folder


def seen(folder, scenario, rank=0):
    return torch.load(folder / f"{scenario}-{rank}.pt")


def records(folder, scenario, rank=0):
    return pd.read_json(io.StringIO(seen(folder, scenario, rank)["records"]))


@pytest.mark.parametrize("scenario", ["ddp", "fsdp"])
def test_two_ranks_give_the_values_of_one_process(folder, scenario):
    model = Classifier(two_ranks.deep_net)
    model.load_state_dict(seen(folder, scenario)["weights"])
    callbacks = two_ranks.activation_measures()
    callbacks += two_ranks.gradient_measures() if scenario == "ddp" else []
    fit(callbacks, model, two_ranks.data(), max_steps=1)
    alone, together = callbacks[0].history, History.load(folder / scenario)
    since_the_start = ("rankme_floor", "top_down", "probe_initial", "llc_step")
    keys = [key for key in alone.keys() if not key.startswith(since_the_start)]  # noqa: SIM118
    assert len(keys) > 20
    for key in keys:
        if (key.startswith("llc") and key != "llc/val") or not alone.first(key):
            continue
        error = alone.first("llc_stderr/val")[1] if key == "llc/val" else 1e-4
        assert together.last(key) == (4, pytest.approx(alone.first(key)[1], rel=1e-4, abs=error)), (
            key
        )


def test_the_landscape_of_a_sharded_model_is_that_of_one_process(folder):
    model, callbacks = sharded_models.Tempered(), sharded_models.measures()
    model.load_state_dict(seen(folder, "language-all")["weights"])
    fit(callbacks, model, sharded_models.text(), max_steps=1, devices=1)
    alone, together = callbacks[0].history, History.load(folder / "language-all")
    exact = [key for key in alone.keys() if re.search("hessian|^gradient|^rankme/|^heldout", key)]  # noqa: SIM118
    assert len(exact) > 12
    for key in exact:
        assert together.last(key) == (2, pytest.approx(alone.first(key)[1], rel=1e-3)), key
    sketched = together.last("sketched/gradient_rank/val")[1]
    assert sketched == pytest.approx(alone.first("sketched/gradient_rank/val")[1], rel=0.02)
    error = math.hypot(together.last("llc_stderr/val")[1], alone.first("llc_stderr/val")[1])
    expected = alone.first("llc/val")[1]
    assert abs(together.last("llc/val")[1] - expected) < 2 * error < abs(expected) / 2


@pytest.mark.parametrize("rank", [0, 1])
def test_no_rank_holds_more_than_two_blocks_beside_the_outer_weights(folder, rank):
    sizes = [p.numel() for p in sharded_models.Tempered().parameters()]
    block = sum(p.numel() for p in sharded_models.Block().parameters())
    assert block < seen(folder, "peak", rank) <= sum(sizes) - 2 * block


@pytest.mark.parametrize("scenario", ["language-failing", "language-ddp"])
def test_a_rank_that_fails_in_shared_work_leaves_none_waiting(folder, scenario):
    history = History.load(folder / scenario)
    for key in ("hessian_top/val", "gradient_rank/val", "rankme/val"):
        assert history.series(key)[0] == [0]
        assert "rank 1: MemoryError: only here" in history.notes(key)[2]


@pytest.mark.parametrize(
    ("scenario", "plain"),
    [
        ("ddp", "plain"),
        ("fsdp", "fsdp-plain"),
        ("language-all", "language-plain"),
        ("language-failing", "language-plain"),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_training_is_bit_identical(folder, scenario, plain, rank):
    for part in ("weights", "rng"):
        measured, expected = (seen(folder, name, rank)[part] for name in (scenario, plain))
        torch.testing.assert_close(measured, expected, rtol=0, atol=0)


def test_an_error_on_one_rank_is_a_gap_on_all(folder):
    history = History.load(folder / "error")
    assert history.series("rankme/val")[0] == [0, 4]
    assert "rank 1: MemoryError: only here" in history.notes("rankme/val")[2]
    assert records(folder, "error", 1).equals(records(folder, "error"))


def test_a_forward_that_talks_to_other_ranks_is_run_in_step(folder):
    expected = History.load(folder / "ddp").series("rankme/val")[1]
    assert History.load(folder / "gathering").series("rankme/val")[1] == pytest.approx(expected)


def test_all_ranks_decide_alike_and_one_writes(folder):
    assert seen(folder, "decisions")["step"] == seen(folder, "decisions", 1)["step"] < 200
    assert records(folder, "decisions", 1).equals(records(folder, "decisions"))
    assert len(list((folder / "decisions").rglob("*.jsonl"))) == 1
    assert len(list((folder / "decisions").rglob("stopped-*.ckpt"))) == 1


def test_gradients_of_a_model_that_talks_to_other_ranks_are_refused(folder):
    for rank in (0, 1):
        assert re.search("talks to other.*analyze", seen(folder, "fsdp-talks", rank)["refused"])


def test_ddp_spawn_brings_the_history_back():
    run_script(two_ranks.__name__, "spawn")
    assert torch.load("steps.pt") == [0, 2, 4, 6, 8]


def test_a_trial_that_the_first_rank_prunes_ends_on_both(folder):
    assert [seen(folder, "pruned", rank) for rank in (0, 1)] == [{"pruned": 2}] * 2


def test_data_that_shards_itself_by_rank_is_measured_whole(folder):
    sharded, whole = History.load(folder / "sharded"), History.load(folder / "ddp")
    for key in ("rankme/val", "heldout_accuracy/val", "heldout_loss/val", "probe_accuracy/val"):
        assert sharded.series(key)[1] == pytest.approx(whole.series(key)[1], rel=1e-4)


def test_a_metric_that_cannot_be_merged_is_right(folder):
    history = History.load(folder / "ddp")
    expected = history.series("heldout_accuracy/val")[1]
    assert history.series("plain/heldout_accuracy/val")[1] == pytest.approx(expected)


def test_all_ranks_give_way_to_one_ranks_signal_and_measure_again(folder):
    steps, values = History.load(folder / "ddp").series("rankme/val")
    assert History.load(folder / "signalled").series("rankme/val") == (steps, pytest.approx(values))


@pytest.mark.parametrize(("scenario", "exact"), [("mixed", "ddp"), ("fsdp-mixed", "fsdp")])
def test_ranks_share_a_pass_in_training_precision(folder, scenario, exact):
    for key in ("rankme/val", "heldout_loss/val", "plain/heldout_accuracy/val"):
        rough, full = (History.load(folder / name).first(key)[1] for name in (scenario, exact))
        assert rough == pytest.approx(full, rel=0.01)
