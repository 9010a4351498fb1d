"""What docs/architecture.md says it takes to add a metric, a note, an event and a training loop."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import blobs, fit, small_mlp
from torch.nn.functional import cross_entropy

import geomcallbacks as g
from geomcallbacks.engine.adapter import Loop, StepInfo
from geomcallbacks.engine.engine import Engine
from geomcallbacks.functional import Estimate, NoteKind
from geomcallbacks.measures import Metric
from geomcallbacks.model import Host
from geomcallbacks.reporting import figures, write_report


class Errors(g.BaseMeasure):
    titles = {  # noqa: RUF012
        "errors": Metric("share of errors", higher_is_better=False, lowest=0, highest=1),
        "errors_seen": Metric("examples seen", role="supporting"),
    }

    def compute(self, shared):
        yield from (("errors", 0.25), ("errors_seen", 70))


def test_a_declared_direction_is_held_against_the_target():
    with pytest.warns(g.MeasurementWarning, match="errors has to rise .* add mode='min'"):
        fit([Errors(every=2), g.PhaseDetector(signal=None, behavior="errors", target=0.1)])


def test_declarations_reach_the_figures_through_the_file():
    fit([Errors(every=2, dirpath="run")], max_steps=4)
    assert list(figures("run")) == ["metrics/errors"]


class Doubtful(g.BaseMeasure):
    titles = {"guess": "a guess"}  # noqa: RUF012
    FEW = NoteKind("few_guesses", "only {count} guesses", "Guess more often.")

    def compute(self, shared):
        yield "guess", Estimate(0.5, self.FEW(count=3 + shared.step))


def test_a_declared_note_reaches_the_report_with_its_figures_and_remedy():
    fit([Doubtful(every=2, dirpath="run")], max_steps=4)
    page = Path(write_report("run", "report.html")).read_text("utf-8")
    assert "<td>only 3…7 guesses</td><td>Guess more often.</td>" in page


def train(model, after_step):
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 0.5), blobs()[:]
    for step in range(1, 41):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        if after_step(step):
            break


def test_a_few_lines_adapt_a_new_loop():
    def setting():
        torch.manual_seed(0)
        held_out = g.HeldOut(blobs(70, 1))
        return small_mlp(), [
            *g.geometry_suite(held_out, every=2),
            g.PhaseDetector(stop_on="acquired"),
        ]

    model, measures = setting()
    engine = Engine(Host(model), measures, Loop())
    engine.start(StepInfo(0, horizon=40))
    train(model, lambda step: engine.on_step(StepInfo(step, horizon=40)).stop)
    engine.finish(engine.run.now)

    model, measures = setting()
    with g.Monitor(model, measures, total_steps=40) as monitor:
        train(model, lambda step: monitor.step() or monitor.should_stop)
    assert engine.history.series("rankme/val") == monitor.history.series("rankme/val")
    assert engine.history.events == monitor.history.events
    assert engine.history.last_step("rankme/val") < 40


RULE = """
from geomcallbacks.history import Event

from ..kinds import EventKind, Rule
from ..settings import BEHAVIOR


class Perfect(Rule):
    kinds = (EventKind("perfect", BEHAVIOR, "Every answer was right.", ("h", "white"), "⬢"),)

    def add(self, now):
        scores = ((group, known.get(BEHAVIOR)) for group, known in now.by_group.items())
        return [Event("perfect", g, now.step, now.step, "no errors") for g, x in scores if x == 1]
"""
PROGRAM = """
import torch
import geomcallbacks as g
from geomcallbacks.reporting import write_report

detector = g.PhaseDetector(signal=None, behavior="score", stop_on="perfect")
with g.Monitor(torch.nn.Linear(1, 1), [detector], total_steps=9, dirpath="run") as monitor:
    for score in (0.1, 0.2, 1):
        assert not monitor.should_stop
        monitor.step({"score": score})
    assert monitor.should_stop
write_report("run", "report.html")
"""


@pytest.mark.slow
def test_a_file_and_a_line_add_a_kind_of_event():
    copy = Path(shutil.copytree(Path(g.__file__).parent, "geomcallbacks"))
    (copy / "detection/rules/perfect.py").write_text(RULE, "utf-8")
    exports = copy / "detection/rules/__init__.py"
    exports.write_text("from .perfect import Perfect as Perfect\n" + exports.read_text())
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    page = Path("report.html").read_text("utf-8")
    assert "⬢ perfect</dt><dd>Every answer was right." in page
    assert "It was stopped at step 3, on perfect." in page
