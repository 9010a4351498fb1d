from pathlib import Path

import pytest

from geomcallbacks import Event, History
from geomcallbacks.cli import main
from geomcallbacks.history import Measurement
from geomrecipes.algorithmic.landscape import MEASURES, table_of_turns

pytestmark = pytest.mark.slow


def test_the_table_marks_only_clear_turns_before_acquisition():
    series = {"rankme/A": [9, 2, 5, 6], "hessian_top/A": [1, 2, 9, 4], "llc/A": [0, 5, 10, 9]}
    entries = [Measurement(10 * i, {key: row[i] for key, row in series.items()}) for i in range(4)]
    table = table_of_turns(History([*entries, Event("acquired", "A", 20, 30, "")]), ["A", "B"])
    assert table.splitlines()[2:4] == [
        "| A | 20 | dip 10 * | none | none | peak 20 | none |",
        "| B | never | none | none | none | none | none |",
    ]


def test_the_config_records_all_five_measures():
    small = ["--model.size.width=8", "--model.size.layers=1", "--model.landscape_examples=8"]
    short = ["--model.tasks=[MUL2]", "--trainer.max_steps=1"]
    short += ["--trainer.callbacks+=geomcallbacks.PhaseDetector"]  # in place of the recipe's
    main(["train", "algorithmic/landscape", "--out", "run", *small, *short])
    history = History.load("run")
    assert all(history.series(f"{metric}/MUL2")[0] == [0, 1] for metric in MEASURES.values())
    assert "| MUL2 | never |" in Path("run/turns.md").read_text(encoding="utf-8")
