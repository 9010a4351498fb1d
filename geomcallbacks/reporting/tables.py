"""The tables that the report, TensorBoard and W&B share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from geomcallbacks.console import spelled_out
from geomcallbacks.detection.settings import SIGNAL
from geomcallbacks.history import Event
from geomcallbacks.history.metrics import is_supporting

from . import wording
from .notes import Concern
from .view import RunView

Cell = str | float | None

DOUBT = "†"
_MARKUP = re.compile(r"[\\`*\[\]<>&|#!~$]|(?<![^\W_])_|_(?![^\W_])")
_MOST_METRICS = 12


@dataclass(frozen=True)
class Table:
    """Cells keep their numbers, so that W&B can sort by them. An ``int`` is a step or a count."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def without_empty_columns(self) -> "Table":
        kept = [i for i in range(len(self.header)) if any(row[i] is not None for row in self.rows)]
        return Table([self.header[i] for i in kept], [[row[i] for i in kept] for row in self.rows])

    def texts(self) -> list[list[str]]:
        return [list(map(_text, row)) for row in self.rows]

    def markdown(self) -> str:
        rows = [self.header, ["---"] * len(self.header), *self.texts()]
        return "\n".join(f"| {' | '.join(map(as_markdown, row))} |" for row in rows)


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return wording.step(cell) if isinstance(cell, int) else wording.number(cell)


def as_markdown(text: str) -> str:
    """Any character that could be markup is written as an entity."""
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
        rows.append([group, wording.phase(each), floor, *steps, probability, expected, doubt])
    return Table(header, rows).without_empty_columns()


def events_table(events: Iterable[Event]) -> Table:
    rows = [(e.step, e.group, e.kind, e.detected_at, e.message) for e in events]
    return Table(["step", "group", "kind", "detected at", "message"], rows)


def notes_table(view: RunView, concerns: Iterable[Concern]) -> Table:
    rows: list[list[Cell]] = []
    for concern in concerns:
        metrics, groups = zip(*(view.catalog.places[key] for key in concern.keys), strict=True)
        rows.append(
            [
                "missing" if concern.is_gap else "in doubt",
                ("e.g. " if len(concern.texts) > 1 else "") + concern.example,
                wording.listing(dict.fromkeys(filter(None, groups)), 12) or None,
                wording.listing(dict.fromkeys(metrics)),
                wording.span([concern.first, concern.last]),
                concern.records,
            ]
        )
    return Table(["value", "why", "groups", "metrics", "when", "numbers"], rows)


def latest_table(view: RunView) -> Table:
    """The last record of the leading metrics, for each group."""
    scalars = view.catalog.scalars
    metrics = [m for m in scalars if not is_supporting(m) and m != "forecast_probability"]
    metrics = metrics[:_MOST_METRICS] if view.has_course else metrics
    groups = dict.fromkeys(group for metric in metrics for group in scalars[metric])
    rows = [
        [group or "(all)", *(latest(view, scalars[metric].get(group)) for metric in metrics)]
        for group in groups
    ]
    return Table(["group", *map(view.catalog.title, metrics)], rows)


def latest(view: RunView, key: str | None) -> str | None:
    """A gap isn't papered over with an older value."""
    if key is None:
        return None
    step, last = view.history.last_step(key), view.history.last(key)
    text = wording.number(last[1]) if last and last[0] == step else wording.NOTHING
    return f"{text} {DOUBT}" if step in view.history.notes(key) else text
