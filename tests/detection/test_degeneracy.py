"""Death, the papers' collapse and healthy compression, told apart."""

import math

import pytest
import torch
from detection.curves import STEPS, hard_task, kinds, through
from detection.test_events import as_history
from kit import Classifier, blobs, fit, last
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

import geomcallbacks as g
from geomcallbacks import replay
from geomcallbacks.detection import summarize
from geomcallbacks.reporting.story import headline
from geomcallbacks.reporting.view import view_of

FALLING = through({0: 20, 800: 8})
AT_CHANCE, LEARNING = through({0: 0.1, 1: 0.1}), through({0: 0.1, 600: 0.95})
HELD_OUT = g.HeldOut(blobs(70, 1))


@pytest.mark.parametrize(
    ("behavior", "options", "expected"),
    [
        (LEARNING, {}, "compression"),
        (through({0: 0.1, 400: 0.3, 4000: 0.4}), {}, "compression"),
        (AT_CHANCE, {}, "collapse"),
        (through({0: 0, 300: 0.1}), {}, "collapse"),
        (AT_CHANCE, {"extra": {"probe_accuracy": LEARNING}}, "collapse"),
        (None, {"extra": {"probe_accuracy": LEARNING}}, "compression"),
        (None, {"extra": {"probe_accuracy": LEARNING[::-1]}}, "collapse"),
        (through({0: 5, 600: 1}), {"mode": "min", "target": 1.5}, "compression"),
        (through({0: 5, 100: 4.5}), {"mode": "min", "target": 1.5}, "collapse"),
    ],
)
def test_a_fall_in_rank_is_compression_only_while_something_improves(behavior, options, expected):
    events = replay(STEPS, FALLING, behavior, chance=0.1, **options).events
    [event] = [event for event in events if event.kind not in ("acquired", "not_learning")]
    assert event.kind == expected
    assert (", while the" in event.message) == (expected == "compression")


def test_a_collapse_is_over_when_the_task_improves_although_the_rank_stays_low():
    behavior = through({0: 0.1, 1500: 0.1, 2500: 0.4})
    assert kinds(replay(STEPS, FALLING, behavior, chance=0.1)) == ["collapse", "compression"]


def test_a_plateau_just_above_chance_does_not_excuse_a_fall():
    behavior = through({0: 0.0, 50: 0.22})
    assert kinds(replay(STEPS, FALLING, behavior, chance=0.1)) == ["collapse"]


def test_compression_becomes_a_collapse_when_the_task_is_lost():
    behavior = through({0: 0.1, 400: 0.4, 2000: 0.4, 2200: 0.1})
    found = kinds(replay(STEPS, FALLING, behavior, chance=0.1))
    assert found == ["compression", "collapse", "regressed"]


@pytest.mark.parametrize(
    ("rank", "behavior", "is_dead"),
    [
        ({0: 20, 200: 1}, AT_CHANCE, True),
        ({0: 20, 200: 0}, None, True),
        ({0: 20, 200: 1, 300: 1, 350: 5}, AT_CHANCE, False),
        ({0: 20, 200: 1.5}, AT_CHANCE, False),
        ({0: 20, 2000: 1}, LEARNING, False),
    ],
)
def test_a_rank_alone_shows_death_only_if_it_stays_at_one(rank, behavior, is_dead):
    found = replay(STEPS, through(rank), behavior, chance=0.1)
    expected = [(200, 350)] if is_dead else []
    assert [(e.step, e.detected_at) for e in found.events if e.kind == "degenerate"] == expected


@pytest.mark.parametrize(
    ("spread", "expected"),
    [
        ({0: 0.9, 500: 0.003}, ["degenerate"]),
        ({0: 0.9, 500: 0.003, 2000: 0.003, 2100: 0.9}, ["degenerate", "recovery"]),
        ({0: 0.9, 500: 0.02, 550: 0.02, 700: 0.9}, []),
        ({0: 0.002, 150: 0.002, 1000: 0.9}, []),
        ({0: 0.002, 1: 0.002}, ["degenerate"]),
    ],
)
def test_an_embeddings_spread(spread, expected):
    extra = {"embedding_spread": through(spread)}
    assert kinds(replay(STEPS, [9] * len(STEPS), extra=extra, horizon=4000)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("horizon", [None, 4000, 10**6])
def test_hard_and_easy_go_by_the_gap_and_not_by_the_horizon_or_the_unit_of_steps(horizon):
    easy = hard_task() | {"behavior": through({0: 0, 700: 0.02, 900: 1})}
    late = hard_task() | {"behavior": through({0: 0, 3000: 0.02, 3500: 1})}
    for task, word in ((hard_task(), "hard"), (easy, "easy"), (late, "hard")):
        for unit in (0.1, 1, 1000):
            steps = [round(step * unit) for step in task["steps"]]
            found = replay(**task | {"steps": steps}, horizon=horizon and horizon * unit)
            [acquired] = [event for event in found.events if event.kind == "acquired"]
            assert f"; {word}:" in acquired.message
        assert "recovery" in kinds(found)
        assert summarize(as_history({"a": task}))[0].difficulty == word


def test_a_task_that_gains_a_little_on_its_floor_is_still_collapsed():
    behavior = through({0: 0.1, 1000: 0.1, 4000: 0.33})
    assert kinds(replay(STEPS, FALLING, behavior, chance=0.1)) == ["collapse"]


def test_a_task_that_never_collapsed_has_no_floor():
    [summary] = summarize(as_history({"a": {"signal": FALLING, "behavior": LEARNING}}))
    assert (summary.floor, summary.floor_step, summary.phase) == (None, None, "compressing")


class Struck(Classifier):
    """At step 12, a weight is overwritten and learning ends."""

    def __init__(self, weight, value):
        super().__init__(lr=1e-4)
        self.weight, self.value = weight, value

    def on_train_batch_end(self, *_):
        if self.global_step >= 12:
            self.net.get_parameter(self.weight).requires_grad_(False).fill_(self.value)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::geomcallbacks.MeasurementWarning")
@pytest.mark.parametrize(
    ("weight", "value", "symptom"),
    [
        ("2.bias", -1e3, "the layer is zero for 100% of the inputs"),
        ("2.weight", 0.0, "the same value in the layer"),
        ("4.weight", 0.0, "the same value in the output"),
        ("0.weight", math.nan, "NaN"),
        ("4.bias", math.nan, "NaN"),
    ],
)
@pytest.mark.parametrize("has_labels", [True, False])
def test_a_model_that_dies_is_degenerate_and_stops_the_run(weight, value, symptom, has_labels):
    held_out = HELD_OUT if has_labels else g.HeldOut(HELD_OUT.data.tensors[0])
    detector = g.PhaseDetector(stop_on="degenerate")
    suite = [*g.geometry_suite(held_out, every=2), detector]
    trainer = fit(suite, Struck(weight, value), max_steps=60)
    [event] = [event for event in detector.events if event.kind == "degenerate"]
    assert symptom in event.message and 12 <= event.step <= trainer.global_step <= 18
    assert "degenerate" in detector.responses.alert_on
    assert "degenerate since step" in headline(view_of(detector.history))
    if weight == "2.bias":
        assert last(detector.history, "rankme/val") == 0


@pytest.mark.filterwarnings("ignore::geomcallbacks.MeasurementWarning")
def test_nan_ends_the_forecast_and_counts_as_a_collapse_for_stopping():
    detector = g.PhaseDetector(stop_on="collapse")
    suite = [*g.geometry_suite(HELD_OUT, every=2), detector]
    assert fit(suite, Struck("0.weight", math.nan), max_steps=60).global_step <= 14
    *_, before, after = detector.forecasts
    assert before.probability is not None and after.reason == "the model has diverged"
    assert summarize(detector.history)[0].forecast.probability is None


class Siamese(Classifier):
    def __init__(self, repels):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU()))
        self.projector, self.repels = nn.Linear(16, 8), repels

    def training_step(self, batch, _):
        a, b = (self.projector(self(batch[0] + torch.randn_like(batch[0]) / 3)) for _ in range(2))
        if self.repels:
            return cross_entropy(normalize(a) @ normalize(b).T / 0.2, torch.arange(len(a)))
        return -cosine_similarity(a, b).mean()

    validation_step = None


@pytest.mark.slow
@pytest.mark.parametrize("repels", [True, False])
def test_a_projector_outside_forward_is_watched_and_labels_change_nothing(repels):
    found = []
    for held_out in (HELD_OUT, g.HeldOut(HELD_OUT.data.tensors[0])):
        suite, module = g.geometry_suite(held_out, every=20), Siamese(repels)
        fit(suite, module, [torch.utils.data.DataLoader(blobs(), 32)], max_steps=300)
        history = suite[0].history
        found.append((history.series("rankme/val"), kinds(history, "degenerate")))
    unit = normalize(module.projector(module.eval()(HELD_OUT.data.tensors[0])).double())
    expected = unit.var(0, correction=0).sum().sqrt().item()
    assert last(history, "embedding_spread/val") == pytest.approx(expected, rel=0.1)  # of a view
    assert found[0] == found[1] and found[0][1] == ["degenerate"] * (not repels)
