import pytest
from kit import last

from geomcallbacks import History
from geomcallbacks.cli import main

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stop_gradient", [True, False])
def test_simsiam_learns_with_a_stop_gradient_and_degenerates_without(stop_gradient, monkeypatch):
    monkeypatch.setattr("geomcallbacks.cli.train.write_report", lambda history, path: path)
    short = ["--trainer.max_steps=400", "--trainer.logger=false", "--model.held_out=512"]
    setting = f"--model.stop_gradient={stop_gradient}"
    assert main(["train", "self_supervised/quick", *short, setting]) == 0
    history = History.load("runs")
    gain = last(history, "probe_accuracy/val") - last(history, "probe_initial/val")
    assert (gain > 0.1) == stop_gradient
    assert ("degenerate" in [event.kind for event in history.events]) != stop_gradient
    assert bool(history.notes("lidar/val").get(400)) != stop_gradient
