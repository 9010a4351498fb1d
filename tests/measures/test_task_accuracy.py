import pytest
from kit import blobs, fit

from geomcallbacks import HeldOut, TaskAccuracy


@pytest.mark.parametrize(("examples", "note"), [(16, "scored on only 16 examples"), (30, None)])
def test_an_accuracy_from_few_examples_is_in_doubt(examples, note):
    fit([accuracy := TaskAccuracy(HeldOut(blobs(examples)))], max_steps=1)
    assert accuracy.history.notes("heldout_accuracy/val").get(0) == note
