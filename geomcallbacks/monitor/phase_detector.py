"""Collapse, recovery and acquisition, found live."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jsonargparse.typing import SecretStr
from lightning.pytorch import LightningModule, Trainer

from geomcallbacks.detection import Forecast, replay, summarize
from geomcallbacks.detection.comparison import Roadmap
from geomcallbacks.detection.detector import TOPIC, Plan
from geomcallbacks.detection.forecast.model import as_forecaster
from geomcallbacks.detection.recorder import Recorder
from geomcallbacks.detection.settings import Criterion, Mode, Target, Wiring
from geomcallbacks.errors import SetupError
from geomcallbacks.history import Event, History
from geomcallbacks.integrations.lightning import trainer_facts
from geomcallbacks.integrations.lightning.hooks import RunCallback
from geomcallbacks.reporting.terminal import closing_table

from .alerts import check_webhook
from .followed import Followed, check_chance
from .goals import check_direction, check_goals, describe_levels
from .monitor import Run
from .responses import Kinds, Responder, Responses, StopRule, event_kinds


@dataclass
class _Following:
    plan: Plan
    followed: Followed
    recorder: Recorder
    responder: Responder
    introduced: bool = False

    def describe(self, history: History) -> str:
        line, horizon = f"PhaseDetector follows {self.followed.describe()}", self.plan.horizon
        if (levels := describe_levels(self.plan, history)) is None:
            return f"{line}, so there is no forecast"
        until = f"step {horizon}" if horizon else "no known last step, so no forecast"
        return f"{line}; target: {levels}; horizon: {until}"


class PhaseDetector(RunCallback):
    """Follows every group, reports its events, forecasts its acquisition, and can alert or stop.

    Args:
        signal: The metric whose collapse and recovery are followed.
        behavior: The metric that tells whether a task is acquired, or a mapping by group. Either
            may be one that you log yourself, such as ``"val_acc"`` or ``"acc_{group}"``.
        target: The level at which it is acquired, in the metric's own unit, or levels by group.
        threshold: Without a target, the level is ``chance + threshold * (1 - chance)``: 0.5.
        chance: A number, a mapping by group, or ``"auto"``: measured, or 0 for your own metric.
        patience: How many times in a row that must hold.
        mode: With ``"min"``, the behaviour must fall to the target, as suits a loss.
        horizon: The step by which acquisition is forecast. ``"auto"`` is the Trainer's last.
        forecaster: A file from ``geomcallbacks backtest --fit``, in place of the bundled one.
        reference: A smaller model's ``History``, or its path, as a ``roadmap`` for this run.
        stop_on: Event kinds on which to save a checkpoint and stop, once ``min_steps`` allows.
        stop_groups: Whose events that takes: ``"all"``, ``"any"``, or all of some named groups.
        checkpoint_on: Event kinds on which to save a checkpoint.
        alert_on: Event kinds to send to the webhook and, with a ``WandbLogger``, as W&B alerts.
        webhook: A URL that takes JSON, such as Slack's.
        on_event: Called with each ``Event``, on the first rank. It may raise ``TrialPruned``.
        dirpath: Where the run's ``geometry.jsonl`` goes, instead of the logger's folder.
        strict: Let an error in ``on_event`` or in saving end the run.
    """

    def __init__(
        self,
        *,
        signal: str | None = "rankme",
        behavior: str | Mapping[str, str] | None = "heldout_accuracy",
        target: Target | None = None,
        threshold: float | None = None,
        chance: Literal["auto"] | float | Mapping[str, float] = "auto",
        patience: int = 3,
        mode: Mode = "max",
        horizon: Literal["auto"] | int | None = "auto",
        forecaster: str | os.PathLike[str] | None = None,
        reference: str | os.PathLike[str] | History | None = None,
        stop_on: Kinds = None,
        stop_groups: str | Sequence[str] = "all",
        checkpoint_on: Kinds = None,
        alert_on: Kinds = ("precursor", "acquired", "stalled"),
        webhook: SecretStr | str | None = None,
        on_event: Callable[[Event], Any] | None = None,
        dirpath: str | None = None,
        strict: bool = False,
    ) -> None:
        super().__init__(dirpath, strict)
        if horizon not in ("auto", None) and not (isinstance(horizon, int | float) and horizon > 0):
            raise SetupError(f"horizon must be 'auto', None or a positive step, not {horizon!r}.")
        if on_event is not None and not callable(on_event):
            raise SetupError(f"on_event must be a function that takes an Event, not {on_event!r}.")
        self.signal, self.behavior, self.horizon = signal, behavior, horizon
        self.chance = check_chance(chance)
        self.criterion = Criterion().changed(threshold, patience, mode, target)
        self.forecaster = as_forecaster(forecaster)
        check_direction(behavior, self.criterion)
        self.responses = Responses(
            on_event,
            StopRule(event_kinds("stop_on", stop_on), stop_groups),
            event_kinds("checkpoint_on", checkpoint_on),
            event_kinds("alert_on", alert_on),
            strict,
        )
        url = webhook.get_secret_value() if isinstance(webhook, SecretStr) else webhook
        self._webhook = None if url is None else SecretStr(check_webhook(url))
        if isinstance(reference, str | os.PathLike):
            reference = History.load(reference)
        self._roadmap = None if reference is None else Roadmap(reference)
        self._following: _Following | None = None
        self.is_default = False
        """True for the suite's, which stands back if the Trainer has another."""

    @property
    def events(self) -> list[Event]:
        """All events of the run so far, those before a resume included."""
        return list(self.history.events)

    @property
    def forecasts(self) -> list[Forecast]:
        """One for each reading of a group's behaviour, until its task is acquired."""
        if self._following:
            return list(self._following.recorder.detector.forecasts)
        return replay(self.history, forecaster=self.forecaster).forecasts

    @property
    def roadmap(self) -> dict[str, float]:
        """The step at which each open task should come, by the reference at this run's pace."""
        return self._roadmap.expected(self.events) if self._roadmap else {}

    def plan(self, wirings: Mapping[str, Wiring], last_step: int | None) -> Plan:
        """For these groups, in a run whose last step is ``last_step`` if that is known."""
        horizon = last_step if self.horizon == "auto" else self.horizon
        known = int(horizon) if horizon and math.isfinite(horizon) else None
        return Plan(wirings, self.criterion, known, self.forecaster.identity)

    def recorder(self, history: History, plan: Plan) -> Recorder:
        return Recorder(history, plan, self.forecaster, self._roadmap)

    def gives_way(self, members: Sequence[RunCallback]) -> bool:
        detectors = [member for member in members if isinstance(member, PhaseDetector)]
        return self.is_default and self is not min(detectors, key=lambda each: each.is_default)

    def on_run_start(self, run: Run) -> None:
        if sum(isinstance(member, PhaseDetector) for member in run.members) > 1:
            raise SetupError(
                "A Trainer takes one PhaseDetector. To follow several metrics, give behavior a "
                "mapping from group to metric."
            )
        followed = Followed(run, self.signal, self.behavior, self.chance)
        plan = self.plan(followed.wirings, trainer_facts.last_step(run.trainer))
        for doubt in check_goals(plan, self.responses.stop, run.history):
            run.console.warn_once(doubt, doubt)
        self._announce_roadmap(run, plan)
        url = self._webhook.get_secret_value() if self._webhook else None
        responder = Responder(run, self.responses, plan.wirings, url)
        self._following = _Following(plan, followed, self.recorder(run.history, plan), responder)
        run.note(TOPIC, plan.as_data() | {"names": followed.names})

    def on_run_update(self, run: Run) -> None:
        assert self._following
        if not self._following.introduced:  # only now is a measured chance level known
            self._following.introduced = True
            run.console.say(self._following.describe(run.history))
        self._following.followed.record_logged()
        self._following.responder.respond(self._following.recorder.catch_up())

    def before_checkpoint(self, run: Run) -> None:
        assert self._following
        self._following.followed.record_logged()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if self._following and self._run and self._run.started:
            self._following.followed.validations += 1

    def on_run_end(self, run: Run) -> None:
        assert self._following
        self._following.followed.warn_of_missing()
        self._following.responder.close()
        if summaries := summarize(run.history):
            run.console.say(closing_table(summaries))

    def _announce_roadmap(self, run: Run, plan: Plan) -> None:
        if self._roadmap is None:
            return
        if not plan.wirings.keys() & set(self._roadmap.groups):
            raise SetupError(
                f"The reference has the groups {self._roadmap.groups}, and this run "
                f"{list(plan.wirings)}. Give both runs the same names in HeldOut(groups=...)."
            )
        order = ", ".join(f"{group} ({step:.0f})" for group, step in self.roadmap.items())
        never = ", ".join(self._roadmap.never) or "none"
        run.console.say(f"Expected from the reference: {order or 'none'}. It never got: {never}.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_following": None}
