"""Looking at the loss, the gradients and the weights every few steps, and recording them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from geomcallbacks.detection.layer_names import merged
from geomcallbacks.errors import MeasurementError, describe_error
from geomcallbacks.history import Info, Measurement, topics
from geomcallbacks.history.encoding import packed, unpacked
from geomcallbacks.interrupts import signals_deferred
from geomcallbacks.model.watching.movement import Samples
from geomcallbacks.model.watching.optimizers import OptimizerWatch
from geomcallbacks.model.watching.weights import Floats, Weights, fetch

from ..adapter import StepInfo
from ..observer import Observer
from ..run import Run
from ..schedules import Look, Schedule
from .blowups import Blowups
from .foresight import Foresight
from .rows import layer_row, loss_row
from .stillness import Stillness
from .window import Window, layout_of, of_all_ranks


class AnyWatcher(Observer):
    """A watcher's settings, as the engine sees them."""

    @property
    def schedule(self) -> Schedule | None:
        """When its values are recorded, if the user has said."""
        return None

    def detector(self) -> Observer:
        """Returns the detector for a run that has no other."""
        raise NotImplementedError


def chosen_watcher(observers: Iterable[Observer]) -> AnyWatcher | None:
    """Returns the user's own, or else the suite's."""
    watchers = (each for each in observers if isinstance(each, AnyWatcher))
    return min(watchers, key=lambda each: each.is_default, default=None)


class Findings(NamedTuple):
    """Holds what the first rank sends to the others after a look."""

    facts: list[tuple[str, dict[str, Any]]]
    rows: Sequence[Measurement] = ()
    is_stirred: bool = False
    failure: str | None = None


class Watcher:
    """Watches one run. Between looks it waits for neither the device nor another rank.

    ``deadline`` gives the step by which the user wants a target reached, if there is one.
    A model that ``talks`` to other ranks may have split its weights by hand.
    """

    _weights: Weights
    _samples: Samples

    def __init__(
        self,
        settings: AnyWatcher,
        module: nn.Module,
        run: Run,
        feeds_output: Callable[[nn.Module | None], bool | None],
        deadline: Callable[[], int | None],
        talks: bool,
    ) -> None:
        self._settings, self._module, self._run = settings, module, run
        self._deadline, self._talks = deadline, talks
        self._foresight: Foresight | None = None
        self._blowups, self._stillness = Blowups(), Stillness(feeds_output)
        self._steps: list[int] = []
        self._losses: list[Tensor | float | None] = [None]
        self._step, self._expected = run.now.step, Look.NONE
        self._row: Measurement | None = None
        self._optimizers: OptimizerWatch | None = None
        self._error: Exception | None = None
        self.is_open = True
        self._begin()

    def add(self, now: StepInfo) -> bool:
        """Takes in a batch, and returns whether it has ended a step."""
        if not self.is_open:
            return False
        if (loss := now.loss) is not None:
            if isinstance(loss, Tensor):
                own = loss.to_local() if hasattr(loss, "to_local") else loss
                loss = own.item() if own.is_cpu else own.reshape(1)
            self._losses[-1] = loss + (0 if self._losses[-1] is None else self._losses[-1])
        if now.step <= self._step:
            return False
        self._step = now.step
        self._steps.append(now.step)
        self._losses.append(None)
        if self._optimizers:
            self._optimizers.end_step()
        return True

    def expect(self, look: Look) -> None:
        """Gets ready for the next step, whose update and gradient are recorded only if expected."""
        if self._optimizers and (look or self._expected):
            self._expected = look
            with self._attempt():
                self._optimizers.expect(bool(look), look is Look.RECORD)

    def look(self, is_recorded: bool) -> bool:
        """Judges the steps since the last look, and returns whether something has jumped."""
        if not (self._steps and self.is_open):
            return False
        ranks, window = self._run.ranks, None
        with signals_deferred():
            with self._attempt():
                window = self._read()
            windows = ranks.gather((window, self._failure))
            found = Findings([], failure=next((text for _, text in windows if text), None))
            if ranks.is_first and not found.failure:
                with self._attempt():
                    found = self._judge([each for each, _ in windows if each], is_recorded)
                found = found._replace(failure=self._failure)
            found = ranks.from_first(found)
            self._steps, self._losses = [], [None]
            # The rules judge a step's measures by its loss, and a jump by the row that follows it.
            for row in found.rows[:-1]:
                self._run.history.add(row)
            for topic, data in found.facts:
                self._run.record_facts(topic, data)
            self._row = found.rows[-1] if found.rows else None
        if found.failure:
            self._give_up(found.failure)
        else:
            with self._attempt():
                if is_recorded or not self._weights.is_of(self._module):
                    self._list_weights(self._samples.start)
        return found.is_stirred

    def finish(self) -> None:
        """Judges and records the last steps of a run whose end wasn't known in advance."""
        self.look(is_recorded=True)

    def record(self) -> None:
        """Adds the last look's values by layer to the history, after the measures' of that step."""
        if self._row:
            self._run.history.add(self._row)
        self._row = None

    def close(self) -> None:
        self.is_open = False
        if self._optimizers:
            self._optimizers.close()

    def _begin(self) -> None:
        """Samples the weights, or takes the samples of the start from the history."""
        history, ranks, own = self._run.history, self._run.ranks, {}
        stored = next(iter(history.info(topics.WEIGHTS)), None)
        by_rank = stored.data["samples"] if stored else []
        if len(by_rank) != ranks.size and any(by_rank[1:]):  # they are of other shards
            by_rank = []
        self._began = stored.step if stored and by_rank else self._step
        with self._attempt():
            by_rank = by_rank or [{}]
            start = by_rank[0] | (by_rank[ranks.rank] if len(by_rank) == ranks.size else {})
            self._list_weights({name: unpacked(text, "<f4") for name, text in start.items()})
            are_own = self._weights.is_sharded | self._talks
            listed = zip(self._samples.start.items(), are_own, strict=True)
            own = {n: packed(x, "<f4") for (n, x), is_own in listed if is_own or ranks.is_first}
        if stored is None:
            history.add(Info(self._step, topics.WEIGHTS, {"samples": ranks.all_gather(own)}))
        for info in history.info(topics.FIRST_LOSSES):
            self._blowups.losses.first = list(info.data["losses"])

    def _list_weights(self, start: dict[str, Floats]) -> None:
        """Follows the model's parameters, which training may have added to or replaced."""
        weights = Weights(self._module, self._run.ranks.size)
        if self._optimizers is None or not weights.is_same(self._weights):
            self._weights, self._samples = weights, Samples(weights, start)
            self._optimizers = self._optimizers or OptimizerWatch(weights)
            self._optimizers.follow(weights)

    def _read(self) -> Window:
        assert self._optimizers
        if self._optimizers.error:
            raise self._optimizers.error
        values = iter(fetch([x for x in self._losses[:-1] if isinstance(x, Tensor)]))
        losses = [next(values).item() if isinstance(x, Tensor) else x for x in self._losses[:-1]]
        stretch, movement = self._optimizers.read(), self._samples.read(self._optimizers.before)
        window = Window(self._steps, losses, stretch, movement, layout_of(self._weights))
        is_own = self._run.ranks.is_first or self._talks or self._weights.is_sharded.any()
        return window if is_own else window.without_norms()

    def _judge(self, windows: list[Window], is_recorded: bool) -> Findings:
        weights, history, facts = self._weights, self._run.history, []
        window = of_all_ranks(windows, weights, self._talks)
        if jump := self._blowups.add(window, weights):
            facts.append((topics.JUMP, asdict(jump)))
        if len(first := self._blowups.losses.first) == 3 and not history.info(topics.FIRST_LOSSES):
            facts.append((topics.FIRST_LOSSES, {"losses": first}))
        still = self._stillness.add(window, weights, self._run.now.horizon) if weights.names else []
        now = {"still": still, "differing": list(merged(window.differing, weights.names))}
        known = [info.data for info in history.info(topics.STILL)[-1:]]
        is_news = [now] != known if known else any(now.values())
        facts += [(topics.STILL, now)] * is_news
        if plan := self._planned_rates(window):
            facts.append((topics.SCHEDULE, plan))
        is_stirred = self._blowups.is_stirred
        if not (is_recorded or jump or is_news):
            return Findings(facts, (), is_stirred)
        rows = loss_row(window), layer_row(window, weights, self._began)
        return Findings(facts, [row for row in rows if row.values], is_stirred)

    def _planned_rates(self, window: Window) -> dict[str, Any] | None:
        if not (self._optimizers and np.isfinite(window.rate) and (deadline := self._deadline())):
            return None
        self._foresight = self._foresight or Foresight(self._run.history, self._optimizers.seen)
        return self._foresight.news(window.steps[-1], window.rate, deadline)

    @property
    def _failure(self) -> str | None:
        return describe_error(self._error) if self._error else None

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """Keeps an error for the next look, at which all ranks give up together."""
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self._error = self._error or error

    def _give_up(self, reason: str) -> None:
        self.close()
        text = f"Watching failed with {reason}"
        if self._settings.strict:
            raise MeasurementError(text) from self._error
        self._run.console.warn_once(
            "watching", f"{text}, so TrainingHealth has stopped. To see where, pass strict=True."
        )
