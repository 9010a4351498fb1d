"""Passes in training's precision, and their repetition in float32."""

from unittest import mock

import pytest
import torch
from kit import Classifier, fit
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from geomcallbacks import HeldOut, LayerwiseCollapse, LinearProbe, RankMe, TaskAccuracy
from geomcallbacks.model import task

pytestmark = pytest.mark.slow

WIDTH, ROWS, BATCH = 64, 256, 32


class Counted(nn.Linear):
    """Notes the precision of each pass that measures."""

    passes = mock.Mock()  # a list would be put back

    def forward(self, x):
        output = super().forward(x)
        if not self.training and len(x) == BATCH:
            Counted.passes(output.dtype)
        return output


def network(rank=WIDTH, offset=0.0):
    torch.manual_seed(0)
    net = nn.Sequential(Counted(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, 4))
    net[1].weight.data = torch.randn(WIDTH, rank) @ torch.randn(rank, WIDTH) / WIDTH
    net[0].bias.data += offset
    return net


def measured(net, precision, make, batch_size=BATCH):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(ROWS, WIDTH, generator=generator)
    data = TensorDataset(x, x[:, :4].argmax(1))
    callbacks = make(HeldOut(data, batch_size=batch_size), every=1, strict=True)
    Counted.passes.reset_mock()
    model = Classifier(lambda: net, lr=0.0)
    fit(callbacks, model, [DataLoader(data, 8)], precision=precision, max_steps=1)
    history = callbacks[0].history
    values = {key: history.last(key)[1] for key in history.keys() if history.last(key)}  # noqa: SIM118
    latest = Counted.passes.call_args_list[-2 * ROWS // BATCH - 1 :]
    return values, [latest.count(mock.call(dtype)) for dtype in DTYPES], history


DTYPES = (torch.bfloat16, torch.float32)


def suite(held_out, **options):
    return [
        LayerwiseCollapse(held_out, layers=["net.0", "net.1"], **options),
        RankMe(held_out, layer="net.1", **options),
        LinearProbe(held_out, layers="net.0", **options),
        TaskAccuracy(held_out, **options),
    ]


def test_a_healthy_model_repeats_one_micro_batch_and_is_within_a_percent():
    exact, *_ = measured(network(), "32-true", suite)
    rough, (half, full), history = measured(network(), "bf16-mixed", suite)
    assert (half, full) == (15, 2)  # of the last 17 passes, in two measurements
    for key in (
        "rankme_layers/val/net.0",
        "rankme/val",
        "rankme_covariance/val",
        "heldout_loss/val",
    ):
        assert rough[key] == pytest.approx(exact[key], rel=0.01)
        assert rough[key] != exact[key]
        assert not history.notes(key)


def test_micro_batches_of_one_example_need_no_second_pass():
    exact, rough = (measured(network(), each, suite, 1)[0] for each in ("32-true", "bf16-mixed"))
    assert exact["rankme/val"] != rough["rankme/val"] == pytest.approx(exact["rankme/val"], 0.01)


@pytest.mark.parametrize("rank", [1, 2, 4, 16])
def test_a_collapsed_layer_is_repeated_in_float32_and_the_others_are_not(rank):
    exact, *_ = measured(network(rank), "32-true", suite)
    rough, *_ = measured(network(rank), "bf16-mixed", suite)
    assert rough["rankme/val"] == exact["rankme/val"] <= rank + 0.01
    assert rough["rankme_layers/val/net.0"] != exact["rankme_layers/val/net.0"]


@pytest.mark.parametrize("rank", [24, 32, 40, 48, 56])
def test_a_layer_at_the_edge_of_the_rule_is_within_a_percent(rank):
    exact, rough = (measured(network(rank), each, suite)[0] for each in ("32-true", "bf16-mixed"))
    assert rough["rankme/val"] == pytest.approx(exact["rankme/val"], rel=0.01)


def test_differences_that_rounding_would_swallow_are_read_in_float32():
    exact, *_ = measured(network(offset=1000), "32-true", suite)
    rough, *_ = measured(network(offset=1000), "bf16-mixed", suite)
    assert exact["probe_accuracy/val"] > 0.45  # chance is 0.25
    for key in ("probe_accuracy/val", "rankme_covariance/val", "spread/val"):
        assert rough[key] == exact[key]


def test_an_overflow_in_a_later_micro_batch_is_not_taken_for_divergence():
    class Overflowing(nn.Module):
        def forward(self, x):
            is_late = (
                len(x) == BATCH and Counted.passes.mock_calls[-3:] == [mock.call(DTYPES[0])] * 3
            )
            return x * torch.inf if is_late else x

    def run(precision):
        net = network()
        return measured(nn.Sequential(net[0], Overflowing(), net[2]), precision, suite)[0]

    assert run("bf16-mixed") == run("32-true")


class WidestSoftmax(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "softmax" in str(func):
            self.rows = max(self.rows, len(args[0]))
        return func(*args, **kwargs or {})


def test_a_large_vocabulary_is_scored_in_chunks(monkeypatch):
    monkeypatch.setattr(task, "_SCORES_AT_ONCE", 4 * 5)
    net, watch = network(), WidestSoftmax()
    callback = TaskAccuracy(HeldOut(batch := (torch.randn(ROWS, WIDTH), torch.arange(ROWS) % 4)))
    fit([callback], Classifier(lambda: net, lr=0.0), [DataLoader(TensorDataset(*batch), 8)])
    model = callback.bound.model
    with model.isolated(), watch:
        next(model.micro_batches("val")).loss()
    assert watch.rows == 5
    expected = float(cross_entropy(net(batch[0]), batch[1]).detach())
    assert callback.history.last("heldout_loss/val")[1] == pytest.approx(expected)
