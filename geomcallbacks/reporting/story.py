"""What happened in a run: a headline, and a few plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from geomcallbacks.detection import GroupSummary
from geomcallbacks.detection.problems import past_problems
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.history import topics

from .alarms import alarms, track_record
from .layer_story import drift, moved_weights
from .notes import Concern, record_count
from .view import RunView
from .wording import (
    capital,
    count,
    describe_problems,
    expected_step,
    listing,
    number,
    percent,
    span,
    step,
)

_HEALTH = {
    "collapsed": "has collapsed",
    "recovering": "is recovering from a collapse",
    "compressing": "is compressing, with no sign of harm",
}


def headline(view: RunView) -> str:
    if not view.steps:
        return "Nothing has been measured yet"
    last, summaries = step(view.steps[-1]), list(view.summaries.values())
    has_a_cause = view.problems and view.problems[0].kind != "degenerate"
    if summaries and all(each.phase == "degenerate" for each in summaries) and not has_a_cause:
        return f"The model has been degenerate since step {step(max(map(died_at, summaries)))}"
    if view.problems:
        return f"At step {last}: {listing(describe_problems(view.problems), 2)}"
    if len(tasks := [each for each in summaries if view.key(each.group, BEHAVIOR)]) > 1:
        done = sum(each.acquired is not None for each in tasks)
        return f"{done} of {len(tasks)} tasks acquired by step {last}"
    if tasks:
        return of_group(view, tasks[0].group)
    if len(watched := [each for each in summaries if view.key(each.group, SIGNAL)]) == 1:
        return of_group(view, watched[0].group)
    if watched:
        phases = Counter(each.phase for each in watched)
        if ill := [f"{phases[p]} {p}" for p in ("degenerate", "collapsed") if phases[p]]:
            return f"Of {len(watched)} representations, {listing(ill)} at step {last}"
        return f"None of the {len(watched)} representations is collapsed at step {last}"
    if not view.has_course and (models := view.history.info(topics.MODEL)):
        return f"The geometry of {models[0].data.get('name')}"
    return f"Measured at {span(view.steps)}"


def of_group(view: RunView, group: str) -> str:
    summary = view.summaries[group]
    if summary.phase == "degenerate":
        return f"Degenerate since step {step(died_at(summary))}"
    if key := view.key(group, BEHAVIOR):
        return _of_target(view, summary, key)
    if not (last := view.history.last(view.key(group, SIGNAL) or "")):
        return f"Measured at {span(view.steps)}"
    value = f"{view.title(SIGNAL, [group])} is {number(last[1])} at step {step(last[0])}"
    return f"The representation {_HEALTH.get(summary.phase, 'shows no collapse')}: {value}"


def _of_target(view: RunView, summary: GroupSummary, key: str) -> str:
    [metric] = view.metrics(BEHAVIOR, [summary.group])
    name, target = view.heading(metric), f"the target of {number(view.level(summary.group))}"
    if not (last := view.history.last(key)):
        return f"{name} has no value to hold against {target}"
    if summary.acquired is not None:
        lost = "" if view.holds(summary.group) else f", and is now {number(last[1])}"
        return f"{name} reached {target} at step {step(summary.acquired)}{lost}"
    if (since := view.awaiting(summary.group)) is not None:
        return f"{name} reached {target} at step {step(since)}, which awaits confirmation"
    return f"{name} is {number(last[1])} at step {step(last[0])}, short of {target}"


def died_at(summary: GroupSummary) -> int:
    return max(event.step for event in summary.events if event.kind == "degenerate")


def sentences(view: RunView, concerns: Sequence[Concern]) -> list[tuple[str, str]]:
    """Topics, each with what there is to say about it."""
    said = {
        "Problems": _problems(view),
        "Degenerate": _degenerate(view),
        "Acquired": _acquired(view),
        "Not acquired": _pending(view),
        "Forecast": _forecasts(view),
        "Alarms": _alarms(view),
        "Geometry": _geometry(view),
        "Weights": moved_weights(view),
        "Drift": drift(view),
        "Progress": _progress(view),
        "Trust": _trust(view, concerns),
    }
    return [(topic, text) for topic, parts in said.items() if (text := " ".join(parts))]


def _progress(view: RunView) -> Iterator[str]:
    if not view.steps:
        yield "The run has begun its history, but recorded no measurement."
    elif (stops := view.history.info(topics.STOPPED)) and stops[-1].step >= view.steps[-1]:
        yield f"It was stopped at step {step(stops[-1].step)}, on {stops[-1].data.get('on')}."
    elif view.is_short_of_horizon:
        yield (
            f"The records end at step {step(view.steps[-1])} of {step(view.horizon)}: "
            "the run is still going, or it ended early."
        )


def standing_problems(view: RunView, but: str | None = None) -> Iterator[str]:
    """Says of each kind of problem where it is, since when, and what was seen."""
    for kind in dict.fromkeys(each.kind for each in view.problems if each.kind != but):
        first, *others = (each for each in view.problems if each.kind == kind)
        is_one_of_many = len(view.summaries) > 1 and first.group in view.summaries
        place = " of ".join(filter(None, (first.layer, first.group if is_one_of_many else None)))
        name, where = capital(kind.replace("_", " ")), f" in {place}" if place else ""
        yield f"{name}{where} at step {step(first.step)}: {first.message}."
        if others:
            yield f"Likewise in {listing(each.layer or each.group for each in others)}."


def _problems(view: RunView) -> Iterator[str]:
    yield from standing_problems(view, but="degenerate")
    if past := past_problems(view.events, view.problems):
        said = (f"{each.kind.replace('_', ' ')} at step {step(each.step)}" for each in past)
        yield f"Over by now: {listing(said)}."


def _degenerate(view: RunView) -> Iterator[str]:
    if dead := [each for each in view.summaries.values() if each.phase == "degenerate"]:
        last = [event for event in dead[0].events if event.kind == "degenerate"][-1]
        where = f" in {listing(each.group for each in dead)}" if len(view.summaries) > 1 else ""
        yield f"From {span(map(died_at, dead))}{where}, {last.message}."


def _geometry(view: RunView) -> Iterator[str]:
    if (signal := view.title(SIGNAL)) is None:
        return
    if view.metrics(SIGNAL) in ({"rankme"}, {"rankme_covariance"}):
        signal += ", the number of directions that a layer uses,"
    summaries = list(view.summaries.values())
    fallen = [each for each in summaries if each.collapse is not None]
    if not fallen:
        yield from _without_collapse(signal, summaries)
        return
    risen = [each.recovery for each in fallen if each.recovery is not None]
    when = span(each.collapse or 0 for each in fallen)
    if len(summaries) == 1:
        end = f"began to recover at {span(risen)}" if risen else "did not recover"
        yield f"{signal} collapsed at {when}, fell to {number(fallen[0].floor)} and {end}."
        return
    end = f"recovered in {len(risen)} ({span(risen)})" if risen else "recovered in none"
    yield f"{signal} collapsed in {len(fallen)} of {len(summaries)} groups ({when}) and {end}."


def _without_collapse(signal: str, summaries: Sequence[GroupSummary]) -> Iterator[str]:
    kinds = {event.kind for each in summaries for event in each.events}
    if kinds & {"collapse", "relapse"}:
        yield f"{signal} collapsed after the task was acquired."
    elif "degenerate" in kinds:
        yield f"{signal} didn't fall before the model degenerated."
    elif "compression" in kinds:
        yield f"{signal} fell, but this is compression and no collapse."
    else:
        yield f"{signal} showed no collapse."


def _acquired(view: RunView) -> Iterator[str]:
    done = [each for each in view.summaries.values() if each.acquired is not None]
    done.sort(key=lambda each: each.acquired or 0)
    if len(done) > 2:
        yield f"The first was {_with_step(done[0])} and the last {_with_step(done[-1])}."
    elif done and len(view.summaries) > 1:
        yield f"{listing(f'{each.group} at step {step(each.acquired)}' for each in done)}."
    if leads := [each.gap for each in done if each.gap and each.gap > 0]:
        lead = f"{step(median(leads))} steps"
        if len(done) == 1:
            yield f"The recovery came {lead} before the acquisition."
        else:
            share = f"{len(leads)} of {len(done)}"
            yield f"Recovery came before acquisition in {share}, by a median of {lead}."
    if lost := [each.group for each in done if not view.holds(each.group)]:
        yield f"Lost again since: {listing(lost)}."


def _with_step(summary: GroupSummary) -> str:
    return f"{summary.group} (step {step(summary.acquired)})"


def _pending(view: RunView) -> Iterator[str]:
    summaries = view.summaries.values()
    waiting = [s for s in summaries if s.acquired is None and view.key(s.group, BEHAVIOR)]
    if len(summaries) == 1 or not waiting:
        return
    yield f"{listing((each.group for each in waiting), 10)}."
    if stalled := [each.group for each in waiting if view.is_stalled(each.group)]:
        share = "All" if len(stalled) == len(waiting) else str(len(stalled))
        yield f"{share} of them stalled." if len(stalled) > 3 else f"{listing(stalled)} stalled."
    if near := [each.group for each in waiting if view.awaiting(each.group) is not None]:
        yield f"At the target, and awaiting confirmation: {listing(near)}."


def _forecasts(view: RunView) -> Iterator[str]:
    forecasts = [found for group in view.summaries if (found := view.open_forecast(group))]
    likely = [forecast for forecast in forecasts if (forecast.probability or 0) >= 0.5]
    likely.sort(key=lambda forecast: forecast.median or 0)
    if len(likely) > 1:
        yield f"{len(likely)} of the rest will probably be acquired by step {step(view.horizon)}."
        yield f"The first should be {likely[0].group}, near step {expected_step(likely[0])}."
    elif forecasts:
        yield from outlook(view, max(forecasts, key=lambda each: each.probability or 0).group)
        if len(forecasts) > 1:
            yield "The others are less likely."
    else:
        yield from _abstention(view)


def outlook(view: RunView, group: str) -> Iterator[str]:
    """Describes one group's open forecast."""
    if (forecast := view.open_forecast(group)) is None:
        return
    odds, by = forecast.probability or 0, f"by step {step(view.horizon)}"
    when = f", near step {expected_step(forecast)}" if odds >= 0.5 else ""
    yield f"{group} is {percent(odds)} likely to be acquired {by}{when}."
    if forecast.final_median is not None:
        ends = f"{number(forecast.final_low)} to {number(forecast.final_high)}"
        yield f"It should end near {number(forecast.final_median)} (80%: {ends})."


def _abstention(view: RunView) -> Iterator[str]:
    latest = (each.forecast for each in view.summaries.values())
    reasons = Counter(forecast.reason for forecast in latest if forecast and forecast.reason)
    if reasons and view.is_short_of_horizon:
        yield f"There is none now: {reasons.most_common(1)[0][0]}."


def _alarms(view: RunView) -> Iterator[str]:
    yield from track_record(found := alarms(view))
    announced = {alarm.event.group for alarm in found if alarm.event.kind == "precursor"}
    acquired = {group for group, each in view.summaries.items() if each.acquired is not None}
    if found and len(view.summaries) > 1 and (missed := len(acquired - announced)):
        yield f"{count(missed, 'task')} got there without a precursor."


def _trust(view: RunView, concerns: Sequence[Concern]) -> Iterator[str]:
    if not view.steps:
        return
    total = record_count(view.history)
    gaps = sum(concern.records for concern in concerns if concern.is_gap)
    doubts = sum(concern.records for concern in concerns) - gaps
    if not concerns:
        yield f"None of the {total:,} numbers is missing or flagged."
        return
    states = ((doubts, "in doubt"), (gaps, "missing"))
    parts = [f"{n:,} {'is' if n == 1 else 'are'} {state}" for n, state in states if n]
    yield f"Of {total:,} numbers, {listing(parts)}."
    if doubted := [group for group in view.summaries if view.is_doubted(group)]:
        yield f"The phases of {listing(doubted)} (†) rest on such numbers."
