"""The line that answers the user's question: the target, or else the representation's health."""

from collections import Counter

from geomcallbacks.detection import GroupSummary
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.history import topics

from .view import RunView
from .wording import listing, number, span, step

_HEALTH = {
    "collapsed": "has collapsed",
    "recovering": "is recovering from a collapse",
    "compressing": "is compressing, with no sign of harm",
}


def headline(view: RunView) -> str:
    if not view.steps:
        return "Nothing has been measured yet"
    last, summaries = step(view.steps[-1]), list(view.summaries.values())
    if summaries and all(each.phase == "degenerate" for each in summaries):
        return f"The model has been degenerate since step {step(max(map(died_at, summaries)))}"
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
