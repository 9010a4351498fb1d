"""The dashboard of a ``WandbLogger``. Its alerts are ``PhaseDetector``'s."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import wandb
from PIL import Image

from geomcallbacks.detection.phases import phase_changes
from geomcallbacks.history import History
from geomcallbacks.integrations.lightning.progress_bar import events_by_group

from .. import story, tables
from ..notes import concerns
from ..view import RunView
from ..wording import printable
from .board import Board, Drawing

_SECTION = "geometry"
_STEP = "trainer/global_step"
_MOST_ROWS = 2000
_MOST_IMAGES = 108  # W&B's limit for one key


class WeightsAndBiases(Board):
    name = "W&B"

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._events_shown = 0

    def lay_out(self, view: RunView) -> None:
        """Lightning sets the step axis only for a run that it started itself."""
        if self.logger._wandb_init.get("sync_tensorboard"):  # then the axis is TensorBoard's
            return
        grouped = (m for m, keys in view.catalog.scalars.items() if "" not in keys)
        metrics = [*grouped, *view.catalog.layers, "measuring_seconds", _SECTION]
        self.logger.experiment.define_metric(_STEP)
        for start in ("forecast_", *(f"{metric}/" for metric in metrics if "*" not in metric)):
            self.logger.experiment.define_metric(f"{self.tag(start)}*", step_metric=_STEP)

    def show_events(self, history: History, step: int) -> None:
        changed = dict.fromkeys(event.group for event in history.events[self._events_shown :])
        self._events_shown = len(history.events)
        by_group = events_by_group(changed, history.events)
        self._summarize({f"phase/{g}": phase_changes(e)[-1][1] for g, e in by_group.items()})

    def show_tables(self, view: RunView, step: int) -> None:
        facts: dict[str, str | float | None] = {"headline": story.headline(view)}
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
        """One panel for each kind. W&B makes file names of keys, so groups go in captions."""
        by_kind = defaultdict(list)
        for drawing in drawings:
            by_kind[re.sub(r"[^\w-]", "_", drawing.kind)].append(drawing)
        self._log({kind: _images(found[:_MOST_IMAGES]) for kind, found in by_kind.items()}, step)

    def _log(self, media: dict[str, Any], step: int) -> None:
        if media:
            self.logger.log_metrics({f"{_SECTION}/{k}": v for k, v in media.items()}, step=step)

    def _summarize(self, facts: dict[str, str | float | None]) -> None:
        known = {self.tag(f"{_SECTION}/{k}"): v for k, v in facts.items() if v is not None}
        self.logger.experiment.summary.update(known)


def _table(table: tables.Table) -> wandb.Table:
    return wandb.Table(columns=list(table.header), data=[list(row) for row in table.rows])


def _images(drawings: Sequence[Drawing]) -> list[wandb.Image]:
    """Padded to one height, as W&B expects of the images in a panel."""
    height = max(len(drawing.pixels) for drawing in drawings)
    images = []
    for drawing in drawings:
        margins = ((0, height - len(drawing.pixels)), (0, 0), (0, 0))
        padded = Image.fromarray(np.pad(drawing.pixels, margins, constant_values=255))
        images.append(wandb.Image(padded, caption=printable(drawing.group) or None))
    return images
