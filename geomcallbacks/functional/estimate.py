"""A number that can say why it shouldn't be trusted."""

import math
from dataclasses import replace

from geomcallbacks.notes import Note, Reason

MORE_EXAMPLES = "Raise HeldOut(size=...), if the group has more examples."
_NO_MORE = "The group has no more examples, so compare it only with groups of its size."
MORE_ROWS = f"{MORE_EXAMPLES} For sequences, pool='tokens' gives a row for each token."


def without_more_examples(note: Note) -> Note:
    """Returns a note whose remedies suit a group that is measured whole."""
    return Note(
        *(
            Reason(replace(kind, remedy=kind.remedy.replace(MORE_EXAMPLES, _NO_MORE)), figures)
            for kind, figures in note.reasons
        )
    )


class Estimate(float):
    """Holds a float with a ``note``, which is ``None`` unless the value is in doubt.

    Each of ``notes`` is plain text, or is made by a ``NoteKind``.

    Examples:
        >>> Estimate(2.0) + 1
        3.0
        >>> Estimate.gap("no rows")
        Estimate(nan, note='no rows')
    """

    note: str | None

    def __new__(cls, value: float, *notes: str | None) -> "Estimate":
        estimate = super().__new__(cls, value)
        estimate.note = Note(*notes) or None
        return estimate

    @classmethod
    def gap(cls, reason: str) -> "Estimate":
        """Returns a missing value (NaN), with the reason as its note."""
        return cls(math.nan, reason)

    def __repr__(self) -> str:
        number = float.__repr__(self)
        return f"Estimate({number}, note={self.note!r})" if self.note else number
