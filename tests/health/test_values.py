"""What is recorded of gradients, weights, units and attention, against dense results."""

import copy
import math

import pytest
import torch
from health.runs import HELD_OUT, X, Y, adam, seeded, train, watched
from kit import Classifier, blobs, fit, last
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import geomcallbacks as g
from geomcallbacks.functional import cka


def norm(tensors):
    return math.sqrt(sum(each.detach().double().square().sum() for each in tensors))


def distance(layer, earlier):
    return norm(a - b for a, b in zip(layer.parameters(), earlier.parameters(), strict=True))


@pytest.mark.parametrize(("width", "tolerance"), [(16, 1e-4), (600, 0.15)])
def test_gradient_update_and_distance_of_each_layer(width, tolerance):
    net = seeded(lambda: nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3)))
    start, before = copy.deepcopy(net), []
    history = train(
        net, None, watched(), 9, before_step=lambda _: before.append(copy.deepcopy(net))
    )
    for n in (0, 2):
        gradient = norm(p.grad for p in net[n].parameters())
        update = distance(net[n], before[-1][n]) / norm(net[n].parameters())
        moved = distance(net[n], start[n]) / norm(start[n].parameters())
        assert last(history, f"gradient_layers/train/{n}") == pytest.approx(gradient, rel=1e-4)
        assert last(history, f"update_layers/train/{n}") == pytest.approx(update, rel=tolerance)
        assert last(history, f"distance_layers/train/{n}") == pytest.approx(moved, rel=tolerance)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_gradient_is_recorded_unscaled(fused):
    net, scaler = seeded(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer, reference = torch.optim.Adam(net.parameters(), fused=fused), copy.deepcopy(net)
    cross_entropy(reference(X), Y).backward()
    with g.Monitor(net, watched(), total_steps=1) as monitor:
        scaler.scale(cross_entropy(net(X), Y)).backward()
        scaler.step(optimizer)
        monitor.step()
    expected = norm(p.grad for p in reference[2].parameters())
    assert last(monitor.history, "gradient_layers/train/2") == pytest.approx(expected, rel=1e-4)


def test_lightning_gives_the_loss_of_a_whole_accumulated_step():
    class Noting(Classifier):
        def training_step(self, batch, index):
            losses.append(loss := super().training_step(batch, index))
            return loss

    losses, health = [], g.TrainingHealth(every=1, strict=True)
    fit([health], Noting(), max_steps=3, accumulate_grad_batches=2)
    expected = torch.stack(losses).view(3, 2).mean(1).tolist()
    assert health.history.series("step_loss/train") == ([1, 2, 3], pytest.approx(expected, 1e-5))
    assert last(health.history, "learning_rate/train") == 0.02


def test_a_table_whose_moving_rows_the_sample_misses_has_a_note():
    net = seeded(lambda: nn.Sequential(nn.Embedding(200_000, 4, sparse=True), nn.Linear(4, 3)))

    def loss_of(step, x, y):
        return cross_entropy(net(y), y)

    history = train(net, torch.optim.SGD(net.parameters(), 0.1), watched(), 60, loss_of)
    assert "only 0 of the table's sampled values" in history.notes("distance_layers/train/0")[60]
    assert history.events == []


def test_dead_units_and_scale():
    net = seeded()
    with torch.no_grad():
        net[0].bias[:20] = -100
    history, x = train(net, None, [g.LayerHealth(HELD_OUT)], steps=1), blobs(128, 1)[:][0]
    for n in (0, 2):
        expected = (net[: n + 1](x).amax(0) <= 0).float().mean().item()
        assert last(history, f"dead_layers/val/{n}") == pytest.approx(expected)
    assert last(history, "dead_layers/val/0") >= 20 / 32
    scale = net[:4](x).square().mean().sqrt().item()
    assert last(history, "scale_layers/val/4.input") == pytest.approx(scale, rel=1e-5)


class Attending(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.inner = form, nn.MultiheadAttention(8, 2, batch_first=True)

    def logits(self, x):
        parts = nn.functional.linear(x, self.inner.in_proj_weight, self.inner.in_proj_bias)
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in parts.chunk(3, -1))
        return q @ k.mT / 2 + nn.Transformer.generate_square_subsequent_mask(6), (q, k, v)

    def forward(self, x):
        logits, parts = self.logits(x)
        if self.form == "module":
            return self.inner(x, x, x, attn_mask=logits[0, 0].isinf(), need_weights=False)[0]
        if self.form == "fused":
            return scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        return (logits.softmax(-1) @ parts[2]).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("form", ["module", "fused", "softmax"])
def test_attentions_largest_logit_and_entropy(form):
    net = seeded(lambda: nn.Sequential(Attending(form), nn.Linear(8, 8)))
    x = 3 * torch.randn(4, 6, 8)
    with g.Monitor(net, [g.LayerHealth(g.HeldOut(x), strict=True)]) as monitor:
        logits, name = net[0].logits(x)[0].double(), "0.inner" if form == "module" else "0"
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    found = [
        last(monitor.history, f"attention_{m}_layers/val/{name}") for m in ("logit", "entropy")
    ]
    assert found == pytest.approx([logits.max().item(), entropy], rel=1e-4)


def unbiased_cka(a, b):
    """Song et al.'s estimator, term by term."""

    def hsic(k, m):
        k, m, n = k.clone().fill_diagonal_(0), m.clone().fill_diagonal_(0), len(k)
        return (k @ m).trace() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)

    k, m = (each.double() @ each.double().T for each in (a, b))
    return float(hsic(k, m) / (hsic(k, k) * hsic(m, m)).sqrt())


def test_cka_of_related_and_of_unrelated_features():
    a, b = seeded(lambda: torch.randn(2, 60, 200))
    assert cka(a, a + b + 5) == pytest.approx(unbiased_cka(a, a + b + 5))
    assert abs(cka(a, b)) < 0.1  # the biased estimator gives 0.77
    assert math.isnan(cka(a, b[:1].expand(60, -1))) and "all the same" in cka(a, 0 * b).note


def test_drift_and_distance_are_from_the_start_also_after_a_resume():
    net, x = seeded(), blobs(128, 1)[:][0]
    start, optimizer = copy.deepcopy(net), adam(net.parameters(), 0.05)

    def monitored():
        return g.Monitor(net, [g.Drift(HELD_OUT, every=5), *watched(every=5)], dirpath="run")

    def learn(monitor):
        for _ in range(10):
            optimizer.zero_grad()
            cross_entropy(net(X), Y).backward()
            optimizer.step()
            monitor.step()

    with monitored() as first:
        learn(first)
        state = first.state_dict()
    with monitored() as second:
        second.load_state_dict(state)
        learn(second)
    expected = unbiased_cka(start[:4](x), net[:4](x))
    assert expected < 0.9 and second.history.notes("cka_layers/val/4.input") == {}
    assert second.history.last("cka_layers/val/4.input") == (20, pytest.approx(expected, abs=1e-3))
    moved = distance(net[4], start[4]) / norm(start[4].parameters())
    assert second.history.last("distance_layers/train/4") == (20, pytest.approx(moved, rel=1e-4))


def test_dead_units_of_a_gate_are_the_gates():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 3)

        def forward(self, x):
            gate, up = self.gate(x), self.up(x)
            return self.down(nn.functional.silu(gate) * up)

    net = seeded(Gated)
    net.gate.bias.data[:4] = -50
    net.gate.weight.data[4] *= 5000  # beside which the others aren't constant
    assert last(train(net, None, [g.LayerHealth(HELD_OUT)], 1), "dead_layers/val/gate") == 0.25


def test_a_rate_that_is_a_tensor_is_that_of_its_step():
    net = seeded()
    optimizer = adam(net.parameters(), torch.tensor(0.5))
    with g.Monitor(net, watched(), total_steps=1) as monitor:
        cross_entropy(net(X), Y).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"].fill_(0.1)
        monitor.step()
    assert last(monitor.history, "learning_rate/train") == 0.5
