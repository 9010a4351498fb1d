"""``diverged`` and ``spike``: a jump in the training loss, with its layer and its likely cause."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from geomcallbacks.history import Event, Info, topics
from geomcallbacks.history.metrics import TRAINING_GROUP

from ..jumps import Jump
from ..kinds import WATCHING, EventKind, Readings, Rule, Situation
from ..layer_names import by_layer

_DIVERGED = "The loss, a gradient or a weight is no longer finite, or the loss has run away."
_SPIKE = "The training loss jumped far beyond its own noise."
_ONE_SPIKE = 100  # steps
_SWOLLEN = 4  # times the scale of a layer's activations
_BACK = 0.1  # of the jump
_SIGNS = {
    "gradient": "The gradient first stopped being finite in {}",
    "weights": "It began in the weights of {}",
    "growth": "The weights of {} grew before any others",
    "change": "The weights of {} changed far more than any others",
    "scale": "The first layer whose activations blew up is {}",
}


class Blowups(Rule):
    """Reports a jump with the measurement after it, which may tell where it began."""

    kinds = (
        EventKind("diverged", WATCHING, _DIVERGED, is_problem=True),
        EventKind("spike", WATCHING, _SPIKE, is_problem=True),
    )

    def __init__(self, run: Situation) -> None:
        super().__init__(run)
        self._waiting: Jump | None = None
        self._at, self._level_to_regain = 0, -math.inf
        self._scales: dict[str, float] = {}

    def take_facts(self, facts: Info) -> tuple[()]:
        if facts.topic == topics.JUMP:
            self._waiting = Jump(**facts.data)
        return ()

    def add(self, now: Readings) -> Iterator[Event]:
        jump, self._waiting, run = self._waiting, None, self.run
        found = by_layer(now.values, "scale_layers")
        scales = {layer: max(each) for layer, each in found.items()}
        before, self._scales = self._scales, scales or self._scales
        if jump is None:
            latest = (x for x in run.training_losses[-1:] if x.step > self._at)
            if any(each.value <= self._level_to_regain for each in latest):
                run.clear("spike")
                run.clear("diverged")
            return
        is_spike = jump.kind == "spike"
        if run.has("diverged") or (is_spike and run.after_jump(jump.step - _ONE_SPIKE)):
            return
        jump = jump if jump.layer or jump.rates else _located(jump, before, scales)
        place = [_SIGNS[jump.sign].format(jump.layer)] if jump.sign else []
        text = ". ".join([_evidence(jump), *place, _advice(jump)])
        kind = "spike" if is_spike else "diverged"
        event = Event(kind, TRAINING_GROUP, jump.step, now.step, text, jump.layer)
        run.jump = event
        run.clear("spike")
        self._at, self._level_to_regain = now.step, _level_to_regain(jump)
        yield run.report(event)


def _located(jump: Jump, before: Mapping[str, float], now: Mapping[str, float]) -> Jump:
    """Names the first layer whose activations have swollen, or aren't finite."""
    if jump.kind == "weights":  # NaN is in all layers by now
        return jump
    for layer, scale in before.items() if now else ():  # beside values, a gap is a NaN
        if now.get(layer, math.inf) > _SWOLLEN * scale:
            return replace(jump, layer=layer, sign="scale")
    return jump


def _level_to_regain(jump: Jump) -> float:
    if jump.level is None or jump.kind == "weights" or (jump.peak or math.inf) < jump.level:
        return -math.inf
    if jump.peak is None or jump.kind == "nan":
        return math.inf
    return jump.level + min(_BACK * (jump.peak - jump.level), max(abs(jump.level), _BACK))


def _evidence(jump: Jump) -> str:
    before = "" if jump.level is None else f" from {jump.level:.3g}"
    if jump.kind == "weights":
        return "the weights are NaN or infinite"
    if jump.kind == "nan":
        return f"the training loss went{before} to NaN or infinity"
    if jump.peak is None:
        return "the training loss was NaN or infinite for a moment"
    verb = "jumped" if jump.kind == "spike" else "ran away"
    return f"the training loss {verb}{before} to {jump.peak:.3g}"


def _advice(jump: Jump) -> str:
    if jump.rates:
        low, high = jump.rates
        return f"The learning rate had gone from {low:.2g} to {high:.2g}. Keep it lower"
    if jump.sign == "growth":
        return "That layer's learning rate is likely too high. Lower it, or clip its gradient"
    if jump.sign == "change":
        return "Check that layer's learning rate, and whether anything has reset or reloaded it"
    if jump.kind == "runaway" and (jump.peak or 0) < 0:
        return "A term of the loss likely has the wrong sign, or no lower bound. Log each term"
    if jump.kind == "spike":
        return (
            "The likely cause is a bad batch, or a learning rate near its limit. Look at the data "
            "of that step, and clip the gradients"
        )
    if jump.kind == "runaway" or jump.was_growing:
        return "The learning rate is likely too high. Lower it, or clip the gradients"
    return (
        "Nothing led up to it, so the likely cause is a NaN in the data, an overflow, or a log, "
        "root or division at zero. Run that step under torch.autograd.detect_anomaly()"
    )
