"""RankMe, loss and accuracy on many kinds of model, against the model's own step."""

import re

import pytest
import torch
from kit import fit, last, reference_rankme
from model import pretrained_architectures  # noqa: F401
from model.architectures import CASES, SIZE, Steps
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader

from geomcallbacks import HeldOut, geometry_suite

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")


def trained(name, callbacks=lambda case: ()):
    torch.manual_seed(0)
    case = CASES[name]()
    loader = DataLoader(case.examples, SIZE, collate_fn=case.collate)
    trainer = fit(callbacks(case), Steps(case), [loader], max_steps=3)
    return case, trainer


def suite(case):
    held_out = HeldOut("train", **case.hint)
    return geometry_suite(held_out, every=99, layer=f"net.{case.layer}" if case.layer else None)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_numbers_are_those_of_the_models_own_step_and_training_is_the_same(name):
    case, trainer = trained(name, suite)
    history, module = trainer.callbacks[0].history, trainer.lightning_module.eval()
    [facts] = history.info("inferred")[0].data["held_out"]
    batch, outputs = case.collate(case.examples), []
    layer = module.get_submodule(facts["RankMe"].partition(";")[0])
    with layer.register_forward_hook(lambda *call: outputs.append(call[-1])), torch.no_grad():
        loss, answers, targets = case.step(case.net, batch)
    states = outputs[0][0] if type(outputs[0]) is tuple else outputs[0]
    assert isinstance(states, torch.Tensor | PackedSequence)
    expected = {"rankme": reference_rankme(case.rows(states, batch)), "heldout_loss": float(loss)}
    if answers is not None:
        expected["heldout_accuracy"] = float((answers == targets).float().mean())
    found = {metric: last(history, f"{metric}/train") for metric in expected}
    assert found == pytest.approx(expected, rel=1e-4)
    notes = (note for metric in expected for note in history.notes(f"{metric}/train").values())
    assert all(re.fullmatch(r"scored on only \d+ examples", note) for note in notes)
    assert "idle" not in facts["LinearProbe"]
    alone = trained(name)[0].net.state_dict()
    assert all(torch.equal(value, alone[key]) for key, value in case.net.state_dict().items())
