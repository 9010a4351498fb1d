"""Keeping signal handlers away from a model that is being measured, without making them wait long.

Python runs a handler between any two lines of the main thread. One that saves a checkpoint, as
Lightning's does for SLURM, would save stand-ins.
"""

import inspect
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

GRACE = 1.0  # seconds; work that ends within them isn't thrown away

_ALL = frozenset(map(int, signal.valid_signals()))
_ROUTINE = ("SIGCHLD", "SIGCONT", "SIGIO", "SIGPIPE", "SIGPROF", "SIGURG", "SIGVTALRM", "SIGWINCH")
ENDING = frozenset({signal.SIGINT, signal.SIGTERM})
URGENT = _ALL - {getattr(signal, name, None) for name in _ROUTINE}


class GaveWay(BaseException):
    """Drops work so that a signal's handler can run. ``except Exception`` lets it pass."""


@dataclass
class _Deferral:
    handlers: dict[int, Callable[..., Any]]
    arrivals: dict[int, float] = field(default_factory=dict)
    yields_to: Collection[int] = ()
    at_once: bool = False
    is_over: bool = False
    hurried_at: float = float("inf")

    def receive(self, number: int, frame: Any) -> None:
        is_repeated = number in self.arrivals and self.is_control_c(number)
        if self.is_over or (is_repeated and time.monotonic() > self.arrivals[number] + GRACE):
            self.arrivals.pop(number, None)
            self.handlers[number](number, frame)
            return
        self.arrivals.setdefault(number, time.monotonic())
        if self.at_once and number in self.yields_to:
            self.at_once = False
            raise GaveWay

    def is_control_c(self, number: int) -> bool:
        """Whether a signal's handler only raises, which undoes the isolation on its way out."""
        return self.handlers[number] is signal.default_int_handler


_current: _Deferral | None = None


@contextmanager
def signals_deferred(
    yields_to: Collection[int] | None = None, *, at_once: bool = False, hurried: bool = False
) -> Iterator[Collection[int]]:
    """Handlers run when the outermost such block ends. It yields the signals that have come.

    Args:
        yields_to: The signals for which ``give_way`` raises. Defaults to the outer block's.
        at_once: They raise wherever the block is, as suits a function of the user's.
        hurried: Act as if one had just arrived, since its handler ran before this block.
    """
    if threading.current_thread() is not threading.main_thread():
        yield ()
        return
    with ExitStack() as stack:
        state = _current or _take_over(stack)
        outer = {"yields_to": state.yields_to, "at_once": state.at_once}
        stack.callback(vars(state).update, outer)
        state.yields_to = state.yields_to if yields_to is None else yields_to
        state.hurried_at = time.monotonic() if hurried else state.hurried_at
        state.at_once = at_once
        if at_once:
            give_way(grace=0)
        yield state.arrivals


def give_way(grace: float | None = None) -> None:
    """Drops the work in hand if an urgent signal has come. Long work calls it where it can."""
    state = _current
    if state is None or threading.current_thread() is not threading.main_thread():
        return
    if signal.SIGINT in state.arrivals and state.is_control_c(signal.SIGINT):
        del state.arrivals[signal.SIGINT]
        raise KeyboardInterrupt
    waiting = [at for number, at in list(state.arrivals.items()) if number in state.yields_to]
    waited = time.monotonic() - min([*waiting, state.hurried_at])
    if state.yields_to and waited >= (GRACE if grace is None else grace):
        raise GaveWay


def _take_over(stack: ExitStack) -> _Deferral:
    global _current
    state = _Deferral({n: found for n in _ALL if callable(found := signal.getsignal(n))})
    stack.callback(_hand_back, state)
    for number in state.handlers:
        signal.signal(number, state.receive)
    _current = state
    return state


def _hand_back(state: _Deferral) -> None:
    global _current
    _current = None
    with ExitStack() as stack:  # every handler runs, though an earlier one raises
        for number, handler in state.handlers.items():
            if signal.getsignal(number) == state.receive:
                signal.signal(number, handler)
        state.is_over = True
        for number in reversed(state.arrivals):
            stack.callback(state.handlers[number], number, inspect.currentframe())
