"""RankMe and α-ReQ against a float64 SVD."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from geomcallbacks.functional import alpha_req, fit_power_law, rankme, top_direction_share
from geomcallbacks.functional.spectrum import SpectrumAccumulator

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def planted(rows, columns, values, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (rows, columns))
    return torch.from_numpy(left * values @ right.T).float()


def reference(z, centered):
    matrix = z.double().numpy()
    values = np.linalg.svd(matrix - matrix.mean(0) if centered else matrix, compute_uv=False)
    return values**2 if centered else values


def entropy_rank(weights):
    shares = weights[weights > 0] / weights.sum()
    return math.exp(-(shares * np.log(shares)).sum())


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1500, 256), (160, 512), (256, 256)])
@pytest.mark.parametrize("alpha", [0.5, 1.0, 3.0])
def test_power_laws(shape, alpha):
    z = planted(*shape, np.arange(1.0, min(shape) + 1) ** (-alpha / 2)) + 0.01
    eigenvalues, ranks = reference(z, True), np.arange(12, 101)
    slope = np.polyfit(np.log(ranks), np.log(eigenvalues[ranks - 1]), 1, w=ranks**-0.5)[0]
    assert rankme(z) == pytest.approx(entropy_rank(reference(z, False)), rel=1e-4)
    assert rankme(z, "covariance") == pytest.approx(entropy_rank(eigenvalues), rel=1e-4)
    assert top_direction_share(z) == pytest.approx(eigenvalues[0] / eigenvalues.sum(), rel=1e-4)
    assert alpha_req(z) == pytest.approx(-slope, rel=1e-4)
    assert alpha_req(z) == pytest.approx(alpha, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [300, 2050])
def test_rank_two_at_width_2048(rows):
    z = planted(rows, 2048, np.ones(2))
    accumulator = SpectrumAccumulator()
    for part in z.split(50):
        accumulator.add(part)
    expected = entropy_rank(reference(z, False))
    assert rankme(accumulator.spectrum(False)) == pytest.approx(expected, rel=1e-4)
    alpha = alpha_req(accumulator.spectrum(True))
    assert math.isnan(alpha) and "rounding noise" in alpha.note


def test_doubtful_values_say_why():
    generator = torch.Generator().manual_seed(0)
    assert "capped by the sample count" in rankme(torch.randn(20, 200, generator=generator)).note
    assert "rounding noise" in rankme(planted(400, 300, np.ones(2)).bfloat16()).note
    cliff = planted(400, 200, np.where(np.arange(200) < 60, 1.0, 0.01))
    assert "poor power-law fit" in fit_power_law(cliff).alpha.note
    assert rankme(torch.randn(200, 20, generator=generator)).note is None


def test_bad_matrices():
    assert rankme(torch.zeros(5, 4)) == rankme(torch.ones(5, 4), "covariance") == 0
    with pytest.raises(ValueError, match="NaN or infinity"):
        rankme(torch.tensor([[1.0, math.nan], [0, 1]]))
    with pytest.raises(ValueError, match="Pool or flatten"):
        rankme(torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match="'singular' or 'covariance'"):
        rankme(torch.eye(3), "eigen")


@seeded
@given(st.integers(3, 60), st.integers(2, 40), st.floats(-6, 6), st.integers(0, 99), st.booleans())
def test_scale_and_rotation_change_nothing(rows, columns, exponent, seed, centered):
    rng, form = np.random.default_rng(seed), "covariance" if centered else "singular"
    z = torch.from_numpy(rng.normal(size=(rows, columns)) * rng.uniform(0.1, 2, columns))
    rotation = torch.from_numpy(np.linalg.qr(rng.normal(size=(columns, columns)))[0])
    rank = rankme(z, form)
    assert 1 <= rank <= min(rows - centered, columns) + 1e-6
    assert rankme(10**exponent * z @ rotation, form) == pytest.approx(rank, rel=1e-5)


@seeded
@given(st.integers(2, 90), st.integers(1, 12), st.integers(1, 30), st.booleans())
def test_pieces_and_merges_give_the_whole(rows, columns, piece, centered):
    z = 100 + torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)).double()
    halves = SpectrumAccumulator(), SpectrumAccumulator()
    for index, part in enumerate(z.split(piece)):
        halves[index % 2].add(part)
    halves[0].merge(halves[1].state())
    found = halves[0].spectrum(centered).values[: min(rows - centered, columns)].numpy()
    expected = reference(z, centered)[: len(found)]
    np.testing.assert_allclose(found**2 if centered else found, expected, rtol=1e-4)
