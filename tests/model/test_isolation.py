"""Training is bit-identical with and without the callbacks."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from kit import Classifier, blobs, fit, needs
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from geomcallbacks import BaseMeasure, HeldOut, geometry_suite
from geomcallbacks.model.isolation.contexts import tf32_allowed


class Augmented(Dataset):
    """Draws from every global generator, and from one of its own."""

    def __init__(self, data):
        self.data, self.own = data, np.random.default_rng(0)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        noise = random.random() + np.random.rand() + self.own.random() + torch.rand(8)
        return x + 0.1 * noise, y


class Touchy(Classifier):
    """Has every kind of state that a careless pass would disturb."""

    def __init__(self):
        super().__init__(
            lambda: nn.Sequential(
                nn.Linear(8, 16),
                nn.BatchNorm1d(16),
                nn.Dropout(0.3),
                nn.Linear(16, 16),
                nn.BatchNorm1d(16).eval(),
                nn.ReLU(inplace=True),
                nn.Linear(16, 3),
            )
        )
        self.shift = nn.Embedding(1, 8, max_norm=0.1)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.calls, self.outputs = 0, []

    def forward(self, x):
        self.calls += 1
        shift = self.shift(torch.zeros(len(x), dtype=torch.long))
        return self.net(x + shift + 1e-3 * self.calls + 0.01 * torch.randn_like(x))

    def validation_step(self, batch, _):
        logits = self(batch[0])
        self.outputs.append(1)
        self.accuracy.update(logits, batch[1])
        self.log_dict({"val_acc": self.accuracy, "seen": float(len(self.outputs))})
        return cross_entropy(logits, batch[1])


class TwoOptimizers(Touchy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.net, self.shift)]


class Checkpointed(Touchy):
    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False)


class Lazy(Classifier):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 3)))


def outcome(make_model, callbacks, **options):
    pl.seed_everything(0, verbose=False)
    model, logger = make_model(), CSVLogger("logs")
    train = DataLoader(Augmented(blobs()), 16, shuffle=True)
    generator = torch.Generator().manual_seed(0)
    val = DataLoader(Augmented(blobs(40, 1)), 16, shuffle=True, generator=generator)
    trainer = fit(callbacks, model, (train, val), max_epochs=2, logger=logger, **options)
    rows = np.genfromtxt(f"{logger.log_dir}/metrics.csv", delimiter=",", names=True)
    own = [name for name in rows.dtype.names if name.startswith(("train_", "val_", "seen"))]
    own = [name for name in own if not name.endswith("val")]  # ours, with their slash dropped
    return {
        "weights": model.state_dict(),
        "optimizers": [each.state_dict()["state"] for each in trainer.optimizers],
        "torch": [torch.get_rng_state(), generator.get_state()],
        "others": [np.random.rand(), random.random(), val.dataset.own.random()],
        "modes": [module.training for module in model.modules()],
        "logged": {n: rows[["step", n]][~np.isnan(rows[n])].tolist() for n in own},
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "options"),
    [
        (Touchy, {}),
        (Touchy, {"accumulate_grad_batches": 4}),
        (Touchy, {"precision": "bf16-mixed"}),
        (Touchy, {"precision": "bf16-true"}),
        (Touchy, {"val_check_interval": 2, "num_sanity_val_steps": 0}),
        (TwoOptimizers, {}),
        (Checkpointed, {}),
        (Lazy, {"num_sanity_val_steps": 0}),
    ],
)
def test_training_is_bit_identical(make_model, options):
    suite = geometry_suite(every=1, strict=True)
    measured, plain = outcome(make_model, suite, **options), outcome(make_model, [], **options)
    torch.testing.assert_close(measured, plain, rtol=0, atol=0)
    assert plain["logged"]["val_acc"] and len(suite[0].history.series("rankme/val")[0]) > 3


NOISE, JITTER = torch.Generator(), np.random.RandomState()


class Jittered(Augmented):
    def __getitem__(self, index):
        x, y = self.data[index]
        return x + JITTER.rand(), y


class NoisyFromOutside(Classifier):
    def __init__(self):
        super().__init__()
        NOISE.manual_seed(0)
        JITTER.seed(0)
        self.sobol = torch.quasirandom.SobolEngine(8)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=NOISE) + self.sobol.draw(len(x))
        return self.net(x + noise + JITTER.rand())


@pytest.mark.slow
def test_global_generators_and_quasirandom_engines_are_put_back():
    suite = geometry_suite(HeldOut(Jittered(blobs())), every=1, strict=True)
    measured, plain = outcome(NoisyFromOutside, suite), outcome(NoisyFromOutside, [])
    torch.testing.assert_close(measured, plain, rtol=0, atol=0)


class Drawing(BaseMeasure):
    titles = {"drawn": "a random number"}  # noqa: RUF012

    def prepare(self):
        self.offset = torch.rand(()) + np.random.rand()

    def collect(self, shared):
        random.random()

    def compute(self, shared):
        yield "drawn", self.offset + torch.rand(())


@pytest.mark.slow
def test_a_measure_may_draw_random_numbers_outside_its_pass():
    measure = Drawing(every=1, strict=True)
    torch.testing.assert_close(outcome(Touchy, [measure]), outcome(Touchy, []), rtol=0, atol=0)
    assert len(set(measure.history.series("drawn/val")[1])) == 1


@pytest.mark.slow
def test_the_users_validation_step_leaves_no_trace():
    suite = geometry_suite(HeldOut(loss="validation_step"), every=1, strict=True)
    torch.testing.assert_close(outcome(Touchy, suite), outcome(Touchy, []), rtol=0, atol=0)
    assert len(suite[0].history.series("heldout_loss/val")[0]) == 13


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::geomcallbacks.MeasurementWarning")
def test_a_pass_that_raises_halfway_leaves_no_trace():
    def forward(module, batch):
        output = module(batch[0])
        if module.global_step % 2:
            raise MemoryError
        return output

    suite = geometry_suite(HeldOut(forward=forward), every=1)
    torch.testing.assert_close(outcome(Touchy, suite), outcome(Touchy, []), rtol=0, atol=0)
    assert suite[0].history.series("rankme/val")[0] == list(range(0, 13, 2))


@pytest.mark.slow
def test_the_comparison_notices_a_careless_callback():
    class Careless(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            torch.rand(1)

    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            outcome(Touchy, [Careless()]), outcome(Touchy, []), rtol=0, atol=0
        )


@pytest.mark.slow
def test_a_compiled_model_is_measured_without_recompiling():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def run(callbacks):
        torch.compiler.reset()
        graphs.clear()
        model = Classifier()
        model.net = torch.compile(model.net, backend=backend)
        fit(callbacks, model)
        return len(graphs), model.state_dict()

    suite = geometry_suite(every=2, strict=True)
    torch.testing.assert_close(run(suite), run([]), rtol=0, atol=0)
    assert graphs and "rankme_layers/val/net.4.input" in suite[0].history


@pytest.mark.slow
def test_activation_measures_copy_no_weights():
    model, addresses = Classifier(), set()

    def forward(module, batch):
        addresses.update(parameter.data_ptr() for parameter in module.parameters())
        return module(batch[0])

    fit(geometry_suite(HeldOut(forward=forward), every=4), model)
    assert addresses == {parameter.data_ptr() for parameter in model.parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("newer_api", [False, pytest.param(True, marks=needs(torch="2.9"))])
def test_tf32_is_off_while_measuring_and_back_afterwards(newer_api):
    matmul, cudnn, seen = torch.backends.cuda.matmul, torch.backends.cudnn, set()

    def allowed():
        if hasattr(cudnn, "conv"):
            return matmul.fp32_precision != "ieee", cudnn.conv.fp32_precision != "ieee"
        return matmul.allow_tf32, cudnn.allow_tf32

    def forward(module, batch):
        seen.add(allowed())
        return module(batch[0])

    try:
        if newer_api:
            matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("high")
        fit(geometry_suite(HeldOut(forward=forward), strict=True), max_steps=1)
        assert seen == {(False, False)}
        assert allowed() == (True, True) == tf32_allowed() and cudnn.allow_tf32
        assert newer_api or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
