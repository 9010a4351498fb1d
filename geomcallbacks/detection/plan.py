"""What the detector follows in one run, and by which criterion."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from geomcallbacks.history import History
from geomcallbacks.history.metrics import SCORES

from .percent import LARGEST_SHARE, is_in_percent
from .settings import BEHAVIOR, Criterion, Wiring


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
