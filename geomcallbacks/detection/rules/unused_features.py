"""``not_learning`` of a model whose weights move: a probe reads the labels, and it doesn't."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from geomcallbacks.history import Event
from geomcallbacks.history.metrics import TRAINING_GROUP

from ..kinds import Readings, Rule, Situation
from ..trackers.dips import Point
from ..trackers.scores import CLEAR, PROBE, Scores

_LONG_ENOUGH, _LEAST_STEPS, _WITHOUT_HORIZON = 0.3, 100, 1000  # of the horizon, and steps
_FLAT, _CRAWLING = 0.03, 0.005  # of the loss
_READINGS = 3
_LOW_RATE = "The loss falls, but at a pace that leads nowhere. Raise the learning rate"
_WRONG_LABELS = (
    "Unless the task is one that is learnt late, the training labels or the loss are wrong. Print "
    "a training batch beside its labels, and check the shapes that the loss gets"
)


class UnusedFeatures(Rule):
    """Waits while either is improving, since a probe leads the model on a hard task too."""

    kinds = ()  # IdleWeights declares it

    def __init__(self, run: Situation) -> None:
        super().__init__(run)
        self._probes: defaultdict[str, list[Point]] = defaultdict(list)

    def add(self, now: Readings) -> Iterator[Event]:
        run = self.run
        for group in (group for group, known in now.by_group.items() if PROBE in known):
            scores, probes = run.scores[group], self._probes[group]
            if (state := _standstill(scores)) is None:
                if probes and group != TRAINING_GROUP:
                    run.clear("not_learning", group)
                probes.clear()
            elif probe := scores.probe_ahead:
                probes.append(Point(now.step, probe))
                is_said = run.has("not_learning", group) or run.has("not_learning")
                if not (is_said or run.has("diverged")) and (why := self._cause(scores, probes)):
                    text = f"a linear probe gets {probe:.3g} from the features, but {state}. {why}"
                    yield run.report(Event("not_learning", group, probes[0].step, now.step, text))

    def _cause(self, scores: Scores, probes: list[Point]) -> str | None:
        """Returns the likely cause, once the run has had time enough."""
        step, horizon = probes[-1].step, self.run.horizon or _WITHOUT_HORIZON
        if len(probes) < _READINGS or step < max(_LEAST_STEPS, _LONG_ENOUGH * horizon):
            return None
        if probes[-1].value >= probes[-_READINGS].value + CLEAR:
            return None
        if any(x.behavior.points and not _standstill(x) for x in self.run.scores.values()):
            return None  # training works, and this task is a hard one
        losses = scores.loss.points[-_READINGS - 1 :]
        if not losses or any(b.value <= a.value for a, b in pairwise(losses)):
            return _WRONG_LABELS
        by_the_end = scores.loss.gain * max(1, horizon / step)
        return _LOW_RATE if by_the_end < _CRAWLING * abs(losses[0].value) else None


def _standstill(scores: Scores) -> str | None:
    """Describes a model that has learnt nothing, by its behaviour or else by its loss."""
    if task := scores.behavior.points:
        level = scores.chance + CLEAR * (1 - scores.chance)
        is_at_chance = max(scores.behavior.best.value, task[-1].value) <= level
        text = f"the model is at {task[-1].value:.3g}, and chance is {scores.chance:.3g}"
        return text if is_at_chance else None
    losses = [-each.value for each in scores.loss.points]
    is_flat = losses and max(losses) - min(losses) <= _FLAT * abs(losses[0])
    return f"the held-out loss has stayed at {losses[-1]:.3g}" if is_flat else None
