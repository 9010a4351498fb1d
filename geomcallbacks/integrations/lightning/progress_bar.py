"""The phase in the progress bar."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lightning.pytorch import Trainer

from geomcallbacks.detection.detector import TOPIC
from geomcallbacks.detection.phases import phase_changes
from geomcallbacks.history import Event, History

_KEY = "phase"


class Label(str):
    """Text that gets through a user's own progress bar, which may take every item for a number."""

    def __format__(self, spec: str) -> str:
        return str(self)

    def __round__(self, digits: int | None = None) -> "Label":
        return self

    def __float__(self) -> float:
        return math.nan


def show_phase(trainer: Trainer, history: History) -> None:
    settings = history.info(TOPIC)
    if not settings or trainer.progress_bar_callback is None:
        return
    # Not self.log, which takes only numbers and would add to callback_metrics.
    items = trainer._logger_connector._progress_bar_metrics
    if isinstance(items.get(_KEY, Label()), Label):  # unless the user logs a phase of their own
        by_group = events_by_group(settings[-1].data["wirings"], history.events)
        items[_KEY] = Label(describe_phases(by_group))  # type: ignore[assignment]


def events_by_group(groups: Iterable[str], events: Iterable[Event]) -> dict[str, list[Event]]:
    found = defaultdict(list)
    for event in events:
        found[event.group].append(event)
    return {group: found[group] for group in groups}


def describe_phases(by_group: Mapping[str, Sequence[Event]]) -> str:
    """One group's phase. Of several, how many are acquired, and where most of the others are."""
    phases = {group: phase_changes(events)[-1][1] for group, events in by_group.items()}
    if len(phases) == 1:
        return next(iter(phases.values()))
    acquired = {g for g, events in by_group.items() if any(e.kind == "acquired" for e in events)}
    others = Counter(phase for group, phase in phases.items() if group not in acquired)
    counts = [("acquired", len(acquired)), *others.most_common(1)]
    return " ".join(f"{count}/{len(phases)} {phase}" for phase, count in counts if count)
