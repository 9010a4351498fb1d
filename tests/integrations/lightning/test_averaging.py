import copy

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, fit

import geomcallbacks as g


class ScoredAtTheEnd(Classifier):
    def on_validation_epoch_end(self):
        self.log("score", 1.0)


class Averaging(pl.Callback):
    """Validates on other weights, in the hooks that most EMA callbacks use."""

    def on_validation_start(self, trainer, module):
        self.raw = copy.deepcopy(module.state_dict())
        module.load_state_dict({name: x / 2 for name, x in self.raw.items()})

    def on_validation_end(self, trainer, module):
        module.load_state_dict(self.raw)


@pytest.mark.parametrize("order", [1, -1])
def test_a_stop_on_a_validation_score_saves_the_raw_weights(order):
    detector = g.PhaseDetector(
        signal=None, behavior="score", patience=1, stop_on="acquired", dirpath="run"
    )
    fit([detector, Averaging()][::order], model := ScoredAtTheEnd(), max_epochs=3, max_steps=-1)
    saved = torch.load("run/checkpoints/stopped-step=6.ckpt")
    torch.testing.assert_close(saved["state_dict"], model.state_dict())
