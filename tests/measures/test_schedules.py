import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import fit

from geomcallbacks import Epochs, LogSpaced, RankMe
from geomcallbacks.engine.schedules import Tick, as_schedule

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
log_spaced = st.builds(LogSpaced, st.integers(1, 30), st.integers(1, 300), st.integers(1, 20))
schedules = st.integers(1, 50) | st.lists(st.integers(0, 200)) | log_spaced


def marks(schedule, last):
    return [step for step in range(1, last + 1) if schedule.is_due(Tick(step - 1, step))]


def test_log_spaced_steps_become_even():
    assert marks(LogSpaced(per_decade=2, max_gap=100), 399) == [1, 3, 10, 32, 100, 200, 300]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("every", "options", "steps"),
    [
        (3, {}, [0, 3, 6, 8]),
        ([5, 1, 99], {}, [0, 1, 5, 8]),
        (None, {"max_steps": 21}, [0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 21]),
        (Epochs(2), {"max_epochs": 5}, [0, 12, 24, 30]),
        (Epochs(1), {"max_epochs": 2, "limit_train_batches": 4}, [0, 4, 8]),
        (2, {"max_steps": 5, "accumulate_grad_batches": 3}, [0, 2, 4, 5]),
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
