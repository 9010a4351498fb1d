"""The way of every step: what is due, measure, record, detect, write and publish."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.nn.parameter import is_lazy

from geomcallbacks.credentials import MASK
from geomcallbacks.detection.forecast.prediction import is_forecast_key
from geomcallbacks.errors import SetupError, describe_error
from geomcallbacks.history import History, Measurement
from geomcallbacks.history.metrics import METRICS
from geomcallbacks.interrupts import signals_deferred
from geomcallbacks.model import Host
from geomcallbacks.model.devices import without_default_device
from geomcallbacks.notes import NoteKind

from .adapter import Actions, Loop, StepInfo
from .agenda import Agenda
from .announcing import announce_setup
from .baselines import announce_changes
from .binding import BoundMeasures, must_raise
from .detecting.live import LiveDetector, chosen_detector
from .measure import AnyMeasure
from .measuring import Measurer
from .observer import Observer
from .publisher import Publisher
from .run import Run
from .schedules import Look
from .watching.watcher import AnyWatcher, Watcher, chosen_watcher

STATE_KEY = "geomcallbacks"
"""The key under which an adapter keeps ``state_dict()`` in its checkpoints."""

_NOT_FINITE = NoteKind("logged_not_finite", "logged as NaN or infinity", "Check what was logged.")


class Engine:
    """Runs measures and a detector on a host's model. Every rank makes the same calls.

    An adapter calls ``start``, ``on_step`` after each batch, and ``finish``, and carries out the
    ``Actions`` that it gets. ``before_step`` and ``update`` are for its other hooks.

    Attributes:
        is_waiting: Whether it has been started, but needs some training to be done first.
        on_activity: Is told what is being measured, for a progress bar.
    """

    def __init__(self, host: Host, observers: Iterable[Observer], loop: Loop) -> None:
        self.host, self.run = host, Run(loop, host.ranks)
        self.observers = list({id(each): each for each in observers}.values())
        measures = [each for each in self.observers if isinstance(each, AnyMeasure)]
        self.measures = BoundMeasures(measures, self.run)
        self.agenda = Agenda(self.run, self.measures)
        self.detector: LiveDetector | None = None
        self.watcher: Watcher | None = None
        self.is_running = self.is_waiting = False
        self.on_activity: Callable[[str], Any] = lambda _: None
        self._metrics: dict[str, float] = {}

    @property
    def history(self) -> History:
        return self.run.history

    @property
    def followed(self) -> Collection[str]:
        """The keys of the user's own that an adapter must put among a step's ``metrics``."""
        return self.detector.copied if self.detector else ()

    # The calls of an adapter, in the order of a run.

    def start(self, now: StepInfo) -> None:
        """Opens, and takes the first measurement. Nothing is written or sent until an update."""
        with self.shielded():
            self.is_waiting = self._must_wait(now)
            if not self.is_waiting:
                self._begin(now)

    def before_step(self, now: StepInfo) -> Actions:
        """Takes what gave way to a signal while the weights are still the same, and sends rows."""
        with self.shielded():
            if self.is_running:
                self.run.now = now
                actions = self._update(now, insist=True) if self.agenda.is_behind else Actions()
                self._publisher.settle()
                return actions
        return Actions()

    def on_step(self, now: StepInfo) -> Actions:
        """Follows a batch or the end of an epoch. Work for every step belongs here."""
        with self.shielded():
            if self.is_waiting:
                self.start(now)
            if self.is_running:
                self.run.now = now
                self.agenda.advance(now)
                if self.watcher and self.watcher.add(now):
                    self._watch(self.watcher)
        return self.update(now)

    def update(self, now: StepInfo) -> Actions:
        """Takes in the user's metrics and serves what the loop reads, at any point of a step."""
        actions = Actions()
        with self.shielded():
            if self.is_running:
                actions = self._update(now)
            actions.values |= self._values_at(now.step, now.reads)
        return actions

    def finish(self, now: StepInfo) -> Actions:
        """Takes the last measurement, sums up, draws the last figures, and closes."""
        with self.shielded():
            if self.is_waiting:
                self.is_waiting = False
                self._begin(now)
            if self.is_running:
                try:
                    return self._end(now)
                finally:
                    self.close()
        return Actions()

    def close(self) -> None:
        """Writes and sends what is pending. It waits for no rank, so it can follow an error."""
        was_running, self.is_running, self.is_waiting = self.is_running, False, False
        if self.watcher:
            self.watcher.close()
        self.run.write(final=True)
        if was_running:
            self._publisher.close()
        if self.detector:
            self.detector.close()

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Makes an unforeseen error in this block end the measuring, and not the run."""
        try:
            with without_default_device():
                yield
        except Exception as error:
            # One rank that gave up alone would leave the others waiting for good.
            if self.run.ranks.size > 1 or must_raise(error, self.observers, self.run.loop):
                raise
            self.measures.give_up(reason := describe_error(error))
            with self.run.console.guarded("Closing"):
                self.close()
            self.run.console.warn_once(
                "given up",
                f"Measuring failed with {reason}, and has stopped. Training goes on. To see where, "
                "pass strict=True.",
            )

    # Checkpoints, and measuring outside a training loop.

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint needs to resume, as builtins. It waits for no other rank."""
        return self.run.state() | self.agenda.state()

    def load_state_dict(self, state: Mapping[str, Any] | None, path: str | None = None) -> None:
        """Resumes from the checkpoint at ``path``. One saved without measuring has no state."""
        self.run.load_state(state, path)
        self.agenda.load_state(state or {})

    def record_metrics(self, now: StepInfo) -> None:
        """Adds the user's own metrics to the history. Those that are followed are rank 0's."""
        found, self._metrics = self._metrics | dict(now.metrics), {}
        self.add_metrics(now.step, self.run.ranks.from_first(found) if self.followed else found)

    def add_metrics(self, step: int, found: Mapping[str, float]) -> None:
        """Adds this rank's numbers of any step to the history, without waiting for the others."""
        if found := {key: found[key] for key in found if key not in self.measures.owners}:
            notes: dict[str, str] = {k: _NOT_FINITE() for k in found if not math.isfinite(found[k])}
            values = {key: None if key in notes else value for key, value in found.items()}
            self.history.add(Measurement(step, values, notes))
            self._publisher.foreign.update(values)

    @without_default_device()
    def open(self, now: StepInfo) -> None:
        """Finds the history and binds the measures. Whatever is wrong with the setup raises."""
        run, measures = self.run, self.measures
        watching = chosen_watcher(self.observers) if run.loop.is_training else None
        settings = chosen_detector([*self.observers, *([watching.detector()] if watching else [])])
        run.now, run.is_watched = now, bool(watching)
        with self.agenda.spending.timed():
            run.open(self._chosen_folder())
            with signals_deferred():  # or a handler's error would pass for that of a trial
                measures.bind(self.host)
            for observer in self.observers:
                observer.history = self.history
            self._publisher = Publisher(run)
            announce_setup(measures, run)
            changed = announce_changes(measures.active, run) if run.loop.is_training else ()
            if settings:
                # What it was to follow may be missing through no fault of the user's.
                with run.console.guarded("PhaseDetector", strict=not measures.left_out):
                    self.detector = settings.bound = settings.bind(measures, run)
            self._publisher.foreign.update(self.followed)
            needed = self.detector.main_keys if self.detector else ()
            self.agenda.open(self.host, changed, needed, watching.schedule if watching else None)
            if watching:
                self._begin_watching(watching)
        self.is_running = True

    @without_default_device()
    def measure_all(self, now: StepInfo, first: bool) -> Actions:
        """Takes every measure, whatever its schedule. A mistake raises if this is the ``first``."""
        self.run.now = now
        self.agenda.request_all()
        self._measure(first=first)
        return self.update(now)

    def is_ours(self, key: str) -> bool:
        """Whether it names a value of the measures or the detector, even one that can't be had."""
        metrics = (part for part in key.split("/")[:-1] if not part.startswith("train_"))
        if self.measures.left_out and (is_forecast_key(key) or METRICS.keys() & set(metrics)):
            return True
        return key in self.measures.owners or bool(self.detector and key in self.detector.sources)

    # One step.

    def _watch(self, watcher: Watcher) -> None:
        look, coming = self.agenda.looks()
        if look:
            with self.agenda.spending.timed():
                if watcher.look(look is Look.RECORD):
                    self.agenda.bring_forward()
        watcher.expect(coming)

    def _update(self, now: StepInfo, insist: bool = False) -> Actions:
        run, agenda, detector, actions = self.run, self.agenda, self.detector, Actions()
        run.now = now
        self._metrics |= now.metrics  # a handler may save a checkpoint while we measure
        with agenda.spending.timed():
            if detector:
                detector.follow_horizon()
            agenda.request_keys(detector.with_sources(now.reads) if detector else now.reads)
            if now.is_last:
                agenda.request_all()
            self._measure(insist=insist)
            if self.watcher:
                self.watcher.record()
            with run.console.guarded("PhaseDetector", bool(detector and detector.strict)):
                self.record_metrics(StepInfo(now.step))
                if detector:
                    actions = detector.update(agenda)
            self._measure()  # whatever the detector has asked for
            if self._publisher.has_news:
                run.write()
                actions.values = self._publisher.publish()
                agenda.spending.reserve(self._publisher.closing_seconds)
        return actions

    def _measure(self, insist: bool = False, first: bool = False) -> None:
        for due in self.agenda.rounds(insist):
            with self.agenda.attempt():
                outcome = Measurer(self.measures, self.run, self.on_activity).record(due, first)
                self.agenda.settle(due, outcome.gave_way)
            self.agenda.spending.charge(outcome.seconds)
            for index, seconds in outcome.seconds.items():
                self._publisher.add_cost(self.measures.active[index].label, seconds)

    def _values_at(self, step: int, keys: Iterable[str]) -> dict[str, float | None]:
        """Returns those that are ours. A value of an earlier step counts as a gap."""
        found = {key: self.history.last(key) for key in keys if self.is_ours(key)}
        return {key: last[1] if last and last[0] == step else None for key, last in found.items()}

    # The beginning and the end.

    def _must_wait(self, now: StepInfo) -> bool:
        module, size = self.host.module, self.measures.examples_wanted()
        if size and self.measures.examples.awaits_batches(size, self.host, now.horizon):
            return True
        # Running a lazy module would initialise it, which is for training's first batch to do.
        return not self.is_waiting and any(map(is_lazy, [*module.parameters(), *module.buffers()]))

    def _begin(self, now: StepInfo) -> None:
        self.open(now)
        with self.agenda.spending.timed():
            self.agenda.request_new()
            self.agenda.advance(now)
            self._measure(first=True)

    def _begin_watching(self, settings: AnyWatcher) -> None:
        if self.watcher:
            self.watcher.close()
        deadline = self.detector.deadline if self.detector else lambda: None
        module, feeds_output = self.host.module, self.measures.feeds_output
        talks = any(measure.model.talks for measure in self.measures.active)
        self.watcher = Watcher(settings, module, self.run, feeds_output, deadline, talks)
        self.watcher.expect(self.agenda.looks()[1])

    def _end(self, now: StepInfo) -> Actions:
        self.run.now = now
        self.agenda.request_all()
        if self.watcher and now.may_measure:
            self.watcher.finish()
        actions, spending = self._update(now, insist=True), self.agenda.spending
        if now.may_measure:
            spending.finish()
        if self.detector:
            with self.run.console.guarded("PhaseDetector", self.detector.strict):
                self.detector.finish()
        self._publisher.finish(briefly=bool(spending.accounts) or self.agenda.is_hurried)
        return actions

    def _chosen_folder(self) -> str | None:
        run = self.run
        named = {os.fspath(each.dirpath) for each in self.observers if each.dirpath is not None}
        if len(named) > 1 and run.loop.is_training:
            raise SetupError(
                f"The callbacks share one history, but name several folders: {sorted(named)}. "
                "Give dirpath to one of them."
            )
        for folder in (folder for folder in named if MASK in folder):
            text = "Pickles and saved configs don't keep the password. Set dirpath again"
            run.console.warn_once(folder, f"{text}, unless fsspec is configured for {folder}.")
        writes = run.loop.is_training and run.loop.writes and run.ranks.is_first
        return (next(iter(named), None) or run.loop.folder()) if writes else None
