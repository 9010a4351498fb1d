"""A history, with what the figures and tables all need to know about it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import TypeVar

from geomcallbacks.detection import Forecast, GroupSummary, summarize
from geomcallbacks.detection.forecast import forecast_key
from geomcallbacks.detection.forecast.outlook import TURNED
from geomcallbacks.detection.plan import Plan
from geomcallbacks.detection.problems import standing_problems
from geomcallbacks.detection.replaying import plan_of
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history import Curve, Event, History, Measurement, topics
from geomcallbacks.history.catalog import Catalog

from .series import Series
from .wording import capital, listing

T = TypeVar("T")


class RunView:
    """Answers questions about a history, and caches them. One that has grown needs a new view."""

    def __init__(self, history: History) -> None:
        self._plan = plan_of(history)
        self.history = history = _in_shares(history, self._plan)
        self.catalog = Catalog(history, self._wired_groups())
        self.steps = sorted({e.step for e in history.entries if isinstance(e, Measurement | Curve)})

    @property
    def has_course(self) -> bool:
        """Whether there is more than one step, as there isn't for one finished model."""
        return len(self.steps) > 1

    @cached_property
    def summaries(self) -> dict[str, GroupSummary]:
        return {each.group: each for each in summarize(self.history)} if self.has_course else {}

    @cached_property
    def events(self) -> list[Event]:
        replayed = (event for each in self.summaries.values() for event in each.events)
        return sorted(self.history.events or replayed, key=lambda event: event.step)

    @cached_property
    def problems(self) -> list[Event]:
        """Those that still stand."""
        return standing_problems(self.history) if self.has_course else []

    @property
    def horizon(self) -> int | None:
        settings = self.history.info(topics.DETECTOR)
        return settings[-1].data.get("horizon") if settings else None

    @property
    def is_short_of_horizon(self) -> bool:
        return bool(self.steps and self.horizon and self.steps[-1] < self.horizon)

    def followed(self, groups: str | Sequence[str] | None, most: int) -> list[str]:
        """Returns these groups, checked, or the first that have phases."""
        if not self.summaries:
            raise SetupError("Phases take RankMe or TaskAccuracy at two steps or more.")
        wanted = [groups] if isinstance(groups, str) else groups or list(self.summaries)[:most]
        return [choose(self.summaries, group, "group")[0] for group in wanted]

    def series(self, key: str | None) -> Series:
        return Series.of(self.history, key)

    def key(self, group: str, role: str) -> str | None:
        """Returns where a group's signal or behaviour is recorded, if it is."""
        key = self.summaries[group].keys.get(role)
        return key if key is not None and key in self.history else None

    def metrics(self, role: str, groups: Iterable[str] | None = None) -> set[str]:
        """Returns those that are the signal or the behaviour of these groups."""
        keys = filter(None, (self.key(group, role) for group in groups or self.summaries))
        return set(map(self._metric, keys))

    def title(self, role: str, groups: Iterable[str] | None = None) -> str | None:
        metrics = self.metrics(role, groups)
        return role if len(metrics) > 1 else next(map(self.catalog.title, metrics), None)

    def heading(self, metric: str) -> str:
        """Returns a metric's title with a capital, or else the user's name for it as it is."""
        return capital(self.catalog.title(metric)) if self.catalog.is_titled(metric) else metric

    def level(self, group: str) -> float:
        """Returns the behaviour at which a group counts as acquired."""
        return self._plan.level(group, self.history)

    def holds(self, group: str) -> bool:
        """Whether a group's latest behaviour is at that level."""
        last = self.history.last(self.key(group, BEHAVIOR) or "")
        chance = self._plan.wirings[group].chance_in(self.history)
        return last is not None and self._plan.criterion.for_group(group).is_met(last[1], chance)

    @property
    def mode(self) -> str:
        return self._plan.criterion.mode

    def awaiting(self, group: str) -> int | None:
        """Returns since when a task has been at its level, if too briefly to count as acquired."""
        key = self.key(group, BEHAVIOR)
        if key is None or self.summaries[group].acquired is not None or not self.holds(group):
            return None
        criterion = self._plan.criterion.for_group(group)
        chance = self._plan.wirings[group].chance_in(self.history)
        latest_first = reversed(list(zip(*self.history.series(key), strict=True)))
        return min(s for s, _ in takewhile(lambda p: criterion.is_met(p[1], chance), latest_first))

    def withdrawal(self, stall: Event) -> int | None:
        """Returns when the forecast gave up a stall. Older histories have no event for that."""
        later = self.series(forecast_key("probability", stall.group))
        turned = later.steps[(later.steps > stall.detected_at) & (later.values >= TURNED)].tolist()
        said = (e for e in self.summaries[stall.group].events if e.kind == "stall_withdrawn")
        turned += [event.step for event in said if event.step > stall.detected_at]
        return int(min(turned)) if turned else None

    def is_stalled(self, group: str) -> bool:
        """Whether a stall was raised, and is still believed."""
        summary = self.summaries[group]
        if not summary.stalled or self.awaiting(group) is not None:
            return False
        return self.withdrawal([e for e in summary.events if e.kind == "stalled"][-1]) is None

    def standing(self, group: str) -> str | None:
        """Returns what there is to say of a task beyond its phase."""
        summary = self.summaries[group]
        if self.awaiting(group) is not None:
            return "awaits confirmation"
        if summary.acquired is None and any(event.kind == "stalled" for event in summary.events):
            return "stalled" if self.is_stalled(group) else "stall withdrawn"
        return None

    def phase(self, group: str) -> str:
        return ", ".join(filter(None, (self.summaries[group].phase, self.standing(group))))

    def is_doubted(self, group: str) -> bool:
        """Whether the numbers behind a group's phases carry notes."""
        keys = (self.key(group, role) for role in (SIGNAL, BEHAVIOR))
        return any(key and self.history.notes(key) for key in keys)

    def open_forecast(self, group: str) -> Forecast | None:
        """Returns the latest forecast, while there are steps left in which it could come true."""
        forecast = self.summaries[group].forecast
        is_open = forecast and forecast.probability is not None and self.is_short_of_horizon
        return forecast if is_open else None

    def last_probability(self, group: str) -> float | None:
        """Returns the open forecast's probability or, once the run is over, the last one."""
        if self.is_short_of_horizon:
            return forecast.probability if (forecast := self.open_forecast(group)) else None
        last = self.history.last(forecast_key("probability", group))
        return last[1] if last else None

    def shown_forecast(self, group: str) -> Forecast | None:
        """Returns the open forecast, or else the one that raised the precursor."""
        if forecast := self.open_forecast(group):
            return forecast
        events = self.summaries[group].events
        step = next((event.detected_at for event in events if event.kind == "precursor"), None)
        return self.forecast_at(group, step)

    def forecast_at(self, group: str, step: int | None) -> Forecast | None:
        entries = self.history.measurements(forecast_key("probability", group))
        return next((Forecast.stored_in(e, group) for e in entries if e.step == step), None)

    def _metric(self, key: str) -> str:
        metric, group = self.catalog.places[key]
        return metric if group in self.catalog.groups else key

    def _wired_groups(self) -> list[str]:
        wirings = self._plan.wirings.items()
        return [g for g, wiring in wirings if wiring.is_in(self.history)]


Run = History | RunView | str | os.PathLike[str]
"""A history, or the path of its file or folder."""


def view_of(run: Run) -> RunView:
    if isinstance(run, RunView):
        return run
    if isinstance(run, str | os.PathLike):
        return RunView(History.load(run))
    if isinstance(run, History):
        return RunView(run)
    raise TypeError(
        f"Expected a History or a run's folder, not {type(run).__name__}. "
        "A callback's history is callback.history."
    )


def choose(
    options: Mapping[str, T], name: str | None, kind: str, remedy: str = ""
) -> tuple[str, T]:
    """Returns the named option, or the first."""
    if not options:
        raise SetupError(f"The history has no {kind}. {remedy}".strip())
    name = next(iter(options)) if name is None else name
    if name not in options:
        raise SetupError(f"The history has no {kind} {name!r}. It has {listing(options, 30)}.")
    return name, options[name]


def _in_shares(history: History, plan: Plan) -> History:
    """Converts percentages as the detector did, so that they compare with its target."""
    keys = {each.keys.get(BEHAVIOR) for each in plan.wirings.values() if each.in_percent}
    if not keys:
        return history
    found = History(run=history.run)
    found.path = history.path
    for entry in history.entries:
        if isinstance(entry, Measurement):
            shares = {k: x / 100 for k, x in entry.values.items() if k in keys and x is not None}
            entry = replace(entry, values=entry.values | shares)
        found.add(entry)
    return found
