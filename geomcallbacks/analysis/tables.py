"""The tables that ``geomcallbacks analyze`` prints at the end."""

from collections.abc import Iterator, Sequence

from geomcallbacks.history import History
from geomcallbacks.history.metrics import groups_of
from geomcallbacks.reporting.terminal import closing_summary, format_table

from .series import SeriesEntry

_BY_GROUP = {
    "heldout_accuracy": "accuracy",
    "heldout_chance": "chance",
    "heldout_r2": "R²",
    "heldout_loss": "loss",
    "rankme": "RankMe",
    "alpha_req": "α-ReQ",
    "probe_accuracy": "probe",
    "llc": "LLC",
    "hessian_top": "top eigenvalue",
    "gradient_rank": "gradient rank",
}
_BY_LAYER = {
    "rankme_layers": "RankMe",
    "probe_layers": "probe",
    "pga_top_in_readout": "top in readout",
}
_PGA = "pga_layers"
_MOST_GROUPS_BY_LAYER = 4


def describe_results(history: History, series: Sequence[SeriesEntry]) -> str:
    """Describes every model, or a training run's last model and its events."""
    summary = closing_summary(history) if series[0].in_training and len(series) > 1 else ""
    groups = groups_of("rankme", history.keys())
    by_layer = len(groups) <= _MOST_GROUPS_BY_LAYER
    shown = series[-1:] if series[0].in_training else series
    parts = [f"\n{each.name}\n\n{_describe_step(history, each.step, by_layer)}" for each in shown]
    return "\n".join([*parts, f"\n{summary}"] if summary else parts)


def _describe_step(history: History, step: int, by_layer: bool) -> str:
    """Returns a table by group, one by layer for each group, and the notes on their numbers."""
    at_step = _StepTables(history, step)
    tables = [at_step.table("group", {f"{metric}/": title for metric, title in _BY_GROUP.items()})]
    columns = _BY_LAYER | dict(_pga_columns(history))
    keys = [name for metric in columns for name in groups_of(metric, history.keys())]
    for group in dict.fromkeys(key.rpartition("/")[0] for key in keys) if by_layer else ():
        tables.append(
            at_step.table(group, {f"{m}/{group}/": title for m, title in columns.items()})
        )
    notes = "\n".join(f"[{number}] {note}" for note, number in at_step.notes.items())
    return "\n\n".join(filter(None, [*tables, notes]))


def _pga_columns(history: History) -> Iterator[tuple[str, str]]:
    for key in history.keys():  # noqa: SIM118
        prefix, found, _ = key.partition(f"{_PGA}/")
        if found:
            yield prefix + _PGA, f"PGA {prefix.rstrip('/')}".strip()


class _StepTables:
    def __init__(self, history: History, step: int) -> None:
        self._history, self._step = history, step
        self.notes: dict[str, int] = {}

    def table(self, corner: str, columns: dict[str, str]) -> str:
        """Formats a column for each start of a key in ``columns``, and a row for each rest."""
        found = {
            title: cells for start, title in columns.items() if (cells := dict(self._column(start)))
        }
        names = dict.fromkeys(name for cells in found.values() for name in cells)
        rows = [[name, *(cells.get(name, "") for cells in found.values())] for name in names]
        return format_table([[corner, *found], *rows]) if rows else ""

    def _column(self, start: str) -> Iterator[tuple[str, str]]:
        for key in self._history.keys():  # noqa: SIM118
            if key.startswith(start) and (cell := self._cell(key)):
                yield key.removeprefix(start), cell

    def _cell(self, key: str) -> str | None:
        value, note = self._value(key), self._history.notes(key).get(self._step)
        if value is None and note is None:
            return None
        text = "-" if value is None else f"{value:.3g}"
        if _PGA in key and self._value(key.replace(_PGA, "pga_detour", 1)):
            text = f"detour {text}"
        return f"{text} [{self.notes.setdefault(note, len(self.notes) + 1)}]" if note else text

    def _value(self, key: str) -> float | None:
        return dict(zip(*self._history.series(key), strict=True)).get(self._step)
