"""What the explorer of a report holds: every line of every run, and the scripts that draw them."""

import base64
import bisect
import gzip
import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
from plotly.offline import get_plotlyjs

from geomcallbacks.console import spelled_out
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.history.metrics import TRAINING_GROUP

from ..plots.marks import GLYPHS
from ..plots.style import LINES
from ..series import Series
from ..view import RunView

MOST_VALUES = 300_000
"""In one page. Beyond that, the longest lines keep evenly spaced points."""
_MOST_EVENTS = 2000  # of each run
_ERROR = "_stderr"
_GLYPHS = {"collapse": "▽", "relapse": "▽", "recovery": "△", "compression": "□"} | GLYPHS


@dataclass(frozen=True)
class Explorer:
    """Holds what a page embeds.

    Attributes:
        data: JSON, gzipped and in base64, so that no name in it can be read as markup.
        most_points: How many each line was cut down to, if any was.
    """

    data: str
    most_points: int | None

    @property
    def scripts(self) -> tuple[str, str]:
        return _scripts()

    @property
    def script_sources(self) -> str:
        """The page's ``script-src``, which lets these scripts run and no other."""
        digests = (hashlib.sha256(script.encode()).digest() for script in self.scripts)
        return " ".join(f"'sha256-{base64.b64encode(each).decode()}'" for each in digests)


def explorer_of(views: Mapping[str, RunView]) -> Explorer | None:
    """Packs the runs' values. There is nothing to explore in models measured once."""
    if not any(view.has_course for view in views.values()):
        return None
    found = {
        name: [(key, view.series(key), place) for key, place in _places(view)]
        for name, view in views.items()
    }
    most = _most_points([len(series) for lines in found.values() for _, series, _ in lines])
    runs = [
        {
            "name": spelled_out(name),
            "lines": [_line(view, key, _spaced(all_, most), at) for key, all_, at in found[name]],
            "events": list(_events(view)),
        }
        for name, view in views.items()
    ]
    titles = {
        spelled_out(metric): spelled_out(_title(view, metric))
        for view in views.values()
        for metric in (*view.catalog.scalars, *view.catalog.layers)
    }
    first = [
        spelled_out(metric)
        for role in (SIGNAL, BEHAVIOR)
        for view in views.values()
        for metric in sorted(view.metrics(role))
    ]
    contents = {"runs": runs, "titles": [*titles.items()], "first": first, "colors": LINES}
    text = json.dumps(contents, separators=(",", ":"), allow_nan=False)
    return Explorer(base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode(), most)


@cache
def _scripts() -> tuple[str, str]:
    ours = resources.files("geomcallbacks.reporting") / "templates" / "explorer.js"
    return get_plotlyjs(), ours.read_text(encoding="utf-8")


def _title(view: RunView, metric: str) -> str:
    title = view.catalog.title(metric)
    return f"{title} {view.catalog.rows_of(metric)}" if metric in view.catalog.layers else title


def _places(view: RunView) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Yields each key with its metric, group and layer. An error goes with its value instead."""
    catalog = view.catalog
    for metric, keys in catalog.scalars.items():
        if not (metric.endswith(_ERROR) and metric.removesuffix(_ERROR) in catalog.scalars):
            yield from ((key, (metric, group, "")) for group, key in keys.items())
    for metric, groups in catalog.layers.items():
        for group, keys in groups.items():
            yield from ((key, (metric, group, layer)) for layer, key in keys.items())


def _most_points(lengths: Sequence[int]) -> int | None:
    if sum(lengths) <= MOST_VALUES:
        return None
    sizes = np.array(lengths)
    over = bisect.bisect(range(sizes.max()), MOST_VALUES, key=lambda n: sizes.clip(max=n).sum())
    return max(2, over - 1)


def _spaced(series: Series, most: int | None) -> Series:
    if most is None or len(series) <= most:
        return series
    return series.take(np.linspace(0, len(series) - 1, most).round().astype(np.intp))


def _line(view: RunView, key: str, series: Series, place: tuple[str, str, str]) -> dict[str, Any]:
    metric, steps = place[0], series.steps.astype(int).tolist()
    errors = view.series(key.replace(metric, metric + _ERROR, 1))
    by_step = dict(zip(errors.steps.tolist(), _numbers(errors), strict=True))
    notes = view.history.notes(key)
    return dict(zip(("metric", "group", "layer"), map(spelled_out, place), strict=True)) | {
        "steps": steps,
        "values": _numbers(series),
        "errors": [by_step.get(step) for step in steps] if by_step else None,
        "notes": [spelled_out(notes.get(step, "")) for step in steps] if notes else None,
    }


def _numbers(series: Series) -> list[float | None]:
    return [None if math.isnan(value) else value for value in series.values.tolist()]


def _events(view: RunView) -> Iterator[dict[str, Any]]:
    for event in view.events[-_MOST_EVENTS:]:
        said = f"{event.kind.replace('_', ' ')} at step {event.step:,}: {event.message}"
        yield {
            "group": None if event.group == TRAINING_GROUP else spelled_out(event.group),
            "step": event.step,
            "glyph": _GLYPHS.get(event.kind, "!"),
            "text": spelled_out(said),
        }
