"""What happened in a run, in a few plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from geomcallbacks.detection import GroupSummary
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.history import topics

from .notes import Concern, record_count
from .view import RunView
from .wording import count, expected_step, listing, number, percent, span, step


def headline(view: RunView) -> str:
    if not view.steps:
        return "Nothing has been measured yet"
    last, summaries = step(view.steps[-1]), list(view.summaries.values())
    if summaries and all(each.phase == "degenerate" for each in summaries):
        return f"The model has been degenerate since step {step(max(map(_died_at, summaries)))}"
    if tasks := [each for each in summaries if view.key(each.group, BEHAVIOR)]:
        done = [each.acquired for each in tasks if each.acquired is not None]
        if len(tasks) > 1:
            return f"{len(done)} of {len(tasks)} tasks acquired by step {last}"
        outcome = (
            f"was acquired at step {step(done[0])}" if done else f"is not acquired by step {last}"
        )
        return f"Task “{tasks[0].group}” {outcome}"
    if len(summaries) == 1:
        return f"“{summaries[0].group}” is in the {summaries[0].phase} phase at step {last}"
    if phases := Counter(each.phase for each in summaries).most_common():
        return f"At step {last}: {listing(f'{n} {phase}' for phase, n in phases)}"
    if not view.has_course and (models := view.history.info(topics.MODEL)):
        return f"The geometry of {models[0].data.get('name')}"
    return f"Measured at {span(view.steps)}"


def sentences(view: RunView, concerns: Sequence[Concern]) -> list[tuple[str, str]]:
    """Topics, each with what there is to say about it."""
    said = {
        "Progress": _progress(view),
        "Degenerate": _degenerate(view),
        "Geometry": _geometry(view),
        "Acquired": _acquired(view),
        "Not acquired": _pending(view),
        "Forecast": _forecasts(view),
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


def _died_at(summary: GroupSummary) -> int:
    return max(event.step for event in summary.events if event.kind == "degenerate")


def _degenerate(view: RunView) -> Iterator[str]:
    if dead := [each for each in view.summaries.values() if each.phase == "degenerate"]:
        last = [event for event in dead[0].events if event.kind == "degenerate"][-1]
        where = f" in {listing(each.group for each in dead)}" if len(view.summaries) > 1 else ""
        yield f"From {span(map(_died_at, dead))}{where}, {last.message}."


def _geometry(view: RunView) -> Iterator[str]:
    if (signal := view.title(SIGNAL)) is None:
        return
    if view.metrics(SIGNAL) == {"rankme"}:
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
        yield f"{signal} fell, but this is compression and no collapse: no cause for worry."
    else:
        yield f"{signal} showed no collapse."


def _acquired(view: RunView) -> Iterator[str]:
    done = [each for each in view.summaries.values() if each.acquired is not None]
    done.sort(key=lambda each: each.acquired or 0)
    if len(done) > 2:
        yield f"The first was {_with_step(done[0])} and the last {_with_step(done[-1])}."
    elif done and len(view.summaries) == 1:
        level = number(view.level(done[0].group))
        yield f"Its {view.title(BEHAVIOR)} passed {level} at step {step(done[0].acquired)}."
    elif done:
        yield f"{listing(f'{each.group} at step {step(each.acquired)}' for each in done)}."
    if leads := [each.gap for each in done if each.gap and each.gap > 0]:
        lead = f"{step(median(leads))} steps"
        if len(done) == 1:
            yield f"The recovery came {lead} before that."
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
    if len(summaries) > 1 and waiting:
        yield f"{listing((each.group for each in waiting), 10)}."
    elif waiting and (last := view.history.last(waiting[0].keys[BEHAVIOR])):
        level = number(view.level(waiting[0].group))
        yield f"Its {view.title(BEHAVIOR)} is {number(last[1])}, and the target is {level}."
    if stalled := [each.group for each in waiting if each.stalled]:
        share = "All" if len(stalled) == len(waiting) else str(len(stalled))
        yield f"{share} of them stalled." if len(stalled) > 3 else f"{listing(stalled)} stalled."


def _forecasts(view: RunView) -> Iterator[str]:
    forecasts = [found for group in view.summaries if (found := view.open_forecast(group))]
    likely = [forecast for forecast in forecasts if (forecast.probability or 0) >= 0.5]
    likely.sort(key=lambda forecast: forecast.median or 0)
    by_then = f"acquired by step {step(view.horizon)}"
    if len(likely) > 1:
        yield f"{len(likely)} of the rest will probably be {by_then}."
        yield f"The first should be {likely[0].group}, near step {expected_step(likely[0])}."
    elif forecasts:
        best = max(forecasts, key=lambda forecast: forecast.probability or 0)
        when = f", near step {expected_step(best)}" if likely else ""
        yield f"{best.group} is {percent(best.probability or 0)} likely to be {by_then}{when}."
        if len(forecasts) > 1:
            yield "The others are less likely."
        elif best.final_median is not None:
            ends = f"{number(best.final_low)} to {number(best.final_high)}"
            yield f"It should end near {number(best.final_median)} (80%: {ends})."
    else:
        yield from _abstention(view)
    yield from _track_record(view)
    yield from _withdrawn_stalls(view)


def _abstention(view: RunView) -> Iterator[str]:
    latest = (each.forecast for each in view.summaries.values())
    reasons = Counter(forecast.reason for forecast in latest if forecast and forecast.reason)
    if reasons and view.is_short_of_horizon:
        yield f"There is none now: {reasons.most_common(1)[0][0]}."


def _track_record(view: RunView) -> Iterator[str]:
    """How the run's own precursors turned out."""
    summaries = view.summaries.values()
    if called := [s for s in summaries if any(event.kind == "precursor" for event in s.events)]:
        right = sum(each.acquired is not None for each in called)
        missed = sum(each.acquired is not None for each in summaries) - right
        so_far = " so far" if view.is_short_of_horizon else ""
        if len(summaries) == 1:
            yield f"A precursor was raised, and acquisition {'came' if right else 'has not come'}."
            return
        tasks = count(len(called), "task")
        yield f"A precursor was raised for {tasks}, and {right} of them made it{so_far}."
        if missed:
            yield f"Another {missed} got there unannounced."


def _withdrawn_stalls(view: RunView) -> Iterator[str]:
    given_up = [s for s in view.summaries.values() if any(e.kind == "stalled" for e in s.events)]
    if wrong := [each.group for each in given_up if each.acquired is not None]:
        yield f"Wrongly called stalled, and then acquired: {listing(wrong)}."
    if open_again := [s.group for s in given_up if s.acquired is None and not s.stalled]:
        yield f"No longer called stalled: {listing(open_again)}."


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
