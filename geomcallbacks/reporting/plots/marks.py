"""Phases, events and forecasts, as the timeline and the overview both mark them."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from geomcallbacks.detection import Forecast, GroupSummary
from geomcallbacks.detection.detector import EVENT_KINDS

from ..view import RunView
from ..wording import is_plausible
from .parts import line_key
from .style import FORECAST, INK, PHASES

MARKERS = {name: kind.marker for name, kind in EVENT_KINDS.items() if kind.marker}
GLYPHS = {name: kind.glyph for name, kind in EVENT_KINDS.items() if kind.glyph}

_SIZES = {"*": 10.0, "D": 4.5, "s": 4.5}
_BEGUN_BY = {
    "collapsed": "collapse",
    "recovering": "recovery",
    "acquired": "acquired",
    "compressing": "compression",
    "degenerate": "degenerate",
}


def phase_spans(view: RunView, summary: GroupSummary) -> list[tuple[int, int, str]]:
    """Returns the first and last step of each phase."""
    changes = summary.phases
    starts = [max(start, view.steps[0]) for start, _ in changes]
    ends = [*starts[1:], view.steps[-1]]
    return list(zip(starts, ends, (phase for _, phase in changes), strict=True))


def mark_events(axes: Axes, kind: str, steps: Sequence[float], heights: Sequence[float]) -> None:
    if steps:
        axes.plot(steps, heights, linestyle="", clip_on=False, zorder=5, **_marker(kind))


def _marker(kind: str) -> dict[str, Any]:
    shape, color = MARKERS[kind]
    return {"marker": shape, "ms": _SIZES.get(shape, 6.5), "mfc": color, "mec": INK, "mew": 0.7}


def mark_forecast(axes: Axes, forecast: Forecast | None, height: float) -> None:
    if forecast and is_plausible(forecast) and forecast.low and forecast.median and forecast.high:
        style: dict[str, Any] = {"color": FORECAST, "zorder": 4, "clip_on": False}
        axes.plot([forecast.low, forecast.high], [height] * 2, "-|", lw=2, ms=7, mew=1.5, **style)
        axes.plot(forecast.median, height, "o", ms=4.5, mec="white", mew=0.6, **style)


def farthest(forecasts: Iterable[Forecast | None]) -> float:
    return max((f.high for f in forecasts if f and f.high and is_plausible(f)), default=0)


def legend_entries(view: RunView, groups: Sequence[str], kinds: Collection[str]) -> list[Artist]:
    """Lists what these groups show. A phase shares an entry with the event that begins it."""
    summaries = [view.summaries[group] for group in groups]
    phases = {phase for each in summaries for _, phase in each.phases}
    happened = {event.kind for each in summaries for event in each.events}
    entries: list[Artist] = []
    for phase in (phase for phase in PHASES if phase in phases):
        marker = _marker(_BEGUN_BY[phase]) if _BEGUN_BY.get(phase) in kinds else {}
        entries.append(line_key(phase, PHASES[phase], lw=8, solid_capstyle="butt", **marker))
    others = (k for k in kinds if k in happened and k not in (*_BEGUN_BY.values(), "relapse"))
    entries += (line_key(kind.replace("_", " "), INK, "", **_marker(kind)) for kind in others)
    return entries


def forecast_entries(forecasts: Iterable[Forecast | None]) -> list[Artist]:
    key = line_key("forecast, 80% interval", FORECAST, marker="o", ms=4, lw=2)
    return [key] if farthest(forecasts) else []
