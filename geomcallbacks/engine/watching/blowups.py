"""Finding a jump among the steps of a window, and the layer in which it began."""

from dataclasses import replace

import numpy as np

from geomcallbacks.detection.jumps import Jump, JumpFinder
from geomcallbacks.detection.layer_names import common_module
from geomcallbacks.model.watching.weights import Floats, Weights

from .window import Window

_LEAST_GROWTH = 0.1  # of the logarithm of a layer's norm
_LEAST_CHANGE = 0.5  # of a layer's norm
_STANDS_OUT = 3  # times that of any other layer


class Blowups:
    """Follows the loss and the weights' norms.

    Attributes:
        is_stirred: Whether the last window had a jump, if only in its gradients.
    """

    def __init__(self) -> None:
        self.losses, self._gradients = JumpFinder(nan_steps=4), JumpFinder(nan_steps=4)
        self.is_stirred = False
        self._earlier: list[Floats] = []

    def add(self, window: Window, weights: Weights) -> Jump | None:
        """Returns the worst jump that the window makes known."""
        stretch, found = window.stretch, []
        self.losses.is_steady = not stretch.takes_turns
        rates = np.fmax.reduce(stretch.rates, axis=1, initial=np.nan).tolist()
        for step, loss, rate in zip(window.steps, window.losses, rates, strict=True):
            if loss is not None:
                found.append(self.losses.add(step, loss, rate if np.isfinite(rate) else None))
        totals = zip(window.steps, np.sqrt(stretch.gradients.sum(1)).tolist(), strict=True)
        stand_ins = [] if found else [self._gradients.add(step, norm) for step, norm in totals]
        # A weight that wasn't finite before either, such as a mask, is no news.
        is_watched = np.isfinite(stretch.weights[0])
        sizes = weights.by_layer(np.where(is_watched, stretch.weights, 0))
        self._earlier = [x for x in self._earlier[-2:] if x.shape == sizes[-1].shape] or [sizes[0]]
        jumps, jump = [self._as_it_stands(each) for each in found if each], None
        if not np.isfinite(sizes[-1]).all():
            jump = self._broken(window, sizes, weights)
        elif jumps:
            jump = self._by_growth(min(jumps, key=_is_spike), window, sizes, weights)
            jump = jump if jump.layer else _by_change(jump, window, weights)
        self._earlier.append(sizes[-1])
        self.is_stirred = bool(jump or any(stand_ins))
        return jump

    def _as_it_stands(self, jump: Jump) -> Jump:
        """Updates its peak, and calls it a spike if the loss has come back by now."""
        jump = replace(jump, peak=jump.peak and self.losses.jump(jump.kind, jump.step).peak)
        is_over = jump.kind == "runaway" and self.losses.standing in (None, "spike")
        return replace(jump, kind="spike") if is_over else jump

    def _broken(self, window: Window, sizes: Floats, weights: Weights) -> Jump:
        """Finds the step and the layer at which the weights stopped being finite."""
        gradients, layers = weights.by_layer(window.stretch.gradients), np.array(weights.layers)
        first = int(np.isfinite(sizes).all(1).argmin())  # its weights are those before that step
        bad_steps = np.flatnonzero(~np.isfinite(gradients[:first]).all(1))
        row = bad_steps[0] if len(bad_steps) else max(first - 1, 0)
        jump = self.losses.jump("weights", window.steps[row])
        if (jump := self._by_growth(jump, window, sizes, weights)).layer:
            return jump
        if not len(bad_steps):
            layer = common_module(layers[~np.isfinite(sizes[first])])
            return replace(jump, layer=layer, sign="weights") if layer else jump
        # From where it arises, the backward pass carries it to every earlier layer.
        is_bad, loss = ~np.isfinite(gradients[row]), window.losses[row]
        if (gradients[row][~is_bad] > 0).any() and (loss is None or np.isfinite(loss)):
            return replace(jump, layer=str(layers[is_bad][-1]), sign="gradient")
        return jump

    def _by_growth(self, jump: Jump, window: Window, sizes: Floats, weights: Weights) -> Jump:
        """Names the layer whose weights grew before any others did, if there is one."""
        if jump.kind in ("nan", "weights") and not jump.was_growing:
            return jump
        # One that began at zero grows fast in any run.
        start = np.where(weights.by_layer(window.movement.size_at_start), self._earlier[0], 0)
        growth = np.log(np.where((sizes > 0) & (start > 0), sizes / start, 1)) / 2
        for row in growth[: np.searchsorted(window.steps, jump.step) + 8]:
            if not np.isfinite(row).all():
                break
            if row.max(initial=0) > _LEAST_GROWTH:
                return _with_largest(jump, row, weights, "growth")
        return jump


def _by_change(jump: Jump, window: Window, weights: Weights) -> Jump:
    """Names the layer whose weights this window has all but replaced, if there is one."""
    size = weights.by_layer(window.movement.size)
    change = np.sqrt(weights.by_layer(window.movement.since_last) / np.where(size, size, np.inf))
    is_large = np.isfinite(change).all() and change.max(initial=0) > _LEAST_CHANGE
    return _with_largest(jump, change, weights, "change") if is_large else jump


def _with_largest(jump: Jump, values: Floats, weights: Weights, sign: str) -> Jump:
    largest = np.array(weights.layers)[values > values.max() / _STANDS_OUT]
    layer = common_module(largest) if len(largest) < len(values) / 2 else ""
    return replace(jump, layer=layer, sign=sign) if layer else jump


def _is_spike(jump: Jump) -> bool:
    return jump.kind == "spike"
