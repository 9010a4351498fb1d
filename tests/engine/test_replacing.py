"""A callback beside the suite takes the place of the suite's own."""

import pytest
from kit import blobs, fit, last
from torchmetrics.classification import MulticlassCohenKappa

import geomcallbacks as g

pytestmark = pytest.mark.slow

HELD_OUT = g.HeldOut(groups={"task": blobs(40, 2)})


@pytest.mark.parametrize("held_out", [HELD_OUT, None])
@pytest.mark.parametrize("order", [1, -1])
def test_the_detector_follows_the_users_own(held_out, order):
    def own():
        return g.TaskAccuracy(held_out or HELD_OUT, metric=MulticlassCohenKappa(3), every=4)

    given = g.TaskAccuracy(metric=MulticlassCohenKappa(3)) if held_out is None else own()
    fit([*g.geometry_suite(HELD_OUT, every=4), given][::order])
    fit([alone := own()])
    key = "heldout_accuracy/task"
    assert given.history.series(key) == alone.history.series(key)
    assert last(given.history, "heldout_chance/task") == 0
    assert given.history.info("detector")[0].data["wirings"]["task"]["keys"]["behavior"] == key


@pytest.mark.parametrize(
    ("options", "key"),
    [({"name": "b"}, "b/rankme/val"), ({"held_out": g.HeldOut("train")}, "rankme/train")],
)
def test_one_that_records_other_keys_runs_as_well(options, key):
    fit([*g.geometry_suite(), given := g.RankMe(**options)])
    assert key in given.history and "rankme/val" in given.history
