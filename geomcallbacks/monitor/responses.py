"""What PhaseDetector does about events: call back, alert, save a checkpoint and stop."""

import os
import posixpath
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from geomcallbacks.detection.phases import is_stalled
from geomcallbacks.detection.settings import EVENT_KINDS
from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.history import Event, Info
from geomcallbacks.history.restoring import LASTING_TOPIC
from geomcallbacks.integrations.lightning import trainer_facts

from .alerts import Webhook, alert_wandb, summarize_events
from .monitor import Run
from .pruning import is_pruning

Kinds = str | Sequence[str] | None

_STOPPED = "stopped"


def event_kinds(argument: str, given: Kinds) -> frozenset[str]:
    kinds = frozenset([given] if isinstance(given, str) else given or ())
    for kind in kinds - set(EVENT_KINDS):
        raise SetupError(
            f"{argument} has no event {kind!r}. {near_matches(str(kind), EVENT_KINDS)}"
        )
    return kinds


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
        reached = {event.group for event in events if event.kind in self.kinds - {"stalled"}}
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
        return kind in self.alert_on or (kind == "stall_withdrawn" and "stalled" in self.alert_on)


class Responder:
    """Carries out the responses in one run. Every rank makes the same calls."""

    def __init__(
        self, run: Run, responses: Responses, groups: Collection[str], webhook: str | None
    ) -> None:
        self._run, self._responses, self._groups = run, responses, groups
        responses.stop.awaited(groups)
        self._webhook = None
        if webhook and run.ranks.is_first:
            name = posixpath.join(*(run.folder or "run").split("/")[-2:])
            self._webhook = Webhook(webhook, name, self._warn_of_webhook)
        self._stop_is_due = self._should_stop()

    def respond(self, events: Sequence[Event]) -> None:
        """To events that were just added to the history."""
        run, responses = self._run, self._responses
        for line in summarize_events(events):
            run.console.say(line)
        if events:
            if responses.on_event:
                self._call(responses.on_event, events)
            self._alert([event for event in events if responses.alerts(event.kind)])
            self._stop_is_due = self._should_stop()
        if kinds := sorted({event.kind for event in events} & responses.checkpoint_on):
            self._save_checkpoint("-".join(kinds))
        if self._stop_is_due and trainer_facts.may_stop(run.trainer):
            self._stop()

    def close(self) -> None:
        if self._webhook:
            self._webhook.close()

    def _call(self, on_event: Callable[[Event], Any], events: Sequence[Event]) -> None:
        """It runs on one rank, and stopping or pruning only that one would hang the others."""
        run, pruned = self._run, None
        try:
            for event in events if run.ranks.is_first else ():
                with run.guarded("on_event", self._responses.strict):
                    on_event(event)
        except Exception as error:
            if not is_pruning(error):
                raise
            pruned = error
        run.trainer.should_stop, pruned = run.ranks.from_first((run.trainer.should_stop, pruned))
        if pruned:
            raise pruned

    def _should_stop(self) -> bool:
        history = self._run.history
        # Whoever resumes a stopped run wants it to go on.
        met = self._responses.stop.is_met(history.events, self._groups)
        return met and not history.info(_STOPPED)

    def _stop(self) -> None:
        run, self._stop_is_due = self._run, False
        reason = " or ".join(sorted(self._responses.stop.kinds))
        run.note(_STOPPED, {"on": reason})
        run.console.say(f"Stopping at step {run.trainer.global_step} on {reason}.")
        run.measure(run.roster.active)
        self._save_checkpoint(_STOPPED)
        run.trainer.should_stop = True

    def _save_checkpoint(self, reason: str) -> None:
        run, trainer = self._run, self._run.trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or run.ranks.from_first(
            run.folder and posixpath.join(run.folder, "checkpoints")
        )
        if folder is None:  # fast_dev_run
            return
        path = posixpath.join(os.fspath(folder), f"{reason}-step={trainer.global_step}.ckpt")
        with run.guarded("Saving a checkpoint", self._responses.strict):
            try:
                trainer.save_checkpoint(path, weights_only=False)
            except Exception:
                trainer.strategy.barrier()  # the other ranks are waiting at the end of the save
                raise
            run.console.say(f"Saved {path}")

    def _alert(self, events: Sequence[Event]) -> None:
        run = self._run
        sent = [info.data for info in run.history.info(LASTING_TOPIC)]
        unsent = [event for event in events if self._identity(event) not in sent]
        for event in unsent:
            run.history.add(Info(event.detected_at, LASTING_TOPIC, self._identity(event)))
        if not unsent or not run.ranks.is_first:
            return
        run.write()  # first, so that a kill can't lead to a second alert
        if self._webhook:
            self._webhook.send(unsent)
        for logger in trainer_facts.loggers_of_kind(run.trainer, "WandbLogger"):
            with run.guarded("wandb.alert"):
                alert_wandb(logger, unsent)

    def _identity(self, event: Event) -> dict[str, Any]:
        """Not by step: after a resume, the same event may come a little earlier or later."""
        alike = [
            e for e in self._run.history.events if (e.kind, e.group) == (event.kind, event.group)
        ]
        return {"kind": event.kind, "group": event.group, "number": alike.index(event) + 1}

    def _warn_of_webhook(self, reason: str) -> None:
        self._run.console.warn_once(
            "webhook", f"The webhook didn't take an alert ({reason}). Check its URL."
        )
