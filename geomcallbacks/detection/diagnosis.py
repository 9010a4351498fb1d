"""Running the rules over a history's entries."""

from dataclasses import replace

from geomcallbacks.history import Entry, Event, Info, Measurement, topics
from geomcallbacks.history.metrics import DEFAULT_GROUP, STEP_LOSS
from geomcallbacks.notes import UNCONFIRMED, reason_in

from .kinds import Readings, Situation
from .plan import Plan
from .rules import RULES
from .settings import LOSS, Router, Wiring, finite
from .trackers.dips import Point
from .trackers.scores import Scores


def confirmed(entry: Measurement) -> dict[str, float | None]:
    """Returns the values and gaps that may lead to an event."""
    doubted = {key for key, note in entry.notes.items() if reason_in(note, UNCONFIRMED)}
    return {key: value for key, value in entry.values.items() if key not in doubted}


class Diagnosis:
    """Gives every rule the entries, and keeps what they all need to know."""

    def __init__(self, plan: Plan) -> None:
        self.situation = Situation(plan, plan.horizon)
        self._rules = [rule(self.situation) for rule in RULES]
        self._read_losses(STEP_LOSS, None)

    def feed(self, entry: Entry) -> list[Event]:
        """Returns the events that this entry makes known."""
        if isinstance(entry, Info):
            self._take_facts(entry)
            return [event for rule in self._rules for event in rule.take_facts(entry)]
        if not isinstance(entry, Measurement):
            return []
        run, values = self.situation, confirmed(entry)
        for loss in finite({LOSS: values.get(self._training_loss)}).values():
            run.training_losses.append(Point(entry.step, loss))
        by_group = {g: finite(each) for g, each in self._router.readings(values).items()}
        for group, known in by_group.items():
            run.scores[group].add(entry.step, known)
        now = Readings(entry.step, values, by_group)
        return [event for rule in self._rules for event in rule.add(now)]

    def _take_facts(self, facts: Info) -> None:
        if facts.topic == topics.DETECTOR:
            self.situation.horizon = facts.data["horizon"]
        elif facts.topic == topics.WEIGHTS:
            self.situation.is_watched = True
        elif facts.topic == topics.LOSSES:
            self._read_losses(facts.data["training"], facts.data["held_out"])
        elif facts.topic == topics.BASELINE:
            keys = dict.fromkeys(facts.data["reasons"])
            for group, roles in (by_group := self._router.readings(keys)).items():
                self.situation.scores[group].forget(roles)
            for rule in self._rules:
                rule.forget(by_group)

    def _read_losses(self, training: str, held_out: str | None) -> None:
        """Wires the losses too that come with no behaviour, and that the plan therefore lacks."""
        run, self._training_loss = self.situation, training
        wirings = dict(run.plan.wirings) or {DEFAULT_GROUP: Wiring({})}
        for group, wiring in wirings.items():
            key = held_out if held_out and len(wirings) == 1 else f"heldout_loss/{group}"
            wirings[group] = replace(wiring, keys={LOSS: key} | wiring.keys)
            run.scores[group] = Scores(run.plan.criterion.for_group(group), wiring.chance)
        self._router = Router(wirings)
