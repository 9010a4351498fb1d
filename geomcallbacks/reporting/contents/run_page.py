"""What the report on one run holds."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from geomcallbacks.credentials import redacted
from geomcallbacks.detection.detector import EVENT_KINDS
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.history import topics

from .. import story, tables
from ..alarms import alarms
from ..gallery import Section, sections
from ..notes import concerns
from ..plots.overview import MOST_ROWS
from ..plots.timeline import timeline_legend
from ..story import headline
from ..view import RunView
from .group_sections import group_sections
from .overview import overview_of
from .pictures import Chapter, Picture, select

# With these, the time to write a report doesn't grow with the run.
_MOST_KINDS = 24
_MOST_METRICS = 36
_MOST_EVENTS = 2000
_MOST_NOTES = 100


def run_contents(name: str, view: RunView, chosen: Sequence[str]) -> dict[str, Any]:
    found, raised = concerns(view.history), alarms(view)
    outcomes = {alarm.event: alarm.outcome for alarm in raised}
    by_name = {section.name: section for section in sections(view) if section.name != "overview"}
    metrics, kinds = by_name.pop("metrics", None), list(by_name.values())
    known = dict.fromkeys([*view.summaries, *(group for kind in kinds for group in kind.figures)])
    groups = list(dict.fromkeys([*list(known)[:MOST_ROWS], *filter(known.__contains__, chosen)]))
    followed = [group for group in groups if group in view.summaries]
    happened = {event.kind for event in view.events}
    has_legend = len(chosen or followed) > 1 and followed
    return {
        "name": name,
        "headline": headline(view),
        "sentences": story.sentences(view, found),
        "overview": overview_of(view, followed) if followed else None,
        "happened": {name: kind for name, kind in EVENT_KINDS.items() if name in happened},
        "signal": view.title(SIGNAL),
        "behavior": view.title(BEHAVIOR),
        "groups": list(group_sections(view, groups, kinds[:_MOST_KINDS], chosen, outcomes)),
        "more_groups": [group for group in known if group not in groups],
        "legend": has_legend and Picture.of("Legend", partial(timeline_legend, view)),
        "guides": {kind.title: kind.guide for kind in kinds if kind.guide},
        "more_kinds": [section.title for section in kinds[_MOST_KINDS:]],
        "metrics": metrics and _chapter(metrics),
        "notes": tables.notes_table(view, found[:_MOST_NOTES]),
        "more_notes": max(0, len(found) - _MOST_NOTES),
        "alarms": tables.alarms_table(raised[-_MOST_EVENTS:]),
        "status": tables.status_table(view),
        "latest": tables.latest_table(view),
        "events": tables.events_table(view.events[-_MOST_EVENTS:], outcomes),
        "event_count": len(view.events),
        "setup": tables.Table(["what", "how"], list(_setup(view))),
    }


def _chapter(section: Section) -> Chapter:
    shown, left_out = select(list(section.figures), (), _MOST_METRICS)
    pictures = [Picture.of(f"{section.title}: {name}", section.figures[name]) for name in shown]
    return Chapter(section.title, section.guide, pictures, left_out)


def _setup(view: RunView) -> Iterator[tuple[str, str]]:
    history = view.history
    yield "run", history.run
    if history.path:
        yield "history", redacted(history.path)
    for info in history.info(topics.READING):
        yield "how it was read", " ".join(info.data["remarks"])
    for info in history.info(topics.INFERRED)[-1:]:
        for facts in info.data.get("held_out", ()):
            yield from ((str(topic), str(fact)) for topic, fact in facts.items())
