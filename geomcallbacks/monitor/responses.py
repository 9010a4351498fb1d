"""What is done about events: calling back, alerting, saving a checkpoint and stopping."""

import posixpath
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from geomcallbacks.console import Console
from geomcallbacks.credentials import redacted
from geomcallbacks.detection.phases import is_stalled
from geomcallbacks.detection.settings import EVENT_KINDS
from geomcallbacks.errors import SetupError, is_meant_to_end_the_run, near_matches
from geomcallbacks.history import Event, Info, topics

from .alerts import Webhook, alert_wandb, summarize_events
from .archive import Archive
from .host import Host

Kinds = str | Sequence[str] | None


def event_kinds(argument: str, given: Kinds) -> frozenset[str]:
    kinds = frozenset([given] if isinstance(given, str) else given or ())
    for kind in kinds - set(EVENT_KINDS):
        raise SetupError(
            f"{argument} has no event {kind!r}. {near_matches(str(kind), EVENT_KINDS)}"
        )
    return kinds


def _with_the_deepest(kinds: frozenset[str]) -> frozenset[str]:
    """Whoever acts on a collapse also means one that the signal doesn't show, such as NaN."""
    return kinds | {"degenerate"} if "collapse" in kinds else kinds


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

    def is_met(self, events: Sequence[Event], groups: Collection[str]) -> bool:
        kinds = _with_the_deepest(self.kinds) - {"stalled"}
        reached = {event.group for event in events if event.kind in kinds}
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
    """The user's choices."""

    on_event: Callable[[Event], Any] | None
    stop: StopRule
    checkpoint_on: frozenset[str]
    alert_on: frozenset[str]
    strict: bool

    def alerts(self, kind: str) -> bool:
        """Whoever is told of a stall is also told when it no longer stands."""
        return kind in _with_the_deepest(self.alert_on) or (
            kind == "stall_withdrawn" and "stalled" in self.alert_on
        )


class Responder:
    """Carries out the responses in one run. Every rank makes the same calls."""

    def __init__(
        self,
        responses: Responses,
        webhook: str | None,
        groups: Collection[str],
        host: Host,
        archive: Archive,
        console: Console,
    ) -> None:
        self._responses, self._groups = responses, groups
        self._host, self._archive, self._console = host, archive, console
        self._history, self._url = archive.history, webhook
        self._webhook: Webhook | None = None
        self._stop_is_due = host.is_training and self._should_stop()

    def respond(self, events: Sequence[Event], measure_all: Callable[[], None]) -> None:
        """To events that were just added to the history. A stop comes after ``measure_all``."""
        responses = self._responses
        for line in summarize_events(events):
            self._console.say(line)
        if events and responses.on_event:
            self._call(responses.on_event, events)
        if events and self._host.is_training:
            self._alert([event for event in events if responses.alerts(event.kind)])
            self._stop_is_due = self._should_stop()
            if kinds := sorted({event.kind for event in events} & responses.checkpoint_on):
                self._save("-".join(kinds))
        if self._stop_is_due and self._host.may_stop():
            self._stop(measure_all)
        self._warn_of_webhook()

    def close(self) -> None:
        if self._webhook:
            self._webhook.close()
            self._warn_of_webhook()

    def _call(self, on_event: Callable[[Event], Any], events: Sequence[Event]) -> None:
        """It runs on one rank, and stopping or pruning only that one would hang the others."""
        host, pruned = self._host, None
        try:
            for event in events if host.ranks.is_first else ():
                with self._console.guarded("on_event", self._responses.strict):
                    on_event(event)
        except Exception as error:
            if not is_meant_to_end_the_run(error):
                raise
            pruned = error
        host.should_stop, pruned = host.ranks.from_first((host.should_stop, pruned))
        if pruned:
            raise pruned

    def _should_stop(self) -> bool:
        # Whoever resumes a stopped run wants it to go on.
        met = self._responses.stop.is_met(self._history.events, self._groups)
        return met and not self._history.info(topics.STOPPED)

    def _stop(self, measure_all: Callable[[], None]) -> None:
        self._stop_is_due, step = False, self._host.current_step()
        reason = " or ".join(sorted(self._responses.stop.kinds))
        self._archive.note(step, topics.STOPPED, {"on": reason})
        self._console.say(f"Stopping at step {step} on {reason}.")
        measure_all()
        self._save(topics.STOPPED)
        self._host.should_stop = True

    def _save(self, reason: str) -> None:
        with self._console.guarded("Saving a checkpoint", self._responses.strict):
            if path := self._host.save(reason, self._archive.folder):
                self._console.say(f"Saved {path}")

    def _alert(self, events: Sequence[Event]) -> None:
        sent = [info.data for info in self._history.info(topics.ALERT)]
        unsent = [event for event in events if self._identity(event) not in sent]
        for event in unsent:
            self._history.add(Info(event.detected_at, topics.ALERT, self._identity(event)))
        if not unsent or not self._host.ranks.is_first:
            return
        self._archive.write(final=True)  # first, so that a kill can't lead to a second alert
        if self._url:
            name = posixpath.join(*redacted(self._archive.folder or "run").split("/")[-2:])
            self._webhook = self._webhook or Webhook(self._url, name)
            self._webhook.send(unsent)
        for logger in self._host.loggers():
            if logger.kind == "wandb":
                with self._console.guarded("wandb.alert"):
                    alert_wandb(logger.experiment(), unsent)

    def _identity(self, event: Event) -> dict[str, Any]:
        """Not by step: after a resume, the same event may come a little earlier or later."""
        alike = [e for e in self._history.events if (e.kind, e.group) == (event.kind, event.group)]
        return {"kind": event.kind, "group": event.group, "number": alike.index(event) + 1}

    def _warn_of_webhook(self) -> None:
        if reason := self._webhook and self._webhook.failure:
            self._console.warn_once(reason, f"The webhook didn't take an alert {reason}")
