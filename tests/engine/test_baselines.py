"""Resumes with other settings or data, and of runs that were complete."""

import warnings

import pytest
import torch
from kit import Classifier, blobs, fit
from torch.utils.data import TensorDataset

from geomcallbacks import LLC, HeldOut, History, MeasurementWarning, geometry_suite, replay
from geomcallbacks.detection import summarize


def train(steps, held_out=None, again=False, **options):
    suite = geometry_suite(held_out or HeldOut(blobs(70, 1)), every=3, **options)
    resumed = {"ckpt_path": "18.ckpt"} if again or steps > 18 else {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(suite, Classifier(lr=1e-4), max_steps=steps, **resumed)
    trainer.save_checkpoint(f"{steps}.ckpt")
    said = [str(each.message) for each in caught if each.category is MeasurementWarning]
    return suite[0].history, " ".join(said)


def alike():
    x, y = blobs(70, 1).tensors
    return TensorDataset(x[:1] + 0.01 * x, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "announced"),
    [
        ({"layer": "output"}, "layers changed from net.4.input to output"),
        ({"held_out": HeldOut(alike())}, "the examples"),
        ({"held_out": HeldOut(blobs(70, 1), size=9)}, "the examples"),
    ],
)
def test_a_changed_meaning_starts_a_new_baseline_and_raises_no_collapse(change, announced):
    train(18)
    history, said = train(45, **change)
    values = dict(zip(*history.series("rankme/val"), strict=True))
    assert values[45] < 0.7 * values[18]
    assert announced in said and announced in history.notes("rankme/val")[21]
    assert history.baseline("rankme/val") == (21, values[21])
    for events in (history.events, replay(history).events, replay(history, patience=2).events):
        assert "collapse" not in [event.kind for event in events]
    assert summarize(history)[0].floor is None
    series = history.series("rankme/val")
    assert "collapse" in [event.kind for event in replay(*series).events]


def test_floors_and_first_values_start_anew():
    train(18, HeldOut(alike()))
    history, _ = train(24)
    floor = "rankme_floor/val/net.2.input"
    assert history.last(floor)[1] > 2 * history.first(floor)[1]
    assert history.last("probe_initial/val")[1] == history.baseline("probe_accuracy/val")[1]


def test_the_llcs_automatic_settings_are_chosen_again_for_other_weights():
    def localizations(parameters, steps, **resumed):
        llc = LLC(HeldOut(blobs(32)), parameters=parameters, every=2, chains=1, draws=4)
        fit([llc], Classifier(lr=1e-4), max_steps=steps, **resumed).save_checkpoint(f"{steps}.ckpt")
        return llc.history.series("llc_localization/val")[1]

    first, alone = localizations("net.0", 2), localizations("net.4", 1)
    with pytest.warns(MeasurementWarning, match="baseline"):
        resumed = localizations("net.4", 4, ckpt_path="2.ckpt")
    assert first[-1] != resumed[-1] == alone[-1]


def test_layers_that_stay_keep_their_baseline():
    train(18, layers=["net.0", "net.2"])
    history, _ = train(24, layers=["net.2", "net.3"])
    assert history.baseline("rankme_layers/val/net.2")[0] == history.baseline("rankme/val")[0] == 0
    assert history.baseline("top_down/val")[0] == 21


@pytest.mark.slow
def test_what_changes_no_meaning_is_not_announced():
    train(18)
    x, y = blobs(70, 1).tensors
    rounded, order = x * (1 + 1e-7 * torch.randn_like(x)), torch.randperm(70)
    same = HeldOut(TensorDataset(rounded[order], y[order]), batch_size=7)
    history, said = train(24, same, layer="net.4.input")
    assert (said, history.info("baseline")) == ("", [])


@pytest.mark.slow
def test_changed_groups_are_announced():
    train(18, HeldOut(groups={"a": blobs(70, 1), "b": blobs(70, 2)}))
    history, said = train(24, HeldOut(groups={"a": blobs(70, 1), "c": blobs(70, 3)}))
    assert "baseline from here: c. Gone: b." in said
    assert history.series("rankme/c")[0] == [21, 24]
    assert history.baseline("rankme/a")[0] == 0


def test_a_run_that_was_complete_keeps_its_history_and_sums_up(capsys):
    first, _ = train(18)
    table = capsys.readouterr().out.splitlines()[-2:]
    again, _ = train(18, again=True)
    assert again.entries == first.entries == History.load(".").entries
    assert capsys.readouterr().out.splitlines()[-2:] == table
