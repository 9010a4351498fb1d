"""Which of a run's problems still stand, and which it has got over."""

import math
from collections.abc import Iterable, Sequence

from geomcallbacks.history import Event, History, topics

from .detector import EVENT_KINDS
from .diagnosis import Diagnosis
from .logged_losses import with_jumps
from .phases import events_by_group, phase_changes
from .replaying import plan_of, replay


def standing_problems(history: History) -> list[Event]:
    """Returns the events of the problems that stand, the earliest first."""
    plan, is_live = plan_of(history), bool(history.info(topics.DETECTOR))
    diagnosis = Diagnosis(plan)
    for entry in history.entries if is_live else with_jumps(history):
        diagnosis.feed(entry)
    events = history.events if is_live else replay(history).events
    since = {key: first.detected_at for key, first in diagnosis.situation.problems.items()}
    for group, own in events_by_group(plan.wirings, events).items():
        step, phase = phase_changes(own)[-1]
        since |= {("degenerate", group): step} if phase == "degenerate" else {}
    standing = (e for e in events if e.detected_at >= since.get((e.kind, e.group), math.inf))
    return sorted(standing, key=lambda event: event.step)


def past_problems(events: Iterable[Event], standing: Sequence[Event]) -> list[Event]:
    """Returns the problems of other kinds. A stall is a forecast, and isn't among them."""
    now = {"stalled", *(event.kind for event in standing)}
    return [e for e in events if e.kind not in now and EVENT_KINDS[e.kind].is_problem]
