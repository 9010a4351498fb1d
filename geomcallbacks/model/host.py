"""Reaching the user's model and data in the way that their training loop does."""

import inspect
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError

from .data.drawn import DrawnBatch
from .data.held_out import HeldOut
from .devices import sent
from .isolation.contexts import quietly, steps_contained
from .logged import catch_logging
from .names import device_of, named_modules
from .parallel.ranks import Ranks

Examples = Mapping[str, list[DrawnBatch]]
"""The micro-batches of each group."""
StepFunction = Callable[[int, Any], Any]
"""Takes the index of a group, and a batch of it."""

OWN_DATA = "Give the measures data of their own, as in geometry_suite(HeldOut(dataset))."
_STEPS = ("training_step", "validation_step")


class Host:
    """Hosts a bare module. A subclass adds a framework's data, batch transfer and precision.

    Its answers must be the same on every rank.

    Attributes:
        sets_default_dtype: Whether the weights' dtype is made the default, as by ``bf16-true``.
    """

    sets_default_dtype = False

    def __init__(self, module: nn.Module, ranks: Ranks | None = None) -> None:
        self.module, self.ranks = module, ranks or Ranks()

    def require_supported(self) -> None:
        """Raises for a strategy under which the model can't be run."""

    def has_validation_data(self) -> bool:
        return False

    def trains_on_a_stream(self) -> bool:
        return False

    def batch_size(self) -> int | None:
        """Returns how many examples this rank trains on in one step, if that is known."""
        return None

    def examples(self, training: bool, spec: HeldOut) -> Examples:
        """Draws from the loop's validation data, or from its training data."""
        raise no_data(training)

    def training_batches(self, spec: HeldOut) -> list[DrawnBatch]:
        """Draws from the loop's training data, in batches as its step gets them."""
        if self.trains_on_a_stream():
            raise no_data(training=False)
        return self.joined(self.examples(True, spec))

    def joined(self, by_loader: Examples) -> list[DrawnBatch]:
        """Makes the training step's batches of those of the training loaders."""
        return next(iter(by_loader.values()))

    def transfer(self, batch: Any, group_index: int | None) -> Any:
        """Moves a batch to the model's device. ``None`` is for one that has been through hooks."""
        return moved(batch, device_of(self.module))

    def half_precision(self) -> torch.dtype | None:
        """Returns the dtype of the loop's autocast, or of the weights if they have 16 bits."""
        dtypes = (parameter.dtype for parameter in self.module.parameters())
        return next((each for each in dtypes if each in (torch.float16, torch.bfloat16)), None)

    def steps(self) -> Mapping[str, StepFunction]:
        """Returns the user's code that computes a batch's loss, by name. Training's comes first."""
        found = {name: getattr(self.module, name, None) for name in _STEPS}
        return {name: _as_function(step) for name, step in found.items() if _takes_batch(step)}

    def helpers(self) -> Sequence[Any]:
        """Returns the objects besides the module that a pass may change."""
        return ()

    def evaluating(self, spec: HeldOut) -> AbstractContextManager[Any]:
        """Tells the user's code that this is not training. It is entered inside the isolation."""
        catch_logging(self.module)
        return nullcontext()

    def stepping(self) -> AbstractContextManager[Any]:
        """Undoes or prevents whatever else the steps do. It is entered inside the isolation."""
        return steps_contained(self.module)


def unwrapped(module: nn.Module) -> nn.Module:
    """Takes off the wrappers, which would wait for the other ranks and rename every layer."""
    inner: Any = named_modules(module)[""]  # what torch.compile or FSDP1 has wrapped
    is_wrapper = is_a(inner, "DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
    return unwrapped(inner.module) if is_wrapper else inner


def no_data(training: bool, remedy: str = "") -> SetupError:
    kind = "training" if training else "validation"
    return SetupError(f"There is no {kind} data to measure on. {OWN_DATA} {remedy}".strip())


def moved(batch: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        return sent(value, device) if type(value) is torch.Tensor else value.to(device)

    return apply_to_collection(batch, _Movable, move, allow_frozen=True)


class _Movable(ABC):  # noqa: B024
    """Matches tensors, and batches such as ``BatchEncoding`` or a graph that move themselves."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))


def _takes_batch(step: Any) -> bool:
    if not callable(step) or getattr(step, "__qualname__", "").startswith("LightningModule."):
        return False
    return "dataloader_iter" not in inspect.signature(step).parameters


def _as_function(step: Any) -> StepFunction:
    """Calls a step as for the second batch of an epoch, since steps often draw the first."""
    accepted = inspect.signature(step).parameters.values()
    count = sum(
        2 if each.kind is each.VAR_POSITIONAL else each.kind is not each.VAR_KEYWORD
        for each in accepted
    )
    return lambda group_index, batch: quietly(step, *(batch, 1, group_index)[:count])
