"""Noting the gradients, weights and rates that any optimizer is about to step with."""

import gc
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .weights import Floats, Norms, Weights, fetch

# Replaced, and never changed, since another thread's optimizer may be going through it.
_watches: tuple["weakref.ref[OptimizerWatch]", ...] = ()


_MOST_CALLS = 16  # in one step
_THOROUGH_EVERY = 7  # steps, at which the weights and the biases' gradients are read too


class Stretch(NamedTuple):
    """Holds what some steps showed. The arrays are of steps × parameters, or of parameters.

    Attributes:
        gradients: Squared norms, after unscaling and clipping. Zero where none was taken.
        weights: The squared norms last taken before each step, and in a last row those of now.
        rates: The learning rates. NaN where no optimizer stepped, and infinite where it has none.
        has_gradient: Whether ``grad`` was seen to be set, at any optimizer's step.
        is_in_last_step: Whether the last step took its gradient, if that step took them all.
        takes_turns: Whether optimizers step on different losses, as in a GAN.
    """

    gradients: Floats
    weights: Floats
    rates: Floats
    has_gradient: NDArray[np.bool_]
    is_in_last_step: NDArray[np.bool_]
    takes_turns: bool


class _Call(NamedTuple):
    step: int
    graph: int
    """Changes with every forward pass that can be differentiated."""
    rates: list[tuple[list[int], Any]]
    gradients: Norms
    scaling: list[Tensor]


class OptimizerWatch:
    """Keeps norms on the device until they are ``read``, so that no step waits.

    Attributes:
        before: The sample of the weights before the latest step, if that was expected.
        seen: The ids of the optimizers that have stepped the weights.
        error: What went wrong within an optimizer's step, where nothing may be raised.
    """

    def __init__(self, weights: Weights) -> None:
        global _watches
        self.weights = weights
        self.error: Exception | None = None
        self.before: list[Tensor] | None = None
        self._wants_biases = self._wants_sample = False
        self.seen: set[int] = set()
        self._clear()
        _install()
        _watches = (*(each for each in _watches if each()), weakref.ref(self))

    def close(self) -> None:
        global _watches
        _watches = tuple(each for each in _watches if each() not in (None, self))

    def expect(self, may_be_recorded: bool, is_recorded: bool) -> None:
        """Says whether the coming step needs all its gradients, and whether its update too."""
        self._wants_biases, self._wants_sample = may_be_recorded, is_recorded
        # An optimizer's hook samples later, and so after any checkpoint has been loaded.
        self.before = self.weights.sample() if is_recorded and not self.seen else None

    def end_step(self) -> None:
        """Counts a step. Where weights are updated by hand, it takes the gradients now."""
        if not self.seen:
            self._wants_sample = False
            trainable = {x.parameter for x in self.weights.pieces if x.parameter.requires_grad}
            self.note([{"params": trainable}], [])
        self._steps += 1

    def holds_any(self, optimizer: Optimizer) -> bool:
        try:
            held = (id(p) for group in optimizer.param_groups for p in group["params"])
            found = not self.weights.places.keys().isdisjoint(held)
        except Exception:  # an optimizer of some other form, which is then not watched
            return False
        if found:
            self.seen.add(id(optimizer))
        return found

    def note(self, groups: Iterable[dict[str, Any]], scaling: list[Tensor]) -> None:
        if len(self._calls) >= _MOST_CALLS and self._calls[-_MOST_CALLS].step == self._steps:
            return  # nothing is counting the steps any more
        try:
            weights, rates = self.weights, []
            for group in groups:
                own = [n for each in group["params"] for n in weights.places.get(id(each), ())]
                rate = group.get("lr", np.nan)  # a scheduler changes a tensor in place
                rates.append((own, rate.clone() if isinstance(rate, Tensor) else rate))
            if self._wants_sample:
                self.before, self._wants_sample = weights.sample(), False
            is_thorough = self._steps % _THOROUGH_EVERY == 0
            skipped = () if is_thorough or self._wants_biases else weights.biases
            wanted = (n for own, _ in rates for n in own if n not in skipped)
            gradients = {n: x for n in wanted if (x := weights.pieces[n].gradient()) is not None}
            graph = torch.autograd._get_sequence_nr()
            self._calls.append(_Call(self._steps, graph, rates, weights.norms(gradients), scaling))
            if is_thorough:
                listed = enumerate(weights.pieces)
                self._has_gradient.update(n for n, x in listed if x.parameter.grad is not None)
                if self._steps not in self._sizes:
                    values = {n: weights.pieces[n].values() for n in gradients}
                    self._sizes[self._steps] = weights.norms(values)
        except Exception as error:
            self.error = error.with_traceback(None)

    def read(self) -> Stretch:
        """Returns the steps since the last reading. This waits for the device."""
        steps, count = self._steps, len(self.weights.pieces)
        calls = [call for call in self._calls if call.step < steps]
        sizes = {step: found for step, found in self._sizes.items() if step < steps}
        sizes[steps] = self.weights.norms(self.weights.values())
        waiting = [x for call in calls for x in (*call.scaling, *(x for _, x in call.gradients))]
        values = iter(fetch([*waiting, *(x for found in sizes.values() for _, x in found)]))
        gradients, rates = np.zeros((steps, count)), np.full((steps, count), np.nan)
        is_taken = np.zeros((steps, count), bool)
        for call in calls:
            # A fused optimizer unscales, and skips a step that has overflowed, by itself.
            has_overflowed, *scale = [next(values) for _ in call.scaling] or [np.zeros(1)]
            for places, _ in call.gradients:
                norms = next(values) / (scale[0] if scale else 1)
                gradients[call.step, places] = 0 if has_overflowed else norms**2
                is_taken[call.step, places] = True
            for own, rate in call.rates:
                rates[call.step, own] = np.inf if rate is None else float(rate)
        weights = np.zeros((steps + 1, count))
        for step, found in sizes.items():
            for places, _ in found:
                weights[step:, places] = next(values) ** 2
        has_gradient = np.isin(np.arange(count), list(self._has_gradient)) | is_taken.any(0)
        by_step = {each.tobytes() for each in np.isnan(rates) if not each.all()}
        takes_turns = len({(x.step, x.graph) for x in calls}) > steps or len(by_step) > 1
        self._clear(sizes[steps])
        is_in_last_step = is_taken[-1] & self._wants_biases
        return Stretch(gradients, weights, rates, has_gradient, is_in_last_step, takes_turns)

    def follow(self, weights: Weights) -> None:
        """Goes on with another list of weights, right after a reading."""
        self.weights = weights
        self._clear()

    def _clear(self, sizes: Norms | None = None) -> None:
        self._steps, self._calls, self._has_gradient = 0, list[_Call](), set[int]()
        self._sizes = {0: sizes or self.weights.norms(self.weights.values())}


def held_by_any_optimizer() -> set[int]:
    """Returns the ids of all optimizers' parameters, also of those that have yet to step."""
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if torch.compiler.is_compiling() or not _watches or _is_capturing():
        return None
    watches = [watch for each in _watches if (watch := each()) and watch.holds_any(optimizer)]

    def note() -> None:
        scaling = [getattr(optimizer, name, None) for name in ("found_inf", "grad_scale")]
        known = [each.reshape(1).clone() for each in scaling if isinstance(each, Tensor)]
        if isinstance(factor := kwargs.get("grad_scale"), float):  # DeepSpeed's Adam applies it
            known = [torch.zeros(1, device="cpu"), torch.full((1,), factor, device="cpu") ** -1]
        while watches:  # once, although L-BFGS calls its closure again and again
            watches.pop().note(optimizer.param_groups, known)

    if watches and callable(kwargs.get("closure")):
        return args, kwargs | {"closure": _followed(kwargs["closure"], note)}
    if watches and len(args) > 1 and callable(args[1]):
        return (args[0], _followed(args[1], note), *args[2:]), kwargs
    note()
    return None


def _followed(closure: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    """Lightning computes the gradients in a closure, within the optimizer's step."""

    def both(*args: Any, **kwargs: Any) -> Any:
        result = closure(*args, **kwargs)
        then()
        return result

    return both


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
