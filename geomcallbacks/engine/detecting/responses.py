"""What is done about events: calling back, alerting, saving a checkpoint and stopping."""

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from geomcallbacks.credentials import redacted
from geomcallbacks.detection.detector import EVENT_KINDS
from geomcallbacks.detection.phases import is_stalled
from geomcallbacks.detection.settings import BEHAVIOR, Wiring
from geomcallbacks.errors import SetupError, is_meant_to_end_the_run, near_matches
from geomcallbacks.history import Event, Info, topics

from ..adapter import Actions
from ..agenda import Agenda
from ..run import Run
from .alerts import Webhook, alert_wandb, summarize_events

Kinds = str | Sequence[str] | None


def event_kinds(argument: str, given: Kinds) -> frozenset[str]:
    kinds = frozenset([given] if isinstance(given, str) else given or ())
    for kind in kinds - set(EVENT_KINDS):
        raise SetupError(
            f"{argument} has no event {kind!r}. {near_matches(str(kind), EVENT_KINDS)}"
        )
    return kinds


def _with_the_deepest(kinds: frozenset[str]) -> frozenset[str]:
    """Adds the worse kinds that may come in their place, such as NaN for a collapse."""
    kinds |= {"degenerate"} if "collapse" in kinds else set()
    return kinds | {"diverged"} if kinds & {"degenerate", "spike"} else kinds


@dataclass(frozen=True)
class StopRule:
    kinds: frozenset[str]
    groups: str | Sequence[str]

    def awaited(self, groups: Collection[str]) -> list[str]:
        if self.groups in ("any", "all"):
            return list(groups)
        named = [self.groups] if isinstance(self.groups, str) else list(self.groups)
        for name in named:
            if name not in groups:
                raise SetupError(f"stop_groups has no group {name!r}. {near_matches(name, groups)}")
        return named

    def reason(self, events: Sequence[Event]) -> str:
        """Names those of its kinds that have come."""
        come = {event.kind for event in events}
        return " and ".join(sorted(come & self.kinds or come & _with_the_deepest(self.kinds)))

    def is_met(self, events: Sequence[Event], groups: Collection[str]) -> bool:
        kinds = _with_the_deepest(self.kinds) - {"stalled"}
        met = [event for event in events if event.kind in kinds]
        if any(EVENT_KINDS[event.kind].is_of_the_run for event in met):
            return True
        reached = {event.group for event in met}
        if "stalled" in self.kinds:
            reached |= {g for g in groups if is_stalled(e for e in events if e.group == g)}
        awaited = self.awaited(groups)
        if self.groups == "any" or not reached:
            return bool(reached)
        # A task that was acquired without a forecast will never have one, and can't be waited for.
        if self.kinds & {"precursor", "stalled"} == {"precursor"}:
            reached |= {event.group for event in events if event.kind == "acquired"}
        return reached.issuperset(awaited)


@dataclass(frozen=True)
class Responses:
    """Holds the user's choices."""

    on_event: Callable[[Event], Any] | None
    stop: StopRule
    checkpoint_on: frozenset[str]
    alert_on: frozenset[str]
    strict: bool
    printed: frozenset[str]

    def alerts(self, kind: str) -> bool:
        """Whether to send an event. Whoever is told of a stall is told when it is withdrawn."""
        return kind in _with_the_deepest(self.alert_on) or (
            kind == "stall_withdrawn" and "stalled" in self.alert_on
        )


class Responder:
    """Carries out the responses in one run. Every rank makes the same calls."""

    def __init__(
        self, responses: Responses, webhook: str | None, groups: Mapping[str, Wiring], run: Run
    ) -> None:
        self._responses, self._url, self._groups = responses, webhook, groups
        self._run, self._history, self._console = run, run.history, run.console
        self._webhook: Webhook | None = None
        self._stop_is_due = run.loop.is_training and self._should_stop()

    def respond(self, events: Sequence[Event], agenda: Agenda) -> Actions:
        """Responds to events that were just recorded. Before a stop it asks for every measure."""
        responses, run, actions = self._responses, self._run, Actions()
        for line in summarize_events([*filter(self._is_printed, events)]):
            self._console.say(line)
        if events and responses.on_event:
            actions.stop = self._call(responses.on_event, events)
        if events and run.loop.is_training:
            self._alert([event for event in events if responses.alerts(event.kind)])
            self._stop_is_due = self._should_stop()
            if kinds := sorted({event.kind for event in events} & responses.checkpoint_on):
                actions.save.append("-".join(kinds))
        if self._stop_is_due and run.now.may_stop:
            self._stop_is_due, reason = False, responses.stop.reason(self._history.events)
            run.record_facts(topics.STOPPED, {"on": reason})
            self._console.say(f"Stopping at step {run.now.step} on {reason}.")
            agenda.request_all()
            actions.save.append(topics.STOPPED)
            actions.stop = True
        self._warn_of_webhook()
        return actions

    def prints(self, kind: str) -> bool:
        return kind in self._responses.printed

    def close(self) -> None:
        if self._webhook:
            self._webhook.close()
            self._warn_of_webhook()

    def _is_printed(self, event: Event) -> bool:
        """Without a task to go by, a collapse is all that shows harm, so it is printed too."""
        if self.prints(event.kind):
            return True
        is_turn = event.kind in ("collapse", "relapse", "recovery")
        return is_turn and BEHAVIOR not in self._groups[event.group].keys

    def _call(self, on_event: Callable[[Event], Any], events: Sequence[Event]) -> bool:
        """Calls it on the first rank, and returns whether that rank is to stop. It may prune."""
        run, pruned = self._run, None
        try:
            for event in events if run.ranks.is_first else ():
                with self._console.guarded("on_event", self._responses.strict):
                    on_event(event)
        except Exception as error:
            if not is_meant_to_end_the_run(error):
                raise
            pruned = error
        # Ending only one rank would hang the others.
        should_stop, pruned = run.ranks.from_first((run.loop.should_stop(), pruned))
        if pruned:
            raise pruned
        return should_stop

    def _should_stop(self) -> bool:
        # Whoever resumes a stopped run wants it to go on.
        met = self._responses.stop.is_met(self._history.events, self._groups)
        return met and not self._history.info(topics.STOPPED)

    def _alert(self, events: Sequence[Event]) -> None:
        sent = [info.data for info in self._history.info(topics.ALERT)]
        unsent = [event for event in events if self._identity(event) not in sent]
        for event in unsent:
            self._history.add(Info(event.detected_at, topics.ALERT, self._identity(event)))
        if not unsent or not self._run.ranks.is_first:
            return
        self._run.write(final=True)  # first, so that a kill can't lead to a second alert
        if self._url:
            name = posixpath.join(*redacted(self._run.folder or "run").split("/")[-2:])
            self._webhook = self._webhook or Webhook(self._url, name)
            self._webhook.send(unsent)
        for logger in self._run.loop.loggers():
            if logger.kind == "wandb":
                with self._console.guarded("wandb.alert"):
                    alert_wandb(logger.experiment(), unsent)

    def _identity(self, event: Event) -> dict[str, Any]:
        """Names an event without its step, which may differ a little after a resume."""
        alike = [e for e in self._history.events if (e.kind, e.group) == (event.kind, event.group)]
        return {"kind": event.kind, "group": event.group, "number": alike.index(event) + 1}

    def _warn_of_webhook(self) -> None:
        if reason := self._webhook and self._webhook.failure:
            self._console.warn_once(reason, f"The webhook didn't take an alert {reason}")
