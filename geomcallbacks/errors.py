"""Mistakes that can be found before training starts."""

import difflib
from collections.abc import Iterable


class SetupError(ValueError):
    """The callbacks can't measure this model or data as configured. The message has the remedy."""


class NotApplicableError(SetupError):
    """The data lacks what a callback needs. In ``geometry_suite`` that callback stays idle."""


def near_matches(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the names most like ``name``."""
    names = [candidate for candidate in names if candidate]
    close = [candidate for candidate in names if candidate.endswith(f".{name}")][:5]
    close += difflib.get_close_matches(name, names, n=5, cutoff=0.5)
    if close:
        return f"Did you mean {', '.join(map(repr, dict.fromkeys(close)))}?"
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return f"There are: {', '.join(map(repr, names[:12])) or 'none'}{more}."
