"""Which examples are measured on, and that callbacks share them."""

import itertools
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, blobs, fit, last, loaders, reference_rankme
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from geomcallbacks import HeldOut, RankMe, TaskAccuracy, geometry_suite
from geomcallbacks.functional import accuracy, chance_level

INPUTS, LABELS = blobs(70, 1).tensors


@dataclass
class Named:
    x: torch.Tensor
    labels: torch.Tensor


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(INPUTS, LABELS, strict=True))


def initial_values(held_out, data=None, model=None):
    callbacks = [RankMe(held_out), TaskAccuracy(held_out)]
    fit(callbacks, model, data, max_steps=1, limit_val_batches=0)
    history = callbacks[0].history
    keys = set(history.keys()) - {"val_acc/val"}  # the step takes only some forms
    values = {key: history.first(key)[1] for key in keys if history.first(key)}
    assert {"rankme", "heldout_accuracy"} <= {key.partition("/")[0] for key in values}
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        (INPUTS, LABELS),
        (INPUTS.numpy(), LABELS.numpy()),
        {"x": INPUTS, "labels": LABELS},
        Named(INPUTS, LABELS),
        TensorDataset(INPUTS, LABELS),
        DataLoader(TensorDataset(INPUTS, LABELS), 9, shuffle=True, drop_last=True),
        Endless(),
        DataLoader(Endless(), 16),
    ],
)
def test_every_form_of_the_same_data_gives_the_same_values(source):
    expected = initial_values(None)
    assert initial_values(HeldOut(source, size=70)) == pytest.approx(expected, rel=1e-5)


def test_a_class_sorted_set_is_sampled():
    order = LABELS.argsort()
    values = initial_values(HeldOut(TensorDataset(INPUTS[order], LABELS[order]), size=20))
    assert values["heldout_chance/val"] < 0.6


@pytest.mark.slow
def test_a_sampler_that_defines_the_split_is_honoured():
    split = DataLoader(TensorDataset(INPUTS, LABELS), 8, sampler=SubsetRandomSampler(range(30)))
    expected = initial_values(HeldOut((INPUTS[:30], LABELS[:30])))
    assert initial_values(None, (loaders()[0], split)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("wrap", "names"), [(list, ["val0", "val1"]), (dict, ["a", "b"])])
def test_several_validation_loaders_become_groups(wrap, names):
    both = {"a": DataLoader(blobs(30, 2), 8), "b": loaders()[1]}
    values = initial_values(None, (loaders()[0], both if wrap is dict else list(both.values())))
    assert values[f"rankme/{names[1]}"] == initial_values(None)["rankme/val"]
    assert values[f"rankme/{names[0]}"] != values[f"rankme/{names[1]}"]


@pytest.mark.slow
def test_a_datamodules_transfer_hooks_apply_as_in_validation():
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loaders()[0]

        def val_dataloader(self):
            return loaders()[1]

        def on_after_batch_transfer(self, batch, _):
            return batch[0] * (0 if self.trainer.training else -3), batch[1]

    expected = initial_values(HeldOut((-3 * INPUTS, LABELS)))
    assert initial_values(None, [Data()]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_callbacks_share_one_pass_and_one_decomposition_in_any_order(monkeypatch):
    passes, decompositions = [], []
    eigvalsh = torch.linalg.eigvalsh
    monkeypatch.setattr(torch.linalg, "eigvalsh", lambda m: decompositions.append(1) or eigvalsh(m))

    def forward(module, batch):
        passes.append(module.global_step)
        return module(batch[0])

    def values(order):
        suite = geometry_suite(HeldOut(forward=forward), every=2)
        suite[1].held_out = HeldOut(forward=forward)  # equal, but another object
        fit(suite[::order], max_steps=2)
        return suite[0].history.to_frame().set_index(["key", "step"]).sort_index()

    first = values(1)
    assert passes.count(2) == len(loaders()[1])
    assert len(decompositions) == 2 * 3  # steps × (two layers uncentred, and the headline centred)
    assert first.equals(values(-1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "by_hand"),
    [
        ("first", lambda states, real: states[:, 0]),
        ("last", lambda states, real: states[range(len(states)), real.sum(1) - 1]),
        ("mean", lambda states, real: (states * real[..., None]).sum(1) / real.sum(1)[:, None]),
        ("tokens", lambda states, real: states[real]),
        ("answer", lambda states, real: states[:, 1:3].flatten(0, 1)),
        ("prompt", lambda states, real: states[:, 1]),
        (lambda output, batch: output.amax(1), lambda states, real: states.amax(1)),
    ],
)
def test_pooling(pool, by_hand):
    generator = torch.Generator().manual_seed(0)
    real = torch.arange(6) < torch.randint(3, 7, (40, 1), generator=generator)
    tokens = torch.randint(30, (40, 6), generator=generator)
    labels = torch.full_like(tokens, -100).index_fill(1, torch.tensor([1, 2]), 1)
    batch = {"tokens": tokens, "attention_mask": real.long(), "labels": labels}
    model = Classifier()
    model.embedding = nn.Embedding(30, 8)
    held_out = HeldOut(batch, pool=pool, forward=lambda m, b: m(m.embedding(b["tokens"])))
    rank = RankMe(held_out, layer="net.2")
    fit([rank], model, max_steps=1)
    expected = reference_rankme(by_hand(model.net[:3](model.embedding(tokens)), real))
    assert last(rank.history, "rankme/val") == pytest.approx(expected, rel=1e-4)


def test_exact_match_and_its_chance():
    targets = torch.tensor([[1, 2, -100], [-100, 1, 2], [3, 3, 3], [-100, -100, -100]])
    predictions = torch.tensor([[1, 2, 0], [0, 1, 0], [3, 3, 3], [0, 0, 0]])
    assert accuracy(predictions, targets, "sequence") == pytest.approx(2 / 3)
    assert accuracy(predictions, targets) == pytest.approx(6 / 7)
    assert chance_level(targets, "sequence") == pytest.approx(2 / 3)
    assert chance_level(targets) == pytest.approx(3 / 7)
