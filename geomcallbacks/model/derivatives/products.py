"""Multiplying a vector by the curvature, summed over micro-batches."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from geomcallbacks.errors import SetupError
from geomcallbacks.interrupts import give_way

from ..parallel.gathering import GatherShards
from ..steps import forward_watched
from ..task import main_output
from .differentiable import unfused_attention
from .landscape import Landscape, Part

Multiply = Callable[[list[Tensor]], list[Tensor]]


class NoSecondDerivativeError(Exception):
    """Signals an operation without a second derivative, and names it."""


class Curvature(ABC):
    """Multiplies a vector by the curvature of the mean loss over ``parts``."""

    def __init__(self, landscape: Landscape, parts: Sequence[Part]) -> None:
        self._landscape, self._parts = landscape, landscape.own_parts(parts)
        self._weights: dict[Part, Tensor] = {}
        self._weight: float | None = None

    def __call__(self, vector: Tensor) -> Tensor:
        comm = self._landscape.comm
        if comm.size > 1 and not self._landscape.gathering:
            vector = comm.sum(vector * (comm.rank == 0))  # unlike devices draw unlike numbers
        total = self._summed(vector) if self._parts else torch.zeros_like(vector)
        if self._weight is None:
            self._weight = float(comm.sum(vector.new_tensor(float(sum(self._weights.values())))))
        if not self._weight > 0:
            raise ValueError("There are no targets to average the loss over.")
        return (total if self._landscape.gathering else comm.sum(total)).div_(self._weight)

    @abstractmethod
    def _summed(self, vector: Tensor) -> Tensor: ...


class HessianProduct(Curvature):
    """Differentiates the gradient. Its graphs are kept between products while ``memory`` lasts.

    Attributes:
        custom: The autograd functions outside PyTorch that were met. Nothing says that their
            backward can be differentiated, and ``once_differentiable`` ones silently give zero.
    """

    def __init__(self, landscape: Landscape, parts: Sequence[Part], memory: float) -> None:
        super().__init__(landscape, parts)
        self.custom: set[str] = set()
        self._room = memory
        self._kept: dict[Part, Multiply] = {}
        self._seen: set[Part] = set()

    def _summed(self, vector: Tensor) -> Tensor:
        landscape = self._landscape
        direction, total = landscape.parts(vector), None
        with unfused_attention():
            for part in self._parts:
                give_way()
                image = (self._kept.get(part) or self._build(part))(direction)
                total = landscape.accumulate(total, image)
                del image
        assert total is not None
        return total

    def _build(self, part: Part) -> Multiply:
        if part in self._seen:
            return self._linearised(part)
        saved = self._landscape.counting()
        with saved if len(self._parts) > 1 else nullcontext():  # one graph is needed anyway
            multiply = self._linearised(part)
        self._seen.add(part)
        # Ranks that differentiate in step must keep the same graphs.
        if (size := int(self._landscape.total(torch.tensor(saved.total)))) <= self._room:
            self._room -= size
            self._kept[part] = multiply
        return multiply

    def _linearised(self, part: Part) -> Multiply:
        leaves, total = self._landscape.leaves, self._total(part)
        # Only the gradient's graph is needed. Its values take as much memory as the model.
        edges = [
            torch.autograd.graph.get_gradient_edge(gradient) if gradient.requires_grad else None
            for gradient in self._landscape.gradient(total, create_graph=True)
        ]
        return lambda direction: _pulled_back(edges, leaves, direction)

    def _total(self, part: Part) -> Tensor:
        loss = self._landscape.loss(*part)
        self._weights[part] = loss.weight.detach()
        if part not in self._seen:
            self.custom |= custom_functions(loss.total)
        return loss.total


class GaussNewtonProduct(HessianProduct):
    """Multiplies by ``Jᵀ H J``: J is the output's Jacobian, and H the loss's Hessian in it."""

    def _linearised(self, part: Part) -> Multiply:
        leaves = self._landscape.leaves
        with outermost_outputs(self._landscape.model.root) as outputs:
            total = self._total(part)
        if not self._weights[part] and not self._landscape.gathering:  # it has no targets
            return lambda direction: [torch.zeros_like(each) for each in direction]
        slopes = torch.autograd.grad(total, outputs, create_graph=True, allow_unused=True)
        if all(slope is None for slope in slopes):
            raise no_single_output()
        # Jᵀu is linear in u, so its derivative with respect to u multiplies by J.
        duals = [torch.zeros_like(output, requires_grad=True) for output in outputs]
        pulled = torch.autograd.grad(outputs, leaves, duals, create_graph=True, allow_unused=True)

        def multiply(direction: list[Tensor]) -> list[Tensor]:
            pushed = _pulled_back(pulled, duals, direction)
            return _pulled_back(outputs, leaves, _pulled_back(slopes, outputs, pushed))

        return multiply


class DifferenceProduct(Curvature):
    """Takes central differences of gradients, ``radius`` away on either side."""

    def __init__(self, landscape: Landscape, parts: Sequence[Part], radius: float) -> None:
        super().__init__(landscape, parts)
        self._radius = radius

    def _summed(self, vector: Tensor) -> Tensor:
        step = self._radius / self._landscape.norm(vector)
        ahead = self._gradient(self._landscape.center.add(vector, alpha=step))
        ahead -= self._gradient(self._landscape.center.sub(vector, alpha=step))
        return ahead.div_(2 * step)

    def _gradient(self, weights: Tensor) -> Tensor:
        total = torch.zeros_like(weights)
        for part in self._parts:
            loss, gradient = self._landscape.loss_and_grad(part, at=weights)
            self._weights[part] = loss.weight
            total += gradient
        return total


def _pulled_back(
    outputs: Sequence[Any], inputs: Sequence[Tensor], by: list[Tensor]
) -> list[Tensor]:
    """Returns a vector-Jacobian product, in which constant and missing outputs count as zero."""
    pairs = [
        (output, weights)
        for output, weights in zip(outputs, by, strict=True)
        if output is not None and getattr(output, "requires_grad", True)
    ]
    if not pairs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    live, weights = zip(*pairs, strict=True)
    try:
        found = torch.autograd.grad(
            live, inputs, weights, retain_graph=True, materialize_grads=True
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        named = re.search(r"derivative for '?(?:aten::)?(\w+)", str(error))
        culprit = named[1] if named else f"an operation ({str(error).splitlines()[0][:120]})"
        raise NoSecondDerivativeError(culprit) from error
    return [tensor.to_dense().detach() for tensor in found]


def custom_functions(loss: Tensor) -> set[str]:
    """Returns the autograd functions behind a tensor whose second derivative needs checking."""
    return {node.name().partition("Backward")[0] for node in _nodes(loss) if _is_custom(node)}


@contextmanager
def outermost_outputs(root: nn.Module) -> Iterator[list[Tensor]]:
    """Collects what the loss is a function of: the outputs of the outermost module's calls."""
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
                stack.enter_context(forward_watched(module, partial(leave, module), enter))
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
