import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import fit

from geomcallbacks import Budget, Epochs, LogSpaced, RankMe
from geomcallbacks.measures.schedules import Tick, as_schedule
from geomcallbacks.monitor.scheduler import Allowance

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
log_spaced = st.builds(LogSpaced, st.integers(1, 30), st.integers(1, 300), st.integers(1, 20))
schedules = st.integers(1, 50) | st.lists(st.integers(0, 200)) | log_spaced


def marks(schedule, last):
    return [step for step in range(1, last + 1) if schedule.is_due(Tick(step - 1, step))]


@pytest.mark.parametrize(
    ("every", "options", "steps"),
    [
        (3, {}, [0, 3, 6, 8]),
        ([5, 1, 99], {}, [0, 1, 5, 8]),
        (None, {"max_steps": 21}, [0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 21]),
        (Epochs(2), {"max_epochs": 5}, [0, 12, 24, 30]),
        (Epochs(1), {"max_epochs": 2, "limit_train_batches": 4}, [0, 4, 8]),
        (2, {"max_steps": 5, "accumulate_grad_batches": 3}, [0, 2, 4, 5]),
        (Budget(1e-9), {}, [0, 8]),
    ],
)
def test_steps_of_a_real_run(every, options, steps):
    rank = RankMe(every=every)
    fit([rank], **options)
    assert rank.history.series("rankme/val")[0] == steps


@seeded
@given(schedules, st.lists(st.integers(0, 7), min_size=1, max_size=60))
def test_due_exactly_when_a_mark_is_crossed(every, jumps):
    schedule, steps = as_schedule(every), [0, *itertools.accumulate(jumps)]
    known = marks(schedule, steps[-1])
    for previous, step in itertools.pairwise(steps):
        assert schedule.is_due(Tick(previous, step)) == any(previous < m <= step for m in known)


@seeded
@given(log_spaced)
def test_log_spacing_keeps_to_its_longest_gap(schedule):
    found = marks(schedule, 2000)
    assert found[0] == schedule.start
    assert max(b - a for a, b in itertools.pairwise(found)) <= schedule.max_gap + 1


@pytest.mark.parametrize("costs", [{"pass": 0.5}, {"pass": 0.05, "llc": 4.0}])
def test_an_allowance_is_used_but_not_exceeded(costs):
    allowance, spent, ask_at = Allowance(0.03, list(costs), 0), dict(costs), 1
    allowance.charge(costs)
    for step in range(1, 50_000):
        if step >= ask_at:
            due, ask_at = allowance.decide(step, 0.02 * step + sum(spent.values()))
            allowance.charge({cohort: costs[cohort] for cohort in due})
            spent |= {cohort: spent[cohort] + costs[cohort] for cohort in due}
    total = sum(spent.values()) + sum(costs.values())  # with the last step's
    assert 0.024 < total / (1000 + total) <= 0.0301
    assert all(spent[cohort] > cost for cohort, cost in costs.items())
