import pickle
from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader

from geomcallbacks import (
    EventFactorization,
    HeldOut,
    MeasurementWarning,
    PhaseDetector,
    SetupError,
    TaskAccuracy,
)

LABELS = torch.arange(96) % 12
DATA = (LABELS, LABELS)
# A script says what to add to the label, by exclusive or, at each step.
RIGHT, WRONG_CLASS, WRONG_PAIR, WRONG_FOUR, NAN = 0, 1, 2, 4, None


def same_four(output, batch):
    return output.argmax(-1) // 4 == batch[1] // 4


def same_pair(output, batch):
    return output.argmax(-1) // 2 == batch[1] // 2


def exact(output, batch):
    return output.argmax(-1) == batch[1]


EVENTS = {"four": same_four, "pair": same_pair, "exact": exact}


class Scripted(pl.LightningModule):
    def __init__(self, script):
        super().__init__()
        self.script, self.layer = script, nn.Linear(16, 16)

    def forward(self, labels):
        error = self.script[self.global_step]
        logits = one_hot(labels ^ (error or 0), 16).float()
        return logits + 0 * self.layer(logits) + (torch.nan if error is NAN else 0)

    def training_step(self, batch):
        return self.layer.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(script, *callbacks, ckpt_path=None, **options):
    options = {"logger": False, "max_steps": len(script) - 1} | options
    trainer = pl.Trainer(
        callbacks=list(callbacks),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(Scripted(script), DataLoader(range(20)), ckpt_path=ckpt_path)
    return trainer


def stages(data=DATA, **options):
    return EventFactorization(HeldOut(data), **({"events": EVENTS, "every": 1} | options))


def first_values(history):
    return {key.removesuffix("/val"): (history.first(key) or [None])[-1] for key in history.keys()}  # noqa: SIM118


def test_factors_are_the_conditional_frequencies_and_multiply_to_the_accuracy():
    errors = torch.tensor([RIGHT] * 10 + [WRONG_CLASS] * 20 + [WRONG_PAIR] * 30 + [WRONG_FOUR] * 36)
    held_out = HeldOut((LABELS ^ errors, LABELS), batch_size=25)
    callback = EventFactorization(held_out, events=EVENTS)
    fit([RIGHT] * 2, callback, TaskAccuracy(held_out))
    found = first_values(callback.history)
    factors = [found[f"event_{name}"] for name in EVENTS]
    assert factors == [60 / 96, 30 / 60, 10 / 30]
    assert [found[f"event_{name}_count"] for name in EVENTS] == [96, 60, 30]
    assert [found[f"event_{name}_chance"] for name in EVENTS] == [4 / 16, 1 / 2, 1 / 2]
    assert factors[0] * factors[1] * factors[2] == pytest.approx(found["heldout_accuracy"])
    assert found["event_exact_joint"] == pytest.approx(found["heldout_accuracy"])


def test_an_empty_condition_is_a_gap_in_the_history_and_the_logger():
    callback = stages()
    fit([WRONG_FOUR, WRONG_FOUR, WRONG_CLASS], callback, logger=TensorBoardLogger("logs", "", ""))
    history, board = callback.history, EventAccumulator("logs").Reload()
    assert history.series("event_four/val") == ([0, 1, 2], [0, 0, 1])
    assert history.series("event_pair/val") == ([2], [1])
    assert history.series("event_pair_count/val")[1] == [0, 0, 96]
    assert history.notes("event_pair/val") == dict.fromkeys([0, 1], "no case meets the condition")
    assert [scalar.value for scalar in board.Scalars("event_pair/val")] == [1]


def test_a_stage_completes_at_the_start_of_its_first_unbroken_streak():
    script = [WRONG_CLASS] * 2 + [WRONG_FOUR, WRONG_PAIR] + [WRONG_CLASS] * 3 + [RIGHT] * 2
    callback = stages()
    fit([*script, WRONG_FOUR], callback)
    assert callback.completed() == {"four": 3, "pair": 4, "exact": None}
    assert callback.history.series("event_pair_completed/val") == ([6, 7, 8, 9], [4] * 4)
    with pytest.raises(KeyError, match="no group 'test'"):
        callback.completed("test")


def test_a_gap_breaks_a_streak():
    callback = stages()
    fit([RIGHT, RIGHT, WRONG_FOUR, RIGHT, RIGHT], callback)
    assert callback.completed()["exact"] is None


def test_a_streak_carries_on_across_a_resume():
    script = [WRONG_CLASS] * 3 + [RIGHT] * 3
    fit(script, stages(name="x"), max_steps=4).save_checkpoint("middle.ckpt")
    callback = pickle.loads(pickle.dumps(stages(name="x")))
    fit(script, callback, ckpt_path="middle.ckpt")
    assert callback.completed() == {"four": 0, "pair": 0, "exact": 3}


def test_the_detector_follows_a_stage_with_its_chance_level():
    errors = torch.tensor([RIGHT, RIGHT, WRONG_CLASS] * 32)
    # 2/3 would be acquired against a chance of 0, and isn't against 1/2.
    held_out = HeldOut(groups={"good": DATA, "fair": (LABELS ^ errors, LABELS)})
    detector = PhaseDetector(signal=None, behavior="event_exact")
    callback = EventFactorization(held_out, events=EVENTS, every=1)
    fit([WRONG_CLASS] * 2 + [RIGHT] * 3, callback, detector)
    assert [(e.group, e.step) for e in detector.events if e.kind == "acquired"] == [("good", 2)]


def test_given_restricts_the_cases_which_may_be_tokens():
    targets = LABELS.view(8, 12).where(torch.arange(12) < 2, -100)
    callback = stages((LABELS.view(8, 12), targets), given=lambda _, batch: batch[1] != -100)
    fit([RIGHT] * 2, callback)
    found = first_values(callback.history)
    assert (found["event_four_count"], found["event_exact_joint"]) == (16, 1)
    assert found["event_four_chance"] == 1 / 4
    assert callback.history.notes("event_four/val")[0] == "rests on only 16 cases"


def test_events_that_are_not_nested_are_intersected_with_a_note():
    callback = stages(events={"even": lambda _, batch: batch[1] % 2 == 0, "exact": exact})
    fit([RIGHT] * 2, callback)
    assert callback.history.first("event_exact_joint/val") == (0, 0.5)
    assert "48 more cases" in callback.history.notes("event_exact_joint/val")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "container",
    [
        make_dataclass("Output", ["logits"], frozen=True),
        namedtuple("Output", "logits"),
        SimpleNamespace,
        dict,
    ],
)
def test_chance_is_exact_for_top_k_in_any_container(container):
    def in_top(k):
        def predicate(output, batch):
            logits = output["logits"] if container is dict else output.logits
            return (logits.topk(k).indices == batch[1][:, None]).any(-1)

        return predicate

    held_out = HeldOut(DATA, forward=lambda module, batch: container(logits=module(batch[0])))
    callback = EventFactorization(held_out, events={"top5": in_top(5), "top1": in_top(1)})
    fit([RIGHT] * 2, callback)
    found = first_values(callback.history)
    assert (found["event_top5_chance"], found["event_top1_chance"]) == (5 / 16, 1 / 5)


def test_without_class_targets_chance_is_given_or_a_gap():
    callback = EventFactorization(HeldOut(DATA, targets=False), events=EVENTS, chance={"four": 0.3})
    fit([RIGHT] * 2, callback)
    found = first_values(callback.history)
    assert (found["event_four_chance"], found["event_pair_chance"]) == (0.3, None)
    assert "pass chance=" in callback.history.notes("event_pair_chance/val")[0]


def test_nan_outputs_leave_a_gap_and_training_goes_on():
    callback = stages()
    with pytest.warns(MeasurementWarning, match="NaN"):
        fit([RIGHT, NAN, RIGHT], callback)
    assert callback.history.series("event_four/val")[0] == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("chance", [None, {"a": 0.5, "b": 0.5}])
@pytest.mark.parametrize(
    ("predicate", "message"),
    [
        (lambda output, batch: exact(output, batch).float().mean(), "not their mean"),
        (lambda output, batch: exact(output, batch)[:, None], "the same cases"),
        (lambda output: output, "Event 'b' failed with TypeError"),
    ],
)
def test_a_bad_predicate_is_refused_before_training(predicate, message, chance):
    with pytest.raises(SetupError, match=message):
        fit([RIGHT] * 2, stages(events={"a": exact, "b": predicate}, chance=chance))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": {}}, "must map names"),
        ({"events": [exact]}, "must map names"),
        ({"events": {"a/b": exact}}, "without a slash"),
        ({"events": {"a": exact, "a_count": exact}}, "Rename one"),
        ({"given": True}, "given must be"),
        ({"chance": 0.5}, "chance must map"),
        ({"chance": {"exakt": 0.5}}, "Did you mean 'exact'"),
        ({"threshold": 90}, "threshold must be"),
        ({"patience": 0}, "patience must be"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(SetupError, match=message):
        stages(**options)
