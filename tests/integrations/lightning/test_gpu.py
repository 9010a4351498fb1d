"""These skip without CUDA."""

import warnings

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, fit, loaders
from torch import nn

from geomcallbacks import LLC, HeldOut, HessianSpectrum, LayerwiseCollapse, geometry_suite

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 16, num_layers=2, dropout=0.3, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.lstm(x.unflatten(1, (4, 2)))[0][:, -1])


def with_dropout():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 3))


@pytest.mark.parametrize(
    ("make_net", "precision"), [(with_dropout, "16-mixed"), (Recurrent, "32-true")]
)
def test_training_is_bit_identical(make_net, precision):
    def outcome(callbacks):
        pl.seed_everything(0, verbose=False)
        model = Classifier(make_net)
        fit(callbacks, model, accelerator="cuda", devices=1, precision=precision)
        return model.state_dict(), torch.cuda.get_rng_state()

    rare = {"every": 4, "strict": True}
    landscape = [HessianSpectrum(k=1, **rare), LLC(chains=2, draws=20, **rare)]
    suite = geometry_suite(every=1, strict=True)
    torch.testing.assert_close(outcome(suite + landscape), outcome([]), rtol=0, atol=0)
    for key in ("rankme/val", "hessian_top/val", "llc/val"):
        assert suite[0].history.last(key)[0] == 8


def test_tf32_does_not_reach_the_spectra():
    def initial_rank(**options):
        suite = geometry_suite(strict=True)
        fit(suite, max_steps=1, **options)
        return suite[0].history.first("rankme/val")[1]

    on_cpu = initial_rank()
    torch.set_float32_matmul_precision("high")
    try:
        assert initial_rank(accelerator="cuda", devices=1) == pytest.approx(on_cpu, rel=1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_reading_layers_does_not_wait_for_the_device():
    syncs = []

    def forward(module, batch):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            output = module(batch[0])
            torch.cuda.set_sync_debug_mode("default")
        syncs.extend(each for each in caught if "synchronizing" in str(each.message))
        return output

    layers = LayerwiseCollapse(HeldOut(forward=forward), strict=True)
    fit([layers], data=loaders(), accelerator="cuda", devices=1, max_steps=1)
    assert layers.history.keys() and not syncs
