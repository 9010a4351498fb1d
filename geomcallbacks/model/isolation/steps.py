"""Running the user's step, which does more than compute: it logs, counts and steps schedulers."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from .places import places_of

_STEERING = ("print", "toggle_optimizer", "untoggle_optimizer", "clip_gradients")


class StepEnded(BaseException):
    """The step has done all that we need of it. ``except Exception`` lets this pass."""

    def __init__(self, result: Any) -> None:
        self.result = result


@contextmanager
def steps_contained(root: nn.Module, steppers: Iterable[Any] = ()) -> Iterator[None]:
    """Within isolation, it keeps a step from stepping optimizers and from printing.

    Args:
        steppers: Optimizers and schedulers, besides those that the module holds or names.
    """
    values = [place.get() for place in places_of(tuple(dict.fromkeys(map(type, root.modules()))))]
    held = [each for module in root.modules() for each in vars(module).values()]
    with ExitStack() as stack:
        own = [each for each in (*values, *held) if issubclass(type(each), Optimizer | LRScheduler)]
        for each in (*steppers, *own):
            stack.enter_context(attributes_set(each, step=_only_closure, zero_grad=ignore))
            for group in getattr(each, "param_groups", ()):
                stack.callback(group.update, dict(group))
        for module in root.modules():
            if hasattr(type(module), "log_dict"):
                vars(module).update(dict.fromkeys(_STEERING, ignore), manual_backward=_end_step)
        if wandb := sys.modules.get("wandb"):
            stack.enter_context(attributes_set(wandb, log=ignore))
        yield


def quietly(step: Any, *arguments: Any) -> Any:
    """Calls a step, and drops what it prints."""
    with redirect_stdout(io.StringIO()):
        return step(*arguments)


class EndsAtBackward(TorchFunctionMode):
    """Ends a step at its backward pass, with the loss as its result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise StepEnded(args[0][0] if isinstance(args[0], tuple | list) else args[0])
        return func(*args, **kwargs or {})


@contextmanager
def attributes_set(owner: Any, **attributes: Any) -> Iterator[None]:
    """On the instance, past any ``__setattr__``."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            own.pop(name, None)
        own.update(before)


def ignore(*_: Any, **__: Any) -> None:
    pass


def _end_step(loss: Any, *_: Any, **__: Any) -> None:
    raise StepEnded(loss)


def _only_closure(closure: Any = None, *_: Any, **__: Any) -> Any:
    return closure() if callable(closure) else None
