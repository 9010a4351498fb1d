"""Each fault gets its event, its layer and its cause, and what is done on purpose gets none."""

import copy
import gc
import math
from pathlib import Path

import pytest
import torch
from health.runs import HELD_OUT, X, Y, adam, found, problems, seeded, train, watched
from kit import Classifier, blobs, fit
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn
from torch.nn.functional import cross_entropy

import geomcallbacks as g
from geomcallbacks.reporting import write_report

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")


def few_points():
    return g.geometry_suite(HELD_OUT, every=30, strict=True)


def after(layer, action):
    layer.register_forward_hook(lambda _, __, output: action(output))


def left_out(net):
    return adam([*net[0].parameters(), *net[4].parameters()])


def at_rate_zero(net):
    return adam([{"params": net[:3].parameters()}, {"params": net[4].parameters(), "lr": 0.0}])


@pytest.mark.parametrize(
    ("fault", "layer", "cause"),
    [
        (left_out, "2", "no optimizer has them"),
        (at_rate_zero, "4", "learning rate is zero"),
        (lambda net: after(net[3], torch.detach), "2", "They get no gradient"),
        (lambda net: after(net[1], torch.round), "0", "exactly zero"),
        (lambda net: adam(copy.deepcopy(net).parameters()), None, "No optimizer has stepped"),
        (lambda net: torch.optim.SGD(net.parameters(), 1e-9), None, "too small to count"),
    ],
)
def test_weights_that_stand_still(fault, layer, cause):
    net = seeded()
    [event] = problems(train(net, fault(net), few_points()))
    assert (event.kind, event.layer, event.step) == ("not_learning", layer, 0)
    assert cause in event.message and event.detected_at <= 60


@pytest.mark.parametrize(("rate", "expected"), [(1e-6, [("not_learning", None)]), (1e-2, [])])
def test_updates_that_rounding_loses(rate, expected):
    net = seeded().bfloat16()
    history = train(net, adam(net.parameters(), rate), watched())
    assert found(history) == expected and all("16 bits" in e.message for e in history.events)


def test_what_is_frozen_or_unused_on_purpose_is_no_problem():
    net = seeded()
    net[0].requires_grad_(False)
    net[1].spare, net[3].teacher = nn.Linear(4, 4), nn.Linear(4, 4)
    trained = [p for name, p in net.named_parameters() if "teacher" not in name]

    def unfreeze(step):
        net[0].requires_grad_(step > 70)

    assert problems(train(net, adam(trained), few_points(), 120, before_step=unfreeze)) == []


def test_layers_in_a_plain_list():
    class Listing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = [nn.Linear(8, 8), nn.Linear(8, 8)], nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.layers[1](self.layers[0](x)))

    assert found(train(seeded(Listing), None, watched())) == [("not_learning", "layers")]


def test_a_second_optimizer_may_wait_for_its_turn():
    net = seeded()
    second = adam(net[2].parameters())
    history = train(
        net, left_out(net), watched(), 90, before_step=lambda t: t > 70 and second.step()
    )
    assert history.events == []


@pytest.mark.parametrize("first_nan", [41, 57, 60])
def test_a_nan_loss_stops_the_run_within_25_steps(first_nan):
    net = seeded()

    def loss_of(step, x, y):
        return cross_entropy(net(x), y) + (math.nan if step >= first_nan else 0)

    callbacks = [*watched(every=1000), g.PhaseDetector(stop_on="degenerate")]
    history = train(net, None, callbacks, 500, loss_of)
    [event], [stop] = history.events, history.info("stopped")
    assert (event.kind, event.step, stop.data) == ("diverged", first_nan, {"on": "diverged"})
    assert stop.step - first_nan < 25


def test_a_nan_gradient_is_traced_to_its_layer_and_printed_once(capsys):
    net = seeded()
    after(
        net[2], lambda out: out + 0 * (net[2].weight - net[2].weight.detach() + gap[0]).sqrt().sum()
    )
    gap = [1.0]

    def loss_of(step, x, y):
        gap[0] = float(step != 33)
        return cross_entropy(net(x), y)

    history = train(net, None, g.geometry_suite(HELD_OUT, every=1000), 100, loss_of)
    [event] = [event for event in history.events if event.kind == "diverged"]
    assert (event.step, event.detected_at, event.layer) == (33, 40, "2")
    assert 40 in history.notes("rankme/val")  # a measurement was brought forward
    printed = capsys.readouterr().out
    assert "\n  With it, degenerate" in printed and "val: degenerate" not in printed
    assert "At step 100: diverged in 2 since step 33; degenerate since step 40." in printed


def test_a_spike_names_the_learning_rate_and_explains_what_follows():
    net = seeded()
    optimizer = adam(net.parameters())

    def burst(step):
        optimizer.param_groups[0]["lr"] = 0.5 if 70 <= step < 75 else 0.01

    suite = g.geometry_suite(HELD_OUT, every=[30, 60])
    spike, *effects = problems(train(net, optimizer, suite, 100, before_step=burst))
    assert spike.kind == "spike" and 70 <= spike.step <= 75 and "from 0.01 to 0.5" in spike.message
    assert effects and all(f"jump at step {spike.step}" in each.message for each in effects)


def test_a_spike_that_the_run_gets_over_is_no_longer_its_state(capsys):
    net = seeded()

    def loss_of(step, x, y):
        return cross_entropy(net(x), y) + 50 * (step == 50)

    assert found(train(net, None, watched(), 100, loss_of)) == [("spike", None)]
    assert "At step 100: no problem found. Earlier: spike." in capsys.readouterr().out


def test_measurements_are_brought_forward_at_a_bounded_rate():
    net = seeded()

    def loss_of(step, x, y):
        return cross_entropy(net(x), y) + (math.nan if step % 20 == 7 else 0)

    history = train(net, None, [g.RankMe(HELD_OUT, every=1000), *watched()], 200, loss_of)
    steps = history.series("rankme/val")[0]
    assert 3 < len(steps) <= 2 + 200 / 50


def test_dead_units():
    net = seeded()

    @torch.no_grad()
    def kill(step):
        net[2].bias[2:] -= float(step > 30)

    [event] = [e for e in problems(train(net, None, few_points(), 60, None, kill)) if e.layer]
    share = (net[:3](blobs(128, 1)[:][0]).amax(0) <= 0).float().mean()
    assert (event.kind, event.layer) == ("dead_units", "2") and f"{share:.0%}" in event.message


@pytest.mark.slow
@pytest.mark.parametrize(("growth", "expected"), [(1.1, ["1.1.self_attn"]), (1, [])])
def test_attention_that_saturates(growth, expected):
    def make():
        blocks = [nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True) for _ in "ab"]
        rows = nn.Sequential(nn.Linear(8, 48), nn.Unflatten(1, (6, 8)))
        return nn.Sequential(rows, nn.Sequential(*blocks), nn.Flatten(), nn.Linear(48, 3))

    net = seeded(make)
    queries_and_keys = net[1][1].self_attn.in_proj_weight.data[:16]
    history = train(net, None, few_points(), before_step=lambda _: queries_and_keys.mul_(growth))
    assert [x for kind, x in found(history) if kind == "attention_saturated"] == expected


@pytest.mark.slow
def test_overfitting():
    net = seeded()
    noisy = torch.where(torch.rand(60) < 0.5, torch.randint(3, (60,)), Y[:60])
    history = train(net, None, None, 300, lambda *_: cross_entropy(net(X[:60]), noisy))
    event = problems(history)[0]
    steps, losses = history.series("heldout_loss/val")
    assert event.kind == "overfitting" and "while the training loss fell" in event.message
    assert losses[steps.index(event.step)] > 1.05 * min(losses)


@pytest.mark.slow
def test_a_lost_task_leads_the_report():
    net = seeded()

    def loss_of(step, x, y):
        return cross_entropy(net(x), y if step < 60 else (y + 1) % 3)

    history = train(net, None, g.geometry_suite(HELD_OUT, every=20), 120, loss_of, dirpath="run")
    [event] = [event for event in history.events if event.kind == "regressed"]
    assert "a linear probe still gets" in event.message
    assert g.replay(g.History.load("run")).events == history.events
    assert problems(g.replay(history, patience=4)) == problems(history)
    page = Path(write_report("run", "report.html")).read_text("utf-8")
    assert "regressed since step" in page.partition("</h1>")[0].partition("<h1>")[2]


@pytest.mark.slow
def test_a_probe_reads_the_labels_and_the_model_does_not():
    net = seeded()
    history = train(net, None, None, 300, lambda t, x, y: cross_entropy(net(x), y * 0) / 100)
    [event] = [event for event in history.events if event.kind == "not_learning"]
    assert event.group == "val" and "a linear probe gets" in event.message


@pytest.mark.slow
def test_the_report_names_the_layers_that_moved_and_how_far_each_drifted():
    net = seeded()
    net[0].requires_grad_(False)
    history = train(net, None, few_points())
    page = Path(write_report(history, "report.html")).read_text("utf-8")
    drifted = history.last("cka_layers/val/4.input")[1]
    assert "Only those of 2 and 4 moved." in page
    assert f"is 1.00 in 2.input and {drifted:.2f} in 4.input." in page


def test_a_model_that_cannot_be_measured_is_still_watched():
    class Unmeasurable(Classifier):
        def on_train_batch_start(self, *_):
            self.is_ready = True

        def forward(self, x):
            assert self.is_ready
            return self.net(x)

        def configure_optimizers(self):
            return left_out(self.net)

    suite = g.geometry_suite()
    with pytest.warns(g.MeasurementWarning, match="can't run this model"):
        fit(suite, Unmeasurable(), max_steps=25, limit_val_batches=0)
    assert found(suite[0].history) == [("not_learning", "net.2")]


def test_a_fault_in_watching_ends_only_the_watching(monkeypatch):
    monkeypatch.setattr(torch, "_foreach_norm", lambda _: 1 / 0)
    with pytest.warns(g.MeasurementWarning, match="Watching failed with ZeroDivisionError"):
        history = train(seeded(), None, g.geometry_suite(HELD_OUT, every=30))
    assert history.series("rankme/val")[0] == [0, 30, 60]


def test_an_event_that_nothing_can_find_is_a_warning():
    with pytest.warns(g.MeasurementWarning, match="'diverged' can't come.*Add TrainingHealth"):
        train(seeded(), None, [g.RankMe(HELD_OUT), g.PhaseDetector(stop_on="diverged")], 1)


def test_a_healthy_run_prints_only_its_acquisition_and_its_state(capsys):
    train(seeded(), None, few_points(), 90)
    lines = capsys.readouterr().out.partition("PhaseDetector follows")[2].splitlines()[1:]
    assert lines[0].startswith("val: acquired") and lines[1] == "At step 90: no problem found."


def test_a_frozen_mask_is_no_divergence():
    net = seeded()
    net[2].mask = nn.Parameter(torch.full((40, 40), -math.inf).triu(39), requires_grad=False)
    history = train(net, None, watched())
    assert history.events == [] and history.last("distance_layers/train/2")[1] > 0


def test_a_bad_batch_is_not_blamed_on_the_warm_up_or_on_a_layer_that_began_at_zero():
    net = seeded()
    optimizer = adam(net.parameters())
    for parameter in net[4].parameters():
        nn.init.zeros_(parameter)

    def warm_up(step):
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, step / 40)

    def loss_of(step, x, y):
        return cross_entropy(net(x * (math.nan if step == 45 else 1)), y)

    [event] = train(net, optimizer, watched(), 60, loss_of, warm_up).events
    assert (event.step, event.layer) == (45, None) and "NaN in the data" in event.message


@pytest.mark.parametrize(("is_adversary", "kind"), [(False, "diverged"), (True, "spike")])
def test_a_loss_that_adversaries_share_may_rise_far(is_adversary, kind):
    net = seeded()
    second = adam(net[2].parameters())

    def other_turn(step):
        second.step()
        if is_adversary:
            net(X).mean().mul(0).backward()

    def loss_of(step, x, y):
        return cross_entropy(net(x), y) + 30 * (step > 40)

    assert found(train(net, left_out(net), watched(), 80, loss_of, other_turn)) == [(kind, None)]


def test_a_backbone_that_lightning_unfreezes_later():
    class Tuned(Classifier):
        backbone = property(lambda self: self.net[0])

    def make():
        return nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), nn.Linear(8, 3))

    module = Tuned(make)
    module.configure_optimizers = lambda: adam(module.net[1].parameters())
    fit([*(health := watched()), BackboneFinetuning(9)], module, max_steps=45)
    assert health[0].history.events == []


def test_a_monitor_that_is_left_open_keeps_little():
    net = seeded()
    monitor, optimizer = g.Monitor(net, watched()), adam(net.parameters())
    cross_entropy(net(X), Y).backward()

    def tensors_after(steps):
        for _ in range(steps):
            optimizer.step()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert tensors_after(30) >= tensors_after(100)
    monitor.close()
