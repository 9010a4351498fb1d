"""All groups at a glance."""

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL

from .. import wording
from ..tables import DOUBT
from ..view import Run, RunView, view_of
from . import lettering, marks
from .parts import Legend, RowLabels, step_axis
from .sheet import CARD_HEIGHT, WIDTH, Sheet
from .style import FONT_SIZE, PHASES

MOST_ROWS, ROWS_ON_A_CARD = 150, 8

_ROW, _BAR = 0.2, 0.36  # inches; half a bar's height, in rows
_BOTTOM = 0.5
_ROWS_ON_A_SCREEN = 30
_KINDS = [kind for kind in marks.GLYPHS if kind in marks.MARKERS]


def plot_overview(run: Run, groups: Sequence[str] | None = None) -> Sheet:
    """Draws a row for each group: its phases, its floor, and its forecast or acquisition.

    Args:
        run: A ``History``, or the folder of a run.
        groups: The rows. Defaults to the first 150.
    """
    view = view_of(run)
    names = view.followed(groups, MOST_ROWS)
    labels = RowLabels([f"{name} {DOUBT}" if view.is_doubted(name) else name for name in names])
    columns = _columns(view, names)
    widths = [max(map(lettering.inches, [h, *cells])) + 0.25 for h, cells in columns.items()]
    width, height = 3 * WIDTH, max(len(names) * _ROW, 0.32)
    forecasts = [view.open_forecast(name) for name in names]
    key = Legend(
        marks.legend_entries(view, names, _KINDS) + marks.forecast_entries(forecasts), width
    )
    is_tall = len(names) > _ROWS_ON_A_SCREEN
    top = key.height + 0.3 + 0.2 * is_tall
    sheet = Sheet(width, top + height + _BOTTOM)
    left = width - sum(widths)
    axes = sheet.panel(labels.width, top, left - labels.width - 0.25, height)
    step_axis(axes, view.steps, marks.farthest(forecasts))
    axes.tick_params(top=is_tall, labeltop=is_tall)
    _draw_rows(axes, view, names)
    labels.draw(sheet, axes)
    sheet.write(labels.width, key.height + 0.16, "phase over training", weight="bold")
    for (header, cells), column_width in zip(columns.items(), widths, strict=True):
        sheet.write(left, top - 0.14, header, weight="bold")
        for row, cell in enumerate(cells):
            middle = top + (row + 0.5) * height / len(names)
            sheet.write(left, middle, cell, size=FONT_SIZE - 0.5)
        left += column_width
    key.draw(sheet, on_top=True)
    return sheet


def overview_card(view: RunView, groups: Sequence[str]) -> Sheet:
    """Draws the bars alone, of at most ``ROWS_ON_A_CARD`` groups, for a dashboard."""
    labels, forecasts = RowLabels(groups, 12), list(map(view.open_forecast, groups))
    key, sheet = (
        Legend(marks.legend_entries(view, groups, _KINDS), WIDTH),
        Sheet(WIDTH, CARD_HEIGHT),
    )
    height = min(CARD_HEIGHT - key.height - _BOTTOM + 0.05, 3 * _ROW * len(groups))
    axes = sheet.panel(labels.width, key.height, WIDTH - labels.width - 0.15, height)
    step_axis(axes, view.steps, marks.farthest(forecasts))
    _draw_rows(axes, view, groups)
    labels.draw(sheet, axes)
    key.draw(sheet, on_top=True)
    return sheet


def _columns(view: RunView, groups: Sequence[str]) -> dict[str, list[str]]:
    summaries = [view.summaries[group] for group in groups]
    forecasts = [view.open_forecast(group) for group in groups]
    columns = {"phase now": list(map(view.phase, groups))}
    signal = view.title(SIGNAL, groups)
    if signal and any(each.floor is not None for each in summaries):
        columns[f"{lettering.fitted(signal, 18)} floor"] = [
            wording.number(each.floor) for each in summaries
        ]
    if view.title(BEHAVIOR, groups):
        columns["acquired at"] = [wording.step(each.acquired) for each in summaries]
    if any(forecasts):
        columns["probability"] = [
            wording.percent(f.probability or 0) if f else wording.NOTHING for f in forecasts
        ]
        columns["expected step"] = list(map(wording.expected_step, forecasts))
    return columns


def _draw_rows(axes: Axes, view: RunView, groups: Sequence[str]) -> None:
    corners, colors = [], []
    events = defaultdict(list)
    for row, group in enumerate(groups):
        summary = view.summaries[group]
        for start, end, phase in marks.phase_spans(view, summary):
            above, below = row - _BAR, row + _BAR
            corners.append([(start, above), (end, above), (end, below), (start, below)])
            colors.append(PHASES[phase])
        for event in summary.events:
            events[event.kind].append((event.step, row))
        marks.mark_forecast(axes, view.open_forecast(group), row)
    axes.add_collection(PolyCollection(corners, facecolors=colors, linewidths=0), autolim=False)
    for kind in _KINDS:
        marks.mark_events(axes, kind, [s for s, _ in events[kind]], [r for _, r in events[kind]])
    axes.spines["left"].set_visible(False)
    axes.grid(True, axis="x", color="white", linewidth=0.8, linestyle="-", alpha=0.7)
    axes.set_axisbelow(False)
