"""The notes on a run's numbers, gathered by their reason."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from geomcallbacks.history import History, Measurement
from geomcallbacks.history.metrics import is_forecast

_NUMBER = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")


@dataclass
class Concern:
    """Notes that differ at most in their numbers.

    Attributes:
        is_gap: Whether the values are missing, and not merely in doubt.
        texts: How often each wording occurs.
    """

    is_gap: bool
    first: int
    last: int
    scope: str
    texts: Counter[str] = field(default_factory=Counter)
    keys: dict[str, None] = field(default_factory=dict)

    @property
    def records(self) -> int:
        return self.texts.total()

    @property
    def merged(self) -> str:
        """The wording, with each number as its whole range, so that the worst case shows."""
        columns = iter(zip(*map(_NUMBER.findall, self.texts), strict=True))

        def whole_range(_: re.Match[str]) -> str:
            numbers = sorted(next(columns), key=lambda text: float(text.replace(",", "")))
            return "…".join(dict.fromkeys((numbers[0], numbers[-1])))

        return _NUMBER.sub(whole_range, next(iter(self.texts)))


def concerns(history: History, scope_of: Callable[[str], str] = lambda _: "") -> list[Concern]:
    """The commonest first. A forecast that abstains is no fault, and is left out.

    Args:
        scope_of: Keys that differ in this are kept apart.
    """
    found: dict[tuple[str, bool, str], Concern] = {}
    for entry in history.entries:
        if not isinstance(entry, Measurement):
            continue
        for key, text in (_unexplained(entry) | entry.notes).items():
            if is_forecast(key) or key not in entry.values:
                continue
            is_gap = _is_gap(entry.values[key])
            if (kind := (_reason(text), is_gap, scope_of(key))) not in found:
                found[kind] = Concern(is_gap, entry.step, entry.step, kind[-1])
            concern = found[kind]
            concern.texts[text] += 1
            concern.keys[key] = None
            concern.last = entry.step
    return sorted(found.values(), key=lambda concern: -concern.records)


def _unexplained(entry: Measurement) -> dict[str, str]:
    return {key: "no reason was recorded" for key, value in entry.values.items() if _is_gap(value)}


def _is_gap(value: float | None) -> bool:
    return value is None or not math.isfinite(value)


def record_count(history: History) -> int:
    measured = (entry.values for entry in history.entries if isinstance(entry, Measurement))
    return sum(not is_forecast(key) for values in measured for key in values)


@lru_cache(maxsize=4096)
def _reason(text: str) -> str:
    return _NUMBER.sub("\0", text)
