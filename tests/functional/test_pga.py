import math
import pickle

import numpy as np
import pytest
import torch
from functional.scipy_pga import prepared, rank_correlation, readout_basis, reference
from scipy.stats import rankdata

from geomcallbacks.functional import pga
from geomcallbacks.functional.anisotropy import condition_number, isotropy
from geomcallbacks.functional.pga import readout_agreement, subspace_pga
from geomcallbacks.functional.readout import Readout, random_subspaces


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def decaying(rows, width, seed=0):
    return normal(rows, width, seed=seed) * torch.arange(1, width + 1) ** -0.5 + 3


@pytest.mark.parametrize("removed", [0, 1, 10])
@pytest.mark.parametrize(("rows", "width"), [(40, 64), (90, 32)])
def test_matches_scipy_given_the_same_subspaces(rows, width, removed):
    hidden, unembedding = decaying(rows, width), normal(200, width, seed=1)
    bases = random_subspaces(width, 12, 30)
    found = subspace_pga(hidden, unembedding, k=12, remove_components=removed, subspaces=bases)
    expected = reference(hidden, unembedding, bases, removed)
    assert float(found) == pytest.approx(expected.pop("z"), abs=1e-8)
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, abs=1e-10)
    assert found.note is None


def test_matches_scipy_under_a_massive_direction_that_is_not_removed():
    hidden, unembedding = normal(50, 24), normal(99, 24, seed=1)
    hidden[:, 3] *= 1e4
    bases = random_subspaces(24, 6, 30)
    found = subspace_pga(hidden, unembedding, k=6, remove_components=0, subspaces=bases)
    assert found == pytest.approx(reference(hidden, unembedding, bases, 0)["z"], abs=1e-3)


def test_repeated_states_tie_as_in_scipy_and_are_noted():
    hidden, unembedding = normal(12, 16).repeat(4, 1), normal(50, 16, seed=1)
    bases = random_subspaces(16, 5, 30)
    found = subspace_pga(hidden, unembedding, k=5, subspaces=bases)
    assert found == pytest.approx(reference(hidden, unembedding, bases)["z"], abs=0.01)
    assert "12 distinct states" in found.note


@pytest.mark.parametrize("ranks", [pga._ranks_on_cpu, pga._ranks_on_device])
@pytest.mark.parametrize("decimals", [1, 12])
def test_both_ways_of_ranking_match_scipy(ranks, decimals):
    values = np.r_[np.random.default_rng(0).uniform(-1, 1, 1021).round(decimals), -1, 0, 1]
    assert ranks(torch.from_numpy(values)).tolist() == (rankdata(values) - 1).tolist()


@pytest.mark.slow
def test_an_unrelated_readout_gives_a_standard_normal_score():
    hidden, bases = decaying(40, 32), random_subspaces(32, 8)
    scores = [
        subspace_pga(hidden, normal(100, 32, seed=seed), k=8, subspaces=bases)
        for seed in range(1, 41)
    ]
    assert abs(np.mean(scores)) < 0.5
    assert 0.7 < np.std(scores) < 1.3


def test_dominant_directions_outside_the_readout_mask_its_alignment():
    hidden = normal(80, 40)
    hidden[:, :8] *= 3
    hidden[:, -4:] *= 20
    unembedding = torch.eye(40)[:8]
    masked = subspace_pga(hidden, unembedding, k=8)
    assert masked.is_detour
    assert masked.top_in_readout < 0.01
    assert subspace_pga(hidden, unembedding, k=8, remove_components=4) > 4


def test_scale_offset_and_row_order_do_not_matter_nor_is_global_randomness_used():
    hidden, unembedding = decaying(40, 16).double(), normal(50, 16, seed=1)
    before = torch.get_rng_state()
    scores = [
        subspace_pga(rows, unembedding, k=4, subspaces=30)
        for rows in (hidden, 1e-20 * hidden, hidden + 100, hidden.flip(0), hidden.numpy())
    ]
    assert scores == pytest.approx([scores[0]] * 5, abs=1e-8)
    assert torch.equal(before, torch.get_rng_state())
    assert pickle.loads(pickle.dumps(scores[0])).readout == scores[0].readout


def test_random_subspaces_favour_no_direction():
    bases = random_subspaces(6, 2, 2000)
    assert torch.allclose((bases @ bases.mT).mean(0), torch.eye(6) / 3, atol=0.03)


@pytest.mark.parametrize(
    "hidden", [torch.ones(40, 16), normal(40, 2) @ normal(2, 16), normal(2, 16)]
)
def test_states_without_a_geometry_are_a_gap(hidden):
    found = subspace_pga(hidden, normal(50, 16), k=4)
    assert math.isnan(found)
    assert "must leave two" in found.note
    assert not found.is_detour


def test_an_arbitrary_readout_is_noted():
    assert "tie" in subspace_pga(normal(40, 16), torch.eye(16), k=4, subspaces=30).note
    assert Readout.of(torch.eye(16)[:4], 4).note is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 16}, "below the width"),
        ({"k": 0}, "from 1 to 15"),
        ({"k": 2.5}, "integer"),
        ({"unembedding": normal(3, 16)}, "vocabulary"),
        ({"unembedding": normal(50, 2) @ normal(2, 16)}, "rank 2"),
        ({"unembedding": torch.zeros(50, 16)}, "rank 0"),
        ({"unembedding": normal(16, 50)}, "transpose"),
        ({"hidden": normal(4, 10, 16)}, "pool"),
        ({"hidden": torch.full((40, 16), math.nan)}, "NaN"),
        ({"remove_components": -1}, "at least 0"),
        ({"subspaces": 1}, "at least 2"),
        ({"subspaces": normal(30, 16, 5)}, r"\(16, 4\)"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        subspace_pga(
            **{"hidden": normal(40, 16), "unembedding": normal(50, 16), "k": 4} | arguments
        )


def test_agreement_matches_scipy_and_finds_what_two_models_share():
    shared = normal(60, 6)
    models = []
    for seed, width in ((1, 24), (2, 40)):
        rotation = torch.linalg.qr(normal(width, width, seed=seed + 10)).Q
        hidden = torch.cat([shared, normal(60, width - 6, seed=seed)], 1) @ rotation
        models.append((hidden, normal(30, 6, seed=seed + 20) @ rotation[:6]))
    found = readout_agreement(*models[0], *models[1], k=6)
    parts = [(prepared(hidden, 1)[0], readout_basis(weight, 6)) for hidden, weight in models]
    inside = rank_correlation(*(states @ basis for states, basis in parts))
    outside = rank_correlation(*(states - states @ basis @ basis.T for states, basis in parts))
    assert (found.inside, found.outside) == pytest.approx((inside, outside), abs=1e-8)
    assert found.inside > 0.8
    assert abs(found.outside) < 0.15
    assert 0 < found.random < 0.3
    with pytest.raises(ValueError, match="same examples"):
        readout_agreement(*models[0], models[1][0][:50], models[1][1], k=6)


def test_isotropy_and_condition_number_match_numpy():
    hidden = decaying(500, 12)
    eigenvalues = np.linalg.eigvalsh(np.cov(hidden.double().numpy().T))
    participation = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    assert isotropy(hidden) == pytest.approx((participation - 1) / 11)
    assert condition_number(hidden) == pytest.approx(math.sqrt(eigenvalues[-1] / eigenvalues[0]))
    assert isotropy(hidden).note is condition_number(hidden).note is None
    assert "20 rows" in isotropy(normal(20, 64)).note
    assert "20 rows" in condition_number(normal(20, 64)).note
    assert math.isnan(isotropy(torch.ones(9, 4)))
