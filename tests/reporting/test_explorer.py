"""What the explorer is given, and what the report says beside it."""

import base64
import gzip
import json

import pytest
from reporting.made_up_runs import STEPS, made_up_run

from geomcallbacks.history import Event, History, Measurement
from geomcallbacks.reporting import plot_comparison, tables
from geomcallbacks.reporting.alarms import alarms
from geomcallbacks.reporting.contents import explorer
from geomcallbacks.reporting.plots.tiles import plot_tiles
from geomcallbacks.reporting.view import RunView


def unpacked(history):
    found = explorer.explorer_of({"run": RunView(history)})
    return found, json.loads(gzip.decompress(base64.b64decode(found.data)))


def test_only_the_longest_lines_are_cut_down_and_they_keep_their_ends(monkeypatch):
    monkeypatch.setattr(explorer, "MOST_VALUES", 100)
    rows = [
        Measurement(n, {"long/val": n / 7} | {"short/val": 1.0} if n < 30 else {"long/val": n / 7})
        for n in range(500)
    ]
    found, data = unpacked(History(rows))
    long, short = data["runs"][0]["lines"]
    assert (found.most_points, len(long["steps"]), short["steps"]) == (70, 70, list(range(30)))
    assert (long["steps"][0], long["steps"][-1]) == (0, 499)
    assert long["values"] == [step / 7 for step in long["steps"]]


def test_no_bundled_metric_goes_by_its_key():
    titles = dict(unpacked(made_up_run(rich=True))[1]["titles"])
    assert titles["hessian_top_2"] == "Hessian eigenvalue 2"
    assert not [title for title in titles.values() if "_" in title]


@pytest.mark.parametrize(
    ("high", "timing"), [(1600, "yes, within 800 to 1,600"), (900, "no, after 800 to 900")]
)
def test_the_tables_give_the_target_and_whether_an_alarm_was_on_time(high, timing):
    history = made_up_run(["add"], ())
    history.measurements("forecast_high/add")[-1].values["forecast_high/add"] = high
    view = RunView(history)
    assert tables.alarms_table(alarms(view)).rows[0][-1] == timing
    overview = tables.overview_table(view, ["add"])
    assert overview.rows[0][overview.header.index("target")] == 0.5


def test_a_finished_run_keeps_its_last_probabilities():
    sheet = plot_tiles(RunView(made_up_run(horizon=2000)), ["add", "mul"])
    assert {"acquired 90%", "recovering 72%"} <= {text.get_text() for text in sheet.texts}


def test_a_comparison_marks_only_steps_that_were_measured():
    figure = plot_comparison({"a": made_up_run(), "b": made_up_run()}, "rankme", "add")
    marked = [line for axes in figure.axes for line in axes.lines if line.get_marker()]
    assert marked and {x for line in marked for x in line.get_xdata()} <= set(STEPS)


@pytest.mark.parametrize(
    ("end", "phases"),
    [([8.6, 9, 9.2], [(0, "initial"), (20, "compressing")]), ([8.6, 12, 14.6], None)],
)
def test_a_compression_ends_where_the_rank_turns_up(end, phases):
    made_up = made_up_run(["add"], ())
    ranks = zip(STEPS, [20, 20, 14, 10, *end], strict=False)
    rows = [Measurement(step, {"rankme/add": rank}) for step, rank in ranks]
    history = History([made_up.entries[0], *rows, Event("compression", "add", 20, 50, "")])
    ended = [(0, "initial"), (20, "compressing"), (100, "initial")]
    assert RunView(history).summaries["add"].phases == (phases or ended)
