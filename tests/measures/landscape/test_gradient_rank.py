import pytest
import torch
from measures.landscape.landscape_kit import Dense, cnn, measure, mlp, transformer
from torch import nn
from torch.nn.functional import cross_entropy

from geomcallbacks import GradientRank, HeldOut, SetupError
from geomcallbacks.functional.landscape.gradients import (
    CountSketch,
    gradient_covariance_rank,
    gradient_rank,
)

pytestmark = pytest.mark.slow


def entropy_rank(matrix):
    values = torch.linalg.eigvalsh(matrix)
    shares = values[values > 1e-12 * values.max()] / values.sum()
    return float(torch.exp(-(shares * shares.log()).sum()))


def dense_ranks(net, batch, size):
    dense, counts = Dense(net, batch), (batch[1] != -100).reshape(len(batch[1]), -1).sum(1)
    scored = counts.nonzero().flatten().tolist()
    rows = torch.stack([dense.gradient(dense.weights, slice(i, i + 1)) for i in scored])
    slices = [slice(first, first + size) for first in range(0, len(counts), size)]
    means = torch.stack([dense.gradient(dense.weights, part) for part in slices])
    weights = torch.stack([counts[part].sum() for part in slices]).double()
    return entropy_rank(rows @ rows.T), entropy_rank(means.T.cov(aweights=weights))


@pytest.mark.parametrize("make", [mlp, cnn, transformer])
@pytest.mark.parametrize("per_example", [True, False])
def test_ranks_match_dense_gradients(make, per_example):
    net, batch = make()
    found = measure(net, GradientRank(HeldOut(batch, batch_size=3), per_example=per_example))
    rank, covariance_rank = dense_ranks(net, batch, 3)
    assert found["gradient_covariance_rank"] == pytest.approx(covariance_rank, rel=1e-4)
    assert found.get("gradient_rank") == (pytest.approx(rank, rel=1e-4) if per_example else None)


def test_a_sketch_covers_all_parameters_and_follows_the_seed():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(40, 200), nn.Tanh(), nn.Linear(200, 4))
    batch = torch.randn(20, 40), torch.randint(4, (20,))

    def rank(memory_gb, seed=0):
        held_out = HeldOut(batch, batch_size=4, seed=seed)
        return measure(net, GradientRank(held_out, memory_gb=memory_gb))["gradient_rank"]

    exact, sketched = rank(1), rank(0)
    assert sketched != exact
    assert sketched == pytest.approx(exact, rel=0.05)
    assert rank(0) == sketched != rank(0, seed=1)


def test_the_sketch_keeps_lengths_when_heavy_entries_are_a_block_apart():
    vector = torch.zeros(64 * 50)
    vector[::64] = 1
    sketches = (CountSketch(3200, 64, torch.manual_seed(s), vector.device) for s in range(50))
    lengths = [sketch(vector).square().sum() for sketch in sketches]
    assert torch.stack(lengths).mean() == pytest.approx(50, rel=0.08)
    assert torch.stack(lengths).std() < 50 * 2 / 64**0.5


def test_a_coupled_loss_has_only_the_covariance_rank():
    net, batch = mlp()

    def info_nce(module, batch):
        z = module(batch[0])
        return cross_entropy(z @ module(batch[0] + 0.1).T, torch.arange(len(z)))

    held_out = HeldOut(batch, batch_size=4, loss=info_nce)
    with pytest.raises(SetupError, match="per_example=False"):
        measure(net, GradientRank(held_out))
    found = measure(net, GradientRank(held_out, per_example=False))
    assert 1 < found["gradient_covariance_rank"] <= 5
    assert "couples" in found.notes["gradient_covariance_rank"]


def test_doubtful_ranks_say_why():
    torch.manual_seed(0)
    rows = torch.randn(6, 500)
    assert "capped" in gradient_rank(rows).note
    assert gradient_rank(1e-30 * rows) == pytest.approx(gradient_rank(rows))
    assert "zero" in gradient_rank(0 * rows).note
    assert "two batches" in gradient_covariance_rank(rows[:1]).note
    assert "the same" in gradient_covariance_rank(rows[:1].repeat(6, 1)).note
    with pytest.raises(ValueError, match="NaN"):
        gradient_rank(rows.log())
