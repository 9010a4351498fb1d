import math

import numpy as np
import pytest
from detection.curves import STEPS, hard_task, kinds, through
from hypothesis import given, settings
from hypothesis import strategies as st

from geomcallbacks import History, replay
from geomcallbacks.detection import compare_runs, stage_boundaries, stages, summarize
from geomcallbacks.history import Measurement

UNEVEN = sorted({0, *np.geomspace(1, 4000, 70).round().astype(int).tolist()})


@pytest.mark.parametrize("steps", [STEPS, UNEVEN])
@pytest.mark.parametrize("noise", [0, 0.03, 0.06])
@pytest.mark.parametrize("seed", range(5))
def test_two_dips_through_noise_and_uneven_spacing(steps, noise, seed):
    rank = through(
        {0: 20, 300: 4, 450: 4, 900: 18, 1100: 18, 1600: 3, 2000: 3, 3000: 16}, steps, noise, seed
    )
    events = [event for event in replay(steps, rank).events if event.kind != "compression"]
    assert [event.kind for event in events] == ["collapse", "recovery", "relapse", "recovery"]
    for event, (first, last) in zip(
        events, [(50, 300), (450, 900), (1100, 1700), (2000, 3000)], strict=True
    ):
        assert first <= event.step <= last and event.step <= event.detected_at


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_noise_alone_is_no_event(noise):
    found = [replay(STEPS, through({0: 9, 1: 9}, noise=noise, seed=seed)) for seed in range(40)]
    assert sum(bool(each.events) for each in found) <= 1


def test_spikes_and_a_noisy_floor_are_no_turns():
    rank = through({0: 20, 1000: 20, 1300: 3}, noise=0.05)
    rank[8], rank[50] = 2, 19
    assert kinds(replay(STEPS, rank)) == ["collapse"]


def test_the_three_phases_and_their_summary():
    task = hard_task()
    assert kinds(replay(**task)) == ["collapse", "recovery", "acquired", "compression"]
    [summary] = summarize(as_history({"a": task}))
    assert (summary.floor, summary.collapse, summary.acquired) == (3, 150, 1700)
    assert (summary.phase, summary.difficulty) == ("compressing", "hard")
    assert summary.gap == 1700 - summary.recovery


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([0, 0.6, 0.6, 0.4, 0.6, 0.5, 0.7, 0.2], {}, [(4, 6)]),
        ([0, 0.6, 0.6, 0.4, 0.6, 0.5, 0.7, 0.2], {"patience": 1}, [(1, 1)]),
        ([0.5, 0.7, 0.74, 0.7, 0.75, 0.8, 0.9, 1], {"chance": 0.5}, [(4, 6)]),
        ([0, 0.6, None, 0.6, math.nan, 0.6, 0, 0], {}, [(1, 5)]),
        ([3, 2, 1.5, 1, 1, 1, 1, 1], {"mode": "min", "threshold": 1.5}, [(2, 4)]),
        ([0, 0, 0, 0, 0, 0, 1, 1], {}, []),
    ],
)
def test_acquisition(values, options, expected):
    events = replay(range(8), None, values, **options).events
    assert [
        (event.step, event.detected_at) for event in events if event.kind != "regressed"
    ] == expected


readings = st.none() | st.floats() | st.floats(0, 30) | st.sampled_from([0.0, 1.0])
rows = st.lists(st.tuples(st.integers(0, 40), readings, readings, readings), max_size=30)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(rows, st.integers(0, 30), st.none() | st.integers(1, 1500))
def test_any_series_is_taken_and_a_cut_changes_nothing_before_it(rows, cut, horizon):
    def said(rows):
        gaps, signal, behavior, loss = zip(*rows, strict=True) if rows else [()] * 4
        return replay(np.cumsum(gaps), signal, behavior, loss=loss, horizon=horizon)

    whole, part = said(rows), said(rows[:cut])
    assert part.events == whole.events[: len(part.events)]
    assert part.forecasts == whole.forecasts[: len(part.forecasts)]
    assert all(event.step <= event.detected_at for event in whole.events)
    for forecast in whole.forecasts:
        if forecast.probability is not None:
            assert 0 <= forecast.probability <= 1
            assert forecast.low <= forecast.median <= forecast.high <= horizon


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([0, 1], [1.0]), "1 values for 2 steps"), (([5, 2], [1.0, 2.0]), "never go back")],
)
def test_bad_series(arguments, message):
    with pytest.raises(ValueError, match=message):
        replay(*arguments)


@pytest.mark.parametrize("points", [50, 500])
@pytest.mark.parametrize("noise", [0, 0.1, 0.3])
def test_planted_stage_boundaries(points, noise):
    steps = np.geomspace(20, 50_000, points).round()
    rises = [(100, 10), (1000, 8), (10_000, -6)]
    llc = sum(height / (1 + (middle / steps) ** 4) for middle, height in rises)
    llc = llc + noise * np.random.default_rng(points).normal(size=points)
    assert stage_boundaries(steps, llc) == pytest.approx([325, 3270], rel=0.25)
    assert [stage.change for stage in stages(steps, llc)] == pytest.approx([10, 8, -6], abs=0.9)


def test_stage_boundaries_are_reported_live_and_once():
    steps = np.geomspace(20, 50_000, 50).round()
    llc = 10 / (1 + (100 / steps) ** 4) + 8 / (1 + (1000 / steps) ** 4)
    [event] = replay(steps, extra={"llc": llc}).events
    assert event.kind == "stage_boundary" and event.step == pytest.approx(325, rel=0.25)
    assert event.detected_at < 1500 and "changed by +9.9" in event.message


@pytest.mark.parametrize("line", [np.log, lambda steps: steps / 5000, np.zeros_like])
@pytest.mark.parametrize("steps", [np.arange(0, 50_000, 100.0)[1:], np.geomspace(10, 5e4, 40)])
def test_a_noisy_straight_line_has_no_boundary(line, steps):
    for seed, noise in enumerate([0, 0.03, 0.3, 1]):
        values = line(steps) + noise * np.random.default_rng(seed).normal(size=len(steps))
        assert stage_boundaries(steps, values) == []


def as_history(tasks):
    names = {"signal": "rankme", "behavior": "heldout_accuracy"}
    return History(
        Measurement(
            step, {f"{names[r]}/{g}": task[r][i] for g, task in tasks.items() for r in names}
        )
        for i, step in enumerate(STEPS)
    )


def test_comparing_two_runs():
    def run(*delays):
        return as_history(
            {
                f"task{index}": {
                    "signal": through({0: 20, 300: 2 + index, 2000: 20}),
                    "behavior": through({delay: 0, delay + 200: 1}),
                }
                for index, delay in enumerate(delays)
            }
        )

    found = compare_runs(run(500, 900, 1300, 1700, 9000), run(600, 1900, 1500, 2500, 3000))
    assert (found["acquired"].rho, found["acquired"].groups) == (pytest.approx(0.8), 4)
    assert (found["floor"].rho, found["floor"].groups) == (pytest.approx(1), 5)
