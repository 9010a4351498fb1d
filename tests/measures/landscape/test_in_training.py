"""The three callbacks beside real training."""

import os
from unittest import mock

import pytest
import torch
from kit import Classifier, ConfigurableClassifier, blobs, fit, make_trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from measures.landscape.landscape_kit import measure, mlp
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from geomcallbacks import (
    LLC,
    GradientRank,
    HeldOut,
    HessianSpectrum,
    History,
    MeasurementWarning,
    SetupError,
)

pytestmark = pytest.mark.slow

HEADLINES = ("hessian_top/val", "llc/val", "gradient_rank/val")


def all_three(held_out=None, **options):
    held_out = held_out or HeldOut(size=12, batch_size=6)
    return [
        HessianSpectrum(held_out, k=1, smallest=False, trace_probes=2, density_probes=0, **options),
        LLC(held_out, draws=4, chains=3, **options),
        GradientRank(held_out, **options),
    ]


class Net(nn.Module):
    def __init__(self, variant=None):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.middle = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
        self.head, self.variant = nn.Linear(8, 3), variant
        self.head.weight.register_hook(lambda gradient: gradient + 1e-3 * torch.rand_like(gradient))
        if variant == "compiled":
            self.middle = torch.compile(self.middle, backend="eager")

    def forward(self, x):
        if self.variant == "checkpointed":
            return self.head(checkpoint(self.middle, self.first(x), use_reentrant=True))
        return self.head(self.middle(self.first(x)))


def final_state(callbacks, variant=None, **options):
    model = Classifier(lambda: Net(variant))
    fit(callbacks, model, max_steps=3, **options)
    return [*model.state_dict().values(), torch.get_rng_state()]


def assert_identical(found, expected):
    assert all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 2},
        {"precision": "bf16-mixed"},
        {"precision": "bf16-true"},
        {"variant": "compiled"},
        {"variant": "checkpointed"},
    ],
    ids=str,
)
def test_training_is_bit_identical(options):
    callbacks = all_three(every=2, strict=True)
    assert_identical(final_state(callbacks, **options), final_state([], **options))
    for key in HEADLINES:
        assert callbacks[0].history.series(key)[0] == [0, 2, 3]


class Failing(torch.autograd.Function):
    """The identity, whose backward raises from its n-th call at training step 2."""

    @staticmethod
    def forward(ctx, x, fails):
        ctx.fails = fails
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        if ctx.fails():
            raise MemoryError("halfway")
        return incoming, None


@pytest.mark.parametrize("culprit", range(3), ids=HEADLINES)
def test_training_is_bit_identical_when_one_raises_halfway(culprit):
    calls = []

    def loss(module, batch):
        def fails():
            calls.append(module.global_step)
            return calls.count(2) > 8 and module.global_step == 2

        return cross_entropy(Failing.apply(module(batch[0]), fails), batch[1])

    callbacks = all_three(every=2)
    callbacks[culprit] = all_three(HeldOut(size=12, batch_size=6, loss=loss), every=2)[culprit]
    with pytest.warns(MeasurementWarning, match="halfway"):
        assert_identical(final_state(callbacks), final_state([]))
    history = callbacks[0].history
    for index, key in enumerate(HEADLINES):
        assert history.series(key)[0] == ([0, 3] if index == culprit else [0, 2, 3])
    assert "halfway" in history.notes(HEADLINES[culprit])[2]


def test_two_ranks_share_the_chains_and_give_the_values_of_one(tmp_path):
    def run(folder, **options):
        callbacks = all_three(HeldOut(blobs(12), batch_size=6), dirpath=folder, strict=True)
        trainer = make_trainer(callbacks, max_steps=1, **options)
        trainer.fit(Classifier(Net), DataLoader(blobs(), 16))
        history = History.load(tmp_path / folder)
        return [history.first(key)[1] for key in (*HEADLINES, "llc_stderr/val")]

    with mock.patch.dict(os.environ, {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}):
        two = run("two", devices=2, strategy=DDPStrategy(start_method="fork"))
    assert two == pytest.approx(run("one"), rel=1e-3)


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_from_yaml(tmp_path):
    (tmp_path / "config.yaml").write_text("""
    trainer:
      max_steps: 1
      logger: false
      enable_checkpointing: false
      callbacks:
        - class_path: geomcallbacks.HessianSpectrum
          init_args: {k: 2, parameters: [net.4], density_probes: 0, every: 5, name: head}
        - class_path: geomcallbacks.LLC
          init_args: {draws: 4, step_size: 1e-4, localization: 100, nbeta: auto, sampler: rmsprop}
        - class_path: geomcallbacks.GradientRank
          init_args: {parameters: "*.bias", held_out: {size: 6}}
    """)
    cli = LightningCLI(
        ConfigurableClassifier, args=["fit", "-c", "config.yaml"], save_config_callback=None
    )
    history = History.load(cli.trainer.default_root_dir)
    assert history.series("llc_step_size/val")[1] == [1e-4, 1e-4]
    assert all(history.last(key) for key in ("head/hessian_top_2/val", *HEADLINES[1:]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: LLC(step_size=-1), "LLC: step_size must be positive"),
        (lambda _: LLC(draws=1), "draws"),
        (lambda _: LLC(sampler="adam"), "'sgld' or 'rmsprop'"),
        (lambda _: HessianSpectrum(trace_probes=1), "standard error"),
        (lambda _: HessianSpectrum(curvature="fisher"), "gauss_newton"),
        (lambda _: GradientRank(memory_gb="lots"), "memory_gb"),
        (lambda b: HessianSpectrum(HeldOut(b), parameters="net.2.bias"), "k=5 for 4 weights"),
        (lambda b: LLC(HeldOut(b), parameters="net.2.wieght"), "Did you mean 'net.2.weight'"),
        (lambda b: LLC(HeldOut(b), parameters=nn.Conv2d), "no parameters in 'Conv2d'"),
        (lambda b: LLC(HeldOut(b), parameters=[]), "No parameter"),
        (lambda b: GradientRank(HeldOut(b[0])), "no loss"),
        (lambda b: LLC(HeldOut(b, loss=lambda m, b: m(b[0]).sum().item())), "doesn't depend"),
    ],
)
def test_mistakes_are_named_before_training(make, message):
    net, batch = mlp()
    with pytest.raises(SetupError, match=message):
        measure(net, make(batch))


def test_scripted_parameters_are_refused_with_a_way_out():
    net, batch = mlp()
    net[0] = torch.jit.script(net[0])
    before = net[0].weight.clone()
    with pytest.raises(SetupError, match="TorchScript"):
        measure(net, LLC(HeldOut(batch)))
    assert measure(net, LLC(HeldOut(batch), parameters="net.2", draws=4))["llc"]
    assert torch.equal(net[0].weight, before)
    assert net[0].weight.requires_grad
