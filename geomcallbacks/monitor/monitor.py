"""One fit, as the callbacks of a Trainer share it."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torch.nn.parameter import is_lazy

from geomcallbacks.console import Console, describe_error
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Info
from geomcallbacks.integrations.lightning import trainer_facts
from geomcallbacks.integrations.lightning.host import make_subject
from geomcallbacks.measures.schedules import Tick
from geomcallbacks.model.ranks import Ranks

from .archive import Archive
from .measuring import Measurer
from .pruning import is_pruning
from .publisher import Publisher
from .roster import Roster
from .scheduler import Timetable

if TYPE_CHECKING:
    from geomcallbacks.integrations.lightning.hooks import RunCallback
    from geomcallbacks.measures.base import MeasuringCallback

CHECKPOINT_KEY = "geomcallbacks"


class Run:
    """Drives the way through: due, measure, record, let the callbacks react, write and publish."""

    def __init__(
        self, trainer: Trainer, members: Sequence["RunCallback"], earlier: "Run | None"
    ) -> None:
        self.trainer = trainer
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        self.console = Console(self.ranks.is_first)
        self.folder: str | None = None
        self.started = self.waiting = False
        self.members = [member for member in members if not member.gives_way(members)]
        self._listeners = members
        self._archive: Archive = earlier._archive if earlier else Archive(self.console)
        self._step: int | None = None
        self._logger_step = 0
        self._costs: dict[str, float] = {}

    @property
    def history(self) -> History:
        return self._archive.history

    def load_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        if self.started:  # a tuner has tried something without us, and is undoing it
            return
        self._archive = Archive(self.console)
        if state := checkpoint.get(CHECKPOINT_KEY):
            self._archive.load_state(state)
            self._step = state["step"]

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for member in self.members if self.started else ():
            with self.guarded(type(member).__name__, member.strict):
                member.before_checkpoint(self)
        checkpoint[CHECKPOINT_KEY] = self._archive.state() | {"step": self._step}

    def start(self) -> None:
        """Everything that can be wrong with the configuration raises here."""
        trainer, began = self.trainer, time.perf_counter()
        # Running a lazy module would initialise it, which is for training's first batch to do.
        module = trainer.lightning_module
        self.waiting = not self.waiting and any(
            map(is_lazy, [*module.parameters(), *module.buffers()])
        )
        if self.waiting:
            return
        measuring = [callback for member in self.members for callback in member.measures()]
        self.roster = Roster(measuring, partial(make_subject, trainer, module))
        self.timetable = Timetable(self.roster.active, trainer.global_step, began, self.ranks)
        self._open_history()
        self.publisher = Publisher(trainer, self.history, self.console)
        self._logger_step = max(0, trainer_facts.logger_step(trainer) - 1)
        monitored = trainer_facts.monitored_keys(trainer) & self.roster.owners.keys()
        self._monitored = [self.roster.owners[key] for key in monitored]
        if measuring:
            self.console.say(self.roster.describe())
            self.note("inferred", {"held_out": self.roster.inferred})
        for member in self.members:
            member.on_run_start(self)
        self.publisher.restore_monitored()
        self.timetable.charge({}, time.perf_counter() - began)

        # A checkpoint may have been saved between a step and its measurement.
        previous = trainer.global_step if self._step is None else self._step
        self._step, self.started = trainer.global_step, True
        new = [callback for callback in self.roster.active if callback.measured_at is None]
        self.advance([*new, *self.timetable.due(Tick(previous, self._step))], first=True)

    def after_batch(self, batch_index: int) -> None:
        trainer = self.trainer
        ends_epoch = trainer_facts.ends_epoch(trainer, batch_index)
        epochs = trainer.current_epoch + 1 if ends_epoch else None
        tick = Tick(self._step or 0, trainer.global_step, epochs)
        if tick.step > tick.previous:
            self._step, self._logger_step = tick.step, trainer_facts.logger_step(trainer)
        due = self.timetable.due(tick)
        if trainer_facts.ends_training(trainer, tick.finished_epochs):
            due = self.roster.active
        elif ends_epoch and not trainer.enable_validation:
            due = due + self._monitored
        self.advance(due)

    def before_validation(self) -> None:
        """A stale value would use up a monitor's patience, or pick the wrong checkpoint."""
        self.advance(self._monitored)

    def finish(self) -> None:
        self.advance(self.roster.active)
        for member in self.members:
            with self.guarded(type(member).__name__, member.strict):
                member.on_run_end(self)
        with self.guarded("Publishing"):
            self.publisher.finish(self.timetable.has_budget)
        self.close()

    def close(self) -> None:
        self.started = False
        self._archive.write(final=True)
        if self.ranks.is_first and trainer_facts.is_spawned(self.trainer):
            for member in self._listeners:
                member.handover.leave(self.history)

    def advance(self, due: Iterable["MeasuringCallback"] = (), first: bool = False) -> None:
        """Measure those that haven't been at this step, and deal with whatever is new."""
        began, known = time.perf_counter(), len(self.history.entries)
        seconds = self.measure(due, first)
        for member in self.members:
            with self.guarded(type(member).__name__, member.strict):
                member.on_run_update(self)
        if first or len(self.history.entries) > known:
            self._archive.write()
            with self.guarded("Publishing"):
                self.publisher.publish(self._logger_step, self._costs)
            self._costs = {}
            self.timetable.charge(seconds, time.perf_counter() - began)

    def measure(self, due: Iterable["MeasuringCallback"], first: bool = False) -> dict[str, float]:
        """Add one measurement to the history, and return the seconds that each callback took."""
        step, wanted = self.trainer.global_step, set(due)
        callbacks = [c for c in self.roster.active if c in wanted and c.measured_at != step]
        if not callbacks:
            return {}
        measurer = Measurer(callbacks, step, self.ranks)
        outcome = measurer.measure()
        measurer.report(outcome, self.console, first)
        for entry in outcome.entries:
            self.history.add(entry)
        self._costs |= {f"measuring_seconds/{name}": s for name, s in outcome.seconds.items()}
        return outcome.seconds

    def write(self) -> None:
        self._archive.write()

    @contextmanager
    def guarded(self, action: str, strict: bool = False) -> Iterator[None]:
        """An error in this block is a warning, once, and training goes on."""
        try:
            yield
        except Exception as error:
            if strict or is_pruning(error):
                raise
            self.console.warn_once(
                action, f"{action} failed ({describe_error(error)}). Training goes on."
            )

    def note(self, topic: str, data: dict[str, Any]) -> None:
        """Record facts about the run, unless they are the latest on their topic already."""
        earlier = self.history.info(topic)
        if not earlier or earlier[-1].data != data:
            self.history.add(Info(self.trainer.global_step, topic, data))

    def _open_history(self) -> None:
        trainer = self.trainer
        chosen = {os.fspath(m.dirpath) for m in self.members if m.dirpath is not None}
        if len(chosen) > 1:
            raise SetupError(
                f"The callbacks share one history, but name several folders: {sorted(chosen)}. "
                "Give dirpath to one of them."
            )
        if self.ranks.is_first and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.folder = chosen.pop() if chosen else trainer_facts.log_folder(trainer)
        checkpoint = os.fspath(trainer.ckpt_path) if trainer.ckpt_path else None
        self._archive.open(self.folder, checkpoint, self.ranks)
        for member in self._listeners:
            member.history = self.history
