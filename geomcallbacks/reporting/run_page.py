"""What the report on one run holds."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.history import topics

from . import story, tables
from .gallery import Section, sections
from .notes import concerns
from .pictures import Chapter, Picture, select
from .plots.overview import MOST_ROWS
from .plots.timeline import plot_timeline, timeline_legend
from .view import RunView

# With these, the time to write a report doesn't grow with the run.
_MOST_TIMELINES = 100
_MOST_DETAILS = 72  # figures by group, shared among their kinds
_MOST_BY_GROUP = 136  # timelines and details together
_MOST_KINDS = 24
_MOST_METRICS = 36
_MOST_EVENTS = 2000
_MOST_NOTES = 100


def run_contents(name: str, view: RunView, groups: Sequence[str]) -> dict[str, Any]:
    found = concerns(view.history)
    by_name = {section.name: section for section in sections(view)}
    overview, timelines = by_name.pop("overview", None), by_name.pop("timeline", None)
    metrics = by_name.pop("metrics", None)
    room = min(_MOST_DETAILS, _MOST_BY_GROUP - min(len(view.summaries), _MOST_TIMELINES))
    each = max(3, room // max(1, len(by_name)) // 3 * 3)
    kinds = list(by_name.values())
    details = [_chapter(section, groups, each) for section in kinds[:_MOST_KINDS]]
    return {
        "name": name,
        "headline": story.headline(view),
        "sentences": story.sentences(view, found),
        "overview": overview and _overview(view, overview),
        "happened": {event.kind for event in view.events},
        "signal": view.title(SIGNAL),
        "behavior": view.title(BEHAVIOR),
        "timelines": timelines and _timelines(view, timelines, groups),
        "details": [chapter for chapter in details if chapter.pictures],
        "more_kinds": [section.title for section in kinds[_MOST_KINDS:]],
        "metrics": metrics and _chapter(metrics, (), _MOST_METRICS),
        "notes": tables.notes_table(view, found[:_MOST_NOTES]),
        "more_notes": max(0, len(found) - _MOST_NOTES),
        "status": tables.status_table(view),
        "latest": tables.latest_table(view),
        "events": tables.events_table(view.events[-_MOST_EVENTS:]),
        "event_count": len(view.events),
        "setup": tables.Table(["what", "how"], list(_setup(view))),
    }


def _chapter(section: Section, groups: Sequence[str], most: int) -> Chapter:
    shown, left_out = select(list(section.figures), groups, most)
    pictures = [Picture.of(f"{section.title}: {name}", section.figures[name]) for name in shown]
    return Chapter(section.title, section.guide, pictures, left_out)


def _overview(view: RunView, section: Section) -> Chapter:
    picture = Picture.of("The phases of every group over training", section.figures[""])
    return Chapter(section.title, section.guide, [picture], list(view.summaries)[MOST_ROWS:])


def _timelines(view: RunView, section: Section, groups: Sequence[str]) -> Chapter:
    shown, left_out = select(list(section.figures), groups, _MOST_TIMELINES)
    alone = len(shown) == 1
    pictures = [
        Picture.of(f"Timeline: {group}", partial(plot_timeline, view, group, legend=alone))
        for group in shown
    ]
    legend = None if alone else Picture.of("Legend", partial(timeline_legend, view))
    return Chapter(section.title, section.guide, pictures, left_out, legend)


def _setup(view: RunView) -> Iterator[tuple[str, str]]:
    history = view.history
    yield "run", history.run
    if history.path:
        yield "history", history.path
    for info in history.info(topics.INFERRED)[-1:]:
        for facts in info.data.get("held_out", ()):
            yield from ((str(topic), str(fact)) for topic, fact in facts.items())
