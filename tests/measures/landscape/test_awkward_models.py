"""Layers and losses that are known to break second derivatives or samplers."""

import pytest
import torch
from measures.landscape.landscape_kit import Dense, measure, mlp, top, transformer
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from geomcallbacks import LLC, GradientRank, HeldOut, HessianSpectrum, SetupError, console

ONLY_TOP = {"k": 2, "smallest": False, "trace_probes": 0, "density_probes": 0}


class Tokens(nn.Module):
    def __init__(self, embedding, body=None):
        super().__init__()
        self.embedding, self.body, self.head = embedding, body, nn.Linear(4, 3)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.body is not None:
            x = self.body(x)
            x = x[0] if isinstance(x, tuple) else x
        return self.head(x.mean(1) if x.ndim == 3 else x)


MODELS = {
    "lstm": lambda: Tokens(nn.Embedding(5, 4), nn.LSTM(4, 4, batch_first=True)),
    "encoder": lambda: Tokens(
        nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    ),
    "weight norm": lambda: Tokens(
        nn.Embedding(5, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    ),
    "bag": lambda: Tokens(nn.EmbeddingBag(5, 4)),
    "sparse": lambda: Tokens(nn.Embedding(5, 4, sparse=True)),
}


def eigenvalues_by_differences(net, tokens, labels):
    net, columns = net.double().eval(), []
    center = nn.utils.parameters_to_vector(net.parameters()).detach()

    def gradient(weights):
        for parameter, part in zip(
            net.parameters(), weights.split([p.numel() for p in net.parameters()]), strict=True
        ):
            parameter.data.copy_(part.view_as(parameter))
        found = torch.autograd.grad(cross_entropy(net(tokens), labels), list(net.parameters()))
        return torch.cat([part.to_dense().flatten() for part in found])

    for step in 1e-6 * torch.eye(len(center), dtype=torch.float64):
        columns.append((gradient(center + step) - gradient(center - step)) / 2e-6)
    return torch.linalg.eigvalsh(torch.stack(columns)).flip(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_curvature_and_chains(name):
    torch.manual_seed(0)
    net, batch = MODELS[name](), (torch.randint(5, (9, 3)), torch.randint(3, (9,)))
    held_out = HeldOut(batch, batch_size=5)
    before = [parameter.clone() for parameter in net.parameters()]
    found = measure(net, HessianSpectrum(held_out, **ONLY_TOP))
    chains = measure(net, LLC(held_out, draws=4, chains=2, step_size=1e-3))
    assert chains["llc_stderr"] > 0
    assert all(map(torch.equal, before, net.parameters()))
    exact = eigenvalues_by_differences(net, *batch)
    assert top(found, 2) == pytest.approx(exact[:2].tolist(), rel=1e-3)


def test_a_forward_that_writes_its_weights_leaves_the_real_ones_alone():
    torch.manual_seed(0)
    net = Tokens(nn.Embedding(5, 4, max_norm=0.5))
    held_out = HeldOut((torch.randint(5, (9, 3)), torch.randint(3, (9,))))
    before = net.embedding.weight.clone()
    for callback in (LLC(held_out, draws=4), HessianSpectrum(held_out, **ONLY_TOP)):
        assert None not in measure(net, callback).values()
    assert torch.equal(net.embedding.weight, before)


def test_a_models_own_autocast_does_not_freeze_the_sampler():
    net, batch = mlp()

    def forward(module, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return module(batch[0])

    plain, cast = (
        measure(net, LLC(HeldOut(batch, forward=given), draws=8, chains=1, step_size=0.01))["llc"]
        for given in (None, forward)
    )
    assert cast == pytest.approx(plain, abs=0.05)
    assert abs(plain) > 0.5


@pytest.mark.slow
def test_a_masked_mean_over_no_targets_does_not_poison_the_rest():
    net, batch = transformer()
    batch[1][4:6] = -100

    def masked(module, batch):
        mask = batch[1] >= 0
        picked = module(batch[0]).log_softmax(-1) * one_hot(batch[1].clamp(min=0), 7)
        return -(picked.sum(-1) * mask).sum() / mask.sum()

    own, default = (HeldOut(batch, batch_size=2, loss=loss) for loss in (masked, None))
    found = measure(net, HessianSpectrum(own, **ONLY_TOP))
    assert top(found, 2) == pytest.approx(Dense(net, batch).eigenvalues()[:2].tolist(), rel=1e-3)
    for make in (GradientRank, lambda data: LLC(data, draws=6, chains=2, step_size=1e-3)):
        assert measure(net, make(own)) == pytest.approx(measure(net, make(default)), rel=1e-2)


def test_a_loss_that_the_output_reports_may_couple_examples_too():
    net, batch = mlp()

    def forward(module, batch):
        z = module(batch[0])
        return {"logits": z, "loss": cross_entropy(z @ z.T, torch.arange(len(z)))}

    with pytest.raises(SetupError, match="couples"):
        measure(net, GradientRank(HeldOut(batch, forward=forward)))


def test_gauss_newton_refuses_a_model_that_is_fed_its_own_output():
    net, batch = nn.Linear(3, 3), (torch.randn(8, 3), torch.arange(8) % 3)
    held_out = HeldOut(batch, loss=lambda m, b: cross_entropy(m(m(b[0])), b[1]))
    with pytest.raises(SetupError, match="one module's output"):
        measure(net, HessianSpectrum(held_out, curvature="gauss_newton"))


def test_progress_shows_only_when_the_work_takes_long(monkeypatch, capsys):
    net, batch = mlp()
    monkeypatch.setattr(console, "_SECONDS_BEFORE_PROGRESS", 1000)
    measure(net, GradientRank(HeldOut(batch)))
    assert "GradientRank of val" not in capsys.readouterr().err
    monkeypatch.setattr(console, "_SECONDS_BEFORE_PROGRESS", 0)
    measure(net, GradientRank(HeldOut(batch)))
    assert "GradientRank of val" in capsys.readouterr().err
