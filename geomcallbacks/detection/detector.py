"""All groups of a run, read from its history."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from geomcallbacks.history import Entry, Event, History, Info, Measurement, topics
from geomcallbacks.history.metrics import SCORES
from geomcallbacks.notes import UNCONFIRMED, reason_in

from .forecast import Forecast, Forecaster
from .forecast.outlook import ALARM_KINDS
from .group import GroupDetector
from .kinds import Readings
from .percent import LARGEST_SHARE, is_in_percent
from .rules import RULES
from .settings import BEHAVIOR, Criterion, Router, Wiring, finite

_DECLARED = [*GroupDetector.kinds, *(kind for rule in RULES for kind in rule.kinds)]
EVENT_KINDS = {kind.name: kind for kind in _DECLARED}


@dataclass(frozen=True)
class Plan:
    """Holds all that the detector's answers depend on, besides the measurements.

    Attributes:
        forecaster: Its ``identity``. A history may lack it.
    """

    wirings: Mapping[str, Wiring]
    criterion: Criterion
    horizon: int | None
    forecaster: str | None = None

    def level(self, group: str, history: History) -> float:
        """Returns the behaviour at which a group counts as acquired."""
        return self.criterion.for_group(group).level(self.wirings[group].chance_in(history))

    def without(self, keys: Collection[str]) -> "Plan":
        """Returns a plan that reads none of these keys."""
        wirings = {
            group: replace(each, keys={r: key for r, key in each.keys.items() if key not in keys})
            for group, each in self.wirings.items()
        }
        return replace(self, wirings=wirings)

    def in_shares(self, history: History) -> "Plan":
        """Returns a plan that reads as shares the accuracies that were recorded in percent."""
        if self.criterion.mode == "min":  # an error rate, whose target of 1 may well mean 1%
            return self
        keys = {group: wiring.keys.get(BEHAVIOR, "") for group, wiring in self.wirings.items()}
        logged = (
            key for key in keys.values() if key in history and SCORES[0] not in key.split("/")
        )
        values = {key: history.series(key)[1] for key in logged}
        # Groups that a pattern gives have one unit, though some haven't passed 1% yet.
        names = {group: key.replace(group, "") for group, key in keys.items()}
        found = {names[g] for g, key in keys.items() if is_in_percent(key, values.get(key, ()))}
        groups = [group for group in keys if names[group] in found]
        wirings = {g: replace(w, in_percent=g in groups) for g, w in self.wirings.items()}
        return replace(self, wirings=wirings, criterion=self.criterion.in_shares(groups))

    def beyond_shares(self, history: History) -> list[str]:
        """Returns the behaviours that have passed 1 and have no target, so would meet any level."""
        return [
            key
            for group, wiring in self.wirings.items()
            if (key := wiring.keys.get(BEHAVIOR, "")) in history
            and not wiring.in_percent
            and (self.criterion.mode, self.criterion.for_group(group).target) == ("max", None)
            and max(history.series(key)[1], default=0) > LARGEST_SHARE
        ]

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Plan":
        wirings = {group: Wiring(**wiring) for group, wiring in data["wirings"].items()}
        criterion = Criterion(**data["criterion"])
        return cls(wirings, criterion, data["horizon"], data.get("forecaster"))


class Detector:
    """Takes a history's entries one by one. The live callback and ``replay`` both run this.

    Where a stored plan says that a stretch was forecast in another way, such as by an earlier
    release, its stored alarms and forecasts stand, and none are made anew.
    """

    def __init__(self, plan: Plan, forecaster: Forecaster) -> None:
        self.events: list[Event] = []
        self.forecasts: list[Forecast] = []
        self.horizon, self.sources = plan.horizon, forecaster.sources
        self.groups = {
            group: GroupDetector(group, wiring, plan.criterion.for_group(group), forecaster)
            for group, wiring in plan.wirings.items()
        }
        self._rules = [rule() for rule in RULES]
        self._method = (forecaster.identity, plan.criterion)
        self._forecasts_anew = True
        self._router = Router(plan.wirings)

    def feed(self, entry: Entry) -> list[Event]:
        """Returns the events that this entry makes known."""
        if isinstance(entry, Info) and entry.topic == topics.DETECTOR:
            stored = Plan.from_data(entry.data)
            self.horizon = stored.horizon  # a resumed run may have been extended
            self._forecasts_anew = (stored.forecaster, stored.criterion) == self._method
        if isinstance(entry, Info) and entry.topic == topics.BASELINE:
            keys = dict.fromkeys(entry.data["reasons"])
            for group, roles in (by_group := self._router.readings(keys)).items():
                self.groups[group].forget(roles)
            for rule in self._rules:
                rule.forget(keys, by_group)
        if isinstance(entry, Event) and not self._forecasts_anew:
            return self._adopt(entry)
        return self._measured(entry) if isinstance(entry, Measurement) else []

    def _measured(self, entry: Measurement) -> list[Event]:
        doubted = {key for key, note in entry.notes.items() if reason_in(note, UNCONFIRMED)}
        values = {key: value for key, value in entry.values.items() if key not in doubted}
        readings = self._router.readings(values)
        found: list[Event] = []
        for group, detector in self.groups.items():
            forecast = None if self._forecasts_anew else Forecast.stored_in(entry, group)
            if group in readings:
                events, made = detector.update(
                    entry.step, readings[group], self.horizon, self._forecasts_anew
                )
                found, forecast = found + events, forecast or made
            self.forecasts += [forecast] if forecast else []
        now = Readings(entry.step, values, {g: finite(readings[g]) for g in readings})
        found += [event for rule in self._rules for event in rule.add(now)]
        self.events += found
        return found

    def _adopt(self, event: Event) -> list[Event]:
        if event in self.events:  # it takes its stored place among the alarms
            self.events.append(self.events.pop(self.events.index(event)))
        elif event.kind in ALARM_KINDS and event.group in self.groups:
            self.groups[event.group].outlook.alarms.note(event.kind)
            self.events.append(event)
            return [event]
        return []
