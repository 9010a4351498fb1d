"""The one way through: due, measure, record, detect, respond, write and publish."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from torch.nn.parameter import is_lazy

from geomcallbacks.console import Console
from geomcallbacks.credentials import MASK
from geomcallbacks.detection.forecast.prediction import is_forecast_key
from geomcallbacks.errors import SetupError, describe_error, is_meant_to_end_the_run
from geomcallbacks.history import History, Measurement
from geomcallbacks.history.metrics import METRICS
from geomcallbacks.interrupts import signals_deferred
from geomcallbacks.measures.base import BaseMeasure, Observer
from geomcallbacks.measures.schedules import Tick

from .announcing import announce_new_doubts, announce_setup
from .archive import Archive
from .backlog import PATIENCE, Backlog
from .baselines import announce_changes, announce_halving, explain_first_values
from .binding import BoundMeasures
from .host import Host
from .measuring import Measurer
from .phase_detector import BoundDetector, PhaseDetector
from .planning import plan_defaults
from .publisher import Publisher
from .scheduler import Scheduler

STATE_KEY = "geomcallbacks"
"""Under which a host keeps ``state_dict()`` in its checkpoints."""
F = TypeVar("F", bound=Callable[..., None])


def contained(method: F) -> F:
    """Makes an unforeseen error in a method of a Monitor end the measuring, and not the run."""

    @wraps(method)
    def run(monitor: "Monitor", *args: Any, **kwargs: Any) -> None:
        is_outermost, monitor.is_busy = not monitor.is_busy, True
        try:
            method(monitor, *args, **kwargs)
        except Exception as error:
            if not is_outermost or monitor.must_raise(error):
                raise
            monitor.give_up(error)
        finally:
            monitor.is_busy = not is_outermost

    return cast(F, run)


def as_observers(given: Any) -> list[Observer]:
    """One measure or several, among which ``geometry_suite()`` may stand without its star."""
    if isinstance(given, list | tuple):
        return [observer for each in given for observer in as_observers(each)]
    if not isinstance(given, Observer):
        raise SetupError(
            f"Expected measures or a PhaseDetector, as in geometry_suite(), not {given!r}. "
            "FreezeLayers and other Lightning callbacks need Lightning's Trainer."
        )
    return [given]


class Monitor:
    """Runs measures and a detector on a host's model. Every rank makes the same calls.

    A training loop calls ``start``, then ``advance`` after each batch, then ``finish``. Without
    training there is ``open``, and then ``update`` for each set of weights.

    Args:
        archive: That of an earlier run, to go on with its history.
    """

    def __init__(
        self, host: Host, observers: Iterable[Observer], archive: Archive | None = None
    ) -> None:
        self.host, self.console = host, Console(host.ranks.is_first)
        self.observers = list({id(each): each for each in observers}.values())
        self.measures = BoundMeasures([m for m in self.observers if isinstance(m, BaseMeasure)])
        self.archive = archive or Archive(self.console)
        self.is_running = self.is_waiting = self.is_busy = self._has_waited = False
        self.on_activity: Callable[[str], Any] = lambda _: None
        self.backlog = Backlog()
        self._detector: BoundDetector | None = None
        self._step: int | None = None
        self._seconds: defaultdict[int, float] = defaultdict(float)
        self._unpaid = 0.0

    @property
    def history(self) -> History:
        """The records of the whole run, those before a resume included."""
        return self.archive.history

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs to resume: builtins alone. It waits for no other rank."""
        own = {"step": self._step, "owed": sorted(self.backlog.labels)}
        return self.archive.state(self.host.ranks.is_first) | own

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Before ``start``. ``None`` stands for a checkpoint that was saved without measuring."""
        self.archive, self._step, self.backlog = Archive(self.console), None, Backlog()
        if state:
            self.archive.load_state(state)
            self._step, self.backlog = state["step"], Backlog(state.get("owed", ()))

    def open(self) -> None:
        """Find the history and bind the measures. Whatever is wrong with the setup raises here."""
        host, began, step = self.host, time.perf_counter(), self.host.current_step()
        settings = self._chosen_detector()
        self.archive.open(self._chosen_folder(), host)
        with signals_deferred():  # or a handler's error would pass for that of a trial
            self.measures.bind(host, self.history)
        for observer in self.observers:
            observer.history = self.history
        self._publisher = Publisher(host, self.history, self.console)
        announce_setup(self.measures, host, self.archive, self.console)
        if host.is_training:
            changed = announce_changes(self.measures.active, self.archive, step, self.console)
            self.backlog.labels |= {measure.label for measure in changed}
        if settings:
            # What it was to follow may be missing through no fault of the user's.
            with self.console.guarded("PhaseDetector", strict=not self.measures.left_out):
                self._bind_detector(settings)
        if host.is_training and (planned := plan_defaults(self.measures.active, host)):
            self.console.say(f"Schedule: {planned}.", once=True)
        self._scheduler = Scheduler(self.measures.active, host, began, self.console)
        self._is_strict = bool(settings and settings.strict)
        self._scheduler.charge({}, time.perf_counter() - began, 0)
        self.is_running = True

    @contained
    def start(self) -> None:
        """Open, and take the first measurement. Nothing is written or sent until ``update``."""
        module = self.host.module
        # Running a lazy module would initialise it, which is for training's first batch to do.
        has_lazy = any(map(is_lazy, [*module.parameters(), *module.buffers()]))
        size = self.measures.examples_wanted()
        is_short = size > 0 and self.host.awaits_batches(size)
        self.is_waiting, self._has_waited = is_short or (has_lazy and not self._has_waited), True
        if self.is_waiting:
            return
        self.open()
        self._publisher.show_latest()
        step = self.host.current_step()
        # A checkpoint may have been saved between a step and its measurement.
        tick, self._step = Tick(step if self._step is None else self._step, step), step
        new = [measure for measure in self.measures.active if measure.measured_at is None]
        self.measure([*new, *self._owed(), *self._scheduler.due(tick)], first=True)

    @contained
    def catch_up(self) -> None:
        """Before a step: take what gave way to a signal, while the weights are still the same."""
        if self.is_running:
            self._insist()
            self.settle()

    @contained
    def settle(self) -> None:
        """Before the step's count moves: send the loggers the rows that had to wait."""
        if self.is_running:
            self._publisher.settle()

    @contained
    def advance(self, finished_epochs: int | None = None, also: Sequence[BaseMeasure] = ()) -> None:
        """After a batch or an epoch: measure what is due, and update."""
        if self.is_waiting:
            self.start()
        if not self.is_running:
            return
        tick = Tick(self._step or 0, self.host.current_step(), finished_epochs)
        self.backlog.note_progress()
        due = [*self._scheduler.due(tick), *self._owed(), *also]
        self.backlog.labels |= {m.label for m in due if m.measured_at != tick.step}
        self._step = tick.step  # only now, since a handler may save a checkpoint at any line
        self.update(due)

    def revise_horizon(self) -> None:
        """After the host has learnt more of how long the run will be."""
        if self._detector and self.is_running:
            self._detector.follow_horizon(self.host)

    def measure(self, due: Sequence[BaseMeasure] | None = None, first: bool = False) -> None:
        """Record these measures or all, unless they have been at this step.

        At the ``first`` measurement a mistake in the setup is an error, and not a gap.
        """
        active, step, began = self.measures.active, self.host.current_step(), time.perf_counter()
        wanted = set(map(id, active if due is None else due))
        indices = [n for n, m in enumerate(active) if id(m) in wanted and m.measured_at != step]
        self.backlog.labels |= {active[index].label for index in indices}
        if not indices or self.backlog.is_paused:
            return
        measurer = Measurer(active, step, self.host.ranks, self.on_activity)
        with self.backlog.attempt(self.host):
            outcome = measurer.measure(indices)
            if outcome.gave_way:
                self.console.say(f"The measurement of step {step} gave way to a signal.")
            else:
                measurer.report(self.console, first)
                for model in measurer.halved:
                    announce_halving(model, active, self.history, step, self.console)
                announce_new_doubts(self.measures, outcome.measurement, self.console)
                explain_first_values(outcome.measurement, self.history)
                for curve in outcome.curves:
                    self.history.add(curve)
                self.history.add(outcome.measurement)
            self.backlog.settle((active[index] for index in indices), outcome.gave_way)
        for index, seconds in outcome.seconds.items():
            self._seconds[index] += seconds
        self._unpaid += time.perf_counter() - began

    @contained
    def update(self, due: Sequence[BaseMeasure] = ()) -> None:
        """Measure these, let the detector respond, and write and publish whatever is new."""
        if not self.is_running:
            return
        if due:
            self.measure(due)
        began, unpaid = time.perf_counter(), self._unpaid
        with self.console.guarded("PhaseDetector", self._is_strict):
            self.record_logged()
            if self._detector:
                self._detector.update(self.measure)
                self._detector.warn_of_missing(self.host, final=False)
        if self._publisher.has_news:
            self.archive.write()
            with self.console.guarded("Publishing"):
                self._publisher.publish(self._costs() if self.host.is_training else {})
        total = unpaid + time.perf_counter() - began
        self._scheduler.charge(self._seconds, total, self._publisher.closing_seconds)
        self._seconds, self._unpaid = defaultdict(float), 0.0

    def is_ours(self, key: str) -> bool:
        """Whether it names a value of the measures or the detector, even one that can't be had."""
        metrics = (part for part in key.split("/")[:-1] if not part.startswith("train_"))
        if self.measures.left_out and (is_forecast_key(key) or METRICS.keys() & set(metrics)):
            return True
        return key in self.measures.owners or bool(self._sources_of(key))

    def owners_of(self, keys: Iterable[str]) -> list[BaseMeasure]:
        """The measures to take for these keys to be of the current step."""
        read = (each for key in keys for each in (key, *self._sources_of(key)))
        return [self.measures.owners[key] for key in read if key in self.measures.owners]

    def current_values(self, keys: Iterable[str]) -> dict[str, float | None]:
        """Of those that are ours. A value of an earlier step counts as a gap."""
        found = {key: self.history.last(key) for key in keys if self.is_ours(key)}
        step = self.host.current_step()
        return {key: last[1] if last and last[0] == step else None for key, last in found.items()}

    def record_logged(self) -> None:
        """Copy the user's own metrics into the history. Those that are followed are rank 0's."""
        followed = self._detector.copied if self._detector else ()
        logged = self.host.take_logged(followed)
        logged = self.host.ranks.from_first(logged) if followed else logged
        if logged := {k: v for k, v in logged.items() if k not in self.measures.owners}:
            notes = {k: "logged as NaN or infinity" for k in logged if not math.isfinite(logged[k])}
            values = {key: None if key in notes else value for key, value in logged.items()}
            self.history.add(Measurement(self.host.current_step(), values, notes))
            self._publisher.foreign.update(values)

    @contained
    def finish(self, measure: bool = True) -> None:
        """Take the last measurement, sum up, and draw the last figures."""
        if self.is_waiting:
            self.host.keep_no_more()
            self._has_waited = False
            self.start()
        if not self.is_running:
            return
        try:
            self.update(self.measures.active if measure else ())
            if measure:
                self._insist()
                self._scheduler.finish()
            with self.console.guarded("PhaseDetector", self._is_strict):
                if self._detector:
                    self._detector.warn_of_missing(self.host, final=True)
                    self._detector.finish()
            with self.console.guarded("Publishing"):
                is_budgeted = self._scheduler.allowance is not None
                self._publisher.finish(briefly=is_budgeted or self.backlog.is_hurried(self.host))
        finally:
            self.shut_down()

    def shut_down(self) -> None:
        """Write and send what is pending. It waits for no other rank, so it can follow an error."""
        was_running, self.is_running = self.is_running, False
        self.archive.write(final=True)
        if was_running:
            self._publisher.close()
        if self._detector:
            self._detector.responder.close()

    def must_raise(self, error: Exception) -> bool:
        """With several ranks, one that gave up alone would leave the others waiting for good."""
        host = self.host
        if not host.is_spared or host.ranks.size > 1 or is_meant_to_end_the_run(error):
            return True
        is_mistake = isinstance(error, SetupError)
        return any(x.strict or (is_mistake and x.has_arguments) for x in self.observers)

    def give_up(self, error: Exception) -> None:
        self.measures.give_up(reason := describe_error(error))
        self.is_waiting = False
        with self.console.guarded("Closing"):
            self.shut_down()
        self.console.warn_once(
            "given up",
            f"Measuring failed with {reason}, and has stopped. Training goes on. To see where, "
            "pass strict=True.",
        )

    def _sources_of(self, key: str) -> Sequence[str]:
        return self._detector.sources.get(key, ()) if self._detector else ()

    def _bind_detector(self, settings: PhaseDetector) -> None:
        detector = settings.bind(self.measures, self.host, self.archive, self.console)
        self._detector = settings.bound = detector
        self._publisher.foreign.update(detector.copied)
        for key in detector.main_keys & self.measures.owners.keys():
            self.measures.owners[key].is_detail = False

    def _costs(self) -> dict[str, float]:
        costs: defaultdict[str, float] = defaultdict(float)
        for index, seconds in self._seconds.items():
            costs[f"measuring_seconds/{self.measures.active[index].label}"] += seconds
        return costs

    def _insist(self) -> None:
        """Take what is owed, however often it is interrupted, unless the run has to end."""
        for _ in range(PATIENCE + 1):
            if not self._owed() or self.host.ranks.from_first(self.backlog.is_hurried(self.host)):
                return
            self.update(self._owed())

    def _owed(self) -> list[BaseMeasure]:
        if not self.backlog.labels:
            return []
        step = self.host.current_step()
        owed = [m for m in self.backlog.among(self.measures.active) if m.measured_at != step]
        self.backlog.labels = {measure.label for measure in owed}
        return owed

    def _chosen_detector(self) -> PhaseDetector | None:
        detectors = [each for each in self.observers if isinstance(each, PhaseDetector)]
        chosen = [each for each in detectors if not each.is_default] or detectors[:1]
        if len(chosen) > 1:
            raise SetupError(
                "A run takes one PhaseDetector. To follow several metrics, give behavior a "
                "mapping from group to metric."
            )
        return next(iter(chosen), None)

    def _chosen_folder(self) -> str | None:
        named = {os.fspath(each.dirpath) for each in self.observers if each.dirpath is not None}
        if len(named) > 1 and self.host.is_training:
            raise SetupError(
                f"The callbacks share one history, but name several folders: {sorted(named)}. "
                "Give dirpath to one of them."
            )
        for folder in (folder for folder in named if MASK in folder):
            text = "Pickles and saved configs don't keep the password. Set dirpath again"
            self.console.warn_once(folder, f"{text}, unless fsspec is configured for {folder}.")
        writes = self.host.is_training and self.host.ranks.is_first
        return self.host.folder(next(iter(named), None)) if writes else None
