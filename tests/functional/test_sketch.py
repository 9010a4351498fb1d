"""Wide layers, at a size that a dense float64 decomposition can check."""

import pytest
import torch

from geomcallbacks.functional import alpha_req, condition_number, rankme, spectrum

pytestmark = pytest.mark.slow


def activations(kind, rows, columns):
    noise, weights = (
        torch.randn(size, generator=torch.Generator().manual_seed(seed))
        for seed, size in enumerate([(rows, 600), (600, columns)])
    )
    return {
        "relu": lambda: (noise @ weights).relu(),
        "decaying": lambda: (noise / torch.arange(1, 601) @ weights).tanh() + 3,
        "collapsed": lambda: noise[:, :3] @ weights[:3] + 1e-3 * (noise @ weights).sin(),
        "low rank": lambda: noise[:, :300] @ weights[:300],
        "huge": lambda: 1e25 * (noise @ weights).relu(),
    }[kind]()


def exact_rank(weights):
    return float(torch.special.entr(weights / weights.sum()).sum().exp())


@pytest.fixture(autouse=True)
def _narrow_limit(monkeypatch):
    monkeypatch.setattr(spectrum, "_LARGEST_EXACT", 512)


@pytest.mark.parametrize("shape", [(1200, 900), (800, 1300)])
@pytest.mark.parametrize("kind", ["relu", "decaying", "collapsed", "low rank", "huge"])
def test_a_sketch_is_within_its_stated_error(kind, shape):
    z = activations(kind, *shape)
    plain, centered = (
        torch.linalg.svdvals(x) for x in (z.double(), z.double() - z.double().mean(0))
    )
    found = rankme(z)
    assert "sketch" in found.note
    assert found == pytest.approx(exact_rank(plain), rel=0.01)
    assert rankme(z, "covariance") == pytest.approx(exact_rank(centered**2), rel=0.01)


def test_a_sketch_of_dead_or_diverged_rows_and_what_it_cannot_tell():
    assert rankme(torch.zeros(600, 600)) == 0
    assert rankme(torch.ones(600, 600)) == pytest.approx(1, abs=0.01)
    assert rankme(torch.ones(600, 600), "covariance") == 0
    with pytest.raises(ValueError, match="diverged"):
        rankme(torch.full((600, 600), torch.nan))
    z, before = activations("relu", 600, 600), torch.get_rng_state()
    assert "too wide" in condition_number(z).note
    assert alpha_req(z) == alpha_req(z) and torch.equal(before, torch.get_rng_state())
