"""Numbers, names and lists as people read them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from geomcallbacks.detection import Event, Forecast
from geomcallbacks.detection.layer_names import listing as listing

NOTHING = "–"

_LONG_SHOT = 0.2


def number(value: float | None) -> str:
    """Writes a value to three digits.

    Examples:
        >>> [number(value) for value in (0.12345, 4321.6, 2e-7, None)]
        ['0.123', '4,322', '2e-07', '–']
    """
    if value is None or not math.isfinite(value):
        return NOTHING
    return f"{value:,.0f}" if 999 <= abs(value) < 1e9 else f"{value:.3g}"


def step(value: float | None) -> str:
    return NOTHING if value is None else f"{value:,.0f}"


def span(steps: Iterable[float]) -> str:
    known = sorted(steps)
    first, last = step(known[0]), step(known[-1])
    return f"step {first}" if first == last else f"steps {first} to {last}"


def percent(share: float) -> str:
    """Writes a probability, and never rounds it to a certainty."""
    if 0.01 <= share <= 0.99 or share in (0, 1):
        return f"{share:.0%}"
    return "<1%" if share < 0.5 else ">99%"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def describe_problems(problems: Iterable[Event]) -> Iterator[str]:
    """Yields a few words for each kind, such as ``dead_units in fc1 since step 40``."""
    by_kind = defaultdict(list)
    for event in problems:
        by_kind[event.kind].append(event)
    for kind, events in by_kind.items():
        places = [each.layer or each.group for each in events]
        where = "" if places in (["train"], ["val"]) else f" in {listing(places, 3)}"
        yield f"{kind}{where} since step {min(each.step for each in events)}"


def capital(text: str) -> str:
    """Capitalises our own words, and leaves α as it is. It would change a user's name."""
    return text[0].upper() + text[1:] if text[:1].isascii() and text else text


def is_plausible(forecast: Forecast) -> bool:
    """Whether to show the interval. For a long shot, it would be read as a promise."""
    return (forecast.probability or 0) >= _LONG_SHOT


def expected_step(forecast: Forecast | None) -> str:
    """Writes the interval to three digits, since more would claim too much."""
    if forecast is None or forecast.probability is None:
        return NOTHING
    if not is_plausible(forecast):
        return "unlikely"
    low, median, high = (
        step(value and float(f"{value:.3g}"))
        for value in (forecast.low, forecast.median, forecast.high)
    )
    return f"{median} ({low} to {high})"
