"""A logged behaviour that passes 1."""

import math
from pathlib import Path

import pytest
from kit import blobs, small_mlp

import geomcallbacks as g
from geomcallbacks.reporting import write_report

STEPS = range(1, 41)
RISING = [0.004 + 0.88 * (1 - math.exp(-(((step - 1) / 12) ** 2))) for step in STEPS]


def live(values, name="val_acc", **settings):
    detector = g.PhaseDetector(signal=None, behavior=name, **settings)
    with g.Monitor(
        small_mlp(), [g.RankMe(g.HeldOut(blobs()), every=99), detector], total_steps=40
    ) as m:
        for value in values:
            m.step({name: value})
    return detector, m


@pytest.mark.slow
@pytest.mark.parametrize(("target", "share"), [(None, None), (80, 0.8), (0.8, 0.8), (95, 0.95)])
def test_an_accuracy_in_percent_is_judged_as_its_share(target, share):
    detector, _ = live([100 * value for value in RISING], target=target)
    expected = g.replay(STEPS, None, RISING, target=share, horizon=40)
    assert detector.events == expected.events == g.replay(detector.history).events != []
    found, wanted = (
        [f.final_median for f in x.forecasts if f.step > 3] for x in (detector, expected)
    )
    assert found == pytest.approx(wanted)
    assert detector.history.last("val_acc")[1] == 100 * RISING[-1]


def test_ten_percent_stops_no_run_and_the_report_agrees():
    detector, monitor = live([10.0] * 39, stop_on="acquired")
    assert not monitor.should_stop and "acquired" not in [e.kind for e in detector.events]
    assert "has been at" not in (page := Path(write_report(detector.history, ".")).read_text())
    assert "0.1" in page


def test_another_metric_above_1_needs_a_target():
    with pytest.warns(g.MeasurementWarning, match="'bleu' has passed 1.*target="):
        assert not live([12.0] * 9, "bleu", stop_on="acquired")[1].should_stop
    assert live([12.0] * 9, "bleu", stop_on="acquired", target=11)[1].should_stop


def test_an_error_rate_keeps_its_unit():
    settings = {"mode": "min", "target": 1, "stop_on": "acquired"}
    assert not live([40.0] * 9, "val_top1_error", **settings)[1].should_stop
