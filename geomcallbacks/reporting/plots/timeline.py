"""A group's geometry and behaviour over training."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from geomcallbacks.detection import GroupSummary
from geomcallbacks.detection.detector import EVENT_KINDS
from geomcallbacks.detection.forecast import forecast_key
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL

from .. import wording
from ..series import Series
from ..tables import DOUBT
from ..view import Run, RunView, view_of
from . import marks
from .parts import Legend, doubt_key, draw_series, line_key, set_ticks, step_axis, twin, value_axis
from .sheet import CARD_HEIGHT, HEIGHT, WIDTH, Sheet
from .style import BLUE, FONT_SIZE, FORECAST, INK, MUTED, PHASES

_COLUMNS = 3
_RIBBON = 0.045  # of a panel's height
_MOST_BY_DEFAULT = 24


def plot_timeline(
    run: Run, groups: str | Sequence[str] | None = None, *, legend: bool = True
) -> Sheet:
    """Draws RankMe and accuracy by step, with the phases, the events and the forecast.

    Args:
        run: A ``History``, or the folder of a run.
        groups: One panel for each. Defaults to the first 24.
        legend: Whether to explain the colours and marks below the panels.
    """
    view = view_of(run)
    names = view.followed(groups, _MOST_BY_DEFAULT)
    columns = min(len(names), _COLUMNS)
    key = Legend(_legend_entries(view, names) if legend else (), columns * WIDTH)
    sheet = Sheet(columns * WIDTH, math.ceil(len(names) / columns) * HEIGHT + key.height)
    for index, group in enumerate(names):
        _draw_panel(sheet, view, group, index % columns * WIDTH, index // columns * HEIGHT)
    key.draw(sheet)
    return sheet


def timeline_card(view: RunView, group: str) -> Sheet:
    """Draws a timeline for a dashboard, with a key to its own phases and marks."""
    entries: list[Artist] = [line_key("target", MUTED, ":", lw=1)] * bool(view.key(group, BEHAVIOR))
    entries += [line_key("probability", FORECAST, "--", lw=1)] * bool(len(_odds(view, group)))
    if marks.farthest([view.shown_forecast(group)]):
        entries.append(line_key("expected step", FORECAST, marker="o", ms=4, lw=2))
    entries += marks.legend_entries(view, [group], marks.MARKERS)
    key, sheet = Legend(entries, WIDTH), Sheet(WIDTH, CARD_HEIGHT)
    _draw_panel(sheet, view, group, 0, -0.08, CARD_HEIGHT + 0.1 - key.height + 0.05)
    key.draw(sheet)
    return sheet


def timeline_legend(view: RunView) -> Sheet:
    """Draws one legend for timelines that are drawn without."""
    key = Legend(_legend_entries(view, list(view.summaries)), _COLUMNS * WIDTH)
    sheet = Sheet(_COLUMNS * WIDTH, key.height + 0.05)
    key.draw(sheet)
    return sheet


def _legend_entries(view: RunView, groups: Sequence[str]) -> list[Artist]:
    entries: list[Artist] = []
    if signal := view.title(SIGNAL, groups):
        entries.append(line_key(signal, BLUE))
    if behavior := view.title(BEHAVIOR, groups):
        entries += [line_key(behavior, INK), line_key("target", MUTED, ":", lw=1)]
    if any(len(_odds(view, group)) for group in groups):
        entries.append(line_key("probability", FORECAST, "--", lw=1))
    entries += marks.legend_entries(view, groups, marks.MARKERS)
    entries += marks.forecast_entries(map(view.shown_forecast, groups))
    return [*entries, doubt_key()] if any(map(view.is_doubted, groups)) else entries


def _draw_panel(
    sheet: Sheet, view: RunView, group: str, left: float, top: float, height: float = HEIGHT
) -> None:
    doubt = f" {DOUBT}" if view.is_doubted(group) else ""
    sheet.entitle(group + doubt, _status(view, group), left, top)
    axes = sheet.panel(left + 0.58, top + 0.36, WIDTH - 1.2, height - 0.84)
    step_axis(axes, view.steps, marks.farthest([view.shown_forecast(group)]))
    _shade_phases(axes, view, group)
    signal, behavior = view.title(SIGNAL, [group]), view.title(BEHAVIOR, [group])
    if signal:
        series = view.series(view.key(group, SIGNAL))
        draw_series(axes, series, BLUE)
        _mark_on(axes, series, view, group, SIGNAL)
        axes.set_ylim(_limits(series, least=0))
        _mark_floor(axes, view.summaries[group])
        value_axis(axes, signal, BLUE)
    if behavior:
        _draw_behavior(twin(axes) if signal else axes, view, group, behavior)


def _status(view: RunView, group: str) -> str:
    summary, forecast = view.summaries[group], view.open_forecast(group)
    if summary.acquired is not None:
        return f"acquired at step {wording.step(summary.acquired)}"
    standing = view.standing(group)
    if forecast and forecast.probability is not None:
        odds = wording.percent(forecast.probability)
        return f"{standing}, {odds}" if standing else f"{odds} likely to be acquired"
    waiting = view.key(group, BEHAVIOR) and "not acquired"
    return standing or ", ".join(filter(None, (summary.phase, waiting)))


def _mark_floor(axes: Axes, summary: GroupSummary) -> None:
    if summary.floor is not None and summary.floor_step is not None:
        place = summary.floor_step, summary.floor
        axes.plot(*place, "o", ms=5, mfc=BLUE, mec="white", mew=0.8, zorder=6, clip_on=False)
        text = f"floor {wording.number(summary.floor)}"
        style: dict[str, Any] = {"color": BLUE, "size": FONT_SIZE - 1, "ha": "center", "zorder": 7}
        # High above the dip, since the other curves are low there too.
        leader = {"arrowstyle": "-", "color": BLUE, "lw": 0.5, "shrinkA": 0}
        above = summary.floor_step, 0.82
        axes.annotate(text, place, above, "data", ("data", "axes fraction"), leader, **style)


def _shade_phases(axes: Axes, view: RunView, group: str) -> None:
    spans = marks.phase_spans(view, view.summaries[group])
    ranges = [(start, end - start) for start, end, _ in spans]
    colors = [PHASES[phase] for *_, phase in spans]
    # Pale tints are hard to tell apart, so a ribbon above repeats them at full strength.
    for band, alpha in (((0, 1), 0.16), ((1 - _RIBBON, _RIBBON), 1)):
        bars = axes.broken_barh(ranges, band, facecolors=colors, alpha=alpha, linewidth=0)
        bars.set_transform(axes.get_xaxis_transform())


def _draw_behavior(axes: Axes, view: RunView, group: str, title: str) -> None:
    series, level = view.series(view.key(group, BEHAVIOR)), view.level(group)
    axes.axhline(level, color=MUTED, linestyle=":", linewidth=1)
    draw_series(axes, series, INK, lw=1.3)
    _mark_on(axes, series, view, group, BEHAVIOR)
    marks.mark_forecast(axes, view.shown_forecast(group), level)
    is_share = not ((series.values < 0) | (series.values > 1)).any() and 0 <= level <= 1
    axes.set_ylim((-0.04, 1.12) if is_share else _limits(series, least=level))
    value_axis(axes, title, INK)
    if is_share:
        draw_series(axes, _odds(view, group), FORECAST, lw=1, linestyle="--")
        set_ticks(axes.yaxis, [0, 0.5, 1])


def _odds(view: RunView, group: str) -> Series:
    return view.series(forecast_key("probability", group))


def _mark_on(axes: Axes, series: Series, view: RunView, group: str, role: str) -> None:
    kinds = [kind for kind in marks.MARKERS if EVENT_KINDS[kind].role == role]
    known = series.take(np.isfinite(series.values))
    for kind in kinds if len(known) else ():
        steps = [event.step for event in view.summaries[group].events if event.kind == kind]
        marks.mark_events(axes, kind, steps, np.interp(steps, known.steps, known.values).tolist())


def _limits(series: Series, least: float) -> tuple[float, float]:
    """Returns limits around the values and ``least``, with room for the ribbon."""
    values = np.append(series.values, least)
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    room = (high - low) or 1.0
    return low - 0.04 * room, low + 1.12 * room
