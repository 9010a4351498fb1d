"""Checking settings that may come from YAML as anything."""

import math
from numbers import Integral, Real


def require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, not {value!r}.")


def is_within(value: object, least: float, below: float = math.inf) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and least <= float(value) < below


def is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and is_within(value, least)
