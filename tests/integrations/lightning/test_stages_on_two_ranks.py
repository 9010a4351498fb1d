"""A window that an event opens and a resume interrupts, on two ranks."""

import os
from unittest import mock

import pytest
import torch
from integrations.lightning.freezing_models import make_batches, make_model, make_trainer
from lightning.pytorch.strategies import DDPStrategy

from geomcallbacks import EventFactorization, FreezeLayers, HeldOut, PhaseDetector

pytestmark = pytest.mark.slow

EVENTS = {
    "any": lambda output, batch: batch[1] >= 0,
    "exact": lambda output, batch: output.argmax(-1) == batch[1],
}


def train(steps, ckpt_path=None):
    """Returns what each rank saw."""
    [held_out] = make_batches(1, seed=5).dataset
    stages = EventFactorization(HeldOut(held_out, batch_size=5), events=EVENTS, every=1)
    trainer = make_trainer(
        FreezeLayers("middle", start="acquired", until=6),
        stages,
        PhaseDetector(signal=None, behavior="event_any", chance=0),
        max_steps=steps,
        accelerator="cpu",
        devices=2,
        use_distributed_sampler=False,
        strategy=DDPStrategy(start_method="fork", gradient_as_bucket_view=True),
    )
    model = make_model()
    model.train_dataloader = lambda: make_batches(seed=trainer.global_rank)

    def save():
        trainer.save_checkpoint("middle.ckpt")
        with torch.no_grad():
            right = int(EVENTS["exact"](model.eval()(held_out[0]), held_out).sum())
        found = {
            "moved": {layer: model.moved(layer) for layer in ("first", "middle")},
            "parameters": [parameter.detach() for parameter in model.parameters()],
            "right": right,
            "factor": stages.history.last("event_exact/val")[1],
            "count": stages.history.last("event_exact_count/val")[1],
        }
        torch.save(found, f"{steps}-{trainer.global_rank}.pt")

    model.on_train_end = save
    trainer.fit(model, ckpt_path=ckpt_path)
    return [torch.load(f"{steps}-{rank}.pt") for rank in (0, 1)]


def test_two_ranks_freeze_and_count_together():
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with mock.patch.dict(os.environ, loopback):
        before, after = train(4), train(8, "middle.ckpt")
    assert before[0]["moved"] == {"first": [0, 1, 2, 3], "middle": [0, 1]}
    assert after[0]["moved"] == {"first": [4, 5, 6, 7], "middle": [6, 7]}
    for zero, one in (before, after):
        assert zero["moved"] == one["moved"]
        torch.testing.assert_close(zero["parameters"], one["parameters"], rtol=0, atol=0)
        assert (zero["count"], zero["factor"]) == (16, zero["right"] / 16)
