import itertools
import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import blobs, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from reporting.made_up_runs import LEARNED, STEPS
from reporting.test_report import Page, report

from geomcallbacks import HeldOut, History, Measure, SetupError, TaskAccuracy, replay
from geomcallbacks.functional import Estimate, NoteKind, rankme
from geomcallbacks.history import Measurement

THIN = NoteKind("thin", "layer {layer} has {units} units, {share:.0%} of all", "Widen {it}.")
ODD = NoteKind("odd", "it is odd", "Look again.", inline=True)


def thin_measure(first=9):
    units = itertools.count(first)

    def function(module, batches):
        count = torch.tensor(next(units))
        return {"width": Estimate(1.0, THIN(layer="top", units=count, share=count / 100))}

    return Measure(function=function, metrics="width", every=2, dirpath="run")


def note_rows(page):
    return [row[:3] for row in page.rows if row[0] in ("in doubt", "missing")]


def recorded(*notes):
    """A history that has these notes in turn, after a round trip through its file."""
    steps, notes = list(range(len(notes))), iter(notes)

    def function(module, batches):
        if isinstance(note := next(notes), Exception):
            raise note
        return {"x": note if isinstance(note, float) else Estimate(1.0, note)}

    fit([Measure(function=function, metrics="x", every=steps, dirpath="run")], max_steps=steps[-1])
    return History.load("run")


@pytest.mark.slow
def test_a_users_kind_reaches_a_report_in_a_process_without_torch_or_their_code():
    fit([thin_measure()], max_steps=4)
    code = "import sys; sys.modules['torch'] = None; from geomcallbacks import History, reporting; "
    code += "reporting.write_report(History.load('run'), 'report.html')"
    subprocess.run([sys.executable, "-c", code], check=True)
    why = "layer top has 9…11 units, 9%…11% of all"
    assert note_rows(Page(Path("report.html"))) == [["in doubt", why, "Widen {it}."]]
    notes = History.load("run").notes("width/val")
    assert notes[2] == "layer top has 10 units, 10% of all" and type(notes[2]) is str


def test_a_resume_keeps_the_kinds_and_stores_each_once():
    saver = ModelCheckpoint("saved", "last", every_n_train_steps=4)
    fit([thin_measure(), saver], max_steps=4, enable_checkpointing=True)
    fit([thin_measure(first=50)], max_steps=8, ckpt_path="saved/last.ckpt")
    [(_, why, remedy)] = note_rows(report(History.load("run")))
    assert "9…51 units" in why and remedy == "Widen {it}."
    assert Path("run/geometry.jsonl").read_text().count("Widen") == 1


def test_a_measurements_line_has_only_what_version_1_readers_know():
    recorded(ODD(), ODD())
    lines = map(json.loads, Path("run/geometry.jsonl").read_text().splitlines()[1:])
    last = [line for line in lines if line["type"] == "measurement"][-1]
    notes = {"x/val": "it is odd; look again"}
    assert last == {"type": "measurement", "step": 1, "values": {"x/val": 1.0}, "notes": notes}


def test_joined_notes_keep_each_remedy_and_a_users_braces():
    capped = rankme(torch.eye(4, 9))
    value = pickle.loads(pickle.dumps(Estimate(1.0, capped.note, "mind {this} {0}", ODD())))
    [(_, why, remedy)] = note_rows(report(recorded(value, value)))
    assert why == f"{capped.note}; mind {{this}} {{0}}; it is odd"
    assert remedy.startswith("The group has no more") and remedy.endswith(" Look again.")


def test_kinds_with_one_code_and_figures_that_are_not_finite_are_stored():
    other = NoteKind("odd", "off by {size:.2f}", "Shift it.")
    history = recorded(ODD(), other(size=math.inf), other(size=0.5), ODD())
    assert note_rows(report(history)) == [
        ["in doubt", "it is odd", "Look again."],
        ["in doubt", "off by inf", "Shift it."],
        ["in doubt", "off by 0.50", "Shift it."],
    ]


@pytest.mark.filterwarnings("ignore::geomcallbacks.MeasurementWarning")
def test_an_error_has_the_remedy_of_the_note_that_it_was_raised_with():
    ours, foreign = note_rows(report(recorded(None, ValueError(ODD()), KeyError("{k}"))))
    assert ours == ["missing", "ValueError: it is odd; look again", "Look again."]
    assert foreign[1] == "KeyError: '{k}'" and "strict=True" in foreign[2]


def test_plain_notes_that_differ_in_numbers_take_one_row():
    notes = {step: f"lost {step:,} of {step / 8} rows" for step in range(800, 1200)}
    history = History(Measurement(s, {"x/val": 1.0}, {"x/val": n}) for s, n in notes.items())
    assert [row[1] for row in note_rows(report(history))] == [
        "lost 800…1,199 of 100.0…149.875 rows"
    ]


def test_notes_stay_as_text_if_the_line_with_their_kind_is_deleted():
    fit([thin_measure()], max_steps=4)
    file = Path("run/geometry.jsonl")
    file.write_text("".join(x for x in file.read_text().splitlines(True) if "Widen" not in x))
    [(_, why, remedy)] = note_rows(report(History.load("run")))
    assert "9…11 units" in why and "Widen" not in remedy


@pytest.mark.parametrize(("code", "kinds"), [("unconfirmed", []), ("other", ["acquired"])])
def test_the_detector_skips_a_value_by_its_notes_code_wherever_that_stands(code, kinds):
    key, note = "heldout_accuracy/a", Estimate(0, "first", NoteKind(code, "unconfirmed: no")()).note
    rows = zip(STEPS, LEARNED, strict=True)
    history = History(Measurement(step, {key: x}, {key: note}) for step, x in rows)
    assert [event.kind for event in replay(history).events] == kinds


@pytest.mark.slow
def test_a_releases_notes_show_as_plain_text():
    history = History.load(Path(__file__).parents[1] / "releases/12e6777/fit")
    rows = note_rows(report(history))
    assert ["in doubt", "scored on only 8 rows", "Don't rest a conclusion on it alone."] in rows
    assert any("the chains have not mixed (R-hat" in why and "…" in why for _, why, _ in rows)


def test_a_group_that_is_trained_on_or_has_no_more_examples_says_so():
    groups = {"large": blobs(64), "small": blobs(8)}
    measure = TaskAccuracy(HeldOut(groups=groups, trained_on=["small"], size=16))
    fit([measure], max_steps=1)
    stored = History.load(".").measurements("heldout_accuracy/large")[0].notes
    [few] = stored["heldout_accuracy/large"].reasons
    assert few.kind.remedy.startswith("Raise HeldOut(size=...)")
    seen, few = stored["heldout_accuracy/small"].reasons
    assert str(seen).startswith("not held out")
    assert few.kind.remedy.startswith("The group has no more examples")
    with pytest.raises(SetupError, match="trained_on"):
        HeldOut(groups=groups, trained_on=["smal"])
