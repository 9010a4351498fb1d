import json
from pathlib import Path

import pytest
from detection.curves import hard_task
from kit import Classifier, fit
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from geomcallbacks import History, geometry_suite, replay
from geomcallbacks.cli import main
from geomcallbacks.history import Measurement

TASK = hard_task()


def table(header, row):
    return "\n".join(
        [header, *(row.format(*values) for values in zip(*TASK.values(), strict=True))]
    )


def events(capsys, *arguments):
    assert main(["replay", *arguments, "--json"]) == 0
    return [(e["kind"], e["step"]) for e in json.loads(capsys.readouterr().out)["events"]]


@pytest.mark.slow
def test_every_record_of_one_run_tells_the_same_story(capsys):
    suite, loggers = (
        geometry_suite(every=2, dirpath="own"),
        [CSVLogger("csv"), TensorBoardLogger("board")],
    )
    fit(suite, Classifier(lr=0.002), logger=loggers, max_steps=50)
    capsys.readouterr()
    live = [(event.kind, event.step) for event in suite[-1].events]
    assert events(capsys, "own") == events(capsys, "own/geometry.jsonl") == live
    acquired = dict(live)["acquired"] - 1  # loggers count from 0
    for path in ("csv", f"{loggers[0].log_dir}/metrics.csv", "board"):
        assert ("acquired", acquired) in events(capsys, path)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (table("step,rankme,val_acc,note", "{},{},{},fine"), []),
        ("\ufeff" + table("Step, rankme ,val_acc\r", "{}.0,{},{}\r") + "\n\r\n", []),
        (table("t,a,b", "{},{},{}"), ["--step", "t", "--signal", "a", "--behavior", "b"]),
        (table("epoch,step,rankme,val_acc", "0,{0},{1},\n0,{0},,{2}"), []),
        (
            table(
                '"Step","r 1 - rankme/x","r 1 - rankme/x__MIN","r 1 - acc","r2 - acc"',
                '"{}","{}","0","{}","0"',
            ),
            ["--run", "r 1"],
        ),
    ],
)
def test_csv_files_as_they_come(text, arguments, capsys):
    Path("a.csv").write_text(text, encoding="utf-8")
    expected = replay(TASK["steps"], TASK["signal"], TASK["behavior"], horizon=4000).events
    found = events(capsys, "a.csv", "--horizon", "4000", *arguments)
    assert found == [(event.kind, event.step) for event in expected]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("step,a,b\n0,1,2", [], "The columns: a, b"),
        ("step,a,b\n0,1,2", ["--signal", "c"], "There are: a, b"),
        ("t,rankme\n0,1", [], "--step row. The columns: t, rankme"),
        ("Step,a - acc,b - acc\n0,1,1", [], "--run: 'a', 'b'"),
        ("step,rankme\n0,1\n1,high", [], "Line 3"),
        ("", [], "no rows"),
    ],
)
def test_mistakes_list_what_there_is(text, arguments, message, capsys):
    Path("a.csv").write_text(text, encoding="utf-8")
    assert main(["replay", "a.csv", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_an_unfinished_run_gets_its_forecast_in_words(capsys):
    Path("a.csv").write_text("\n".join(table("step,rankme,acc", "{},{},{}").split("\n")[:26]))
    assert main(["replay", "a.csv", "--horizon", "4000"]) == 0
    assert "val: at step 1200, " in capsys.readouterr().out


def test_a_message_quotes_only_what_was_recorded():
    collapse, *_ = replay(range(0, 800, 100), [20, 24, 21, 5, 3, 3, 3, 3], [0] * 8).events
    assert "from 21 at step 200 to 5 at step 300." in collapse.message
    collapse, *_ = replay(range(0, 800, 100), [20, 24, 12, 5, 3, 3, 3, 3], [0] * 8).events
    assert "from 20 at step 0 to 12 at step 200." in collapse.message
    rank = [20, 20, 20, 5, 4, 2, 4, 4, 15, 16, 17, 18]
    events = replay(range(0, 1200, 100), rank, [0] * 12).events
    assert [e.message for e in events if e.kind == "recovery"] == [
        "signal rose from 2 at step 500 to 15 at step 800"
    ]


def test_a_regression_that_had_no_detector_is_judged_by_its_r2(capsys):
    history = History(Measurement(step, {"heldout_r2/val": step / 10}) for step in range(10))
    assert [(event.kind, event.step) for event in replay(history).events] == [("acquired", 5)]
    Path("log.csv").write_text("step,heldout_r2/val\n" + "".join(f"{n},0.{n}\n" for n in range(10)))
    assert events(capsys, "log.csv") == [("acquired", 5)]


def test_a_rankme_of_one_is_degenerate_whatever_the_columns_split(capsys):
    ranks = enumerate([20, 20, 20, 1, 1, 1, 1, 1])
    Path("log.csv").write_text("step,val_rankme\n" + "".join(f"{n},{r}\n" for n, r in ranks))
    assert ("degenerate", 3) in events(capsys, "log.csv")
