"""Two writers, an empty file, and a full disk."""

import errno
from pathlib import Path

import pytest
from kit import Classifier, blobs, fit, loaders, small_mlp

import geomcallbacks as g
from geomcallbacks.engine.handover import Handover
from geomcallbacks.history.files import find_runs


def monitor(folder, state=None, every=2):
    made = g.Monitor(small_mlp(), g.RankMe(g.HeldOut(blobs()), every=every), dirpath=folder)
    if state:
        made.load_state_dict(state)
    return made


def run(made, steps):
    for _ in range(steps):
        made.step({"loss": 1.0})
    return made.state_dict()


def assert_stored(made):
    made.close()
    assert g.History.load(made.history.path).entries == made.history.entries


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["run", "memory://branches"])
def test_resumes_from_one_checkpoint_get_a_file_each_and_can_be_resumed(folder):
    state = run(original := monitor(folder), 4)
    branches = [original, monitor(folder, state, 3), monitor(folder, state, 5)]
    for _ in range(3):
        states = [run(each, 2) for each in branches]
    for each in branches:
        assert_stored(each)
    assert find_runs(folder) == sorted({each.history.path for each in branches})
    for each, state in zip(branches, states, strict=True):
        again = monitor(folder, state).history
        assert again.series("rankme/val")[0][:3] == each.history.series("rankme/val")[0][:3]


def test_an_empty_file_holds_no_place():
    Path("geometry.jsonl").touch()
    assert_stored(made := monitor("."))
    assert Path(made.history.path) == Path("geometry.jsonl").resolve()


def test_an_empty_file_hides_no_run_below_it():
    assert_stored(made := monitor("geometry-12345678"))
    Path("geometry.jsonl").touch()
    assert g.History.load(".").run == made.history.run


@pytest.mark.parametrize("refused", ["geometry.", "geometry.jsonl"])
def test_a_resume_on_a_full_disk_leaves_no_litter_and_loses_nothing(refused, monkeypatch):
    def write_bytes(path, content, real=Path.write_bytes):
        real(path, content[:50] if path.name.startswith(refused) else content)
        if path.name.startswith(refused):
            raise OSError(errno.ENOSPC, "No space left on device")

    state = run(first := monitor("."), 2)
    run(first, 2)
    whole = Path("geometry.jsonl").read_bytes()
    with monkeypatch.context() as patch, pytest.warns(g.MeasurementWarning, match="No space"):
        patch.setattr(Path, "write_bytes", write_bytes)
        run(resumed := monitor(".", state), 5)
    assert {path.read_bytes() for path in Path().iterdir()} == {whole}
    assert_stored(resumed)
    assert sorted(map(str, Path().iterdir())) == ["geometry.jsonl", "geometry.superseded-1.jsonl"]
    assert Path("geometry.superseded-1.jsonl").read_bytes() == whole


def test_validate_keeps_the_history_of_a_fit_that_wrote_no_file():
    trainer = fit([rank := g.RankMe(every=1)], model := Classifier(), fast_dev_run=3)
    trainer.validate(model, loaders()[1], verbose=False)
    assert rank.history.path is None and rank.history.series("rankme/val")[0] == [0, 1, 2, 3]


@pytest.mark.parametrize("folder", [None, "run"])
def test_a_spawned_workers_history_comes_back_with_or_without_a_file(folder):
    run(made := monitor(folder), 3)
    made.close()
    (handover := Handover()).leave(made.history)
    back = handover.collect("")
    assert (back.entries, back.path) == (made.history.entries, made.history.path)
