"""The base of the callbacks that measure something on held-out data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from typing_extensions import TypedDict

from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.integrations.lightning.hooks import RunCallback
from geomcallbacks.model.activations.tracing import Site
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.sharding import WAY_OUT
from geomcallbacks.monitor.measuring import Reading

from .schedules import Every, as_schedule
from .shared_pass import SharedPass


class Options(TypedDict, total=False):
    """The keyword arguments that every measuring callback takes. See ``MeasuringCallback``."""

    every: Every | None
    name: str | None
    dirpath: str | None
    strict: bool
    required: bool


class MeasuringCallback(RunCallback, ABC):
    """A subclass declares its keys, requests collectors, and turns those into readings.

    Args:
        held_out: What to measure on. ``None`` takes the Trainer's validation data.
        every: A number of steps, a list of steps, ``LogSpaced``, ``Epochs`` or ``Budget``.
        name: A prefix for the keys, as ``<name>/``.
        dirpath: Where the run's ``geometry.jsonl`` goes, instead of the logger's folder.
        strict: Raise when a measurement fails, instead of leaving a gap.
        required: Refuse data that lacks what this callback needs, instead of staying idle.
    """

    works_alone = False
    """True for a callback with passes of its own, which are timed and budgeted apart."""
    runs_on_all_ranks = False
    """True if those passes are all a collector's, which lets them work on a sharded model."""

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        every: Every | None = None,
        name: str | None = None,
        dirpath: str | None = None,
        strict: bool = False,
        required: bool = True,
    ) -> None:
        super().__init__(dirpath, strict)
        if not isinstance(held_out, HeldOut | None):
            raise SetupError(
                f"{type(self).__name__} takes a HeldOut, not a {type(held_out).__name__}. "
                f"Write {type(self).__name__}(HeldOut(data))."
            )
        self.held_out = held_out or HeldOut()
        self.schedule = as_schedule(every)
        self.name, self.required = name, required
        self.groups: list[str] = []
        self._subject: Subject | None = None

    @abstractmethod
    def prepare(self, subject: Subject) -> str:
        """Resolve layers and check the data before training. Returns a line for the user."""

    @abstractmethod
    def keys(self, group: str) -> list[str]:
        """The keys recorded for a group at every measurement, the headline first."""

    def request(self, shared: SharedPass) -> None:
        """Ask for collectors. This runs on every rank."""

    @abstractmethod
    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        """Yield keys with their values. This runs on the first rank, outside isolation."""

    def why_not(self, group: Group) -> str | None:
        """What a group lacks for this callback, and how to supply it."""
        return None

    def bind(self, subject: Subject) -> str:
        if subject.lockstep and self.works_alone and not self.runs_on_all_ranks:
            raise SetupError(
                f"{self.label} runs the model in one process, but this one is sharded or talks to "
                f"other processes as it runs. {WAY_OUT}"
            )
        reasons = {name: self.why_not(group) for name, group in subject.groups.items()}
        self._subject = subject
        self.groups = [name for name, reason in reasons.items() if reason is None]
        if not self.groups:
            raise NotApplicableError(next(iter(reasons.values())))
        skipped = [name for name in reasons if name not in self.groups]
        description = self.prepare(subject)
        return f"{description}; idle on {', '.join(skipped)}" if skipped else description

    def measures(self) -> Iterable["MeasuringCallback"]:
        return (self,)

    def prefixed(self, key: str) -> str:
        return f"{self.name}/{key}" if self.name else key

    @property
    def subject(self) -> Subject:
        assert self._subject is not None, "the callback is bound when training starts"
        return self._subject

    @property
    def label(self) -> str:
        return self.prefixed(type(self).__name__)

    @property
    def cohort(self) -> str:
        return self.label if self.works_alone else "shared pass"

    @property
    def measured_at(self) -> int | None:
        return self.history.last_step(self.prefixed(self.keys(self.groups[0])[0]))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_subject": None}


def describe_sites(subject: Subject, sites: Sequence[Site]) -> str:
    names = [site.name for site in sites]
    listed = ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]} ({len(names)})"
    pools = dict.fromkeys(subject.pool(site) for site in sites if len(site.shape) > 2)
    pooling = ", ".join(pool if isinstance(pool, str) else "your function" for pool in pools)
    return f"{listed}; pool: {pooling}" if pooling else listed
