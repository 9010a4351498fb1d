"""The dashboard in TensorBoard."""

from collections.abc import Sequence

from geomcallbacks.history import History

from .. import story, tables
from ..notes import concerns
from ..view import RunView
from .board import Drawing, Logger
from .tensorboard_layout import write_layout

# TensorBoard sorts an underscore first, and opens the first two sections.
_OVERVIEW, _TIMELINE = "_overview", "_timeline"
_TAGS = {"now": f"{_OVERVIEW}/now", "overview": f"{_OVERVIEW}/phases", "timeline": _TIMELINE}
_MORE = "Figures are drawn as the run ages. For the others, run `geomcallbacks report` on the run."
_MOST_EVENTS, _MOST_NOTES = 200, 30


class TensorBoard:
    def __init__(self, logger: Logger) -> None:
        self.logger, self._writer = logger, logger.experiment()

    def lay_out(self, view: RunView) -> None:
        write_layout(self._writer, view, self.logger.prefix)

    def show_events(self, history: History, step: int) -> None:
        # The earlier ones too, since TensorBoard serves only ten samples of a text.
        newest_first = history.events[-_MOST_EVENTS:][::-1]
        self._write(f"{_TIMELINE}/events", tables.events_table(newest_first).markdown(), step)

    def show_tables(self, view: RunView, step: int) -> None:
        found = concerns(view.history)
        parts = [f"### {tables.as_markdown(story.headline(view))}"]
        parts += (
            f"**{topic}.** {tables.as_markdown(text)}"
            for topic, text in story.sentences(view, found)
        )
        parts.append(_MORE)
        shown = (tables.status_table(view), tables.notes_table(view, found[:_MOST_NOTES]))
        parts += (table.markdown() for table in shown if table.rows)
        self._write(f"{_OVERVIEW}/summary", "\n\n".join(parts), step)

    def show_figures(self, drawings: Sequence[Drawing], step: int) -> None:
        for drawing in drawings:
            tag = _TAGS.get(drawing.kind, f"figures/{drawing.kind}")
            tag += f"/{drawing.group}" if drawing.group else ""
            self._writer.add_image(
                self.logger.prefix + tag, drawing.pixels, step, dataformats="HWC"
            )
        self._writer.flush()

    def _write(self, tag: str, markdown: str, step: int) -> None:
        self._writer.add_text(self.logger.prefix + tag, markdown, step)
