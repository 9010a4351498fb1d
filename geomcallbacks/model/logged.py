"""The numbers that a step logs: catching them, and adding them up as Lightning would."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

_ACCURACY = re.compile(r"(?<![a-z])acc(uracy)?(?![a-z])")
_TOP_K = re.compile(r"(top|acc|accuracy)[_@-]?([2-9]|1\d)")
_CAUGHT: ContextVar[dict[str, "Logged"] | None] = ContextVar("logged", default=None)


class Logged(NamedTuple):
    """Holds a number or a torchmetrics object that a step has logged.

    Attributes:
        weight: The ``batch_size`` that the step gave for it.
        state: That of a torchmetrics object, as the step left it.
    """

    value: Any
    weight: float | None = None
    state: dict[str, Any] | None = None

    def number(self) -> Tensor:
        return self.value if self.state is None else type(self.value).compute(self.value)


@contextmanager
def capturing() -> Iterator[dict[str, Logged]]:
    """Yields what is given to ``log`` within the block."""
    caught: dict[str, Logged] = {}
    token = _CAUGHT.set(caught)
    try:
        yield caught
    finally:
        _CAUGHT.reset(token)


def log(name: str, value: Any, *_: Any, reduce_fx: Any = "mean", **options: Any) -> None:
    """Stands in for a module's ``log``. Only means can be compared between sets of examples."""
    is_mean = reduce_fx in ("mean", "avg", torch.mean)
    if (caught := _CAUGHT.get()) is not None and is_mean:
        caught[name] = Logged(value, options.get("batch_size"))


def log_dict(dictionary: Any, *_: Any, **options: Any) -> None:
    for name, value in dictionary.items():
        log(name, value, **options)


def catch_logging(root: nn.Module) -> None:
    """Gives an isolated model's LightningModules our ``log``. Isolation removes it again."""
    for module in root.modules():
        if hasattr(type(module), "log_dict"):
            vars(module).update(log=log, log_dict=log_dict)


def logged_values(caught: Mapping[str, Logged]) -> dict[str, Logged]:
    """Returns those that are one number, or a torchmetrics object with a state of its own."""
    found = {}
    for name, (value, weight, _) in caught.items():
        if isinstance(value, Metric):
            state = {
                k: x.clone() if isinstance(x, Tensor) else [*x]
                for k, x in value.metric_state.items()
            }
            if state and not any(isinstance(child, Metric) for child in value.children()):
                found[name] = Logged(value, weight, state)
        elif isinstance(value, Real | Tensor) and torch.as_tensor(value).numel() == 1:
            found[name] = Logged(torch.as_tensor(value), weight)
    return found


def restart(metrics: Iterable[Metric]) -> None:
    """Gives isolated metrics new, empty states. ``reset`` would clear the user's own lists."""
    for metric in metrics:
        for name, empty in metric._defaults.items():
            setattr(
                metric,
                name,
                empty.to(metric.device, copy=True) if isinstance(empty, Tensor) else [],
            )
        metric._computed, metric._update_count = None, 0


def combined(states: Sequence[Any], weights: Sequence[float], metric: Metric | None) -> float:
    """Returns the weighted mean over batches, or what the metric makes of all their states."""
    if metric is None:
        shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
        return float(torch.stack(list(states)).cpu().double() @ shares)
    left_out = (*metric.metric_state.values(), metric._forward_cache, metric._computed)
    whole = copy.deepcopy(metric, dict.fromkeys(map(id, left_out)))
    for name, reduce in metric._reductions.items():  # as torchmetrics joins those of several ranks
        parts = [state[name] for state in states]
        if isinstance(parts[0], Tensor):
            joined: Any = torch.stack([part.to(metric.device) for part in parts])
        else:
            joined = [
                x.to(metric.device) if isinstance(x, Tensor) else x for part in parts for x in part
            ]
        setattr(whole, name, reduce(joined) if callable(reduce) else joined)
    return float(type(metric).compute(whole))  # the object's own would wait for other ranks


def is_accuracy(name: str) -> bool:
    """Returns whether a name is that of a top-1 accuracy.

    Examples:
        >>> [is_accuracy(name) for name in ("val/acc", "val_acc1", "val_top5_acc", "accepted")]
        [True, True, False, False]
    """
    return bool(_ACCURACY.search(name.lower())) and not _TOP_K.search(name.lower())
