"""The report's overview: a row of text for each group, with its phases as a bar."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import tables
from ..plots import marks
from ..plots.parts import compact, log_ticks
from ..plots.style import PHASES
from ..view import RunView
from ..wording import is_plausible, step


@dataclass(frozen=True)
class Piece:
    """A piece of a bar. Places and widths are percentages of its length."""

    left: float
    width: float = 0.0
    color: str = ""
    text: str = ""
    tip: str = ""


@dataclass(frozen=True)
class Overview:
    table: tables.Table
    bars: Sequence[Sequence[Piece]]
    ticks: Sequence[Piece]


def overview_of(view: RunView, groups: Sequence[str]) -> Overview:
    first = view.steps[0]
    last = max(view.steps[-1], marks.farthest(map(view.open_forecast, groups)))
    least = next((each for each in view.steps if each > 0), 1)

    def place(at: float) -> float:
        start, end, own = (math.log1p(max(0, x) / least) for x in (first, last, at))
        return round(100 * min(1, max(0, (own - start) / (end - start or 1))), 2)

    ticks = [Piece(place(at), text=compact(at)) for at in log_ticks(max(least, first), last)]
    bars = [_bar(view, group, place) for group in groups]
    return Overview(tables.overview_table(view, groups), bars, ticks)


def _bar(view: RunView, group: str, place: Callable[[float], float]) -> list[Piece]:
    summary, forecast = view.summaries[group], view.open_forecast(group)
    pieces = [
        Piece(place(a), place(b) - place(a), PHASES[phase], tip=f"{phase} from step {step(a)}")
        for a, b, phase in marks.phase_spans(view, summary)
    ]
    if forecast and is_plausible(forecast) and forecast.low and forecast.high:
        left, right = place(forecast.low), place(forecast.high)
        pieces.append(Piece(left, right - left, tip="the forecast's 80% interval"))
    return pieces + [
        Piece(place(e.step), text=marks.GLYPHS[e.kind], tip=f"{e.kind} at step {step(e.step)}")
        for e in summary.events
        if e.kind in marks.GLYPHS
    ]
