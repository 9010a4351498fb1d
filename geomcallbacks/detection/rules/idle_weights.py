"""``not_learning`` and ``replicas_differ``: weights that stand still, or that ranks disagree on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from geomcallbacks.history import Event, Info, topics
from geomcallbacks.history.metrics import TRAINING_GROUP

from ..kinds import WATCHING, EventKind, Rule, Situation
from ..layer_names import listing

_NOT_LEARNING = "Weights that require a gradient don't move, or the model learns nothing."
_DIFFER = "Weights that should be equal on all ranks aren't."
_CAUSES = {
    "no_step": (
        "No optimizer has stepped them. Check that optimizer.step() is reached, that the optimizer "
        "was made from this model's parameters, and that a GradScaler isn't skipping every step"
    ),
    "left_out": (
        "They get gradients, but no optimizer has them. Make the optimizer from all parameters "
        "once the model is complete, and keep layers in a ModuleList, not a list"
    ),
    "cut_off": (
        "They get no gradient. Look for detach(), no_grad() or a new tensor after them in the "
        "forward pass, or for zero_grad() between backward() and step()"
    ),
    "zero_gradient": (
        "Their gradient is exactly zero. Look after them for dead units, an operation such as "
        "round(), or weights that all start at zero"
    ),
    "zero_rate": "Their learning rate is zero. Check the parameter groups and the scheduler",
    "rounding": (
        "Their updates are lost to rounding in 16 bits. Keep the weights in float32, and use "
        "autocast"
    ),
    "decayed_rate": (
        "The learning rate has decayed to almost nothing, early in the run. Check how often "
        "scheduler.step() is called"
    ),
    "tiny_updates": (
        "Their updates are too small to count, so the gradient vanishes or the learning rate is "
        "far too low. Compare gradient_layers across the layers"
    ),
}
_NO_SYNC = (
    "Their gradients likely aren't averaged. Call the DistributedDataParallel wrapper and not the "
    "module inside it, and wrap the model only once it is complete"
)


class IdleWeights(Rule):
    """Puts into words what ``TrainingHealth`` has found, once for each layer."""

    kinds = (
        EventKind("not_learning", WATCHING, _NOT_LEARNING, is_problem=True),
        EventKind("replicas_differ", WATCHING, _DIFFER, is_problem=True),
    )

    def __init__(self, run: Situation) -> None:
        super().__init__(run)
        self._reported: set[str] = set()

    def take_facts(self, facts: Info) -> Iterator[Event]:
        if facts.topic == topics.STILL and not self.run.has("diverged"):
            yield from self._still(facts.step, facts.data["still"])
            yield from self._differing(facts.step, facts.data["differing"])

    def _still(self, step: int, found: Sequence[Mapping[str, Any]]) -> Iterator[Event]:
        if not found:
            self.run.clear("not_learning")
        new = [each for each in found if self._reported.isdisjoint(each["layers"])]
        self._reported.update(layer for each in new for layer in each["layers"])
        if self.run.has("dead_units"):  # which is why
            new = [each for each in new if each["cause"] != "zero_gradient"]
        if not new:
            return
        text = ". Also, ".join(
            f"{_weights_of(each['layers'])} don't move. {_CAUSES[each['cause']]}" for each in new
        )
        # A gradient that is stopped on its way back leaves out all the layers before that place.
        is_blocked = new[0]["cause"] in ("cut_off", "zero_gradient", "tiny_updates")
        layer = new[0]["layers"][-1 if is_blocked else 0] or None
        event = Event("not_learning", TRAINING_GROUP, new[0]["since"], step, text, layer)
        yield self.run.report(event)

    def _differing(self, step: int, layers: Sequence[str]) -> Iterator[Event]:
        if not layers:
            self.run.clear("replicas_differ")
        elif not self.run.has("replicas_differ"):
            text = f"{_weights_of(layers)} differ between the ranks. {_NO_SYNC}"
            event = Event("replicas_differ", TRAINING_GROUP, step, step, text, layers[0] or None)
            yield self.run.report(event)


def _weights_of(layers: Sequence[str]) -> str:
    return f"the weights of {listing(layers)}" if all(layers) else "the model's weights"
