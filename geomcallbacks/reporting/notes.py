"""The notes on a run's numbers, gathered by their kind."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from geomcallbacks.history import History, Measurement
from geomcallbacks.history.metrics import is_forecast
from geomcallbacks.notes import Note, NoteKind, Reason

_UNEXPLAINED = NoteKind("unexplained", "no reason was recorded", "Check what was logged there.")()
_FOR_A_GAP = "If an error caused it, pass strict=True to the callback to see where."
_FOR_A_DOUBT = "Don't rest a conclusion on it alone."
_NUMBER = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")
"""For free text, such as an error's, which would otherwise take a row for each of its numbers."""


@dataclass
class Concern:
    """Holds notes of the same kinds, which differ at most in their numbers.

    Attributes:
        is_gap: Whether the values are missing, and not merely in doubt.
        records: How many values have these notes.
    """

    is_gap: bool
    first: int
    last: int
    scope: str
    records: int = 0
    notes: dict[str, None] = field(default_factory=dict)
    keys: dict[str, None] = field(default_factory=dict)

    @property
    def why(self) -> str:
        """The text, with each figure as its whole range, so that the worst case shows."""
        return "; ".join(map(_merged, zip(*(Note(n).reasons for n in self.notes), strict=True)))

    @property
    def remedy(self) -> str:
        remedies = dict.fromkeys(kind.remedy for kind, _ in Note(next(iter(self.notes))).reasons)
        return " ".join(filter(None, remedies)) or (_FOR_A_GAP if self.is_gap else _FOR_A_DOUBT)


def concerns(history: History, scope_of: Callable[[str], str] = lambda _: "") -> list[Concern]:
    """Returns a history's notes by kind, the commonest first, without those of forecasts.

    Args:
        scope_of: Keys that differ in this are kept apart.
    """
    found: dict[Hashable, Concern] = {}
    pattern_of = lru_cache(maxsize=None, typed=True)(_pattern)
    for entry in history.entries:
        if not isinstance(entry, Measurement):
            continue
        gaps = {
            k: _UNEXPLAINED for k, x in entry.values.items() if x is None or not math.isfinite(x)
        }
        for key, note in (gaps | entry.notes).items():
            if is_forecast(key) or key not in entry.values:
                continue
            if (alike := (pattern_of(note), key in gaps, scope_of(key))) not in found:
                found[alike] = Concern(key in gaps, entry.step, entry.step, alike[-1])
            concern = found[alike]
            concern.notes[note] = concern.keys[key] = None
            concern.records, concern.last = concern.records + 1, entry.step
    return sorted(found.values(), key=lambda concern: -concern.records)


def record_count(history: History) -> int:
    measured = (entry.values for entry in history.entries if isinstance(entry, Measurement))
    return sum(not is_forecast(key) for values in measured for key in values)


def _pattern(note: str) -> Hashable:
    """Returns what is left of a note without its numbers."""
    return tuple(
        (kind, frozenset((k, isinstance(x, str) and _NUMBER.sub("\0", x)) for k, x in each.items()))
        for kind, each in Note(note).reasons
    )


def _merged(reasons: Sequence[Reason]) -> str:
    kind, names = reasons[0]
    return kind.fill({name: _range([each.figures[name] for each in reasons]) for name in names})


@dataclass
class _Range:
    low: Any
    high: Any

    def __format__(self, spec: str) -> str:
        return "…".join(dict.fromkeys(format(end, spec) for end in (self.low, self.high)))


def _range(figures: list[Any]) -> _Range | str:
    if not isinstance(figures[0], str):
        return _Range(min(figures), max(figures))
    columns = iter(zip(*map(_NUMBER.findall, figures), strict=True))

    def whole_range(_: re.Match[str]) -> str:
        numbers = sorted(next(columns), key=lambda text: float(text.replace(",", "")))
        return format(_Range(numbers[0], numbers[-1]))

    return _NUMBER.sub(whole_range, figures[0])
