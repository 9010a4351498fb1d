"""The tables that the report, TensorBoard and W&B share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from geomcallbacks.console import spelled_out
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.history import Event
from geomcallbacks.history.metrics import is_forecast

from . import wording
from .alarms import Alarm
from .notes import Concern
from .view import RunView

Cell = str | float | None

DOUBT = "†"
_MARKUP = re.compile(r"[\\`*\[\]<>&|#!~$]|(?<![^\W_])_|_(?![^\W_])")
_MOST_METRICS = 12


@dataclass(frozen=True)
class Table:
    """Holds cells, with numbers as such so that W&B can sort. An ``int`` is a step or a count."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def without_empty_columns(self) -> "Table":
        columns = enumerate(self.header)
        return self.without(*(n for i, n in columns if all(row[i] is None for row in self.rows)))

    def without(self, *names: str) -> "Table":
        kept = [i for i, name in enumerate(self.header) if name not in names]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def texts(self) -> list[list[str]]:
        return [list(map(_text, row)) for row in self.rows]


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return wording.step(cell) if isinstance(cell, int) else wording.number(cell)


def as_markdown(text: str) -> str:
    """Writes any character that could be markup as an entity."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", spelled_out(text))


def status_table(view: RunView) -> Table:
    header = ["group", "phase", f"{view.title(SIGNAL) or SIGNAL} floor", "floor at"]
    header += ["collapse at", "recovery at", "acquired at", "lead in steps"]
    header += ["probability", "expected step (80% interval)", "trust"]
    rows: list[list[Cell]] = []
    for group, each in view.summaries.items():
        forecast = view.open_forecast(group)
        steps = (each.floor_step, each.collapse, each.recovery, each.acquired, each.gap)
        probability = forecast.probability if forecast else None
        expected = wording.expected_step(forecast) if forecast else None
        floor = None if each.floor is None else float(each.floor)
        doubt = f"{DOUBT} see the notes" if view.is_doubted(group) else None
        rows.append([group, view.phase(group), floor, *steps, probability, expected, doubt])
    return Table(header, rows).without_empty_columns()


def overview_table(view: RunView, groups: Sequence[str]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        each, forecast = view.summaries[group], view.open_forecast(group)
        odds = wording.percent(forecast.probability or 0) if forecast else None
        expected = wording.expected_step(forecast) if forecast else None
        floor = None if each.floor is None else float(each.floor)
        now = [latest(view, view.key(group, role)) for role in (SIGNAL, BEHAVIOR)]
        target = float(view.level(group)) if view.key(group, BEHAVIOR) else None
        rows.append([group, view.phase(group), *now, target, floor, each.acquired, odds, expected])
    header = ["group", "phase now", *(view.title(role) or role for role in (SIGNAL, BEHAVIOR))]
    header += ["target", "floor", "acquired at", "probability", "expected step"]
    return Table(header, rows).without_empty_columns()


def events_table(
    events: Iterable[Event], outcomes: Mapping[Event, str] | None = None, by_group: bool = True
) -> Table:
    """Lists the events. With ``outcomes``, an alarm's kind says how it turned out."""

    def kind(event: Event) -> str:
        return f"{event.kind} ({outcomes[event]})" if outcomes and event in outcomes else event.kind

    rows = [(e.step, e.group, kind(e), e.layer, e.detected_at, e.message) for e in events]
    table = Table(["step", "group", "kind", "layer", "detected at", "message"], rows)
    table = table if any(row[3] for row in rows) else table.without("layer")
    return table if by_group else table.without("group")


def alarms_table(alarms: Iterable[Alarm]) -> Table:
    rows = [(event.group, event.kind, event.detected_at, *rest) for event, *rest in alarms]
    header = ["group", "alarm", "at step", "outcome", "what came of it", "in its 80% interval"]
    return Table(header, rows).without_empty_columns()


def values_table(view: RunView, group: str) -> Table:
    """Lists every scalar of one group. A lone group also has those that name none."""
    rows: list[list[Cell]] = []
    for metric, keys in view.catalog.scalars.items():
        key = keys.get(group) or (keys.get("") if len(view.catalog.groups) == 1 else None)
        if key and not is_forecast(key):
            first = view.history.first(key) if view.has_course else None
            rows.append([view.catalog.title(metric), first and float(first[1]), latest(view, key)])
    return Table(["metric", "first", "latest"], rows).without_empty_columns()


def layers_table(view: RunView, group: str, most: int) -> Table:
    columns = {m: groups[group] for m, groups in view.catalog.layers.items() if group in groups}
    layers = list(dict.fromkeys(layer for keys in columns.values() for layer in keys))[:most]
    rows = [[name, *(latest(view, keys.get(name)) for keys in columns.values())] for name in layers]
    return Table(["layer", *map(view.catalog.title, columns)], rows)


def notes_table(view: RunView, concerns: Iterable[Concern], by_group: bool = True) -> Table:
    rows: list[list[Cell]] = []
    for concern in concerns:
        metrics, groups = zip(*(view.catalog.places[key] for key in concern.keys), strict=True)
        rows.append(
            [
                "missing" if concern.is_gap else "in doubt",
                concern.why,
                concern.remedy,
                wording.listing(dict.fromkeys(filter(None, groups)), 12) or None,
                wording.listing(dict.fromkeys(metrics)),
                wording.span([concern.first, concern.last]),
                concern.records,
            ]
        )
    table = Table(["value", "why", "what to do", "groups", "metrics", "when", "numbers"], rows)
    return table if by_group else table.without("groups")


def latest_table(view: RunView) -> Table:
    """Returns the last record of the leading metrics, for each group."""
    scalars = view.catalog.scalars
    metrics = [m for m in scalars if not (view.catalog.is_supporting(m) or is_forecast(m))]
    metrics = metrics[:_MOST_METRICS] if view.has_course else metrics
    groups = dict.fromkeys(group for metric in metrics for group in scalars[metric])
    rows = [
        [group or "(all)", *(latest(view, scalars[metric].get(group)) for metric in metrics)]
        for group in groups
    ]
    return Table(["group", *map(view.catalog.title, metrics)], rows)


def latest(view: RunView, key: str | None) -> str | None:
    """Returns a key's latest record as text, and no older value in place of a gap."""
    if key is None:
        return None
    step, last = view.history.last_step(key), view.history.last(key)
    text = wording.number(last[1]) if last and last[0] == step else wording.NOTHING
    return f"{text} {DOUBT}" if step in view.history.notes(key) else text
