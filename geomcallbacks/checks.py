"""Checking settings, which may come from YAML as anything."""

import math
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from .errors import SetupError


def require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise SetupError(f"{name} must be {expected}, not {value!r}.")


def require_count(name: str, value: object, least: int = 1) -> int:
    expected = "a positive integer" if least == 1 else f"an integer of at least {least}"
    require(name, value, is_count(value, least), expected)
    return int(value)  # type: ignore[call-overload]


def is_within(value: object, least: float, below: float = math.inf) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and least <= float(value) < below


def is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and is_within(value, least)


def is_a(value: object, *class_names: str) -> bool:
    """Checks a class by its name, since it may not be installed, or may exist twice."""
    kind: Any = type(value)
    return not _names_of(kind).isdisjoint(class_names)


@lru_cache(4096)
def _names_of(kind: Any) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)
