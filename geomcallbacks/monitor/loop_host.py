"""The host of a loop that is written by hand."""

from collections.abc import Collection, Sequence

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from geomcallbacks.console import Console
from geomcallbacks.model import Ranks
from geomcallbacks.model.names import named_modules
from geomcallbacks.model.parallel.waiting import until_all_have_come
from geomcallbacks.reporting.dashboards.board import Logger

from .host import Host

_SECONDS_BEFORE_HINT = 30.0


class LoopHost(Host):
    """It is told of each step and metric, and raises flags for the loop to save or stop.

    Attributes:
        logged: The user's metrics that the Monitor hasn't taken yet.
    """

    is_training = is_spared = True
    should_save = False

    def __init__(
        self,
        module: nn.Module,
        ranks: Ranks,
        last_step: int | None,
        dirpath: str | None,
        loggers: Sequence[Logger] = (),
    ) -> None:
        super().__init__(_unwrapped(module))
        self.ranks = ranks
        self.logged: dict[str, float] = {}
        self._last_step, self._dirpath, self._loggers = last_step, dirpath, loggers
        self._names: dict[str, None] = {}

    def horizon(self) -> int | None:
        return self._last_step

    def take_logged(self, followed: Collection[str]) -> dict[str, float]:
        taken, self.logged = self.logged, {}
        self._names |= dict.fromkeys(taken)
        return taken

    def logged_names(self, final: bool) -> Collection[str] | None:
        is_half_over = self._last_step and 2 * self.current_step() > self._last_step
        return self._names if final or is_half_over else None

    def folder(self, dirpath: str | None) -> str | None:
        return dirpath or self._dirpath

    def loggers(self) -> Sequence[Logger]:
        return self._loggers

    def save(self, reason: str, folder: str | None) -> None:
        self.should_save = True


def _unwrapped(module: nn.Module) -> nn.Module:
    """A pass through DDP's wrapper would wait for the other ranks, and rename every layer."""
    inner = named_modules(module)[""]  # what torch.compile has wrapped
    if isinstance(inner, DistributedDataParallel | DataParallel):
        return _unwrapped(inner.module)
    return inner


def all_ranks() -> Ranks:
    """Those of the default process group, once each of them has come here."""
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    ranks, console = Ranks(dist.get_rank(), dist.get_world_size()), Console()
    # Through the store, since a collective could be mistaken for one of another rank's training.
    for waited in until_all_have_come("monitors", ranks.size):
        if waited > _SECONDS_BEFORE_HINT:
            console.warn_once(
                "waiting",
                f"Rank {ranks.rank} is waiting for the others to make their Monitor. Make one on "
                "every rank, or pass distributed=False to measure on this rank alone.",
            )
    return ranks
