"""Looking at the autograd graph of a loss."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from geomcallbacks.errors import SetupError

from ..data.targets import main_output
from ..parallel.shards import GatherShards
from ..steps import tapped


def custom_functions(loss: Tensor) -> set[str]:
    """The autograd functions behind a tensor whose second derivative needs checking."""
    return {node.name().partition("Backward")[0] for node in _nodes(loss) if _is_custom(node)}


@contextmanager
def outermost_outputs(root: nn.Module) -> Iterator[list[Tensor]]:
    """What the loss is a function of: the outputs of the outermost calls of a weighted module."""
    outputs: list[Tensor] = []
    made: list[tuple[int, nn.Module, Tensor]] = []
    depth = 0

    def enter() -> None:
        nonlocal depth
        depth += 1

    def leave(module: nn.Module, _: Any, output: Any) -> None:
        nonlocal depth, made
        depth -= 1
        made = [each for each in made if each[0] <= depth]  # a step may be ended within a call
        if (tensor := main_output(output)) is not None and tensor.requires_grad:
            made.append((depth, module, tensor))

    with ExitStack() as stack:
        for module in root.modules():
            if any(True for _ in module.parameters()):
                stack.enter_context(tapped(module, partial(leave, module), enter))
        yield outputs
    outputs += [tensor for *_, tensor in made]
    callers = {module for _, module, _ in made}
    if len(callers) != 1 or (len(outputs) > 1 and _feed_each_other(outputs)):
        raise no_single_output()


def no_single_output() -> SetupError:
    return SetupError(
        "The Gauss-Newton matrix needs the loss to be a function of one module's output. Make "
        "HeldOut's loss call the model as a whole, or use curvature='hessian'."
    )


def _feed_each_other(outputs: list[Tensor]) -> bool:
    ends = {output.grad_fn for output in outputs}
    return any(len(ends & _nodes(output)) > 1 for output in outputs)


def _is_custom(node: Any) -> bool:
    if node.name().startswith(GatherShards.__name__):
        return False
    if isinstance(node, BackwardCFunction):
        return True
    # PyTorch's fused weight norm treats the norm as a constant in its second derivative.
    return "CppNode" in node.name() or node.name().startswith("WeightNormInterface")


def _nodes(tensor: Tensor) -> set[Any]:
    waiting: list[Any] = [tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen
