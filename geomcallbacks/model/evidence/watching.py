"""Running a step or a forward pass once, and noting what it gives the model and the loss."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..activations.flow import Flow
from ..activations.tracing import is_weighted
from ..criteria import CRITERIA, Criterion, Kind
from ..data.batches import Leaf, first_tensor
from ..data.targets import IGNORE
from ..isolation.steps import attributes_set
from ..losses import reported_loss
from ..names import named_modules

_BY_FUNCTION = {criterion.function: criterion for criterion in CRITERIA}
NOISE, OTHER_NOISE = 2.0, -1.3
_SAMPLE = 4096
_PERIOD = 4099  # a prime, so that no two rows get the same noise


class LossCall(NamedTuple):
    """A call of a standard loss function, with all its arguments by name."""

    criterion: Criterion
    arguments: Mapping[str, Any]
    result: Tensor
    target_is_data: bool
    """Whether no weights had a part in its target."""

    @property
    def ignored(self) -> int:
        return self.arguments.get("ignore_index", IGNORE)


class ModuleCall(NamedTuple):
    """A call that the step makes itself, or one of the module that is measured."""

    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@dataclass
class Sighting:
    """What one run showed. Noise in every layer keeps an untrained model's outputs apart.

    Attributes:
        value: The loss that it came to.
        uses, feeds: The parts of the batch behind that value, and behind the layers' inputs.
        inputs: By weighted layer, in the order of their last calls, a sample of each call's input.
        first: A sample of what the first of them got.
        detaches: Whether it took a gradient that can't be differentiated again.
        again: The same run with other noise.
    """

    data: Any
    output: Any = None
    value: float | None = None
    losses: list[LossCall] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    uses: frozenset[Leaf] = frozenset()
    feeds: frozenset[Leaf] = frozenset()
    inputs: dict[nn.Module, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    first: dict[nn.Module, Tensor] = field(default_factory=dict)
    detaches: bool = False
    talks: bool = False
    again: Callable[[], "Sighting"] | None = None


class Made(NamedTuple):
    """The output of a run, or of the call in it that has this index."""

    run: Sighting
    call: int | None = None

    @property
    def output(self) -> Any:
        return self.run.output if self.call is None else self.run.calls[self.call].output

    @property
    def last_layer(self) -> nn.Module | None:
        """The last weighted one that had a part in it."""
        layers = reversed(self.run.inputs)
        if self.call is None:
            return next(layers, None)
        own = set(self.run.calls[self.call].module.modules())
        return next((layer for layer in layers if layer in own), None)


def watch(
    run: Callable[[Any], Any], data: Any, root: nn.Module, measured: nn.Module, noise: float = NOISE
) -> Sighting:
    """Call when isolated."""
    seen = Sighting(data)
    flow = _Watcher(seen)
    with ExitStack() as stack:
        for module in root.modules():
            mixes = is_weighted(module) or isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if mixes and not isinstance(module, torch.jit.ScriptModule):
                hook = partial(_note, seen, flow)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(_stir, seen, noise)))
        stack.enter_context(outermost_calls(root, measured, seen.calls.append))
        with flow:
            seen.output = run(data)
    loss = seen.output if isinstance(seen.output, Tensor) else reported_loss(seen.output)
    if loss is not None and loss.numel() == 1 and loss.is_floating_point():
        seen.value, seen.uses = float(loss.detach()), flow.leaves(loss)
    return seen


@contextmanager
def outermost_calls(
    root: nn.Module, measured: nn.Module, report: Callable[[ModuleCall], Any]
) -> Iterator[None]:
    """Through ``forward`` itself, since a step may call that and so skip the hooks."""
    depth = 0

    def reporting(name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                output = forward(*args, **kwargs)
            finally:
                depth -= 1
            if not depth or module is measured:
                report(ModuleCall(name, module, args, kwargs, output))
            return output

        return run

    with ExitStack() as stack:
        for name, module in named_modules(root).items():
            has_weights = next(module.parameters(), None) is not None
            if has_weights and not isinstance(module, torch.jit.ScriptModule):
                forward = reporting(name, module, module.forward)
                stack.enter_context(attributes_set(module, forward=forward))
        yield


class _Watcher(Flow):
    def __init__(self, seen: Sighting) -> None:
        super().__init__(seen.data)
        self._seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            self._seen.detaches |= not kwargs.get("create_graph")
        if (criterion := _BY_FUNCTION.get(func)) is None:
            return super().__torch_function__(func, types, args, kwargs)
        arguments = inspect.signature(func).bind(*args, **kwargs).arguments
        ignored = arguments.get("ignore_index", IGNORE)
        if not is_in_range(criterion, arguments["input"], arguments["target"], ignored):
            raise ValueError(f"the arguments of its {criterion.name} are out of range")
        result = super().__torch_function__(func, types, args, kwargs)
        is_data = not self.of(arguments["target"]).stream
        self._seen.losses.append(LossCall(criterion, arguments, result, is_data))
        return result


def is_in_range(criterion: Criterion, scores: Tensor, targets: Tensor, ignored: int) -> bool:
    """With classes on the second axis. On a GPU, a loss that is out of range ends the process."""
    given = [scores, targets.nan_to_num(0)] if criterion.kind is Kind.LABELS else [scores]
    if criterion.takes_probabilities and not all(((x >= 0) & (x <= 1)).all() for x in given):
        return False
    if criterion.kind is not Kind.CLASSES or targets.is_floating_point():
        return True
    classes = scores.shape[min(1, scores.ndim - 1)]
    return bool((((targets >= 0) & (targets < classes)) | (targets == ignored)).all())


def _note(
    seen: Sighting, flow: Flow, module: nn.Module, args: Any, kwargs: Any, output: Any
) -> None:
    if (given := first_tensor((args, kwargs))) is not None and given.layout == torch.strided:
        flat = given.detach().flatten()
        sample = flat[:: max(1, len(flat) // _SAMPLE) | 1].float().clone()
        seen.inputs[module] = [*seen.inputs.pop(module, []), sample]
        if flow.leaves(given):
            seen.first.setdefault(module, sample)
        seen.feeds |= flow.leaves((args, kwargs))


def _stir(seen: Sighting, size: float, module: nn.Module, args: Any, output: Any) -> Any:
    if type(output) is not Tensor or not output.is_floating_point() or output.is_nested:
        return None
    noise = torch.arange(_PERIOD, dtype=torch.float64).square().sin().to(output)
    count = output.numel()
    stirred = output + size * noise.repeat(count // _PERIOD + 1)[:count].view(output.shape)
    if seen.calls and seen.calls[-1].output is output:  # the step has called this layer itself
        seen.calls[-1] = seen.calls[-1]._replace(output=stirred)
    return stirred
