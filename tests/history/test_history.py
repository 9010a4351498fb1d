"""geometry.jsonl, and how it goes through kills and resumes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, blobs, fit, loaders
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from geomcallbacks import History, MeasurementWarning, PhaseDetector, RankMe, geometry_suite
from geomcallbacks.history import HistoryError
from geomcallbacks.history.journal import Journal

pytestmark = pytest.mark.slow

VERSION_1 = """\
{"format":"geomcallbacks-history","version":1,"run":"abc","created":1.0}
{"type":"info","step":0,"topic":"inferred","data":{"held_out":[]}}
{"type":"curve","step":0,"key":"eigenspectrum/val","columns":{"rank":[1,2],"eigenvalue":[2,null]}}
{"type":"measurement","step":0,"values":{"rankme/加法":9.5},"notes":{}}
{"type":"measurement","step":5,"values":{"rankme/加法":null},"notes":{"rankme/加法":"no memory"}}
{"type":"event","kind":"collapse","group":"加法","step":3,"detected_at":5,"message":"fell"}
"""


class Crash(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise InterruptedError


def run(ckpt_path=None, crash_at=None, **options):
    """Every batch is the whole set, so a mid-epoch resume sees the same data."""
    suite = geometry_suite(every=2)
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    data = DataLoader([blobs().tensors] * 10, None), loaders()[1]
    options = {"logger": True, "enable_checkpointing": True, "max_steps": 16} | options
    try:
        fit([*suite, saver, Crash(crash_at)], data=data, ckpt_path=ckpt_path, **options)
    except InterruptedError:
        assert crash_at is not None
    return suite[0].history


def assert_same(history, expected):
    assert history.to_frame().equals(expected.to_frame())
    assert history.events == expected.events


@pytest.mark.parametrize("options", [{}, {"logger": False}])
@pytest.mark.parametrize(("crash_at", "resume_at"), [(14, 12), (8, 6), (14, 3)])
def test_a_resume_loses_and_doubles_nothing(crash_at, resume_at, options):
    whole = run(default_root_dir="whole", **options)
    assert [event.kind for event in whole.events].count("acquired") == 1
    shutil.rmtree("saved")
    run(crash_at=crash_at, default_root_dir="broken", **options)
    resumed = run(f"saved/step={resume_at}.ckpt", default_root_dir="broken", **options)
    assert_same(resumed, whole)
    assert_same(History.load("broken"), whole)


def test_an_older_checkpoint_sets_the_later_records_aside():
    first = run(logger=False)
    run("saved/step=3.ckpt", logger=False, max_steps=5)
    assert History.load(".").series("rankme/val")[0] == [0, 2, 4, 5]
    assert_same(History.load("geometry.superseded-1.jsonl"), first)
    assert run("saved/step=15.ckpt", logger=False).series("rankme/val") == first.series(
        "rankme/val"
    )


def test_a_torn_last_line_is_survived():
    history = run(crash_at=8, logger=False)
    with Path(history.path).open("a") as file:
        file.write('{"type":"measurement","st')
    with pytest.warns(UserWarning, match="cut short"):
        assert_same(History.load("."), history)
    run("saved/step=6.ckpt", logger=False)
    assert History.load(".").series("rankme/val")[0] == list(range(0, 17, 2))


def test_records_that_are_gone_give_a_warning():
    Path(run(crash_at=8).path).unlink()
    with pytest.warns(MeasurementWarning, match="are gone"):
        assert run("saved/step=6.ckpt").series("rankme/val")[0] == list(range(6, 17, 2))


def test_a_run_can_be_moved_with_its_checkpoints():
    Path(run(crash_at=8).path).rename("saved/geometry.jsonl")
    assert run("saved/step=6.ckpt").series("rankme/val")[0] == list(range(0, 17, 2))


def test_a_full_disk_loses_nothing(monkeypatch):
    write = Journal.write

    def write_until_full(journal, final=False):
        if (journal._history.last_step("rankme/val") or 0) < 4:
            return write(journal, final)
        with Path(journal._path).open("a") as file:
            file.write('{"ty')
        return Path("/dev/full").write_text("no room")

    with monkeypatch.context() as patch, pytest.warns(MeasurementWarning, match="No space left"):
        patch.setattr(Journal, "write", write_until_full)
        run(crash_at=11)
    run("saved/step=9.ckpt")
    assert History.load("lightning_logs").series("rankme/val")[0] == list(range(0, 17, 2))


def test_writing_catches_up_once_there_is_room(monkeypatch):
    write = Journal.write

    def write_unless_full(journal, final=False):
        if journal._history.last_step("rankme/val") in (4, 6):
            with Path(journal._path).open("a") as file:
                file.write('{"ty')
            raise OSError("full")
        write(journal, final)

    monkeypatch.setattr(Journal, "write", write_unless_full)
    with pytest.warns(MeasurementWarning):
        history = run()
    assert_same(History.load(history.path), history)


@pytest.mark.parametrize("logger", [False, True, "fixed"])
def test_runs_that_share_a_folder_keep_their_own_history(logger):
    ranks = [RankMe(every=2), RankMe(every=3)]
    for rank in ranks:
        fit([rank], logger=CSVLogger("logs", version=0) if logger == "fixed" else logger)
    for rank in ranks:
        assert_same(History.load(rank.history.path), rank.history)
    assert ranks[0].history.path != ranks[1].history.path


def test_a_folder_of_several_runs_lists_them():
    for _ in range(2):
        fit([RankMe()], logger=True, max_steps=1)
    with pytest.raises(HistoryError, match=r"(?s)2 runs.*version_0.*version_1"):
        History.load(".")


def test_a_remote_folder():
    rank = RankMe(every=2)
    options = {"default_root_dir": "memory://bucket/run", "enable_checkpointing": True}
    saved = fit([rank], max_epochs=1, **options).checkpoint_callback.best_model_path
    assert rank.history.path.startswith("memory://")
    fit([RankMe(every=2)], max_epochs=2, ckpt_path=saved, **options)
    assert History.load("memory://bucket/run").series("rankme/val")[0] == list(range(0, 13, 2))


def test_a_checkpoint_is_small_and_needs_nothing_of_this_package():
    detector = PhaseDetector(webhook="http://127.0.0.1:9/secret", alert_on=None)
    trainer = fit([*geometry_suite(every=1), detector])
    trainer.save_checkpoint("a.ckpt")
    assert len(json.dumps(torch.load("a.ckpt", weights_only=True)["geomcallbacks"])) < 400
    assert b"secret" not in Path("a.ckpt").read_bytes() + Path(detector.history.path).read_bytes()
    Classifier.load_from_checkpoint("a.ckpt")
    code = "import sys; sys.modules['geomcallbacks'] = None; import torch; "
    code += "torch.load('a.ckpt', weights_only=True)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "save",
    [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n"],
)
def test_format_version_1_opens_whole(save):
    Path("geometry.jsonl").write_bytes(save(VERSION_1))
    history = History.load(".")
    assert history.series("rankme/加法") == ([0], [9.5])
    assert history.notes("rankme/加法") == {5: "no memory"}
    assert history.curves("eigenspectrum/val")[0].columns["eigenvalue"] == [2, None]
    assert [(event.kind, event.detected_at) for event in history.events] == [("collapse", 5)]
    assert history.info("inferred")[0].data == {"held_out": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1.replace('"version":1', '"version":2'), "Upgrade geomcallbacks"),
        (VERSION_1.replace("9.5", "9,5"), "Line 4"),
        ('{"step": 1}\n', "doesn't begin with the header"),
        ("", "doesn't begin with the header"),
    ],
)
def test_other_files_are_refused_with_the_cause(text, message):
    Path("geometry.jsonl").write_text(text, encoding="utf-8")
    with pytest.raises(HistoryError, match=message):
        History.load("geometry.jsonl")
