"""On a GPU, each value that Python reads waits for the device."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from geomcallbacks import HeldOut, Monitor, geometry_suite

pytestmark = pytest.mark.slow

aten = torch.ops.aten
# These read LAPACK's status, to raise an error.
CHECKED = {aten._linalg_eigh, aten._linalg_svd, aten._linalg_check_errors}


class Waits(TorchDispatchMode):
    """It counts those on tensors that are already on the host too, so it errs upwards."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.index.Tensor:
            self.count += any(each is not None and each.dtype == torch.bool for each in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            self.count += func.overloadpacket in CHECKED or not tags.isdisjoint(func.tags)
        return func(*args, **kwargs or {})


class Copies(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.Tensor.cpu, torch.Tensor.tolist)
        return func(*args, **kwargs or {})


def reads(layers):
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(layers))
    model = nn.Sequential(nn.Embedding(20, 32), *blocks, nn.Linear(32, 20))
    tokens = torch.randint(20, (256, 9))
    suite = geometry_suite(HeldOut((tokens[:, :-1], tokens[:, 1:])), every=1, strict=True)
    with Monitor(model, suite, total_steps=2) as monitor, Waits() as waits, Copies() as copies:
        monitor.step()
    assert monitor.history.last_step(f"probe_layers/val/{layers}") == 1
    return waits.count + copies.count


def test_reads_are_few_and_do_not_grow_with_the_layers():
    few, many = reads(3), reads(12)
    assert 0 < many <= 100
    assert many == pytest.approx(few, abs=5)  # the slowest probe decides the rounds
