"""A HeldOut's forward, targets and loss, with the gaps filled in for one model."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from geomcallbacks.errors import NotApplicableError
from geomcallbacks.interrupts import give_way

from .calling import DefaultForward
from .data.batches import fields_of, first_tensor
from .data.held_out import HeldOut
from .data.targets import count_targets, find_targets, standardise
from .huggingface import is_causal_lm, reads_left_to_right, without_padded_labels
from .losses import Loss, LossSource, from_mean, from_user, reported_loss, summed_loss


@dataclass(frozen=True)
class MicroBatch:
    """A private copy of some held-out examples on the model's device."""

    data: Any
    examples: int
    targets: Tensor | None
    first: int
    """The index of its first example in the group."""
    group_index: int
    index: int
    """Its place among the group's micro-batches."""
    scored: Tensor | None = None
    """Which positions have a class target. It is on the CPU, so using it waits for no device."""

    @property
    def weight(self) -> Tensor:
        """What a mean loss is taken to average over: the targets, or else the examples."""
        return torch.tensor(self.examples) if self.targets is None else count_targets(self.targets)


class Objective:
    """Runs ``model``, a part of the user's ``root`` module, on micro-batches."""

    def __init__(
        self, root: nn.Module, model: nn.Module, spec: HeldOut, sets_default_dtype: bool
    ) -> None:
        self._root, self._model, self._spec = root, model, spec
        self._sets_default_dtype = sets_default_dtype
        self._forward = spec.forward or DefaultForward(model)
        self._causal_lm = is_causal_lm(model)

    def micro_batch(
        self, data: Any, examples: int, first: int, group_index: int, index: int
    ) -> MicroBatch:
        shift = self._shifts(data)
        if shift and self._has_causal_labels(data) and isinstance(data, MutableMapping):
            data["labels"] = without_padded_labels(data)
        found = self._find_targets(data)
        targets = None if found is None else standardise(found[1], examples, shift)
        return MicroBatch(data, examples, targets, first, group_index, index)

    def forward(self, batch: MicroBatch) -> Any:
        return self._call(self._forward, self._model, batch.data)

    @property
    def has_own_loss(self) -> bool:
        """Whether the loss is the user's function, which runs the model by itself."""
        return self._spec.loss is not None

    def loss(self, batch: MicroBatch, output: Any = None) -> Loss:
        """The loss of a micro-batch. The default one reuses ``output`` if it is given."""
        if self._spec.loss == "validation_step":
            return from_user(self._call(self._validation_step, batch), batch.weight)
        if callable(self._spec.loss):
            return from_user(self._call(self._spec.loss, self._model, batch.data), batch.weight)
        output = self.forward(batch) if output is None else output
        if (mean := reported_loss(output)) is not None:
            return from_mean(mean, batch.weight)
        if batch.targets is None:
            raise NotApplicableError(
                "There are no targets and the output has no loss. Write "
                "HeldOut(targets=lambda batch: ...) or HeldOut(loss=lambda module, batch: ...)."
            )
        total = summed_loss(output, batch.targets)
        return Loss(total, batch.weight.to(total.device))

    def predicts_next_token(self, batch: MicroBatch) -> bool:
        """Whether the model is a decoder, or its targets are its inputs moved one to the left."""
        inputs, targets = first_tensor(batch.data), batch.targets
        if reads_left_to_right(self._model):
            return True
        if inputs is None or targets is None or inputs.shape != targets.shape:
            return False
        follows = (targets[:, :-1] == inputs[:, 1:]) | (targets[:, :-1] < 0)
        return targets.shape[1] > 1 and bool(follows.all() and (targets[:, :-1] >= 0).any())

    def describe_forward(self, data: Any) -> str:
        if isinstance(self._forward, DefaultForward):
            return self._forward.describe(data)
        return "your function"

    def describe_targets(self, data: Any) -> str:
        found = self._find_targets(data)
        if found is None:
            return "none"
        kind = "real values" if torch.as_tensor(found[1]).is_floating_point() else "classes"
        return f"{kind} from {found[0]}{', shifted by one' if self._shifts(data) else ''}"

    def loss_source(self, batch: MicroBatch, output: Any) -> LossSource | None:
        """``None`` if there is no loss to compute."""
        if self._spec.loss is not None:
            return LossSource.FUNCTION if callable(self._spec.loss) else LossSource.VALIDATION_STEP
        if reported_loss(output) is not None:
            return LossSource.OUTPUT
        if batch.targets is None:
            return None
        is_real = batch.targets.is_floating_point()
        return LossSource.SQUARED_ERROR if is_real else LossSource.CROSS_ENTROPY

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        give_way()
        if not self._sets_default_dtype:
            return function(*arguments)
        # That of the weights as they are now: a pass with derivatives has widened them.
        dtypes = (each.dtype for each in self._model.parameters() if each.is_floating_point())
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(next(dtypes, default))
            return function(*arguments)
        finally:
            torch.set_default_dtype(default)

    def _find_targets(self, data: Any) -> tuple[str, Any] | None:
        if callable(self._spec.targets):
            targets = self._spec.targets(data)
            return None if targets is None else ("your function", targets)
        if self._spec.targets is False:
            return None
        if isinstance(self._forward, DefaultForward) and isinstance(data, tuple | list):
            return find_targets(data, self._forward.count_inputs(data))
        return find_targets(data)

    def _has_causal_labels(self, data: Any) -> bool:
        return (
            self._causal_lm and self._spec.targets is None and "labels" in (fields_of(data) or {})
        )

    def _shifts(self, data: Any) -> bool:
        return self._has_causal_labels(data) if self._spec.shift == "auto" else self._spec.shift

    def _validation_step(self, batch: MicroBatch) -> Any:
        step: Any = self._root.validation_step
        accepted: Mapping[str, Any] = inspect.signature(step).parameters
        return step(*(batch.data, 0, batch.group_index)[: len(accepted)])
