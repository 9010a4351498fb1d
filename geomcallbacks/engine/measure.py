"""What the engine needs of a measure, and what a subclass may define."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar

from typing_extensions import Self

from geomcallbacks.credentials import Secret
from geomcallbacks.errors import NotApplicableError, SetupError, UnmeasurableError
from geomcallbacks.history import History
from geomcallbacks.history.metrics import Metric, key_of, titled
from geomcallbacks.model import BoundModel, Group, HeldOut, Site
from geomcallbacks.model.parallel.engines import WAY_OUT

from .observer import Observer
from .schedules import Every, Planned, Schedule, as_schedule
from .shared_pass import SharedPass

Readings = Iterator[tuple[str, Any]]
"""Metric names, each with a number, an ``Estimate``, a curve's columns, or an ``Info`` to store."""

_DEFINING = ("model", "forward", "loss", "targets", "labels", "training", "shift")  # of a HeldOut
_CHOSEN = (*_DEFINING, "data", "groups", "collate_fn", "pool")


@dataclass(eq=False)
class AnyMeasure(Observer):
    """A measure, as the engine runs it. ``BaseMeasure`` adds what a Trainer needs, and no more."""

    held_out: HeldOut | None = field(default=None, repr=False)
    _: KW_ONLY
    every: Every | None = None
    name: str | None = None
    dirpath: Secret | str | None = None
    strict: bool = False
    required: bool = True

    titles: ClassVar[Mapping[str, str | Metric]] = {}
    """Declares each metric, by its title alone or as a ``Metric`` with a direction and a range."""
    default_schedule: ClassVar[Schedule] = Planned()
    works_alone: ClassVar[bool] = False
    """True for a measure with passes of its own, which are timed and budgeted apart."""
    runs_on_all_ranks: ClassVar[bool] = False
    """True if those passes are all a collector's, which lets them work on a sharded model."""
    is_detail = False
    """True for a part that the detector can do without. A plan or a budget gives it less."""
    incidental: ClassVar[Sequence[str]] = ()
    """The settings that a resume may change without changing what the values mean."""

    def __post_init__(self) -> None:
        if not isinstance(self.held_out, HeldOut | None):
            raise SetupError(
                f"{type(self).__name__} takes a HeldOut, not a {type(self.held_out).__name__}. "
                f"Write {type(self).__name__}(HeldOut(data))."
            )
        self.held_out = self.held_out or HeldOut()
        self.schedule  # noqa: B018 (to refuse a wrong one now)
        try:
            super().__post_init__()
        except ValueError as error:
            raise SetupError(f"{type(self).__name__}: {error}") from None

    @cached_property
    def schedule(self) -> Schedule:
        return self.default_schedule if self.every is None else as_schedule(self.every)

    @property
    def has_arguments(self) -> bool:
        spec, usual = self.held_out or HeldOut(), HeldOut()
        chosen = (name for name in _CHOSEN if getattr(spec, name) is not getattr(usual, name))
        layers = (getattr(self, name, None) for name in ("layer", "layers"))
        return super().has_arguments or any(chosen) or any(x is not None for x in layers)

    def why_not(self, group: Group) -> str | None:
        """Returns what a group lacks for this measure, and how to supply it."""
        return None

    def prepare(self) -> str | None:
        """Chooses layers and checks the data before training. It may return a line to print."""
        return None

    def metric_names(self, group: Group) -> Sequence[str]:
        """Returns what is always recorded, the headline first. A failure leaves gaps there.

        ``"margin"`` is recorded as ``margin/<group>``, and ``"margin/3"`` as ``margin/<group>/3``.
        """
        return list(self.titles)

    def collect(self, shared: SharedPass) -> None:
        """Requests collectors from the pass over a group. This runs on every rank."""

    def compute(self, shared: SharedPass) -> Readings:
        """Yields metric names with their values. This runs on the first rank, after the pass."""
        raise SetupError(f"{self.label} has no compute(shared), which yields its values.")

    def doubt_about(self, metric: str, group: Group) -> str | None:
        """Returns what a metric rests on that is unconfirmed. The detector doesn't read those."""
        sites = self._held_sites()
        named = [site for site in sites if f"/{site.name}/" in f"{metric}/"] or sites[-1:]
        return group.forward_doubt or next(filter(None, map(self.model.doubt_about, named)), None)

    def depends_on_batching(self, metric: str, group: Group) -> bool:
        """Whether a metric means something else once the micro-batches have been halved."""
        return False

    def _held_sites(self) -> list[Site]:
        held = (each if isinstance(each, list | tuple) else [each] for each in vars(self).values())
        return [site for each in held for site in each if isinstance(site, Site)]

    def definition(self) -> dict[str, Any]:
        """Returns what the values depend on besides weights and examples, as builtins.

        If a resume changes any of it, the measure starts a new baseline.
        """
        sites = self._held_sites()
        pools = (self.model.pool(site) for site in sites if len(site.shape) > 2)
        common = (each.name for each in fields(AnyMeasure))
        own = {each.name for each in fields(self)} - {*common, "layer", "layers", *self.incidental}
        settings = {name: value for name, value in vars(self).items() if name in own}
        settings |= {name: getattr(self.model.spec, name) for name in _DEFINING}
        settings["pool"] = list(dict.fromkeys(map(_as_builtin, pools)))
        found = {name: _as_builtin(value) for name, value in settings.items()}
        return found | {"layers": [site.name for site in sites]}

    def bind(self, model: BoundModel, history: History, memory: dict[str, Any]) -> Self:
        """Returns a copy that measures ``model``. ``memory`` outlasts that, but not a resume."""
        if model.lockstep and self.works_alone and not self.runs_on_all_ranks:
            raise UnmeasurableError(
                f"{self.label} runs the model in one process, but this one is sharded or talks to "
                f"other processes as it runs. {WAY_OUT}"
            )
        bound = copy.copy(self)
        with model.outside_training():
            bound._attach(self, model, history, memory)
        return bound

    def parts(self) -> list[Self]:
        """Splits a bound measure into parts that are due separately, with keys of their own."""
        return [self]

    def _attach(
        self, settings: Observer, model: BoundModel, history: History, memory: dict[str, Any]
    ) -> None:
        self.settings, self.model, self.history, self.memory = settings, model, history, memory
        self.scores_by: str | None = None
        """The metric that the detector should follow in place of this one's accuracy."""
        self.collapses_in: str | None = None
        """The metric that the detector should follow in place of RankMe."""
        reasons = {name: self.why_not(group) for name, group in model.groups.items()}
        self.groups = {name: model.groups[name] for name in reasons if reasons[name] is None}
        if not self.groups:
            raise NotApplicableError(next(iter(reasons.values())))
        description = self.prepare() or ", ".join(self.titles)
        skipped = ", ".join(name for name in reasons if name not in self.groups)
        self.description = f"{description}; idle on {skipped}" if skipped else description
        if not self.keys(next(iter(self.groups))):
            raise SetupError(f"{self.label} names no metric. Give it titles = {{name: title}}.")

    @property
    def unconfirmed(self) -> dict[str, str]:
        """What nothing has confirmed about each key."""
        return {
            self.key(metric, name): doubt
            for name, group in self.groups.items()
            for metric in self.metric_names(group)
            if (doubt := self.doubt_about(metric, group))
        }

    def declarations(self) -> dict[str, Metric]:
        """Returns the ``titles`` in full, by their prefixed names."""
        return {
            self.prefixed(name): each if isinstance(each, Metric) else titled(name, each)
            for name, each in self.titles.items()
        }

    def key(self, metric: str, group: str) -> str:
        """Returns where the history has one of this measure's metrics."""
        return self.prefixed(key_of(metric, group))

    def keys(self, group: str) -> list[str]:
        """Returns every key that this measure records at each measurement."""
        return [self.key(metric, group) for metric in self.metric_names(self.groups[group])]

    def prefixed(self, text: str) -> str:
        """Returns a key with this measure's ``name`` before it, if it has one."""
        return f"{self.name}/{text}" if self.name else text

    @property
    def label(self) -> str:
        """What messages call this measure."""
        return self.prefixed(type(self).__name__)

    @property
    def measured_at(self) -> int | None:
        """The latest step at which this measure left a value or a gap."""
        name, group = next(iter(self.groups.items()))
        return self.history.last_step(self.key(self.metric_names(group)[0], name))

    def describe_sites(self, sites: Sequence[Site]) -> str:
        """Returns a line for ``prepare`` that names layers, and how they are pooled."""
        names = [site.name for site in sites]
        span = f"{names[0]} to {names[-1]} ({len(names)})"
        listed = ", ".join(names) if len(names) <= 4 else span
        pools = dict.fromkeys(self.model.pool(site) for site in sites if len(site.shape) > 2)
        pooling = ", ".join(pool if isinstance(pool, str) else "your function" for pool in pools)
        return f"{listed}; pool: {pooling}" if pooling else listed


def cohorts_of(measures: Sequence[AnyMeasure]) -> list[int]:
    """Numbers the measures that run together alike. One with long work of its own goes alone."""
    return [index if measure.works_alone else -1 for index, measure in enumerate(measures)]


def _as_builtin(setting: Any) -> Any:
    """Describes a setting. Objects and functions can be told apart only by their kind."""
    if isinstance(setting, list | tuple):
        return [_as_builtin(each) for each in setting]
    if isinstance(setting, str | bool | None):
        return setting
    return f"{float(setting):.12g}" if isinstance(setting, Real) else f"a {type(setting).__name__}"
