"""Looking at the autograd graph of a loss."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from geomcallbacks.errors import SetupError

from ..data.targets import main_output
from ..parallel.shards import GatherShards


def custom_functions(loss: Tensor) -> set[str]:
    """The autograd functions behind a tensor whose second derivative needs checking."""
    return {node.name().partition("Backward")[0] for node in _nodes(loss) if _is_custom(node)}


@contextmanager
def outermost_outputs(root: nn.Module) -> Iterator[list[Tensor]]:
    """What the loss is a function of: the outputs of the outermost calls of a weighted module."""
    outputs: list[Tensor] = []
    callers: set[nn.Module] = set()
    depth = 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(module: nn.Module, _: Any, output: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth and (tensor := main_output(output)) is not None and tensor.requires_grad:
            outputs.append(tensor)
            callers.add(module)

    with ExitStack() as stack:
        for module in root.modules():
            if any(True for _ in module.parameters()):
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
        yield outputs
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
