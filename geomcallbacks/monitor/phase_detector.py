"""Collapse, recovery and acquisition, found live."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from jsonargparse.typing import SecretStr

from geomcallbacks.checks import is_within, require
from geomcallbacks.console import Console
from geomcallbacks.credentials import MASK, Secret
from geomcallbacks.detection import Forecast, replay, summarize
from geomcallbacks.detection.comparison import Roadmap
from geomcallbacks.detection.detector import Plan
from geomcallbacks.detection.forecast.model import Forecaster, as_forecaster
from geomcallbacks.detection.forecast.prediction import FIELDS, forecast_key
from geomcallbacks.detection.percent import LARGEST_SHARE, remark_on
from geomcallbacks.detection.recorder import Recorder
from geomcallbacks.detection.settings import BEHAVIOR, CHANCE, SIGNAL, Criterion, Mode, Target, wire
from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.history import Event, History, topics
from geomcallbacks.history.metrics import METRICS, SCORES, groups_of
from geomcallbacks.measures.base import Observer
from geomcallbacks.reporting.terminal import closing_table

from .alerts import check_webhook
from .archive import Archive
from .binding import BoundMeasures
from .goals import check_direction, check_goals, metric_names, require_measured
from .host import Host
from .responses import Kinds, Responder, Responses, StopRule, event_kinds

_DERIVED = ("criterion", "responses", "_forecaster", "_roadmap")
_WEBHOOK_VARIABLE = "GEOMCALLBACKS_WEBHOOK"


@dataclass(eq=False, kw_only=True)
class PhaseDetector(Observer):
    """Follows every group, reports its events, forecasts its acquisition, and can alert or stop.

    Args:
        signal: The metric whose collapse and recovery are followed. ``"auto"`` is
            ``"rankme_covariance"`` for a model that predicts tokens, and else ``"rankme"``.
        behavior: The metric that tells whether a task is acquired, or a mapping by group. Either
            may be one that you log yourself, such as ``"val_acc"`` or ``"acc_{group}"``.
        target: The level at which it is acquired, in the metric's own unit, or levels by group.
        threshold: Without a target, the level is ``chance + threshold * (1 - chance)``: 0.5.
        chance: A number, a mapping by group, or ``"auto"``: measured, or 0 for your own metric.
        patience: How many times in a row that must hold.
        mode: With ``"min"``, the behaviour must fall to the target, as suits a loss.
        horizon: The step by which acquisition is forecast. ``"auto"`` is the run's last.
        forecaster: A file from ``geomcallbacks backtest --fit``, in place of the bundled one.
        reference: A smaller model's ``History``, or its path, as a ``roadmap`` for this run.
        stop_on: Event kinds on which to save a checkpoint and stop, once ``min_steps`` allows.
        stop_groups: Whose events that takes: ``"all"``, ``"any"``, or all of some named groups.
        checkpoint_on: Event kinds on which to save a checkpoint.
        alert_on: Event kinds to send to the webhook and, with a W&B logger, as W&B alerts.
        webhook: A URL that takes JSON, such as Slack's.
        on_event: Called with each ``Event``, on the first rank. It may raise ``TrialPruned``.
        dirpath: Where the run's ``geometry.jsonl`` goes, instead of the logger's folder.
        strict: Let an error in ``on_event`` or in saving end the run.
    """

    signal: str | None = "auto"
    behavior: str | Mapping[str, str] | None = "heldout_accuracy"
    target: Target | None = None
    threshold: float | None = None
    chance: Literal["auto"] | float | Mapping[str, float] = "auto"
    patience: int = 3
    mode: Mode = "max"
    horizon: Literal["auto"] | int | None = "auto"
    forecaster: str | os.PathLike[str] | None = None
    reference: Secret | str | os.PathLike[str] | History | None = None
    stop_on: Kinds = None
    stop_groups: str | Sequence[str] = "all"
    checkpoint_on: Kinds = None
    alert_on: Kinds = ("degenerate", "precursor", "acquired", "stalled")
    webhook: SecretStr | str | None = None
    on_event: Callable[[Event], Any] | None = None
    dirpath: Secret | str | None = None
    strict: bool = False

    def check_settings(self) -> None:
        holds = self.horizon in ("auto", None, math.inf) or is_within(self.horizon, 1e-300)
        require("horizon", self.horizon, holds, "'auto', None or a positive step")
        holds = self.on_event is None or callable(self.on_event)
        require("on_event", self.on_event, holds, "a function that takes an Event")
        for level in self.chance.values() if isinstance(self.chance, Mapping) else [self.chance]:
            holds = level == "auto" or is_within(level, 0, 1)
            require("chance", level, holds, "'auto' or a number in [0, 1)")
        for name in _DERIVED:
            getattr(self, name)
        check_direction(self.behavior, self.criterion)

    @cached_property
    def criterion(self) -> Criterion:
        """When a task counts as acquired."""
        return Criterion().changed(self.threshold, self.patience, self.mode, self.target)

    @cached_property
    def responses(self) -> Responses:
        """What is done on each event."""
        return Responses(
            self.on_event,
            StopRule(event_kinds("stop_on", self.stop_on), self.stop_groups),
            event_kinds("checkpoint_on", self.checkpoint_on),
            event_kinds("alert_on", self.alert_on),
            self.strict,
        )

    @cached_property
    def _forecaster(self) -> Forecaster | None:
        return None if self.forecaster is None else as_forecaster(self.forecaster)

    @cached_property
    def _roadmap(self) -> Roadmap | None:
        given = self.reference
        reference = History.load(given) if isinstance(given, str | os.PathLike) else given
        return None if reference is None else Roadmap(reference)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what follows from the arguments, so that ``weights_only`` can load it."""
        return {k: x for k, x in super().__getstate__().items() if k not in _DERIVED}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "webhook" and value is not None:
            url = value.get_secret_value() if isinstance(value, Secret | SecretStr) else value
            value = MASK if url == MASK else Secret(check_webhook(url), MASK)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Checkpoints up to 0.2.0 have the URL itself, under this name.
        super().__setstate__({"webhook" if k == "_webhook" else k: x for k, x in state.items()})

    @property
    def events(self) -> list[Event]:
        """All events of the run so far, those before a resume included."""
        return list(self.history.events)

    @property
    def forecasts(self) -> list[Forecast]:
        """One for each reading of a group's behaviour, until its task is acquired."""
        if self.bound:
            return list(self.bound.recorder.detector.forecasts)
        return replay(self.history, forecaster=self._forecaster).forecasts

    @property
    def roadmap(self) -> dict[str, float]:
        """The step at which each open task should come, by the reference at this run's pace."""
        return self._roadmap.expected(self.events) if self._roadmap else {}

    def bind(
        self, measures: BoundMeasures, host: Host, archive: Archive, console: Console
    ) -> "BoundDetector":
        """Follow one run."""
        produced = dict.fromkeys(measures.owners)
        behavior = dict(self.behavior) if isinstance(self.behavior, Mapping) else self.behavior
        if behavior == SCORES[0]:
            behavior = self._usual_behavior(measures)
        signal = (
            self._usual_signal(measures, archive.history) if self.signal == "auto" else self.signal
        )
        if measures.left_out and signal in METRICS and not groups_of(signal, produced):
            signal = None
        names = [signal, *(behavior.values() if isinstance(behavior, dict) else [behavior])]
        plan = self._plan(produced, signal, behavior, host.horizon()).in_shares(archive.history)
        if host.is_training:
            for name in names:
                require_measured(name, produced)
            for doubt in check_goals(
                plan, self.responses.stop, archive.history, measures.has_suite
            ):
                console.warn_once(doubt, doubt)
            self._announce_roadmap(plan, console)
        plan = plan.without(measures.unconfirmed())
        data = plan.as_data() | {"names": {SIGNAL: signal, BEHAVIOR: behavior}}
        archive.note(host.current_step(), topics.DETECTOR, data)
        url = self._webhook_url(console) if host.is_training else None
        responder = Responder(self.responses, url, plan.wirings, host, archive, console)
        forecaster = as_forecaster(self._forecaster)
        recorder = partial(Recorder, archive.history, forecaster=forecaster, roadmap=self._roadmap)
        named = list(dict.fromkeys(filter(None, names)))
        bound = BoundDetector(plan, named, produced, recorder, responder, archive, console)
        bound.follows_host = self.horizon == "auto"
        return bound

    def _webhook_url(self, console: Console) -> str | None:
        if isinstance(self.webhook, Secret):
            return self.webhook.get_secret_value()
        if self.webhook and _WEBHOOK_VARIABLE in os.environ:
            return check_webhook(os.environ[_WEBHOOK_VARIABLE])
        if self.webhook:
            console.warn_once(
                "webhook",
                "Pickles and saved configs don't keep the webhook's URL, so no alert goes there. "
                f"Set detector.webhook again, or the environment variable {_WEBHOOK_VARIABLE}.",
            )
        return None

    def _usual_signal(self, measures: BoundMeasures, history: History) -> str:
        """A resumed run keeps the one that it began with."""
        stored = [info.data["names"].get(SIGNAL) for info in history.info(topics.DETECTOR)]
        kept = [name for name in stored[-1:] if groups_of(name, measures.owners)]
        suggested = [each.collapses_in for each in measures.active if not each.name]
        return next(filter(None, [*kept, *suggested]), "rankme")

    def _usual_behavior(self, measures: BoundMeasures) -> str | None:
        """A target or a chance level that the user gave is an accuracy's."""
        if self.target is None and self.chance == "auto":
            for measure in measures.active:
                if measure.scores_by in SCORES and not measure.name:
                    return measure.scores_by
        return next((name for name in SCORES if groups_of(name, measures.owners)), None)

    def _plan(
        self, produced: Collection[str], signal: str | None, behavior: Any, last_step: int | None
    ) -> Plan:
        wirings = wire(produced, signal, behavior, self.chance)
        for group in self.chance.keys() - wirings if isinstance(self.chance, Mapping) else ():
            raise SetupError(f"chance has no group {group!r}. {near_matches(group, wirings)}")
        horizon = last_step if self.horizon == "auto" else self.horizon
        known = int(horizon) if horizon and math.isfinite(horizon) else None
        return Plan(wirings, self.criterion, known, as_forecaster(self._forecaster).identity)

    def _announce_roadmap(self, plan: Plan, console: Console) -> None:
        if self._roadmap is None:
            return
        if not plan.wirings.keys() & set(self._roadmap.groups):
            raise SetupError(
                f"The reference has the groups {self._roadmap.groups}, and this run "
                f"{list(plan.wirings)}. Give both runs the same names in HeldOut(groups=...)."
            )
        order = ", ".join(f"{group} ({step:.0f})" for group, step in self.roadmap.items())
        never = ", ".join(self._roadmap.never) or "none"
        text = f"Expected from the reference: {order or 'none'}. It never got: {never}."
        console.say(text, once=True)


@dataclass
class BoundDetector:
    """A PhaseDetector in one run."""

    plan: Plan
    names: Sequence[str]
    produced: Collection[str]
    new_recorder: Callable[[Plan], Recorder]
    responder: Responder
    archive: Archive
    console: Console
    follows_host: bool = False
    """Whether the horizon is the host's."""

    def __post_init__(self) -> None:
        keys = (key for wiring in self.plan.wirings.values() for key in wiring.keys.values())
        self.followed = [key for key in dict.fromkeys(keys) if key not in self.produced]
        """The keys that the user has to log."""
        self.copied = [*self.followed, *(name for name in self.names if name not in METRICS)]
        """Those that are recorded as the user logs them, even if a measure has them too."""
        roles = (pair for wiring in self.plan.wirings.values() for pair in wiring.keys.items())
        self.main_keys = {key for role, key in roles if role in (SIGNAL, BEHAVIOR)}
        """Those that it needs at every point."""
        self.history = self.archive.history
        self._is_introduced, self._has_passed_one = False, set[str]()
        self._start_recorder()

    def update(self, measure_all: Callable[[], None]) -> None:
        if not self._is_introduced and self.names:  # only now is a measured chance level known
            self._is_introduced = True
            self.console.say(f"PhaseDetector follows {self._describe()}")
        for key in self.main_keys - self._has_passed_one:
            if (last := self.history.last(key)) and last[1] > LARGEST_SHARE:
                self._has_passed_one.add(key)
                self._follow_units(last[0])
        self.responder.respond(self.recorder.catch_up(), measure_all)

    def follow_horizon(self, host: Host) -> None:
        if self.follows_host and (horizon := host.horizon()) != self.plan.horizon:
            self._change(replace(self.plan, horizon=horizon), host.current_step())

    def warn_of_missing(self, host: Host, final: bool) -> None:
        missing = [key for key in self.followed if key not in self.history]
        if missing and (names := host.logged_names(final)) is not None:
            logged = [name for name in names if name not in self.history or name in self.followed]
            self.console.warn_once(
                "missing metric",
                f"PhaseDetector follows {', '.join(map(repr, missing))}, which nothing has logged. "
                f"You log: {', '.join(logged) or 'nothing'}. "
                f"The callbacks record: {metric_names(self.produced)}.",
            )

    def finish(self) -> None:
        if summaries := summarize(self.history):
            self.console.say(closing_table(summaries))

    def _start_recorder(self) -> None:
        self.recorder = self.new_recorder(self.plan)
        roles = {BEHAVIOR, *self.recorder.detector.sources}
        self.sources = {
            forecast_key(name, group): [key for role, key in wiring.keys.items() if role in roles]
            for group, wiring in self.plan.wirings.items()
            for name in FIELDS
        }
        """By the key of a forecast, those that it is made from."""

    def _follow_units(self, step: int) -> None:
        """A behaviour that passes 1 is in percent, or else needs a target."""
        plan = self.plan.in_shares(self.history)
        for wiring in (wiring for wiring in plan.wirings.values() if wiring.in_percent):
            self.console.say(remark_on(wiring.keys[BEHAVIOR]), once=True)
        for key in (unjudged := plan.beyond_shares(self.history)):
            self.console.warn_once(
                key,
                f"{key!r} has passed 1, so it is no share, and isn't followed. Give the level to "
                "reach with PhaseDetector(target=...), and add mode='min' if it should fall.",
            )
        if (plan := plan.without(unjudged)) != self.plan:
            self._change(plan, step)
            self._start_recorder()

    def _change(self, plan: Plan, step: int) -> None:
        self.plan = plan
        data = self.history.info(topics.DETECTOR)[-1].data | plan.as_data()
        self.archive.note(step, topics.DETECTOR, data)

    def _describe(self) -> str:
        plan = self.plan
        tasks = {group: w for group, w in plan.wirings.items() if BEHAVIOR in w.keys}
        if not tasks:
            return f"{', '.join(self.names)} alone, and no behaviour, so there is no forecast"
        chances = {"measured" if CHANCE in w.keys else f"{w.chance:g}" for w in tasks.values()}
        levels = sorted(plan.level(group, self.history) for group in tasks)
        span = dict.fromkeys(f"{level:.4g}" for level in (levels[0], levels[-1]))
        side = "at most" if plan.criterion.mode == "min" else "at least"
        until = f"step {plan.horizon}" if plan.horizon else "no known last step, so no forecast"
        return (
            f"{' and '.join(self.names)}; chance: {', '.join(sorted(chances))}; target: {side} "
            f"{' to '.join(span)}{', by group' * (len(span) > 1)}; horizon: {until}"
        )
