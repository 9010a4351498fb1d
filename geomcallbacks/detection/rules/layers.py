"""``dead_units`` and ``attention_saturated``: layers that have stopped responding."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from geomcallbacks.history import Event
from geomcallbacks.history.metrics import TRAINING_GROUP

from ..kinds import LAYERS, EventKind, Readings, Rule, Situation
from ..layer_names import by_layer, listing

_DEAD_UNITS = "Most of a layer's units no longer respond."
_SATURATED = "A layer's attention logits have grown until its heads are one-hot."
_DEAD, _DEAD_EARLY, _DEAD_FROM_THE_START, _DIED = 0.7, 0.85, 0.95, 0.3  # shares of the units
_LARGE_LOGIT, _GROWN = 35, 3  # and times that of the start
_ONE_HOT = 0.3  # nats
_AFTERMATH = 100  # steps in which a spike is taken for the cause
_ADVICE = {
    ("dead_units", False): "The learning rate is likely too high. Lower it, or add a warm-up",
    ("dead_units", True): (
        "That was so from the start, so check the initialisation and the scale of the inputs"
    ),
    ("attention_saturated", False): (
        "The queries' and keys' weights are likely growing unchecked. Lower their learning rate, "
        "or normalise queries and keys"
    ),
    ("attention_saturated", True): (
        "That was so from the start, so check the initialisation and the division by √d"
    ),
}


class _Symptom(NamedTuple):
    text: str
    is_from_the_start: bool


class SaturatedLayers(Rule):
    """Reports the layers that fall ill together in one event, and each layer only once."""

    kinds = (
        EventKind("dead_units", LAYERS, _DEAD_UNITS, is_problem=True),
        EventKind("attention_saturated", LAYERS, _SATURATED, is_problem=True),
    )

    def __init__(self, run: Situation) -> None:
        super().__init__(run)
        self._first: dict[tuple[str, str], float] = {}
        self._reported: set[tuple[str, str]] = set()
        self._step_before = 0

    def add(self, now: Readings) -> Iterator[Event]:
        if self.run.has("diverged"):
            return
        # A unit that responds in any group is alive.
        dead = self._read(now, "dead_layers", min)
        logits = self._read(now, "attention_logit_layers", max)
        entropies = self._read(now, "attention_entropy_layers", max)
        if dead:
            level = _DEAD if self.run.is_settled(now.step) else _DEAD_EARLY
            found = {name: _dead_units(name, *shares, level) for name, shares in dead.items()}
            yield from self._report("dead_units", now.step, found)
        if both := [name for name in logits if name in entropies]:
            found = {name: _saturated(name, *logits[name], entropies[name][1]) for name in both}
            yield from self._report("attention_saturated", now.step, found)
        self._step_before = now.step if dead or both else self._step_before

    def _read(
        self, now: Readings, metric: str, pick: Callable[[list[float]], float]
    ) -> dict[str, tuple[float, float]]:
        """Returns each layer's first value and that of now."""
        values = {name: pick(each) for name, each in by_layer(now.values, metric).items()}
        return {name: (self._first.setdefault((metric, name), x), x) for name, x in values.items()}

    def _report(
        self, kind: str, step: int, symptoms: Mapping[str, _Symptom | None]
    ) -> Iterator[Event]:
        ill = {name: symptom for name, symptom in symptoms.items() if symptom}
        if not ill:
            self.run.clear(kind)
        if not (new := [name for name in ill if (kind, name) not in self._reported]):
            return
        self._reported.update((kind, name) for name in new)
        first, *others = new
        also = f", and likewise in {listing(others)}" if others else ""
        advice = self.run.after_jump(min(self._step_before, step - _AFTERMATH))
        text = f"{ill[first].text}{also}. {advice or _ADVICE[kind, ill[first].is_from_the_start]}"
        yield self.run.report(Event(kind, TRAINING_GROUP, step, step, text, first))


def _dead_units(layer: str, first: float, now: float, level: float) -> _Symptom | None:
    # A pretrained layer may be so sparse that a sample leaves many of its units silent.
    has_died = now >= level and now - first >= _DIED
    text = f"{now:.0%} of the units of {layer} respond to no example"
    if has_died:
        return _Symptom(f"{text}, up from {first:.0%}", False)
    return _Symptom(text, True) if now >= _DEAD_FROM_THE_START else None


def _saturated(layer: str, first: float, logit: float, entropy: float) -> _Symptom | None:
    if logit < _LARGE_LOGIT or entropy > _ONE_HOT:
        return None
    has_grown = logit >= _GROWN * first
    size = f"grew from {first:.3g} to" if has_grown else "is"
    text = f"the largest attention logit {size} {logit:,.0f}, with an entropy of {entropy:.2f}"
    return _Symptom(f"{text}, in {layer}", not has_grown)
