"""The report's section on each group: all of its figures and numbers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from geomcallbacks.history import Event

from .. import story, tables
from ..gallery import Section
from ..notes import concerns
from ..plots.timeline import plot_timeline
from ..story import of_group
from ..view import RunView
from .pictures import Picture

# With these, the time to write a report doesn't grow with the run.
_MOST_FIGURES, _MOST_TIMELINES = 200, 100
_MOST_ROWS = 100  # of each table


@dataclass(frozen=True)
class GroupSection:
    name: str
    sentences: Sequence[str]
    figures: Sequence[tuple[str, Picture]]
    left_out: Sequence[str]
    tables: Sequence[tuple[str, tables.Table, str]]
    """Each with its title and its class."""


def group_sections(
    view: RunView,
    groups: Sequence[str],
    kinds: Sequence[Section],
    chosen: Sequence[str],
    outcomes: Mapping[Event, str],
) -> Iterator[GroupSection]:
    """Yields each group's section. Timelines are drawn first, and the rest while room lasts."""
    drawn = [group for group in groups if group in chosen] if chosen else groups[:_MOST_TIMELINES]
    room = _MOST_FIGURES - len(drawn)
    notes, events = defaultdict(list), defaultdict(list)
    for concern in concerns(view.history, lambda key: view.catalog.places[key][1]):
        notes[concern.scope].append(concern)
    for event in view.events:
        events[event.group].append(event)
    for group in groups:
        own = [kind for kind in kinds if group in kind.figures]
        shown = own if group in drawn else []
        if len(shown) - 1 > room and not chosen:
            shown = own[: max(1, room * (group == groups[0]))]
        room -= max(0, len(shown) - 1)
        found = [
            ("Events", tables.events_table(events[group][-_MOST_ROWS:], outcomes, False), ""),
            ("Values", tables.values_table(view, group), "numbers"),
            ("Latest values by layer", tables.layers_table(view, group, _MOST_ROWS), "numbers"),
            ("† Not to trust", tables.notes_table(view, notes[group][:_MOST_ROWS], False), "notes"),
        ]
        yield GroupSection(
            group,
            _sentences(view, group),
            [(kind.title, _picture(view, kind, group, len(drawn) == 1)) for kind in shown],
            [kind.title for kind in own[len(shown) :]],
            [each for each in found if each[1].rows],
        )


def _sentences(view: RunView, group: str) -> list[str]:
    if group not in view.summaries or len(view.summaries) == 1:  # the top of the page has them
        return []
    return [f"{of_group(view, group)}.", *story.outlook(view, group)]


def _picture(view: RunView, kind: Section, group: str, is_alone: bool) -> Picture:
    is_timeline = kind.name == "timeline"
    draw = partial(plot_timeline, view, group, legend=is_alone)
    return Picture.of(f"{kind.title}: {group}", draw if is_timeline else kind.figures[group])
