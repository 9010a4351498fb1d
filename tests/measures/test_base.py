"""A measure of one's own, in one class."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from kit import Classifier, blobs, fit
from lightning.pytorch.loggers import TensorBoardLogger
from reporting.logger_files import last_layout, tensorboard_events

from geomcallbacks import BaseMeasure, HeldOut, Monitor, PhaseDetector, SetupError, analyze
from geomcallbacks.measures import RowSample
from geomcallbacks.reporting import figures, write_report


@dataclass(eq=False, kw_only=True)
class DeadUnits(BaseMeasure):
    below: float = 0.0
    titles = {"dead_units": "share of dead units"}  # noqa: RUF012

    def prepare(self):
        self.site = self.model.layers.headline()

    def collect(self, shared):
        shared.request(RowSample, self.site)

    def compute(self, shared):
        rows = shared.result(RowSample, self.site).rows()
        yield "dead_units", (rows <= self.below).float().mean()


def dead_share(model, below=0.0):
    return float((model.net[:-1](blobs(70, 1).tensors[0]) <= below).float().mean())


@pytest.mark.slow
def test_it_shows_in_the_dashboard_and_the_report():
    model, logger = Classifier(), TensorBoardLogger("tb")
    measure = DeadUnits(HeldOut(groups={"en/fr": blobs(70, 1)}), every=2, strict=True)
    fit([measure, PhaseDetector(signal="dead_units")], model, logger=logger)
    assert measure.history.last("dead_units/en/fr") == (8, pytest.approx(dead_share(model)))
    assert not hasattr(measure, "site")
    events = tensorboard_events(logger)
    assert len(events.Scalars("dead_units/en/fr")) == 5
    assert "share of dead units" in last_layout(events)["All groups"]
    assert "share of dead units" in figures(logger.log_dir)["metrics/dead_units"].svg()
    assert "share of dead units" in Path(write_report(logger.log_dir, "r.html")).read_text("utf-8")


def test_it_runs_in_a_plain_loop_and_on_finished_models():
    model, measure = Classifier(), DeadUnits(HeldOut(blobs(70, 1)), below=0.1, name="own")
    expected = ([0], [pytest.approx(dead_share(model, 0.1))])
    assert Monitor(model, measure).history.series("own/dead_units/val") == expected
    assert analyze(model, measure).series("own/dead_units/val") == expected


@pytest.mark.parametrize(
    ("members", "message"), [({}, "titles"), ({"titles": {"x": "x"}}, r"compute\(shared\)")]
)
def test_what_it_lacks_is_named_before_training(members, message):
    with pytest.raises(SetupError, match=message):
        fit([type("Unfinished", (BaseMeasure,), members)()])
