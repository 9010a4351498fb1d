import math

import pytest
import torch
from kit import has
from measures.landscape.landscape_kit import (
    Dense,
    cnn,
    mean_cross_entropy,
    measure,
    mlp,
    top,
    transformer,
)
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from geomcallbacks import HeldOut, HessianSpectrum, SetupError
from geomcallbacks.functional.landscape.hessian import hessian_spectrum

pytestmark = pytest.mark.slow

ONLY_TOP = {"smallest": False, "trace_probes": 0, "density_probes": 0}


def near(values):
    return pytest.approx(values.tolist(), rel=1e-3)


class Applying(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x) if self.inner is None else self.function(self.inner, x)


@pytest.mark.parametrize("make", [mlp, cnn, transformer])
def test_spectrum_matches_the_dense_hessian(make):
    net, batch = make()
    exact = Dense(net, batch).eigenvalues()
    held_out = HeldOut(batch, batch_size=len(batch[0]) - 3)
    found = measure(net, HessianSpectrum(held_out, density_probes=6))
    assert top(found) == near(exact[:5])
    assert found["hessian_min"] == near(exact[-1])
    assert not any(found.notes.values())
    assert abs(found["hessian_trace"] - exact.sum()) < 3 * found["hessian_trace_stderr"]
    assert found["hessian_trace_stderr"] < 0.1 * exact.abs().sum()

    grid, density, stderr = map(torch.tensor, found.curves["hessian_density"].values())
    width = (exact[0] - exact[-1]) / 24
    bumps = torch.exp(-(((grid[:, None] - exact) / width) ** 2) / 2)
    smoothed = bumps.mean(1) / (width * math.sqrt(2 * math.pi))
    assert len(grid) <= 100
    assert ((density - smoothed).abs() <= 4 * stderr + 0.01 * smoothed + 1e-4 * density.max()).all()


def test_the_trace_error_is_the_spread_of_reruns():
    torch.manual_seed(0)
    matrix = torch.randn(60, 60)
    matrix = matrix + matrix.T
    settings = {"k": 1, "smallest": False, "density_probes": 0, "tolerance": 0.1}
    runs = [hessian_spectrum(matrix.mv, matrix[0], seed=s, **settings) for s in range(40)]
    scores = torch.tensor([(run.trace - matrix.trace()) / run.trace_stderr for run in runs])
    assert abs(scores.mean()) < 0.5
    assert 0.7 < scores.std() < 1.4


@pytest.mark.parametrize("make", [mlp, transformer])
def test_gauss_newton_matches_the_dense_one(make):
    net, batch = make()
    callback = HessianSpectrum(HeldOut(batch, batch_size=8), curvature="gauss_newton", **ONLY_TOP)
    assert top(measure(net, callback)) == near(Dense(net, batch).gauss_newton_eigenvalues()[:5])


def test_gauss_newton_passes_over_a_micro_batch_without_targets():
    net, (x, y) = mlp()
    y[8:16] = -100
    callback = HessianSpectrum(HeldOut((x, y), batch_size=8), curvature="gauss_newton", **ONLY_TOP)
    assert top(measure(net, callback)) == near(Dense(net, (x, y)).gauss_newton_eigenvalues()[:5])


def test_gauss_newton_refuses_a_loss_that_chains_modules_itself():
    net, batch = mlp()

    def loss(module, batch):
        return mean_cross_entropy(module.net[2](module.net[0](batch[0])), batch[1])

    with pytest.raises(SetupError, match="one module's output"):
        measure(net, HessianSpectrum(HeldOut(batch, loss=loss), curvature="gauss_newton"))


@pytest.mark.parametrize(
    ("parameters", "prefix"),
    [("net.blocks.0.mlp", "blocks.0.mlp"), (["*.qkv.weight"], "blocks.0.attention.1.qkv.weight")],
)
def test_a_parameter_filter_gives_that_block(parameters, prefix):
    net, batch = transformer()
    net.requires_grad_(False).norm.requires_grad_(True)
    callback = HessianSpectrum(HeldOut(batch), parameters=parameters, **ONLY_TOP)
    assert top(measure(net, callback)) == near(Dense(net, batch, prefix).eigenvalues()[:5])


def test_no_memory_means_restarts_and_rebuilt_graphs_with_the_same_result():
    net, batch = transformer()
    settings = ONLY_TOP | {"smallest": True, "memory_gb": 0}
    found = measure(net, HessianSpectrum(HeldOut(batch, batch_size=6), **settings))
    assert [*top(found), found["hessian_min"]] == near(
        Dense(net, batch).eigenvalues()[[0, 1, 2, 3, 4, -1]]
    )


def test_halves_and_a_summed_loss():
    net, batch = mlp()

    def loss(module, batch):
        return functional.cross_entropy(module(batch[0]), batch[1], reduction="sum"), len(batch[1])

    found = measure(net, HessianSpectrum(HeldOut(batch, loss=loss), k=1, halves=True, **ONLY_TOP))
    dense = Dense(net, batch)
    even, odd = (dense.eigenvalues(slice(first, None, 2))[0] for first in (0, 1))
    assert found["hessian_top"] == near(dense.eigenvalues()[0])
    assert found["hessian_top_spread"] == near((even - odd).abs())


def test_repeated_eigenvalues_are_all_found():
    torch.manual_seed(0)
    net, batch = nn.Linear(9, 3), (torch.randn(40, 9), torch.randn(40, 3))
    exact = Dense(net, batch, loss=functional.mse_loss).eigenvalues()
    assert exact[0] == pytest.approx(exact[2])
    assert top(measure(net, HessianSpectrum(HeldOut(batch)))) == near(exact[:5])


@pytest.mark.parametrize("values", [[3.0, 2, -1], [0.0] * 9, [2.0] * 9, [-1.0, -2, -3, -4, -5]])
def test_degenerate_operators(values):
    diagonal = torch.tensor(values)
    found = hessian_spectrum(lambda vector: diagonal * vector, diagonal, k=3)
    assert [*found.top, found.smallest] == pytest.approx([*values[:3], values[-1]], abs=1e-5)
    assert abs(found.trace - sum(values)) <= 4 * found.trace_stderr + 1e-4
    grid, density = found.density.eigenvalue, found.density.density
    assert torch.trapezoid(density, grid) == pytest.approx(1, abs=0.3)


def test_rows_whose_gradient_is_zero_at_a_minimum_still_count():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 5), nn.SiLU(), nn.Linear(5, 2))
    x = torch.randn(30, 4)
    y = net(x).detach()
    y[:5] += 1
    exact = Dense(net, (x, y), loss=functional.mse_loss).eigenvalues()
    assert top(measure(net, HessianSpectrum(HeldOut((x, y)), **ONLY_TOP))) == near(exact[:5])


def test_stopping_early_and_asymmetric_products_are_noted():
    net, batch = mlp()
    found = measure(net, HessianSpectrum(HeldOut(batch), max_products=6, **ONLY_TOP))
    assert "not converged" in found.notes["hessian_top_5"]
    torch.manual_seed(0)
    skewed = torch.diag(torch.arange(30.0)) + torch.randn(30, 30)
    assert "symmetric" in hessian_spectrum(skewed.mv, skewed[0], k=1).top[0].note


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_blocks(reentrant):
    net, batch = transformer()
    exact = Dense(net, batch, "blocks").eigenvalues()
    net.blocks[0] = Applying(lambda f, x: checkpoint(f, x, use_reentrant=reentrant), net.blocks[0])
    callback = HessianSpectrum(HeldOut(batch, batch_size=6), parameters="net.blocks", **ONLY_TOP)
    found = measure(net, callback)
    assert top(found) == near(exact[:5])
    assert found.notes["hessian_top"] is None
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)


class SoundTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, incoming):
        return incoming * (1 - ctx.saved_tensors[0].tanh() ** 2)


class OnceTanh(SoundTanh):
    backward = staticmethod(once_differentiable(SoundTanh.backward))


class StaleTanh(SoundTanh):
    """Nothing marks it, but its slope is a constant to autograd."""

    @staticmethod
    def backward(ctx, incoming):
        return incoming * (1 - ctx.saved_tensors[0].detach().tanh() ** 2)


def distances(x):
    return torch.cdist(x, torch.eye(10, dtype=x.dtype))


CDIST = None if has(torch="2.14") else "cdist"  # which gave it a second derivative


@pytest.mark.parametrize(
    ("function", "equivalent", "named"),
    [
        (SoundTanh.apply, torch.tanh, None),
        (OnceTanh.apply, torch.tanh, "OnceTanh"),
        (StaleTanh.apply, torch.tanh, "StaleTanh"),
        (functional.hardsigmoid, lambda x: (x / 6 + 0.5).clamp(0, 1), "hardsigmoid"),
        (distances, lambda x: (x[:, None] - torch.eye(10)).norm(dim=-1), CDIST),
    ],
)
def test_operations_without_a_second_derivative(function, equivalent, named):
    net, batch = mlp(Applying(function))
    found = measure(net, HessianSpectrum(HeldOut(batch, batch_size=16), **ONLY_TOP))
    assert top(found) == near(Dense(*mlp(Applying(equivalent))).eigenvalues()[:5])
    note = found.notes["hessian_top"]
    assert note is None if named is None else named in note


def test_gauss_newton_names_the_operation_that_it_cannot_handle():
    net, batch = mlp(Applying(OnceTanh.apply))
    with pytest.raises(SetupError, match="OnceTanh"):
        measure(net, HessianSpectrum(HeldOut(batch), curvature="gauss_newton"))


def test_a_model_that_differentiates_in_its_forward():
    def with_slope(x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.requires_grad_()
            return torch.autograd.grad(functional.silu(x).sum(), x, create_graph=True)[0]

    net, batch = mlp(Applying(with_slope))
    plain, _ = mlp(Applying(lambda x: x.sigmoid() * (1 + x * (1 - x.sigmoid()))))
    found = measure(net, HessianSpectrum(HeldOut(batch), **ONLY_TOP))
    assert top(found) == near(Dense(plain, batch).eigenvalues()[:5])


def test_bfloat16_weights_are_measured_in_float32():
    net, (x, y) = mlp()
    found = measure(net, HessianSpectrum(HeldOut((x, y)), **ONLY_TOP), precision="bf16-true")
    assert net[0].weight.dtype == torch.bfloat16
    assert top(found) == near(Dense(net, (x.bfloat16(), y)).eigenvalues()[:5])


@pytest.mark.parametrize("curvature", ["hessian", "gauss_newton"])
def test_a_lora_adapter_on_gpt2(curvature):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch.manual_seed(0)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=11, bos_token_id=0, eos_token_id=0, **shape)
    lora = peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True)
    net = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    tokens = torch.randint(11, (7, 6))
    mask = torch.arange(6) < torch.arange(7)[:, None] % 4 + 3
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}
    held_out = HeldOut(batch, batch_size=4, model="net")
    found = measure(net, HessianSpectrum(held_out, k=3, curvature=curvature, **ONLY_TOP))

    logits = Applying(lambda model, x: model(x).logits[:, :-1], net)
    dense = Dense(logits, (tokens, batch["labels"][:, 1:]))
    dense.named = {name: p for name, p in dense.named.items() if "lora" in name}
    dense.weights = torch.cat([p.detach().flatten() for p in dense.named.values()])
    exact = dense.eigenvalues() if curvature == "hessian" else dense.gauss_newton_eigenvalues()
    assert top(found, 3) == near(exact[:3])
