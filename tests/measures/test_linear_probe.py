"""Probes against scikit-learn, and as a callback."""

import math

import pytest
import torch
from kit import Classifier, blobs, fit, last
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from geomcallbacks import HeldOut, LinearProbe, PhaseDetector, geometry_suite
from geomcallbacks.functional import probe_accuracy, probe_r2
from geomcallbacks.functional.probes.linear import Probe, probe_scores
from geomcallbacks.functional.probes.ridge import ridge_readout
from geomcallbacks.measures.probes.rows import choose_rows


def split(load, rows):
    x, y = map(torch.from_numpy, load(return_X_y=True))
    return x[:rows], y[:rows], x[rows:], y[rows:]


@pytest.mark.parametrize("rows", [50, 1200])
def test_accuracy_is_within_a_point_of_scikit_learn(rows):
    x, y, test_x, test_y = data = split(load_digits, rows)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000, tol=1e-8))
    assert probe_accuracy(*data) == pytest.approx(peer.fit(x, y).score(test_x, test_y), abs=0.003)


@pytest.mark.slow
def test_a_layer_with_three_live_units_is_probed_as_those_three():
    for seed in range(100):
        torch.manual_seed(seed)
        live, x = torch.randn(500, 3).relu(), torch.zeros(500, 64)
        x[:, torch.randperm(64)[:3]], y = live, live.argmax(1)
        whole, part = (probe_accuracy(z[:350], y[:350], z[350:], y[350:]) for z in (x, live))
        assert whole == pytest.approx(part, abs=0.015)


def test_r2_is_that_of_scikit_learns_ridge():
    x, y, test_x, test_y = data = split(load_diabetes, 300)
    peer = make_pipeline(StandardScaler(), Ridge()).fit(x, y)
    assert probe_r2(*data) == pytest.approx(peer.score(test_x, test_y), rel=1e-6)


@pytest.mark.slow
def test_probes_fitted_together_score_as_scikit_learn_does_on_each():
    x, y, test_x, test_y = split(load_digits, 600)
    columns = [slice(0, 32), slice(0, 64), slice(32, 64), slice(16, 48)]
    probes = [Probe(x[:, each], test_x[:, each], y) for each in columns]
    broken = Probe(x[:, :32] / 0, test_x[:, :32], y)
    gap, *scores = probe_scores([broken, *probes], test_y)
    assert math.isnan(gap) and "NaN" in gap.note
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000, tol=1e-8))
    expected = [peer.fit(each.train, y).score(each.test, test_y) for each in probes]
    assert scores == pytest.approx(expected, abs=0.003)


@pytest.mark.slow
def test_by_default_the_layers_and_the_control_come_less_often():
    probe, *_ = suite = geometry_suite()
    fit(suite, max_steps=60)
    steps = {key: probe.history.series(key)[0] for key in probe.history.keys()}  # noqa: SIM118
    headline = steps["probe_accuracy/val"]
    details = [found for key, found in steps.items() if "probe_layers" in key or "control" in key]
    assert len(headline) > 14 and len(details) > 1
    assert all(found == [0, *headline[7:-1:7], 60] for found in details)


@pytest.mark.slow
def test_a_layer_that_the_detector_follows_is_probed_at_every_point():
    probe, key = LinearProbe(), "probe_layers/val/net.2.input"
    fit([probe, PhaseDetector(signal=key, behavior="probe_accuracy")], max_steps=20)
    assert probe.history.series(key)[0] == probe.history.series("probe_accuracy/val")[0]


@pytest.mark.slow
def test_an_explicit_schedule_holds_for_every_key():
    probe = LinearProbe(every=3)
    fit([probe])
    keys = probe.history.keys()
    assert {tuple(probe.history.series(key)[0]) for key in keys} == {(0, 3, 6, 8)}


def test_rows_are_split_by_example_and_cover_the_commonest_classes():
    targets = torch.tensor([[0, 0, 1, 2, -100]]).repeat(20, 1)
    choice = choose_rows(targets, HeldOut(), max_classes=2, max_rows=50)
    assert len(choice.labels) == 50 and set(choice.labels.tolist()) == {0, 1}
    assert choice.coverage == 0.75
    train, test = (set(choice.examples[m].tolist()) for m in (choice.is_train, ~choice.is_train))
    assert train and test and not train & test


def test_hidden_knowledge_shows_as_a_gap():
    probe = LinearProbe(HeldOut(blobs(600, 2), size=600), every=100)
    fit([probe], Classifier(lr=0.0), max_steps=1)
    score, own = (last(probe.history, f"probe_{n}accuracy/val") for n in ("", "model_"))
    assert score > 0.7 > 0.5 > own
    assert last(probe.history, "probe_gap/val") == pytest.approx(score - own)
    assert last(probe.history, "probe_initial/val") == score
    assert last(probe.history, "probe_control/val") == pytest.approx(1 / 3, abs=0.12)


@pytest.mark.parametrize("shape", [(60, 8), (30, 50)])
def test_the_ridge_readout_equals_refitting_without_each_row(shape):
    generator = torch.Generator().manual_seed(0)
    z = torch.randn(shape, generator=generator, dtype=torch.float64)
    labels = (z[:, :3] + torch.randn(len(z), 3, generator=generator)).argmax(1)
    x, y = (z - z.mean(0)) / z.std(0), torch.eye(3, dtype=torch.float64)[labels]
    left_out = torch.tensor(cross_val_predict(Ridge(0.1 * len(z)), x, y, cv=LeaveOneOut()))
    found = ridge_readout(z, labels)
    assert found.accuracy == pytest.approx((left_out.argmax(1) == labels).double().mean())
    assert found.r2 == pytest.approx(r2_score(y, left_out, multioutput="variance_weighted"))
    inputs, targets = x @ x.T, (y - y.mean(0)) @ (y - y.mean(0)).T
    assert found.alignment == pytest.approx(
        (inputs * targets).sum() / inputs.norm() / targets.norm()
    )


def test_a_ridge_readout_of_a_dead_layer_or_of_few_rows():
    labels = (torch.arange(20) < 15).long()
    dead = ridge_readout(torch.zeros(20, 8), labels)
    assert dead.accuracy == 0.75 and dead.r2 == pytest.approx(1 - (20 / 19) ** 2)
    assert dead.r2.note == "scored on only 20 rows"
    assert "all the same" in ridge_readout(torch.randn(20, 8), 0 * labels).r2.note
