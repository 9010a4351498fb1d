"""The default schedule, and what a budget pays for."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import fit

from geomcallbacks import Budget, LogSpaced, MeasurementWarning, RankMe
from geomcallbacks.engine.budget import Accounts
from geomcallbacks.engine.planning import plan
from geomcallbacks.engine.schedules import EveryNth, Tick

STEP_SECONDS = 0.02


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.integers(200, 200_000), st.floats(0.01, 500))
def test_a_plan_has_enough_points_both_early_and_late(horizon, pass_in_steps):
    steps = [0, *plan(horizon, pass_in_steps).marks(horizon), horizon]
    assert 20 <= len(steps) <= 2 + len(list(LogSpaced().marks(horizon)))
    assert steps[1] <= horizon / 100 + 1
    assert max(b - a for a, b in itertools.pairwise(steps)) <= horizon / 4 + 1
    assert len(steps) <= 28 or len(steps) * pass_in_steps <= 0.02 * horizon


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.integers(1, 12), st.none() | st.integers(1, 700), st.integers(1, 300), st.integers(0, 9999)
)
def test_marks_are_counted_without_being_listed(per_decade, max_gap, start, last):
    schedule = LogSpaced(per_decade, max_gap, start)
    assert schedule.count(last) == len(list(schedule.marks(last)))


@pytest.mark.parametrize("horizon", [3 * 10**6, 10**10, 2**63 - 1])
@pytest.mark.parametrize("pass_in_steps", [0.1, 5.3, 500])
def test_a_plan_for_any_horizon_takes_few_operations(horizon, pass_in_steps, monkeypatch):
    calls, real = itertools.count(), LogSpaced.next_mark
    monkeypatch.setattr(LogSpaced, "next_mark", lambda *given: [next(calls), real(*given)][1])
    schedule = plan(horizon, pass_in_steps)
    paid_for = min(0.008 * horizon / pass_in_steps, LogSpaced().count(horizon))
    assert schedule.count(horizon) + 2 == pytest.approx(paid_for, rel=0.05)
    resumed, late = EveryNth(schedule, 7), horizon // 2
    marks = itertools.accumulate(range(14), lambda step, _: schedule.next_mark(step), initial=late)
    assert sum(resumed.is_due(Tick(*pair)) for pair in itertools.pairwise(marks)) == 2
    assert next(calls) < 50_000


@pytest.mark.slow
def test_a_real_run_is_planned_and_an_explicit_schedule_is_kept():
    planned, explicit = RankMe(), RankMe(every=LogSpaced(), name="explicit")
    fit([planned, explicit], max_steps=400)
    assert planned.history.series("explicit/rankme/val")[0] == [0, *LogSpaced().marks(400), 400]
    assert 20 <= len(planned.history.series("rankme/val")[0]) <= 23


def test_a_budget_too_small_for_the_detector_says_so():
    rank = RankMe(every=Budget(1e-9))
    with pytest.warns(MeasurementWarning, match="pays for about 2 measurements"):
        fit([rank])
    assert rank.history.series("rankme/val")[0] == [0, 8]


def simulated(costs, steps, horizon=None, closing=0.0):
    """The share that measuring adds to training, and how often each cohort measured."""
    allowance, counts, ask_at = Accounts(0.03, list(costs), 0), Counter(list(costs)), 1
    allowance.horizon, allowance.closing = horizon, closing
    allowance.charge(costs)
    for step in range(1, steps):
        if step >= ask_at:
            spent = sum(costs[cohort] * count for cohort, count in counts.items())
            due, ask_at = allowance.decide(step, STEP_SECONDS * step + spent)
            allowance.charge({cohort: costs[cohort] for cohort in due})
            counts.update(due)
    counts.update(list(costs))  # the last step
    spent = closing + sum(costs[cohort] * count for cohort, count in counts.items())
    return spent / (STEP_SECONDS * steps), counts


@pytest.mark.parametrize("horizon", [None, 50_000])
@pytest.mark.parametrize("costs", [{"pass": 0.5}, {"pass": 0.05, "llc": 4.0}])
def test_an_allowance_is_used_but_not_exceeded(costs, horizon):
    share, counts = simulated(costs, 50_000, horizon, closing=2.0)
    assert 0.024 < share <= 0.0301
    assert min(counts.values()) > 2


def test_the_detectors_points_are_paid_for_first():
    share, counts = simulated({"pass": 0.25, "layers": 0.25, "llc": 0.25}, 12_000, 12_000)
    assert share <= 0.0301
    assert counts["pass"] >= 19 > 8 > counts["llc"]
