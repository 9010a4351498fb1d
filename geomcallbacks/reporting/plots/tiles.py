"""Where each group stands now, legible at the size of a dashboard's card."""

import math
import textwrap
from collections.abc import Sequence

from matplotlib.patches import Rectangle

from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL

from .. import wording
from ..story import headline
from ..tables import DOUBT, latest
from ..view import RunView
from . import lettering
from .sheet import Sheet
from .style import FONT_SIZE, MUTED, PHASES

PER_SHEET = 24

_WIDTH, _HEIGHT, _LINE = 4.6, 2.74, 0.17  # inches
_GAP = 0.03
_ROOMY = 3  # groups, up to which a tile has its latest values too
_SIGNS = {"acquired": "✓", "stalled": "✕", "stall withdrawn": "✚", "awaits confirmation": "?"}


def plot_tiles(view: RunView, groups: Sequence[str]) -> Sheet:
    """Draws a tile for each group, in the colour of its phase."""
    sheet = Sheet(_WIDTH, _HEIGHT)
    title, key = textwrap.wrap(headline(view), 54, max_lines=2), _key(view, groups)
    for number, line in enumerate(title):
        sheet.write(_GAP, (number + 0.6) * _LINE, line, weight="bold")
    for number, line in enumerate(reversed(key)):
        sheet.write(_GAP, _HEIGHT - (number + 0.5) * _LINE, line, color=MUTED, size=FONT_SIZE - 0.5)
    columns = min(4, math.ceil(len(groups) / _ROOMY))
    first, rows = (len(title) + 0.3) * _LINE, math.ceil(len(groups) / columns)
    width, height = _WIDTH / columns, (_HEIGHT - first - len(key) * _LINE) / rows
    names = lettering.told_apart(groups, int(width / lettering.inches("n")) - 5)
    size = FONT_SIZE - (1.5 if columns == 4 else 0.5)
    for index, (group, name) in enumerate(zip(groups, names, strict=True)):
        left, top = index % columns * width, first + index // columns * height
        color = PHASES[view.summaries[group].phase]
        corner = left + _GAP / 2, _HEIGHT - top - height + _GAP / 2
        tile = Rectangle(corner, width - _GAP, height - _GAP, facecolor=color, alpha=0.6, lw=0)
        tile.set_transform(sheet.dpi_scale_trans)
        sheet.add_artist(tile)
        marks = (name, _SIGNS.get(_standing(view, group)), DOUBT * view.is_doubted(group))
        lines = [_state(view, group), *[_values(view, group)] * (len(groups) <= _ROOMY)]
        start = top + height / 2 - 0.075 * len(lines)
        sheet.write(left + 0.05, start, " ".join(filter(None, marks)), weight="bold")
        for number, line in enumerate(lines, 1):
            sheet.write(left + 0.05, start + 0.15 * number, line, size=size)
    return sheet


def _standing(view: RunView, group: str) -> str:
    is_acquired = view.summaries[group].acquired is not None
    return "acquired" if is_acquired else view.standing(group) or ""


def _key(view: RunView, groups: Sequence[str]) -> list[str]:
    """Returns the lines that explain the signs in use."""
    standings = {_standing(view, group) for group in groups}
    parts = [f"{sign} {meaning}" for meaning, sign in _SIGNS.items() if meaning in standings]
    parts += [f"{DOUBT} in doubt"] * any(map(view.is_doubted, groups))
    if any(map(view.open_forecast, groups)):
        parts.append(f"% likely by step {wording.step(view.horizon)}")
    elif any(view.last_probability(group) is not None for group in groups):
        parts.append("% its last forecast")
    unbroken = "   ".join(part.replace(" ", "\xa0") for part in parts)
    return [line.replace("\xa0", " ") for line in textwrap.wrap(unbroken, 72)]


def _state(view: RunView, group: str) -> str:
    phase, odds = view.summaries[group].phase, view.last_probability(group)
    return phase if odds is None else f"{phase} {wording.percent(odds)}"


def _values(view: RunView, group: str) -> str:
    known = ((role, view.key(group, role)) for role in (SIGNAL, BEHAVIOR))
    parts = [f"{view.title(role, [group])} {latest(view, key)}" for role, key in known if key]
    if view.key(group, BEHAVIOR):
        parts.append(f"target {wording.number(view.level(group))}")
    return lettering.fitted(", ".join(parts), 68)
