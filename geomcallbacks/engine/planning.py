"""The default schedule: it follows from the run's length and batch size, and reads no clock."""

import math
from collections.abc import Sequence

from .measure import AnyMeasure
from .run import Run
from .schedules import EveryNth, LogSpaced, Planned

ENOUGH_POINTS = 20
"""With fewer, the first and last included, the detector misses dips and forecasts worse."""

_SHARE = 0.008  # of training, for the forward passes. What is computed from them comes on top.
_FORWARDS_IN_A_STEP = 3  # a backward pass costs two
_POINTS_TO_A_DETAIL = 7
_DECADES = 2  # at least; a dip within the first 1% of a run says nothing of the task
_LOG_SPACED = 0.7  # of the points, where there are plenty; the others shorten the late gaps
_FEWEST_STRETCHES = 10


def plan(horizon: int, pass_in_steps: float) -> LogSpaced:
    """Returns as many points as the share pays for: enough, but no more than ``LogSpaced()``.

    Examples:
        >>> marks = list(plan(1500, 512 / 96).marks(1500))
        >>> marks[:6], marks[-8:]
        ([15, 19, 25, 32, 42, 54], [417, 539, 600, 750, 900, 1050, 1200, 1350])
    """
    wanted = max(ENOUGH_POINTS, _SHARE * horizon / pass_in_steps)
    if _points(densest := LogSpaced(), horizon) <= wanted:
        return densest
    # A precursor comes in time only if points are dense in log time, so the first decades go.
    decades = max(_DECADES, _LOG_SPACED * wanted / densest.per_decade)
    start = round(horizon / 10**decades) if decades < math.log10(horizon) else 1
    per_decade = min(densest.per_decade, round((wanted - 2) / decades))
    # With fewer stretches than this, even all the log-spaced points wouldn't make up the rest.
    fewest = math.floor(wanted) - _points(LogSpaced(per_decade, None, start), horizon)
    stretches = max(_FEWEST_STRETCHES, fewest)
    while True:
        schedule = LogSpaced(per_decade, gap := -(-horizon // stretches), start)
        if gap == 1 or _points(schedule, horizon) >= wanted:
            return schedule
        stretches = -(-horizon // (gap - 1))  # the fewest that are shorter


def plan_defaults(measures: Sequence[AnyMeasure], run: Run, batch_size: int | None) -> LogSpaced:
    """Plans a schedule, gives it to the measures that have none of the user's, and prints it."""
    horizon = run.now.horizon
    if not (planned := [each for each in measures if isinstance(each.schedule, Planned)]):
        return plan(horizon, 1) if horizon else LogSpaced()
    batch_size = run.ranks.from_first(batch_size)
    cost = _pass_in_steps(planned, batch_size) / run.ranks.size  # they share a pass as a batch
    schedule = plan(horizon, cost) if horizon else LogSpaced()
    for measure in planned:
        measure.schedule = (
            EveryNth(schedule, _POINTS_TO_A_DETAIL) if measure.is_detail else schedule
        )
    if horizon:
        count = _points(schedule, horizon)
        text = (
            f"{count} measurements, whose passes cost about {count * cost:.0f} of {horizon} steps"
        )
    else:
        text = f"the last step is unknown, so ten a decade, and at least every {schedule.max_gap}"
    run.console.say(f"Schedule: {text}.", once=True)
    return schedule


def _pass_in_steps(measures: Sequence[AnyMeasure], batch_size: int | None) -> float:
    groups = {
        (each.model, name): each.model.drawn[name] for each in measures for name in each.groups
    }
    sizes = [drawn.examples for group in groups.values() for drawn in group]
    return sum(sizes) / (_FORWARDS_IN_A_STEP * (batch_size or max(sizes)))


def _points(schedule: LogSpaced, horizon: int) -> int:
    return 2 + schedule.count(horizon)
