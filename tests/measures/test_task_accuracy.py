import pytest
import torch
from kit import blobs, fit

from geomcallbacks import HeldOut, Monitor, TaskAccuracy


@pytest.mark.parametrize(("examples", "note"), [(16, "scored on only 16 examples"), (30, None)])
def test_an_accuracy_from_few_examples_is_in_doubt(examples, note):
    fit([accuracy := TaskAccuracy(HeldOut(blobs(examples)))], max_steps=1)
    assert accuracy.history.notes("heldout_accuracy/val").get(0) == note


@pytest.mark.parametrize(
    ("shape", "said"), [((40,), "accuracy and loss"), ((40, 5), "accuracy per token and loss")]
)
def test_tokens_are_spoken_of_only_where_an_example_has_several(shape, said, capsys):
    held_out = HeldOut((torch.randn(*shape, 8), torch.randint(3, shape)))
    with Monitor(torch.nn.Linear(8, 3), [TaskAccuracy(held_out)], total_steps=1):
        assert said in capsys.readouterr().out
