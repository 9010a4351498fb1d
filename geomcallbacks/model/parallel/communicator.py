"""Processes that share one long computation, and never wait for one that has failed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from geomcallbacks.errors import describe_error
from geomcallbacks.interrupts import GaveWay

from .ranks import Ranks, made_current

_FAILED, _DONE, _FIRST_TOPIC = -1, -2, -3


class OtherRankError(RuntimeError):
    """Signals that measuring failed in another process."""


class Communicator:
    """Runs collectives. Before each, the ranks exchange what they need next.

    A rank that needs weights is served by the others, wherever they are waiting. So ranks may take
    different paths through a model. Anything else they must all need, or all raise the same error.

    Args:
        group: The process group. ``None`` is for one rank alone, which never communicates.
        wait: Waits for all ranks, for longer than a collective would.

    Attributes:
        serve: Gathers the weights with this number.
    """

    def __init__(self, group: Any, device: torch.device, wait: Callable[[], Any] = tuple) -> None:
        self._group, self.device, self._wait = group, device, wait
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.serve: Callable[[int], Any] = id
        self._known_to_all: BaseException | None = None

    @classmethod
    def among(cls, ranks: Ranks, device: torch.device) -> "Communicator":
        return cls(dist.group.WORLD if ranks.size > 1 else None, device, ranks.wait)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes all ranks leave the block at once. If one raises in it, all do."""
        try:
            yield
        except (Exception, GaveWay) as error:
            self._meet(_FAILED, error)
            raise
        self._meet(_DONE)

    def sum(self, partial: Tensor, topic: int = 0) -> Tensor:
        """Sums over the ranks, in place if possible. ``topic`` tells apart sums of one size."""
        if self.size == 1:
            return partial
        self._meet(_FIRST_TOPIC - 1 - hash((topic, partial.numel())) % 2**40)
        total = partial.to(self.device).contiguous()
        dist.all_reduce(total, group=self._group)
        return total.to(partial.device)

    def wait(self) -> None:
        """Waits for all ranks to come this far."""
        self._meet(_FIRST_TOPIC)

    def fetch(self, number: int) -> Any:
        """Returns what ``serve`` gives for this number."""
        return self._exchange(number)[1]

    def stacked(self, piece: Tensor) -> Tensor:
        """Returns every rank's piece as a row. It exchanges no needs, so it is for ``serve``."""
        rows = piece.new_empty(self.size, len(piece))
        dist.all_gather(list(rows), piece, self._group)
        return rows

    def _exchange(self, need: int) -> tuple[list[int], Any]:
        if self._known_to_all:  # the others have left
            raise self._known_to_all
        # Whatever watches the model must not take this for the model's own work.
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            answers = torch.zeros(self.size, dtype=torch.long, device=self.device)
            answers[self.rank] = need
            dist.all_reduce(answers, group=self._group)
            needs, own = answers.tolist(), None
            for number in sorted({number for number in needs if number >= 0}):
                if number == need:
                    own = self.serve(number)
                else:
                    self.serve(number)
        return needs, own

    def _meet(self, need: int, error: BaseException | None = None) -> None:
        if self.size == 1:
            return
        if not self._known_to_all:
            self._wait()
        while max(needs := self._exchange(need)[0]) >= 0:
            pass
        if _FAILED in needs:
            self._known_to_all = self._first_error(needs.index(_FAILED), error)
        elif len(set(needs)) > 1:
            self._known_to_all = OtherRankError(
                "the ranks fell out of step. Use devices of one kind, and shard only modules "
                "that every batch runs"
            )
        else:
            return
        raise self._known_to_all

    def _first_error(self, rank: int, own: BaseException | None) -> BaseException:
        """Returns that rank's error. Ours keep their class, which steers what is tried next."""
        if own is None or type(own).__module__.startswith("geomcallbacks."):
            sent = own
        else:
            sent = OtherRankError(f"rank {self.rank}: {describe_error(own)}")
        errors: list[Any] = [None] * self.size
        with made_current(self.device):
            dist.all_gather_object(errors, (own and describe_error(own), sent), self._group)
        is_same = own is not None and errors[rank][0] == describe_error(own)
        return own if own is not None and is_same else errors[rank][1]
