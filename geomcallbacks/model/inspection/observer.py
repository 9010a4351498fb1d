"""Running a step on a group's first micro-batch, to see what it does with the model."""

import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from geomcallbacks.errors import UnmeasurableError

from ..activations.flow import BinaryOp, Origin
from ..activations.padding import Masks, PaddingWatch
from ..activations.tracing import ModuleCall, Trace, traced
from ..data.batches import Leaf, fields_of, leaves_of, plain
from ..data.drawn import DrawnBatch
from ..huggingface import body_and_head
from ..isolation.introspection import is_native
from ..isolation.tensors import retry_if_read_only
from ..runner import Runner
from ..steps import Call, Step, StepResult, forward_watched
from ..task import main_output

_MOST_CALLS, _MOST_TENSORS = 8, 5
_ROUNDINGS = 64  # by which a kernel that adds in any order may differ from itself
_STAGES = {"val", "valid", "validation", "eval", "test", "dev", "train", "step", "epoch", "total"}


class HiddenStateError(UnmeasurableError):
    """Signals state that isolation can't put back, so that no other step is tried."""


class Output(NamedTuple):
    """Holds a tensor that the model made, and that may be the one that is scored.

    Attributes:
        call: ``None`` stands for what the step returns.
        leaf: Its place in that call's result. ``None`` stands for the main tensor.
        head: Makes logits of it, where the step's loss is fused with the last layer.
        gradient: Of the step's loss, if that was asked for.
    """

    call: Call | None
    leaf: Leaf | None
    tensor: Tensor
    origin: Origin
    head: nn.Module | None = None
    gradient: Tensor | None = None

    @property
    def place(self) -> tuple[Any, ...]:
        """A key that is equal for the same output in another run."""
        return self.call, self.leaf, self.head


class Scalar(NamedTuple):
    """Holds a number that a step logs or returns. A bare one has no name."""

    name: str
    read: Callable[[StepResult], Any]
    value: float
    origin: Origin
    is_logged: bool = False

    @property
    def is_named_loss(self) -> bool:
        return set(re.findall("[a-z]+", self.name.lower())) - _STAGES == {"loss"}


@dataclass(eq=False)
class Observation:
    """Holds what one run of a step showed.

    Attributes:
        communicates: Whether it talked to other processes.
        loss: The number that is its loss, once that has been decided.
    """

    step: Step
    data: Any
    result: StepResult
    trace: Trace
    masks: Masks
    numbers: list[Scalar]
    outputs: list[Output] = field(default_factory=list)
    communicates: bool = False
    loss: Scalar | None = None

    @property
    def feeds(self) -> frozenset[Leaf]:
        """The parts of the batch that reach the model's weights."""
        return self.trace.flow.fed

    @cached_property
    def uses(self) -> frozenset[Leaf]:
        """The parts of the batch behind its loss, or all of them if the trail is lost."""
        found = self.loss.origin.leaves if self.loss else None
        return found or frozenset(self.trace.flow.batch)

    @property
    def ops(self) -> list[BinaryOp]:
        """The operations that lead to its loss, or all of them if the trail is lost."""
        found, bits = self.trace.flow.ops, self.loss.origin.ops if self.loss else 0
        return [each for each in found if each.bit & bits] or found

    def is_scored(self, output: Output) -> bool:
        """Returns whether the loss is of this output alone, and not of a mixture with others."""
        own, loss = output.origin, self.loss.origin if self.loss else Origin()
        if output.head or not (own.weights and loss.weights):
            return True
        op = [x.origin for x in self.ops if x.other_origin.leaves and not x.other_origin.weights]
        after = [each.weights for each in op if each.follows(own.depth)]
        return loss.follows(own.depth) and (own.weights in after or not after)

    @property
    def ignores_batch(self) -> bool:
        """Whether it runs the model on data of its own. Text leaves no trail, and counts."""
        is_used = self.feeds or any(number.origin.leaves for number in self.numbers)
        return not is_used and bool(self.trace.sites and self.trace.flow.batch)

    def output_of(self, call: Call | None) -> Any:
        """Returns the result of a call that was kept, or what the step returned."""
        made = filter(None, (*self.trace.calls, self.trace.last_layer))
        returned = {x.call: x.tensor for x in self.outputs} | {x.call: x.output for x in made}
        return returned[call] if call else self.result.returned

    @property
    def as_run(self) -> Step:
        """The step as it is run from now on."""
        metrics = {k: x.value for k, x in self.result.logged.items() if x.state is not None}
        loss, ends = self.loss.read if self.loss else None, self.result.was_ended
        return replace(self.step, loss=loss, metrics=metrics, calls_backward=ends)


class Observer:
    """Runs steps under a trace, each from the same weights, batch and random numbers."""

    def __init__(self, runner: Runner, padding: PaddingWatch, group: str) -> None:
        self.runner, self._padding = runner, padding
        self.index, self.drawn = list(runner.drawn).index(group), runner.drawn[group][0]
        self._body, self._head = (
            (None, None) if runner.needs.engine else body_and_head(runner.module)
        )
        self._kept: set[Any] = {self._body}
        self._untrained: set[nn.Module] = set()

    def observe(self, step: Step, most_layers: float = torch.inf) -> Observation:
        """Runs the step. It raises if that fails, or takes more than ``most_layers`` calls."""
        seen = self.run(step, most_layers=most_layers)
        self._require_repeatable(seen)
        self._kept |= {each.call.module for each in seen.trace.calls}
        return seen

    def without_teachers(self, seen: Observation) -> Observation:
        """Notes the modules that a training step runs under ``no_grad``, and looks at it again."""
        calls = (each for each in seen.trace.calls if each.is_outermost and each.is_trained)
        modules = {x.call.module for x in calls if isinstance(x.call.module, nn.Module)}
        if len(modules) < 2 or self.runner.needs.engine or seen.communicates:
            return seen
        trained = set()

        def note(module: nn.Module, *_: Any) -> None:
            trained.update([module] * torch.is_grad_enabled())

        with suppress(Exception), self.runner.dry_run(), ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
            for module in modules:
                stack.enter_context(forward_watched(module, partial(note, module)))
            seen.step.run(self.runner.on_device(self.drawn, 0, self.index))
            self._untrained = modules - trained
        return self.run(seen.step) if self._untrained else seen

    def with_gradients(self, seen: Observation) -> Observation | None:
        """Runs the step again, for the gradient of its loss at each output, if it has one."""
        if not (self.runner.needs.engine or seen.communicates) and seen.loss:
            heads = {seen.trace.writer_of(each.origin) for each in seen.outputs}
            tables = [x for x in self.runner.module.modules() if isinstance(x, nn.Embedding)]
            with suppress(Exception):
                again = self.run(seen.step, loss=seen.loss, heads=[*filter(None, heads)] or tables)
                return again if any(each.gradient is not None for each in again.outputs) else None
        return None

    @retry_if_read_only
    def run(
        self,
        step: Step,
        drawn: DrawnBatch | None = None,
        seed: int = 0,
        most_layers: float = torch.inf,
        loss: Scalar | None = None,
        heads: Collection[nn.Module] = (),
    ) -> Observation:
        """Traces one run. With ``heads``, gradients are followed from those layers to ``loss``."""
        runner = self.runner
        with runner.dry_run() as writes, warnings.catch_warnings(), ExitStack() as stack:
            warnings.simplefilter("ignore")
            for head in heads:
                stack.enter_context(head.register_forward_hook(_start_graph))
            data = runner.on_device(drawn or self.drawn, seed, self.index)
            with (
                traced(runner.module, data, self._kept, most_layers, self._untrained) as trace,
                self._padding.masks(data) as masks,
            ):
                result = step.run(data)
            seen = Observation(step, data, result, trace, masks, [*_numbers(result, trace)])
            seen.outputs, seen.communicates, seen.loss = (
                self._outputs(seen),
                writes.collectives > 0,
                loss,
            )
            if loss and heads:
                seen.loss = loss._replace(origin=trace.flow.of(loss.read(result)))
                seen.outputs = _with_gradients(seen.outputs, loss.read(result))
        if not writes.written <= runner.needs.written:  # the writes were diverted
            runner.needs.written |= writes.written
            return self.run(step, drawn, seed, most_layers, loss, heads)
        # Despite private copies, so it reaches the real weights, as through an optimizer.
        runner.needs.writes_real_weights |= bool(writes.written)
        return seen

    def _outputs(self, seen: Observation) -> list[Output]:
        """Returns the outputs, the likeliest first: first calls, and heads before backbones."""
        trace, of = seen.trace, seen.trace.flow.of
        calls = [each for each in trace.calls if each.is_trained or not each.is_outermost]
        calls = sorted(calls or trace.calls, key=_likelihood)[:_MOST_CALLS]
        calls += [trace.last_layer] if trace.last_layer else []
        returned: dict[Call | None, Any] = {each.call: each.output for each in calls}
        if seen.step.returns_output:
            returned = {None: seen.result.returned} | dict([*returned.items()][-1:])
        # For scores that the step puts together itself. Of several calls, each may be a part.
        losses = [op for op in trace.flow.ops if op.is_loss and op.is_against_data]
        names = [op.name for op in losses]
        for op in (op for op in losses if names.count(op.name) == 1):
            returned |= {} if op.number is None else {Call(op.name, op.number): op.activation}
        found = []
        for call, value in returned.items():
            main = main_output(value)
            tensors = [(None, main), *((k, x) for k, x in leaves_of(value) if x is not main)]
            real = [(k, x) for k, x in tensors if x is not None and x.is_floating_point()]
            made = [(k, x) for k, x in real if of(x).weights or not of(x).leaves]
            found += [Output(call, k, x, of(x)) for k, x in made[:_MOST_TENSORS] if x.numel()]
        body = [each for each in found if each.call == (self._body, 0) and each.leaf is None]
        is_fused = body and all(site.module is not self._head for site in trace.sites.values())
        return [body[0]._replace(head=self._head), *found] if is_fused else found

    def _require_repeatable(self, seen: Observation) -> None:
        """Runs the step again, and raises if the first run left state that no snapshot sees."""
        native, flags = [k.__name__ for k in self.runner.classes if is_native(k)], self.runner.flags
        if not flags and (self.index or not native):
            return
        try:
            again = self.run(seen.step)
        except Exception:
            if not flags:
                raise
            for flag in flags:  # it guards something that can be done only once
                flag.set(True)
            return
        pairs = zip(seen.outputs[:1], again.outputs[:1], strict=False)
        if native and any(_differ(plain(a.tensor), plain(b.tensor)) for a, b in pairs):
            raise HiddenStateError(
                "Its output changes from one pass to the next, so it keeps state that can't be put "
                f"back, probably in its {' or '.join(native[:3])}. The trial passes have reached "
                "that state. Change it only in training mode (`if self.training:`)."
            )


def _likelihood(made: ModuleCall) -> tuple[Any, ...]:
    return not made.is_outermost, made.call.number, -made.depth


def _numbers(result: StepResult, trace: Trace) -> Iterator[Scalar]:
    returned = result.returned
    parts: Mapping[Any, Any] = fields_of(returned) or {}
    places = {("", ()): returned} | {(str(key), (key,)): part for key, part in parts.items()}
    if isinstance(returned, tuple | list):
        places |= {("", (index,)): part for index, part in enumerate(returned)}
    for name, logged in result.logged.items():
        with suppress(Exception):  # a metric may give several numbers
            origin = trace.flow.of(logged.value)
            yield Scalar(name, partial(_logged, name), float(logged.number()), origin, True)
    for (name, path), part in places.items():
        if isinstance(part, Tensor) and part.numel() == 1 and part.is_floating_point():
            read = partial(_returned, Leaf(path))
            yield Scalar(name, read, float(part.detach()), trace.flow.of(part))


def _logged(name: str, result: StepResult) -> Tensor:
    return result.logged[name].number()


def _returned(leaf: Leaf, result: StepResult) -> Any:
    return leaf(result.returned)


def _start_graph(module: nn.Module, _: Any, output: Any) -> Any:
    """Starts autograd at a head's output, so that the graph costs next to no memory."""
    if isinstance(output, Tensor) and output.is_floating_point() and not output.requires_grad:
        torch.set_grad_enabled(True)  # isolation ends this
        return output + output.new_zeros((), requires_grad=True)
    return None


def _with_gradients(outputs: list[Output], loss: Any) -> list[Output]:
    live = [each for each in outputs if each.tensor.requires_grad]
    total = loss[0] if isinstance(loss, tuple) else loss
    gradients = torch.autograd.grad(total, [each.tensor for each in live], allow_unused=True)
    return [each._replace(gradient=g) for each, g in zip(live, gradients, strict=True)]


def _differ(first: Tensor, again: Tensor) -> bool:
    tolerance = _ROUNDINGS * torch.finfo(first.dtype).eps
    return first.shape != again.shape or bool((first - again).norm() > tolerance * first.norm())
