"""A callback pickles as its public name and arguments, and those of each release still load."""

import dataclasses
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from kit import fit
from releases.programs import count_batches, is_right
from releases.settings import callbacks

import geomcallbacks as g


def recorded(these):
    fit(these, max_steps=4)
    history = these[0].history
    return {key: history.series(key) for key in history.keys() if "_layers" not in key}  # noqa: SIM118


@pytest.mark.slow
def test_a_pickle_names_nothing_but_public_classes():
    fit(used := callbacks(), max_steps=4)
    text = [x for op, x, _ in pickletools.genops(pickle.dumps(used, 2)) if op.name == "GLOBAL"]
    ours = {name for name in text if name.startswith("geomcallbacks")}
    assert {f"geomcallbacks {type(each).__name__}" for each in used} <= ours
    assert ours <= {f"geomcallbacks {name}" for name in g.__all__}


def test_a_measure_pickles_its_arguments_alone():
    fit([measure := g.RankMe(every=2)], max_steps=2)
    arguments = {each.name for each in dataclasses.fields(measure)}
    assert set(measure.__getstate__()) == arguments | {"handover"}


@pytest.mark.slow
@pytest.mark.parametrize("state", ["fresh", "used"])
@pytest.mark.parametrize("release", ["12e6777", "1ca09e9"])
def test_the_callbacks_of_a_release_measure_as_new_ones_do(release, state):
    path = Path(__file__).parent / release / "callbacks.pt"
    loaded = torch.load(path, weights_only=False)[state]
    torch.save(loaded, "again.pt")
    with torch.serialization.safe_globals([is_right, count_batches]):
        again = torch.load("again.pt", weights_only=True)
    assert recorded(again) == recorded(callbacks())
    assert (again[-2].stop_on, again[-2].patience) in [("stalled", 2), (["stalled"], 2)]
