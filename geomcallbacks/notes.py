"""Notes, which say why a value is missing or in doubt, and what to do about it."""

import math
import string
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class NoteKind:
    """Declares a kind of note. Calling it with the figures makes a note, which is a string.

    Args:
        code: A short name for the kind.
        text: A format string with a named field for each figure.
        remedy: What to do about it. The report shows it beside the text.
        inline: End the note's own text with the remedy too.

    Examples:
        >>> few = NoteKind("few_rows", "only {rows} rows", remedy="Add data.", inline=True)
        >>> few(rows=8)
        'only 8 rows; add data'
    """

    code: str
    text: str
    remedy: str = ""
    _: KW_ONLY
    inline: bool = False

    def __call__(self, /, **figures: Any) -> "Note":
        return Note(Reason(self, {name: _storable(value) for name, value in figures.items()}))

    def fill(self, figures: Mapping[str, Any]) -> str:
        """Returns the text with these figures in its fields."""
        return _Formatter().vformat(self.text, (), figures)


class Reason(NamedTuple):
    """Holds one thing that a note says."""

    kind: NoteKind
    figures: dict[str, float | str]

    def __str__(self) -> str:
        text, remedy = self.kind.fill(self.figures), self.kind.remedy.removesuffix(".")
        return f"{text}; {remedy[0].lower()}{remedy[1:]}" if self.kind.inline and remedy else text


class Note(str):
    """Joins notes into one text, and keeps their ``reasons``. Any other string is plain text."""

    reasons: tuple[Reason, ...]

    def __new__(cls, *notes: Reason | str | None) -> "Note":
        found: list[Reason] = []
        for each in filter(None, notes):
            if isinstance(each, Note):
                found += each.reasons
            else:
                found.append(each if isinstance(each, Reason) else Reason(PLAIN, {"text": each}))
        distinct = {str(reason): reason for reason in found}
        note = super().__new__(cls, "; ".join(distinct))
        note.reasons = tuple(distinct.values())
        return note


PLAIN = NoteKind("plain", "{text}")
UNCONFIRMED = NoteKind(
    "unconfirmed",
    "unconfirmed: {doubt}",
    "Confirm it, as with HeldOut's forward, targets, loss or pool. Until then it raises no event.",
)
"""The detector skips a value whose note has this code."""


def reason_in(note: str | None, kind: NoteKind) -> Reason | None:
    """Returns the first of a note's reasons that has this kind's code."""
    reasons = note.reasons if isinstance(note, Note) else ()
    return next((reason for reason in reasons if reason.kind.code == kind.code), None)


class _Formatter(string.Formatter):
    def get_field(self, field_name: str, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, str]:
        return kwargs[field_name], field_name  # no attributes, since a text may come from a file

    def format_field(self, value: Any, format_spec: str) -> str:
        return value if isinstance(value, str) else format(value, format_spec)


def _storable(figure: Any) -> float | str:
    """Converts a figure to what JSON can hold: a finite number, or else text."""
    figure = figure.tolist() if hasattr(figure, "tolist") else figure
    if isinstance(figure, float) and math.isfinite(figure):
        return float(figure)
    return figure if type(figure) is int else str(figure)
