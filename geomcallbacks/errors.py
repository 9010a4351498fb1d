"""The errors and the warning that a user may meet."""

import difflib
import signal
import sys
import traceback
from collections.abc import Iterable
from typing import TypeVar

from .credentials import redacted

E = TypeVar("E", bound=BaseException)
_OUT_OF_MEMORY = ("MemoryError", "out of memory", "allocate memory", "ALLOC_FAILED")


class SetupError(ValueError):
    """Raised for a model, data, file or setting that can't be used. It gives the remedy."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


class NotApplicableError(SetupError):
    """Raised if the data lacks what a callback needs. In ``geometry_suite`` it then stays idle."""


class UnmeasurableError(SetupError):
    """Raised if the model can't be measured with any arguments. Only ``strict`` ends a fit."""


class MeasurementError(RuntimeError):
    """Raised when a measure with ``strict=True`` fails."""


class MeasurementWarning(UserWarning):
    """Warns that something went wrong with measuring, while training goes on."""


def is_meant_to_end_the_run(error: BaseException) -> bool:
    """Returns True for our warning under ``-W error``, Optuna's pruning, and a signal's handler."""
    pruned = getattr(sys.modules.get("optuna"), "TrialPruned", MeasurementWarning)
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    is_handlers = any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
    return is_handlers or isinstance(error, (MeasurementWarning, pruned))


def is_out_of_memory(error: BaseException) -> bool:
    """Tells by the text, since torch's allocators and other ranks raise no class of their own."""
    return any(sign in f"{type(error).__name__}: {error}" for sign in _OUT_OF_MEMORY)


def without_locals(error: E) -> E:
    """Frees the variables of the calls that an error has ended, such as a pass's activations."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return error


def describe_error(error: BaseException) -> str:
    return redacted(f"{type(error).__name__}: {error}")[:500]


def near_matches(name: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the names most like ``name``."""
    names = [candidate for candidate in names if candidate]
    close = [candidate for candidate in names if candidate.endswith(f".{name}")][:5]
    close += difflib.get_close_matches(name, names, n=5, cutoff=0.5)
    if close:
        return f"Did you mean {', '.join(map(repr, dict.fromkeys(close)))}?"
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return f"There are: {', '.join(map(repr, names[:12])) or 'none'}{more}."
