"""The dashboard in TensorBoard."""

from collections.abc import Sequence

from geomcallbacks.console import spelled_out
from geomcallbacks.detection.phases import events_by_group
from geomcallbacks.history import History

from .. import story, tables
from ..notes import concerns
from ..story import headline
from ..terminal import format_table
from ..view import RunView
from .board import Drawing, Logger
from .tensorboard_layout import write_layout

# TensorBoard sorts an underscore first, and opens the first two sections.
_OVERVIEW, _TIMELINE = "_overview", "_timeline"
_TAGS = {"now": f"{_OVERVIEW}/now", "overview": f"{_OVERVIEW}/phases", "timeline": _TIMELINE}
_MORE = "For all figures and numbers, run `geomcallbacks report` on the run."
_MOST_EVENTS, _MOST_NOTES = 200, 30


class TensorBoard:
    def __init__(self, logger: Logger) -> None:
        self.logger, self._writer = logger, logger.experiment()

    def lay_out(self, view: RunView) -> None:
        write_layout(self._writer, view, self.logger.prefix)

    def show_events(self, history: History, step: int) -> None:
        # The earlier ones too, since TensorBoard serves only ten samples of a text.
        events = sorted(history.events[-_MOST_EVENTS:], key=lambda event: event.step)
        parts = (
            f"#### {tables.as_markdown(group)}\n\n"
            + "\n".join(_item(f"{e.kind} at step {e.step:,}", e.message) for e in own)
            for group, own in events_by_group(sorted({e.group for e in events}), events).items()
        )
        self._write(f"{_TIMELINE}/events", "\n\n".join(parts), step)

    def show_tables(self, view: RunView, step: int) -> None:
        found = concerns(view.history)
        parts = [f"### {tables.as_markdown(headline(view))}"]
        parts += (
            f"**{topic}.** {tables.as_markdown(text)}"
            for topic, text in story.sentences(view, found)
        )
        if view.summaries:
            parts.append(_as_code(tables.overview_table(view, list(view.summaries))))
        notes = tables.notes_table(view, found[:_MOST_NOTES]).texts()
        parts.append(
            "\n".join(
                _item(f"{metrics} of {groups}, {when}", f"{state.capitalize()}: {why}. {remedy}")
                for state, why, remedy, groups, metrics, when, _ in notes
            )
        )
        parts.append(_MORE)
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


def _item(subject: str, text: str) -> str:
    return f"- **{tables.as_markdown(subject)}.** {tables.as_markdown(text)}"


def _as_code(table: tables.Table) -> str:
    """Formats a table as code, since TensorBoard breaks the words of a real one anywhere."""
    rows = [list(map(spelled_out, row)) for row in (table.header, *table.texts())]
    return "\n".join(f"    {line}" for line in format_table(rows, left=2).split("\n"))
