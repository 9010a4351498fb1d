"""The dashboard in W&B. Its alerts are ``PhaseDetector``'s."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import wandb
from PIL import Image

from geomcallbacks.console import spelled_out
from geomcallbacks.detection.detector import EVENT_KINDS
from geomcallbacks.detection.phases import events_by_group, phase_changes
from geomcallbacks.history import History
from geomcallbacks.history.metrics import FORECAST_PREFIX

from .. import tables
from ..notes import concerns
from ..story import headline
from ..view import RunView
from .board import Drawing, Logger

_SECTION = "geometry"
_MOST_ROWS = 2000
_MOST_IMAGES = 108  # W&B's limit for one key


class WeightsAndBiases:
    def __init__(self, logger: Logger) -> None:
        self.logger, self._run = logger, logger.experiment()
        self._events_shown = 0

    def lay_out(self, view: RunView) -> None:
        """Sets the step axis, which Lightning does only for a run that it started itself."""
        if self._run.settings.sync_tensorboard:  # then the axis is TensorBoard's
            return
        grouped = (m for m, keys in view.catalog.scalars.items() if "" not in keys)
        metrics = [*grouped, *view.catalog.layers, "measuring_seconds", _SECTION]
        self._run.define_metric(axis := self.logger.step_axis)
        for start in (FORECAST_PREFIX, *(f"{metric}/" for metric in metrics if "*" not in metric)):
            self._run.define_metric(f"{self.logger.prefix}{start}*", step_metric=axis)

    def show_events(self, history: History, step: int) -> None:
        new, self._events_shown = history.events[self._events_shown :], len(history.events)
        changed = dict.fromkeys(e.group for e in new if not EVENT_KINDS[e.kind].is_of_the_run)
        problems = (event for event in new if EVENT_KINDS[event.kind].is_problem)
        self._summarize({f"problem/{event.kind}": event.message for event in problems})
        by_group = events_by_group(changed, history.events)
        self._summarize({f"phase/{g}": phase_changes(e)[-1][1] for g, e in by_group.items()})

    def show_tables(self, view: RunView, step: int) -> None:
        facts: dict[str, str | float | None] = {"headline": headline(view)}
        for group, each in view.summaries.items():
            facts |= {f"phase/{group}": each.phase, f"floor/{group}": each.floor}
            facts |= {f"acquired_step/{group}": each.acquired}
        if view.summaries:
            facts["acquired"] = sum(each.acquired is not None for each in view.summaries.values())
        self._summarize(facts)
        shown = {
            "status": tables.status_table(view),
            "events": tables.events_table(view.events[-_MOST_ROWS:]),
            "notes": tables.notes_table(view, concerns(view.history)[:_MOST_ROWS]),
        }
        self._log({name: _table(table) for name, table in shown.items() if table.rows}, step)

    def show_figures(self, drawings: Sequence[Drawing], step: int) -> None:
        """Logs a panel for each kind. W&B makes file names of keys, so groups go in captions."""
        by_kind = defaultdict(list)
        for drawing in drawings:
            by_kind[re.sub(r"[^\w-]", "_", drawing.kind)].append(drawing)
        self._log({kind: _images(found[:_MOST_IMAGES]) for kind, found in by_kind.items()}, step)

    def _log(self, media: dict[str, Any], step: int) -> None:
        if media:
            self.logger.log({f"{_SECTION}/{k}": v for k, v in media.items()}, step)

    def _summarize(self, facts: dict[str, str | float | None]) -> None:
        section = self.logger.prefix + _SECTION
        self._run.summary.update({f"{section}/{k}": v for k, v in facts.items() if v is not None})


def _table(table: tables.Table) -> wandb.Table:
    return wandb.Table(columns=list(table.header), data=[list(row) for row in table.rows])


def _images(drawings: Sequence[Drawing]) -> list[wandb.Image]:
    """Pads the images to one height, as W&B expects within a panel."""
    height = max(len(drawing.pixels) for drawing in drawings)
    images = []
    for drawing in drawings:
        margins = ((0, height - len(drawing.pixels)), (0, 0), (0, 0))
        padded = Image.fromarray(np.pad(drawing.pixels, margins, constant_values=255))
        images.append(wandb.Image(padded, caption=spelled_out(drawing.group) or None))
    return images
