"""What the comparison of several runs holds."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from geomcallbacks.detection import GroupSummary, compare_runs
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL

from .. import story, tables, wording
from ..notes import concerns
from ..plots.comparison import groups_by_metric, plot_comparison, runs_legend, view_with
from ..tables import Cell, Table
from ..view import RunView
from .pictures import Chapter, Picture, select
from .ranking import Views, rank

_MOST_METRICS = 24
_LEADING_METRICS = 2  # the signal and the behaviour, which are drawn for more groups
_MOST_LINES = 600  # in all figures of a leading metric
_MOST_LEADING, _MOST_OTHERS = 48, 3  # groups
_MOST_PAIRED = 4  # with more runs, each is held against the first alone
_MOST_TOLD = 12  # runs that get a sentence
_MOST_NOTES, _MOST_EVENTS = 10, 100  # for each run


def comparison_contents(views: Views, groups: Sequence[str]) -> dict[str, Any]:
    trained = any(view.has_course for view in views.values())
    # Those that failed come first, since not all get a sentence.
    told = sorted(views if trained else (), key=lambda name: not views[name].problems)
    outcomes = [(name, _outcome(views[name])) for name in told[:_MOST_TOLD]]
    compared, ranking = f"{len(views)} {'runs' if trained else 'models'} compared", rank(views)
    remarks = [("Comparison", said)] if ranking and (said := " ".join(ranking.remarks())) else []
    return {
        "name": wording.listing(views, 4),
        "headline": ranking.headline() if ranking else compared,
        "sentences": [*remarks, *_verdict(views), *outcomes],
        "told": len(outcomes),
        "runs": [_run(name, views[name]) for name in told],
        "ranking": ranking and ranking.table(views),
        "trained": trained,
        "agreement": _agreement(views),
        "acquired": _by_group(views, lambda each: each.acquired),
        "floors": _by_group(views, lambda each: each.floor),
        "legend": Picture.of("The colour of each run", partial(runs_legend, list(views))),
        "chapters": list(_chapters(views, groups)),
        "latest": _latest(views),
        "notes": _notes(views),
    }


def _outcome(view: RunView) -> str:
    if view.problems:
        return " ".join(story.standing_problems(view))
    if view.is_short_of_horizon:
        return f"{story.headline(view)}, of {wording.step(view.horizon)} planned."
    return f"{story.headline(view)}."


def _run(name: str, view: RunView) -> dict[str, Any]:
    return {
        "name": name,
        "headline": story.headline(view),
        "sentences": story.sentences(view, concerns(view.history)),
        "events": tables.events_table(view.events[-_MOST_EVENTS:]),
    }


def _verdict(views: Views) -> Iterator[tuple[str, str]]:
    steps = [
        {group: each.acquired for group, each in view.summaries.items()}
        for view in views.values()
        if view.title(BEHAVIOR)
    ]
    if len(steps) < len(views):
        return
    shared = [group for group in steps[0] if all(group in found for found in steps)]
    split = [group for group in shared if len({found[group] is None for found in steps}) > 1]
    if split:
        yield "Difference", f"Only some of the runs acquired {wording.listing(split, 10)}."
    elif len(shared) > 1:
        yield "Difference", "Of the groups that they share, the runs acquired the same ones."
    elif not shared:
        yield "Difference", "The runs have no group in common."


def _agreement(views: Views) -> Table:
    """Whether the runs put the groups in the same order."""
    first, *others = names = [name for name, view in views.items() if view.summaries] or [""]
    few = len(names) <= _MOST_PAIRED
    pairs = itertools.combinations(names, 2) if few else ((first, other) for other in others)
    header, rows = ["run", "against"], []
    for a, b in pairs:
        found = compare_runs(views[a].history, views[b].history)
        header = ["run", "against", *found]
        cells = [
            None if each.rho is None else f"{each.rho:.2f} ({each.groups} groups)"
            for each in found.values()
        ]
        if any(cells):
            rows.append([a, b, *cells])
    return Table(header, rows)


def _by_group(views: Views, read: Callable[[GroupSummary], Cell]) -> Table:
    groups = dict.fromkeys(group for view in views.values() for group in view.summaries)
    rows = [
        [
            group,
            *(read(v.summaries[group]) if group in v.summaries else "n/a" for v in views.values()),
        ]
        for group in groups
    ]
    has_values = any(not isinstance(cell, str | None) for row in rows for cell in row)
    return Table(["group", *views], rows if has_values else [])


def _chapters(views: Views, groups: Sequence[str]) -> Iterator[Chapter]:
    available = groups_by_metric(views)
    followed = (
        view.catalog.places[key][0]
        for role in (SIGNAL, BEHAVIOR)
        for view in views.values()
        for group in view.summaries
        if (key := view.key(group, role))
    )
    by_layer = [metric for view in views.values() for metric in view.catalog.layers]
    ordered = dict.fromkeys(
        [*followed, *(m for m in by_layer if m.endswith("_layers")), *available]
    )
    metrics = [m for m in ordered if not any(v.catalog.is_supporting(m) for v in views.values())]
    if not any(view.has_course for view in views.values()):  # the table has the rest
        metrics = [metric for metric in metrics if metric in by_layer]
    leading = min(_MOST_LEADING, max(3, _MOST_LINES // len(views)))
    for index, metric in enumerate(metrics[:_MOST_METRICS]):
        most = leading if index < _LEADING_METRICS else _MOST_OTHERS
        shown, left_out = select(available[metric], groups, most)
        title = view_with(views, metric).heading(metric) + (
            " by depth" if metric in by_layer else ""
        )
        draw = partial(plot_comparison, views, metric, legend=False)
        if pictures := [Picture.of(f"{title}: {group}", partial(draw, group)) for group in shown]:
            yield Chapter(title, "", pictures, left_out)


def _latest(views: Views) -> Table:
    rows = [
        {"run": name, **dict(zip(table.header, row, strict=True))}
        for name, table in zip(views, map(tables.latest_table, views.values()), strict=True)
        for row in table.rows
    ]
    header = list(dict.fromkeys(column for row in rows for column in row))
    return Table(header, [[row.get(column) for column in header] for row in rows])


def _notes(views: Views) -> Table:
    header: Sequence[str] = ()
    rows: list[list[Cell]] = []
    for name, view in views.items():
        table = tables.notes_table(view, concerns(view.history)[:_MOST_NOTES])
        header = table.header
        rows += ([name, *row] for row in table.rows)
    return Table(["run", *header], rows)
