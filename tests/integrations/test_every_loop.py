"""Lightning, Fabric, a plain loop and Hugging Face's Trainer, on one model and the same batches."""

import functools
import shutil

import pytest
import torch
from integrations import loops
from integrations.loops import LOOPS, STEPS, VAL, Net, measures, train
from kit import reference_rankme
from processes import IN_PROCESSES, run_script
from torch.utils.data import default_collate

from geomcallbacks import History, MeasurementError, geometry_suite

pytestmark = [
    pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning"),
    IN_PROCESSES,
]
each_loop = pytest.mark.parametrize("loop", LOOPS)


def assert_same_records(found, expected, tolerance=0.0):
    found, expected = History(found), History(expected)
    # A plain loop also records the loss that it is given, which is this rank's.
    keys = [[key for key in each.keys() if key != "loss"] for each in (found, expected)]  # noqa: SIM118
    assert keys[0] == keys[1]
    for key in keys[1]:
        steps, values = expected.series(key)
        assert found.series(key) == (steps, pytest.approx(values, tolerance, tolerance)), key
    kinds = [[(e.kind, e.step, e.detected_at) for e in each.events] for each in (found, expected)]
    assert kinds[0] == kinds[1]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train("lightning", str(tmp_path_factory.mktemp("reference")))


@pytest.mark.slow
def test_the_reference_is_right_and_has_events_and_forecasts(reference):
    history, model, batch = History(reference.entries), Net(), default_collate(VAL)
    model.load_state_dict(reference.outcome[0])
    expected = reference_rankme(model.net[:-1](batch["x"]))
    assert history.last("rankme/val") == (STEPS, pytest.approx(expected, rel=1e-5))
    assert history.last("heldout_loss/val")[1] == pytest.approx(model(**batch)["loss"].item())
    assert history.series("rankme/val")[0] == [0, 2, 4, 6, 8, 10, 12]
    assert "acquired" in [event.kind for event in history.events]
    assert history.info("detector")[0].data["horizon"] == STEPS


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Returns a loop's whole run, and copies its files to the test's folder ``run``."""
    root = tmp_path_factory.mktemp("unbroken")
    trained = functools.cache(lambda loop: train(loop, str(root / loop)))

    def copied(loop):
        run = trained(loop)
        shutil.copytree(root / loop, "run")
        return run

    return copied


@pytest.mark.slow
@each_loop
def test_all_loops_record_the_same_values(loop, reference, unbroken):
    found = unbroken(loop)
    assert_same_records(found.entries, reference.entries)
    assert History.load("run").entries == found.entries
    assert History(found.entries).info("detector") == History(reference.entries).info("detector")


@pytest.mark.slow
@each_loop
def test_training_is_bit_identical(loop):
    measured, bare = (train(loop, "run", each, dropout=0.3) for each in (None, []))
    torch.testing.assert_close(measured.outcome, bare.outcome, rtol=0, atol=0)


@pytest.mark.slow
@each_loop
@pytest.mark.parametrize("step", [1, 6, 7])
def test_a_resume_loses_and_doubles_nothing(loop, step, unbroken):
    whole = unbroken(loop)
    resumed = train(loop, "run", resume=step)
    # A probe starts from its last weights, which a checkpoint doesn't hold.
    assert_same_records(resumed.entries, whole.entries, tolerance=1e-6)
    assert len(resumed.entries) == len(whole.entries)
    assert History.load("run").entries == resumed.entries


@pytest.mark.slow
@each_loop
def test_an_event_stops_the_run_and_a_resume_goes_on(loop, reference):
    [event] = [e for e in History(reference.entries).events if e.kind == "acquired"]
    stopped = train(loop, "run", measures("run", stop_on="acquired"))
    assert stopped.steps == event.detected_at < STEPS
    assert History.load("run").last_step("llc/val") == stopped.steps
    resumed = train(loop, "run", measures("run", stop_on="acquired"), resume=stopped.steps)
    assert resumed.steps == STEPS


@pytest.mark.slow
@each_loop
def test_a_failed_measurement_is_a_gap_unless_it_is_strict(loop):
    def failing(net, batch):
        if not torch.equal(net[0].weight, Net().net[0].weight):
            raise MemoryError("full")
        return net(batch["x"])

    held_out = loops.HeldOut(VAL, model="net", forward=failing)
    with pytest.warns(UserWarning, match="MemoryError"):
        found = train(loop, "run", geometry_suite(held_out, every=6, dirpath="run"))
    assert found.steps == STEPS and list(History(found.entries).notes("rankme/val")) == [6, 12]
    with pytest.raises(MeasurementError, match="step 6"):
        train(loop, "strict", geometry_suite(held_out, every=6, dirpath="strict", strict=True))
    assert History.load("strict").series("rankme/val")[0] == [0]
    with pytest.raises(UserWarning, match="MemoryError"):  # as under -W error
        train(loop, "error", geometry_suite(held_out, every=6, dirpath="error"))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("ranks"), {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [sizes | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    run_script(loops.__name__, folder=folder, environments=ranks)
    return folder


@pytest.mark.slow
@each_loop
def test_two_ranks_agree_with_one(loop, reference, two_ranks):
    first, second = (torch.load(two_ranks / f"{loop}-{r}.pt", weights_only=False) for r in "01")
    for scenario in ("measured", "resumed"):
        assert_same_records(first[scenario].entries, reference.entries, tolerance=2e-3)
        shared = [
            [
                entry
                for entry in each[scenario].entries
                if "loss" not in getattr(entry, "values", ())
            ]
            for each in (first, second)
        ]
        assert shared[0] == shared[1]
    assert History.load(two_ranks / loop).entries == first["resumed"].entries
    assert first["stopped"].steps == second["stopped"].steps < STEPS
    for seen in (first, second):
        torch.testing.assert_close(seen["noisy"].outcome, seen["bare"].outcome, rtol=0, atol=0)


def test_two_ranks_measure_the_trainers_whole_eval_dataset(reference, two_ranks):
    steps, losses = History(reference.entries).series("heldout_loss/val")
    found = History.load(two_ranks / "eval_dataset").series("heldout_loss/val")
    assert found == (steps, pytest.approx(losses, rel=1e-5))
