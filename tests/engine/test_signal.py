"""Which form of RankMe the detector follows by default."""

import pytest
import torch
from kit import blobs, small_mlp
from torch import nn

import geomcallbacks as g
from geomcallbacks.detection import summarize

TOKENS = (torch.arange(24)[:, None] + torch.arange(7)) % 9


def language_model():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
    return nn.Sequential(nn.Embedding(9, 8), nn.Sequential(*blocks), nn.Linear(8, 9))


def followed(monitor):
    monitor.step()
    monitor.close()
    assert {"rankme/val", "rankme_covariance/val"} <= set(monitor.history.keys())
    return summarize(monitor.history)[0].keys["signal"]


def on_tokens(*others, **options):
    suite = g.geometry_suite(g.HeldOut((TOKENS[:, :-1], TOKENS[:, 1:]), **options))
    return g.Monitor(language_model(), [*suite, *others])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "key"),
    [("auto", "rankme_covariance"), ("answer", "rankme_covariance"), ("mean", "rankme")],
)
def test_the_states_of_tokens_are_centred(pool, key):
    assert followed(on_tokens(pool=pool)) == f"{key}/val"


def test_a_classifiers_are_not():
    assert followed(g.Monitor(small_mlp(), g.geometry_suite(g.HeldOut(blobs())))) == "rankme/val"


def test_a_resume_keeps_the_signal_that_the_run_began_with():
    first, resumed = on_tokens(g.PhaseDetector(signal="rankme")), on_tokens()
    assert followed(first) == "rankme/val"
    resumed.load_state_dict(first.state_dict())
    assert followed(resumed) == "rankme/val"
