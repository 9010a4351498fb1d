"""Telling why weights that require a gradient don't move."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from geomcallbacks.detection.layer_names import merged
from geomcallbacks.model.watching.optimizers import held_by_any_optimizer
from geomcallbacks.model.watching.weights import Floats, Weights

from .window import Window

Flags = NDArray[np.bool_]

_LEFT_OUT_FOR = 20  # steps
_PATIENCE, _MOST_PATIENCE, _SHARE = 40, 500, 0.02  # steps, and of the horizon
_BLOCKED, _TURNS = ("cut_off", "zero_gradient"), 3
_FITTED = 1e-3  # a loss
_FEW = 0.1  # of a 16-bit weight's values
_RESOLUTION = 1e-7  # of a weight, in a step: about that of float32
_UNTRAINED = 1e-3  # of a weight, since the start
_SHORT_RUN = 400  # steps, in place of an unknown horizon
_DECAYED, _EARLY = 1e-4, 0.5  # of the highest rate, and of the horizon


class Stillness:
    """Follows each parameter, and names those that have stood still for long enough.

    Args:
        feeds_output: Says whether the model's output depends on a module, if that is known.
    """

    def __init__(self, feeds_output: Callable[[nn.Module | None], bool | None]) -> None:
        self._feeds_output = feeds_output
        self._since: dict[str, int] = {}
        self._highest_rate: dict[str, float] = {}
        self._has_optimizer: dict[int, bool] = {}
        self._pushed: dict[str, int] = {}

    def add(self, window: Window, weights: Weights, horizon: int | None) -> list[dict[str, Any]]:
        """Returns each cause, with its ``layers`` and the step ``since`` which they are still."""
        began, step = window.steps[0] - 1, window.steps[-1]
        patience = min(_MOST_PATIENCE, max(_PATIENCE, _SHARE * (horizon or 0)))
        names = np.array(weights.names, object)
        causes = dict(self._causes(window, weights, step < _EARLY * (horizon or _SHORT_RUN)))
        still = {name: cause for cause, flags in causes.items() for name in names[flags]}
        self._since = {name: self._since.get(name, began) for name in still}
        ripe = defaultdict(list)
        for name, cause in still.items():
            if step - self._since[name] >= self._patience(name, cause, patience):
                ripe[cause].append(name)
        return [
            {"cause": cause, "layers": layers, "since": self._since[ripe[cause][0]]}
            for cause in ripe
            if (layers := self._layers(cause, ripe[cause], weights))
        ]

    def _patience(self, name: str, cause: str, usual: float) -> float:
        """A weight that has had gradients may be waiting for its task's turn, or be relieved."""
        if cause not in _BLOCKED or name not in self._pushed:
            return _LEFT_OUT_FOR if cause == "left_out" else usual
        is_relieved = max(self._pushed.values()) >= self._since[name] > self._pushed[name]
        return np.inf if is_relieved else _TURNS * usual

    def _causes(
        self, window: Window, weights: Weights, is_early: bool
    ) -> Iterator[tuple[str, Flags]]:
        stretch, movement = window.stretch, window.movement
        is_trainable = weights.is_trainable
        has_moved = (movement.since_last != 0) | (stretch.weights != stretch.weights[-1]).any(0)
        rate = np.fmax.reduce(stretch.rates, axis=0)
        is_stepped, is_still = is_trainable & ~np.isnan(rate), is_trainable & ~has_moved
        if not is_stepped.any() and not has_moved.any():
            yield "no_step", is_still
            return
        # With neither a gradient nor an optimizer, as a teacher has, it is frozen on purpose.
        # So is the BatchNorm of a frozen backbone, as Lightning's BackboneFinetuning leaves it.
        is_norm = np.array([hasattr(owner, "running_mean") for owner in weights.owners])
        is_excused = is_norm & (not is_trainable.all())
        yield "left_out", is_still & ~is_stepped & stretch.has_gradient & ~is_excused
        yield "cut_off", is_still & is_stepped & ~stretch.has_gradient
        is_pushed = (stretch.gradients != 0).any(0)
        # All gradients of a model that fits its data exactly may be zero too.
        if is_pushed.any() or not self._pushed or abs(window.losses[-1] or 0) > _FITTED:
            is_zero = is_stepped & stretch.has_gradient & ~is_pushed
            yield "zero_gradient", _whole_modules(is_zero, is_trainable, weights)
        pushed = dict.fromkeys(compress(weights.names, is_pushed), window.steps[-1])
        self._pushed = pushed | self._pushed  # the step at which each first was
        yield "zero_rate", is_still & is_pushed & (rate == 0)
        highest = self._highest_rates(rate, weights)
        first_rate = np.fmin.reduce(stretch.rates[: len(stretch.rates) // 2 + 1], axis=0)
        is_warm = (rate <= np.fmax(first_rate, highest)) & (rate > 0)
        is_judged = is_stepped & is_pushed & is_warm & ~weights.is_table
        is_short = np.array([piece.values().itemsize == 2 for piece in weights.pieces])
        yield "rounding", is_judged & is_short & (movement.moved <= _FEW * weights.sampled)
        size = _by_module(np.where(is_trainable, movement.size, 0), weights)
        is_slow = (
            _by_module(movement.since_last, weights) < size * (_RESOLUTION * len(window.steps)) ** 2
        )
        is_slow &= is_judged & ~is_short
        has_decayed = (rate < _DECAYED * highest) & (
            is_early | np.isin(weights.names, [*self._since])
        )
        is_untrained = _by_module(movement.since_start, weights) < size * _UNTRAINED**2
        yield "decayed_rate", is_slow & has_decayed
        # A norm's weights are large, and needn't move much.
        has_matrix = _by_module(np.array([len(x.shape) > 1 for x in weights.pieces]), weights) > 0
        yield "tiny_updates", is_slow & is_untrained & has_matrix & ~has_decayed

    def _highest_rates(self, rate: Floats, weights: Weights) -> Floats:
        """Returns each parameter's highest rate before this window, and takes this one in."""
        highest = np.array([self._highest_rate.get(name, np.nan) for name in weights.names])
        self._highest_rate = dict(zip(weights.names, np.fmax(highest, rate).tolist(), strict=True))
        return highest

    def _layers(self, cause: str, names: list[str], weights: Weights) -> list[str]:
        """Names the modules, and leaves out those that are still for a good reason."""
        parameters = {n: x.parameter for n, x in zip(weights.names, weights.pieces, strict=True)}
        owners = dict(zip(weights.names, weights.owners, strict=True))
        if cause == "left_out":  # a GAN's second optimizer may wait for its turn
            if unknown := {id(parameters[name]) for name in names} - self._has_optimizer.keys():
                held = held_by_any_optimizer()
                self._has_optimizer |= {each: each in held for each in unknown}
            names = [name for name in names if not self._has_optimizer[id(parameters[name])]]
        trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
        groups = merged(names, trainable)
        if cause in _BLOCKED:  # an unused head gets no gradient either
            # If that is unknown: a gradient that is cut off fails to reach the first layer.
            has_first = trainable[0] in names
            feeds = {name: self._feeds_output(owners[name]) for name in names}
            is_used = {name: has_first if x is None else x for name, x in feeds.items()}
            groups = {root: each for root, each in groups.items() if any(map(is_used.get, each))}
        return [_without_lone_parameter(root, trainable) for root in groups]


def _by_module(values: NDArray[np.generic], weights: Weights) -> Floats:
    """Gives each parameter the sum over its module."""
    _, module = np.unique([id(owner) for owner in weights.owners], return_inverse=True)
    return np.bincount(module, values.astype(float))[module].astype(float)


def _whole_modules(flags: Flags, is_trainable: Flags, weights: Weights) -> Flags:
    return flags & (_by_module(is_trainable & ~flags, weights) == 0)


def _without_lone_parameter(path: str, trainable: list[str]) -> str:
    """Names a module, and not its weight, if it has no other."""
    module = path.rpartition(".")[0]
    inside = [name for name in trainable if name.startswith(f"{module}.")]
    return module if inside == [path] else path
