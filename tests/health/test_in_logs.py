"""Problems in curves that were only logged."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geomcallbacks import replay
from geomcallbacks.cli import main

STEPS = np.arange(3000)


def falling(seed=0, noise=0.05):
    return (0.5 + 2 * np.exp(-STEPS / 300)) * np.random.default_rng(seed).lognormal(0, noise, 3000)


def events_of(losses, **extra):
    found = replay(STEPS, extra={"train_loss": losses, **extra}).events
    return [(event.kind, event.step) for event in found]


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.4])
def test_noise_is_no_spike(noise):
    assert [events_of(falling(seed, noise)) for seed in range(3)] == [[]] * 3


def test_a_spike_a_runaway_and_a_nan():
    assert events_of(falling() + 3 * (abs(STEPS - 1002) <= 2)) == [("spike", 1000)]
    assert events_of(np.where(STEPS < 2000, falling(), np.nan)) == [("diverged", 2000)]
    [(kind, step)] = events_of(falling() * 1.01 ** np.maximum(0, STEPS - 1000))[-1:]
    assert kind == "diverged" and 1000 < step < 1700


def test_nan_that_stands_for_a_gap_is_no_divergence():
    assert events_of(np.where(STEPS % 50 == 0, falling(), np.nan)) == []


def test_the_learning_rate_is_named_if_it_had_risen():
    extra = {"train_loss": falling() + 3 * (STEPS > 1000), "learning_rate": 1 + (STEPS > 998) * 9}
    assert "gone from 1 to 10" in replay(STEPS, extra=extra).events[0].message


@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [
        ([0.1, 0.5, 0.9, 0.99, 0.99, 0.01, 0.01, 0.01], [(5, 5)]),
        ([0.9, 0.9, 0.85, 0.7, 0.6, 0.55, 0.5, 0.5], [(4, 5)]),
        ([0.1, 0.5, 0.9, 0.9, 0.6, 0.9, 0.9, 0.9], []),
        ([0.1, 0.5, 0.9, 0.9, 0.85, 0.8, 0.8, 0.8], []),
    ],
)
def test_a_score_regresses_if_it_loses_much_and_that_is_no_single_dip(accuracy, expected):
    events = replay(range(8), None, accuracy, chance=0.1).events
    assert [(e.step, e.detected_at) for e in events if e.kind == "regressed"] == expected


def test_a_seldom_logged_behaviour_leads_to_no_collapse():
    steps = STEPS[::20]
    accuracy = np.where(steps % 500 == 0, 0.95 - 0.85 * np.exp(-steps / 150), np.nan)
    events = replay(steps, 10 + 30 * np.exp(-steps / 200), accuracy, chance=0.1).events
    assert [event.kind for event in events] == ["compression", "acquired"]


def test_the_commands_find_problems_in_a_log_of_losses_alone(capsys):
    losses, rows = falling() * np.exp(-STEPS / 2000) + 9 * (STEPS == 277), ["step,loss,eval_loss"]
    for step, loss in enumerate(losses):
        held_out = 1 + 2 * math.exp(-step / 100) + step / 2000 if step % 200 == 0 else ""
        rows.append(f"{step},{loss},{held_out}")
    Path("log.csv").write_text("\n".join(rows))
    assert main(["replay", "log.csv", "--json"]) == 0
    events = json.loads(capsys.readouterr().out)["events"]
    assert [each["kind"] for each in events] == ["spike", "overfitting"]
    assert events[0]["step"] == 277  # which thinning leaves out


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.floats() | st.floats(0, 3) | st.just(100.0), max_size=60))
def test_any_losses_give_events_in_order(losses):
    events = replay(range(len(losses)), loss=losses[::-1], extra={"train_loss": losses}).events
    assert all(event.step <= event.detected_at for event in events)


def test_a_loss_that_rises_slowly_and_levels_off_has_not_diverged():
    assert events_of(0.1 + 3 * np.tanh(STEPS / 1000) ** 2) == []


@pytest.mark.parametrize(
    ("last_rows", "expected"),
    [
        (["3,nan,nan,1"], ["diverged"]),  # as Keras's TerminateOnNaN leaves it
        (["3,0.0,,nan"], ["diverged"]),  # as Hugging Face logs it
        (["3,nan,0.7,"], []),  # a last evaluation
    ],
)
def test_how_logs_end(last_rows, expected, capsys):
    rows = ["epoch,loss,val_loss,grad_norm", "0,2,2,1", "1,1,1,1", "2,0.8,0.8,1", *last_rows]
    Path("log.csv").write_text("\n".join(rows))
    assert main(["replay", "log.csv", "--json"]) == 0
    assert [each["kind"] for each in json.loads(capsys.readouterr().out)["events"]] == expected


@pytest.mark.parametrize(("understood_at", "expected"), [(1500, []), (9000, [2300])])
def test_a_memorised_task_gets_time_to_grok(understood_at, expected):
    steps = STEPS[::100]
    skill = 1 / (1 + np.exp((understood_at - steps) / 100))
    loss = (4 + 3 * np.log1p(steps / 100)) * (1 - skill)
    extra = {"train_loss": 4 * np.exp(-steps / 200)}
    events = replay(steps, None, skill, loss=loss, extra=extra, horizon=3000).events
    assert [event.detected_at for event in events if event.kind == "overfitting"] == expected
