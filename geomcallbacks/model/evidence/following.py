"""Getting the model's output as the user's step does, where the usual call doesn't."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from geomcallbacks.errors import SetupError

from ..data.batches import Leaf, first_tensor, leaves_of
from ..data.targets import main_output
from ..isolation.steps import StepEnded
from ..objective import Program
from .watching import Made, ModuleCall, Sighting, outermost_calls, watch


def repeated(call: ModuleCall, seen: Sighting) -> Program | None:
    """The same call on another batch, if its arguments are parts of the batch as they are."""
    places = {id(seen.data): Leaf(())} | {id(each): leaf for leaf, each in leaves_of(seen.data)}
    given: dict[Any, Any] = dict(enumerate(call.args)) | call.kwargs
    is_plain = all(id(x) in places or isinstance(x, bool | str | None) for x in given.values())
    if not is_plain or not any(id(each) in places for each in given.values()):
        return None
    parts = {key: places.get(id(value), value) for key, value in given.items()}

    def run(data: Any) -> Any:
        found = {key: each(data) if isinstance(each, Leaf) else each for key, each in parts.items()}
        return call.module(*[found.pop(index) for index in range(len(call.args))], **found)

    shown = {k: f"batch{v}" if isinstance(v, Leaf) else repr(v) for k, v in parts.items()}
    listed = ", ".join(f"{k}={v}" if isinstance(k, str) else v for k, v in shown.items())
    return Program(f"{f'module.{call.name}'.rstrip('.')}({listed})", run)


def up_to(call: ModuleCall, step: Program, root: nn.Module, measured: nn.Module) -> Program:
    """The step, until the first call of that module returns."""

    def end_at(made: ModuleCall) -> None:
        if made.module is call.module:
            raise StepEnded(made)

    def run(data: Any) -> Any:
        with outermost_calls(root, measured, end_at):
            made = step.run(data)
        if not isinstance(made, ModuleCall):
            raise SetupError(f"{step.name} didn't run the model. Give HeldOut(forward=...).")
        return made.output

    return Program(f"{step.name}, up to {f'module.{call.name}'.rstrip('.')}(...)", run)


def head_on(ours: Made, seen: Sighting) -> Program | None:
    """The module, such as a projector, to which the step hands on an output like ours."""
    own = main_output(ours.output)
    for before, call in itertools.combinations(seen.calls, 2):
        made, given = main_output(before.output), first_tensor(call.args)
        if own is None or made is None or given is None or len(call.args) > 1 or call.kwargs:
            continue
        is_ours = ours.last_layer in set(before.module.modules())
        is_alike = made.shape[1:].numel() == own.shape[1:].numel()
        if is_ours and is_alike and made.reshape(len(made), -1).equal(given):
            return Program(f"module.{call.name}", partial(_through, call.module))
    return None


def _through(head: nn.Module, output: Tensor) -> Tensor | None:
    return main_output(head(output.reshape(len(output), -1)))


def target_of(index: int, step: Program, root: nn.Module) -> Callable[[Any], Tensor]:
    """What the step makes of the batch for its loss call with this index."""
    return partial(_target, index, step, root)


def _target(index: int, step: Program, root: nn.Module, data: Any) -> Tensor:
    return watch(step.run, copy.deepcopy(data), root, root).losses[index].arguments["target"]
