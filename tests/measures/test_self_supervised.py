"""LiDAR and the k-NN probe."""

from unittest import mock

import numpy as np
import pytest
import torch
from kit import Classifier, blobs, fit, last
from scipy.linalg import eigh
from scipy.stats import entropy
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import geomcallbacks as g
from geomcallbacks.functional import knn_accuracy, lidar

X, Y = blobs(90, 1).tensors


def reference_lidar(views):
    views = views.detach().double().numpy()
    between = np.cov(views.mean(1).T)
    within = np.mean([np.cov(each.T) for each in views], 0)
    ridge = 1e-4 * np.trace(between + within) / len(within) * np.eye(len(within))
    return np.exp(entropy(eigh(between, within + ridge)[0].clip(0)))


def test_lidar_counts_directions_of_signal_and_not_those_of_noise():
    torch.manual_seed(0)
    signal = torch.randn(2000, 1, 20) * (torch.arange(20) < 5)
    views = signal + torch.randn(2000, 50, 20) * torch.where(torch.arange(20) < 5, 0.1, 3)
    mixed = 1e-3 * views @ torch.linalg.qr(torch.randn(20, 20))[0]
    assert lidar(views) == pytest.approx(5, rel=0.02) and lidar(views).note is None
    assert lidar(mixed) == pytest.approx(reference_lidar(views), rel=1e-5)


def test_lidar_says_when_it_means_nothing():
    noise = torch.randn(500, 10, 8, generator=torch.Generator().manual_seed(0))
    assert "counts noise" in lidar(noise).note and "capped" in lidar(noise[:5]).note
    assert "all the same" in lidar(noise[:, :1].expand(-1, 3, -1)).note
    assert lidar(torch.ones(9, 2, 4)) == 0


class Jitter:
    """As a transform that training uses too, it has a generator of its own."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, batch):
        SEEN(view := batch[0] + torch.randn(batch[0].shape, generator=self.generator))
        return view, batch[1]


SEEN = mock.Mock()  # a list would be put back


def test_lidar_of_a_layer_from_views_that_are_the_same_at_every_step():
    jitter, held_out = Jitter(), g.HeldOut((X, Y), batch_size=30)
    before, measure = jitter.generator.get_state(), g.LiDAR(held_out, augment=jitter, views=4)
    SEEN.reset_mock()
    fit([measure], module := Classifier(), max_steps=1)
    views = [call.args[0] for call in SEEN.call_args_list]
    first, second = torch.stack(views).view(2, 3, 4, 30, 8).transpose(2, 3).flatten(1, 2)
    assert torch.equal(first, second) and torch.equal(jitter.generator.get_state(), before)
    expected = reference_lidar(module.net[:4](second))
    assert last(measure.history, "lidar/val") == pytest.approx(expected, rel=1e-4)


def test_an_augmentation_that_drops_the_rest_of_the_batch_is_refused():
    with pytest.raises(g.SetupError, match="Return the whole batch"):
        fit([g.LiDAR(augment=lambda batch: batch[0] + 1)])


@pytest.mark.slow
def test_the_knn_probe_is_scikit_learns_with_each_example_left_out():
    measure = g.KNNProbe(g.HeldOut(X, labels=lambda x: (x[:, 3] > 0).long()), k=5)
    fit([measure], module := Classifier())
    peer = KNeighborsClassifier(5, metric="cosine", weights=lambda far: np.exp((1 - far) / 0.07))
    states, labels = module.net[:4](X).detach().double(), (X[:, 3] > 0).long()
    expected = cross_val_score(peer, states, labels, cv=LeaveOneOut()).mean()
    assert last(measure.history, "knn_accuracy/val") == pytest.approx(expected)


def test_neither_the_order_of_equal_rows_nor_an_examples_other_tokens_help_the_vote():
    classes = torch.arange(90) // 30
    assert knn_accuracy(torch.ones(90, 4), classes) <= 1 / 3
    examples = torch.arange(90) // 3
    z = torch.randn(30, 16, generator=torch.Generator().manual_seed(0))[examples]
    assert knn_accuracy(z, classes, 2) == 1 and knn_accuracy(z, classes, 2, examples) < 0.6
