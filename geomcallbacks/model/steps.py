"""The user's code as a function of a batch, and what is read from a run of it."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from geomcallbacks.errors import SetupError

from .data.batches import first_tensor, plain, tensors_in
from .isolation.contexts import StepEnded, attributes_set
from .logged import Logged, capturing, logged_values, restart
from .task import Loss, at_least_float32, main_output

GIVE_FORWARD = "forward=lambda module, batch: ..."
GIVE_LOSS = "loss=lambda module, batch: ..."
GIVE_TARGETS = "targets=lambda batch: ..."


class Call(NamedTuple):
    """Names the call of a module, or of a loss function, that gives a step's output.

    Attributes:
        number: Among its calls in one step.
    """

    module: nn.Module | str
    number: int


class StepResult(NamedTuple):
    """Holds what one run of a step gave."""

    returned: Any
    logged: Mapping[str, Logged]
    output: Any
    was_ended: bool


@dataclass(frozen=True, eq=False)
class Step:
    """Runs a step of the user's, a function that they gave, or a plain call of the model.

    Attributes:
        call: Whose result is the output. ``None`` stands for what the step returns.
        main: Takes the output's most telling tensor from it.
        loss: Takes the loss from a result.
        metrics: By the name under which it logs them, the torchmetrics objects that it updates.
        returns_output: Whether it is a call of the model, and no step with a loss of its own.
        takes_batch: Whether ``call`` has to be given a tensor of the batch as it is.
        calls_backward: If so, it is ended there.
        ends_at_output: Whether nothing is needed of it once it has made the output.
    """

    name: str
    function: Callable[[Any], Any]
    call: Call | None = None
    main: Callable[[Any], Any] = main_output
    loss: Callable[[StepResult], Any] | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    returns_output: bool = False
    takes_batch: bool = False
    calls_backward: bool = True
    ends_at_output: bool = False

    def run(self, data: Any) -> StepResult:
        """Runs it on a batch, which it may modify. Call when isolated."""
        outputs: list[Any] = []

        def keep(given: Any, output: Any) -> None:
            assert self.call
            outputs.append(output if len(outputs) == self.call.number else None)
            if len(outputs) != self.call.number + 1:
                return
            if self.takes_batch and not any(first_tensor(given) is x for x in tensors_in(data)):
                raise self._changed()
            if self.ends_at_output:
                raise StepEnded(None)

        data = copy.copy(data) if isinstance(data, MutableMapping) else data  # steps pop labels
        restart(self.metrics.values())
        with ExitStack() as stack:
            logged = stack.enter_context(capturing())
            source = self.call.module if self.call else None
            if isinstance(source, nn.Module):
                stack.enter_context(forward_watched(source, keep))
            if isinstance(source, str) or self.calls_backward:
                stack.enter_context(_StepWatch(source, keep, self.calls_backward))
            try:
                returned, was_ended = self.function(data), False
            except StepEnded as ended:
                returned, was_ended = ended.result, True
        if self.call and len(outputs) <= self.call.number:
            raise self._changed()
        output = outputs[self.call.number] if self.call else returned
        return StepResult(returned, logged_values(logged), output, was_ended)

    def _changed(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name} no longer calls the model as it did at first. Say how to run it with "
            f"HeldOut({GIVE_FORWARD})."
        )

    def loss_in(self, result: StepResult, weight: Tensor) -> Loss:
        """Reads a mean, which gets this ``weight``, or a sum and a count."""
        assert self.loss
        found = self.loss(result)
        if isinstance(found, tuple) and len(found) == 2:
            total = at_least_float32(torch.as_tensor(found[0]))
            return Loss(total.reshape(()), torch.as_tensor(found[1], device=total.device))
        mean = plain(torch.as_tensor(found)) if isinstance(found, Tensor | float) else None
        if mean is None or mean.numel() != 1:
            shown = type(found).__name__ if mean is None else f"shape {tuple(mean.shape)}"
            raise SetupError(
                f"HeldOut's loss returned {shown}. It must return a scalar mean or (sum, count)."
            )
        # The mean over a micro-batch without targets is NaN, and weighs nothing.
        mean, weight = at_least_float32(mean).reshape(()), weight.to(mean.device)
        return Loss(torch.where(weight > 0, mean, 0) * weight, weight)


class _StepWatch(TorchFunctionMode):
    """Reports the scores given to the loss function of this name, and may end at ``backward``."""

    def __init__(self, name: object, report: Callable[[Any, Any], Any], ends: bool) -> None:
        super().__init__()
        self._name, self._report, self._ends = name, report, ends

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._ends and func in (Tensor.backward, torch.autograd.backward):
            raise StepEnded(args[0][0] if isinstance(args[0], tuple | list) else args[0])
        if getattr(func, "__name__", "") == self._name:
            self._report(args, args[0])
        return func(*args, **kwargs or {})


@contextmanager
def forward_watched(
    module: nn.Module, after: Callable[[Any, Any], Any], before: Callable[[], Any] = tuple
) -> Iterator[None]:
    """Reports each call's arguments and output. A step may call ``forward`` past the hooks."""
    forward = module.forward

    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        before()
        after((args, kwargs), output := forward(*args, **kwargs))
        return output

    with attributes_set(module, forward=run):
        yield
