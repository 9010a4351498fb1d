"""How each alarm of a run turned out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from geomcallbacks.history import Event

from .view import RunView
from .wording import count, listing, step

Outcome = Literal["right", "wrong", "withdrawn", "open"]

_MOST_NAMED = 8
_SAID = {"precursor": "had a precursor", "stalled": "was called stalled"}


class Alarm(NamedTuple):
    event: Event
    outcome: Outcome
    sequel: str
    """What came after it, as a clause."""
    timing: str | None
    """Whether the acquisition fell between the steps that a precursor gave."""


def alarms(view: RunView) -> list[Alarm]:
    raised = (e for e in view.events if e.kind in _SAID and e.group in view.summaries)
    return [Alarm(event, *_outcome(view, event), _timing(view, event)) for event in raised]


def _timing(view: RunView, alarm: Event) -> str | None:
    acquired = view.summaries[alarm.group].acquired
    forecast = view.forecast_at(alarm.group, alarm.detected_at)
    if alarm.kind != "precursor" or acquired is None or not (forecast and forecast.high):
        return None
    low, high = round(forecast.low or 0), round(forecast.high)
    side = "no, before" if acquired < low else "no, after" if acquired > high else "yes, within"
    return f"{side} {step(low)} to {step(high)}"


def _outcome(view: RunView, alarm: Event) -> tuple[Outcome, str]:
    group, is_stall = alarm.group, alarm.kind == "stalled"
    if (acquired := view.summaries[group].acquired) is not None:
        return "wrong" if is_stall else "right", f"was acquired at step {step(acquired)}"
    if (since := view.awaiting(group)) is not None:
        sequel = f"has been at its target since step {step(since)}, which awaits confirmation"
        return "withdrawn" if is_stall else "open", sequel
    if is_stall and (turned := view.withdrawal(alarm)) is not None:
        return "withdrawn", f"that was withdrawn at step {step(turned)}"
    if not view.is_short_of_horizon:
        return "right" if is_stall else "wrong", "was not acquired by the end"
    if not is_stall and view.is_stalled(group):
        return "withdrawn", "has stalled since"
    return "open", "is not acquired so far"


def track_record(found: Sequence[Alarm]) -> Iterator[str]:
    """Gives the tally, and then names whatever was not borne out."""
    if not found:
        return
    tally = Counter(alarm.outcome for alarm in found)
    if tally["right"] == len(found) > 1:
        yield f"All {len(found)} were right."
    elif len(found) > 1:
        parts = (
            f"{n} {'still open' if kind == 'open' else kind}" for kind, n in tally.most_common()
        )
        yield f"Of {count(len(found), 'alarm')}: {listing(parts)}."
    named = [each for kind in ("wrong", "withdrawn") for each in found if each.outcome == kind]
    for event, outcome, sequel, _ in (named if len(found) > 1 else found)[:_MOST_NAMED]:
        link = "but" if outcome in ("wrong", "withdrawn") else "and"
        said = f"{event.group} {_SAID[event.kind]} at step {step(event.detected_at)}"
        yield f"{outcome.capitalize()}: {said}, {link} {sequel}."
    if len(named) > _MOST_NAMED:
        yield f"The table of alarms has the other {len(named) - _MOST_NAMED}."
