"""The one line never ends a fit: not for want of data, not in a copy, and not by its own faults."""

import copy
import itertools
import pickle
import random
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from kit import Classifier, blobs, fit, last, loaders, reference_rankme, small_mlp
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import geomcallbacks as g
from geomcallbacks.integrations.transformers import GeometryCallback

pytestmark = pytest.mark.slow

PACKAGE = str(Path(g.__file__).parent)
# What undoes a pass can't be expected to survive an error of its own.
UNDOING = ("isolation", "interrupts", "errors.py", "console.py", "credentials.py")


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_without_validation_data_it_measures_on_training_batches_and_says_so(capsys):
    suite = g.geometry_suite(strict=True)
    model = fit(suite, data=loaders()[:1]).model
    assert "measured on training batches, as the group 'train'" in capsys.readouterr().out
    expected = reference_rankme(model.net[:4](blobs().tensors[0]))
    assert last(suite[0].history, "rankme/train") == pytest.approx(expected, rel=1e-4)
    assert_same(model.state_dict(), fit([], data=loaders()[:1]).model.state_dict())


class Stream(IterableDataset):
    """What has been read from it is gone."""

    def __init__(self, as_example=tuple):
        self.examples = map(as_example, (each for each in blobs(2000)))

    def __iter__(self):
        return self.examples


@pytest.mark.parametrize(("horizon", "kept"), [({"max_steps": 60}, 3), ({"max_epochs": 1}, 2)])
def test_a_stream_loses_no_batch(horizon, kept):
    def train(callbacks):
        batches = DataLoader(Stream(), 16)
        return fit(
            callbacks, data=[batches if kept == 3 else itertools.islice(batches, 2)], **horizon
        ).model

    model = train(suite := g.geometry_suite(strict=True))
    assert_same(model.state_dict(), train([]).state_dict())
    expected = reference_rankme(model.net[:4](blobs(2000).tensors[0][: 16 * kept]))
    assert last(suite[0].history, "rankme/train") == pytest.approx(expected, rel=1e-4)


def test_a_stream_loses_no_batch_under_hugging_faces_trainer():
    class Net(nn.Sequential):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    def train(callbacks):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            "run", max_steps=40, use_cpu=True, report_to=[], save_strategy="no"
        )
        data, model = Stream(lambda pair: {"x": pair[0], "labels": pair[1]}), Net(*small_mlp())
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.train()
        assert "training_step" not in vars(trainer)
        return model

    model = train([geometry := GeometryCallback(g.geometry_suite(strict=True))])
    assert_same(model.state_dict(), train([]).state_dict())
    expected = model(*blobs(2000)[:16])["loss"].item()
    assert last(geometry.history, "heldout_loss/train") == pytest.approx(expected, rel=1e-4)


def test_a_model_that_nothing_can_run_is_left_out_with_a_remedy_that_works():
    class Opaque(Classifier):
        def training_step(self, batch, _):
            assert self.trainer.training
            return super().training_step(batch, _)

        def forward(self, x, scale=None):
            return self.net(x) * (scale or self.trainer.training or None)

    with pytest.warns(g.MeasurementWarning, match=r"HeldOut\(forward=") as caught:
        assert fit(g.geometry_suite(), Opaque(), limit_val_batches=0).global_step == 8
    assert sum(each.category is g.MeasurementWarning for each in caught) == 1
    suite = g.geometry_suite(g.HeldOut(forward=lambda module, batch: module.net(batch[0])))
    with warnings.catch_warnings(record=True):
        fit(suite, Opaque(), limit_val_batches=0)
    assert suite[0].history.last("heldout_accuracy/val")[0] == 8
    with pytest.raises(g.SetupError, match="forward="):
        fit(g.geometry_suite(strict=True), Opaque(), limit_val_batches=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_users_callbacks_lead_to_the_history_of_a_librarys_copies(duplicate):
    suite = g.geometry_suite()
    copies, unused = duplicate(duplicate(suite)), duplicate(suite)
    fit(copies)
    assert all(each.history is copies[0].history for each in suite)
    assert "rankme/val" in suite[0].history and not unused[0].history.keys()


def test_a_model_that_was_saved_with_its_callbacks_loads_as_weights_only(tmp_path):
    own = [g.LLC(every=[99]), g.PhaseDetector(stop_on="acquired"), g.KNNProbe(every=g.Epochs(1))]
    fit(suite := [*g.geometry_suite(g.HeldOut(size=32), every=4), *own[1:]])
    torch.save({"callbacks": [*suite, own[0]]}, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=True)["callbacks"]
    fit(loaded[:-1])
    assert loaded[0].history.series("rankme/val") == suite[0].history.series("rankme/val")


class Saboteur:
    """Counts the calls that the package makes, of its own code or any other, and fails one."""

    def __init__(self, victim=None, error=None):
        self.victim, self.error, self.calls = victim, error, 0

    def __call__(self, frame, event, _):
        caller = frame.f_back
        if caller.f_code.co_filename.startswith(PACKAGE) and self._is_fair(frame):
            self.calls += 1
            if self.calls == self.victim:
                raise self.error("sabotage")

    @staticmethod
    def _is_fair(frame):
        """Not while something is being undone, nor as a shield is being put up."""
        if frame.f_code.co_flags & 0x20 or frame.f_code.co_name in (
            "__exit__",
            "helper",
            "__enter__",
        ):
            return False
        if any(
            part in each.f_code.co_filename for each in (frame, frame.f_back) for part in UNDOING
        ):
            return False
        is_in_a_hook = False
        while frame := frame.f_back:
            code = frame.f_code
            if code.co_name == "__exit__":
                return False
            is_in_a_hook |= code.co_name.startswith("on_") and "adapter.py" in code.co_filename
        return is_in_a_hook


def noisy():
    return nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), *small_mlp())


def outcome(callbacks, saboteur=None):
    model = Classifier(noisy)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        sys.settrace(saboteur)
        try:
            trainer = fit(callbacks, model, max_steps=7, num_sanity_val_steps=0)
        finally:
            sys.settrace(None)
    modes = [each.training for each in model.modules()]
    return model.state_dict(), torch.get_rng_state(), modes, trainer.callback_metrics["val_acc"]


@pytest.fixture(scope="module")
def unbroken():
    counter = Saboteur()
    for _ in range(2):  # the first run also imports
        counter.calls = 0
        outcome(g.geometry_suite(every=3), counter)
    return counter.calls, outcome([])


@pytest.mark.parametrize("seed", range(40))
def test_an_error_at_any_point_of_setup_or_measuring_leaves_training_unchanged(seed, unbroken):
    (calls, expected), rng = unbroken, random.Random(seed)
    errors = [RuntimeError, KeyError, g.SetupError, OSError, MemoryError, AssertionError]
    saboteur = Saboteur(rng.randint(1, int(0.95 * calls)), rng.choice(errors))
    assert_same(outcome(g.geometry_suite(every=3), saboteur), expected)
    assert saboteur.calls == saboteur.victim
