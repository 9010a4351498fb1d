"""Counting where nested events hold, for a model's output and for a blind guess."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.engine.shared_pass import Collector
from geomcallbacks.errors import SetupError, describe_error
from geomcallbacks.functional.tensors import NOT_FINITE
from geomcallbacks.model import BoundModel, Group
from geomcallbacks.model.data.batches import fields_of
from geomcallbacks.model.objective import MicroBatch
from geomcallbacks.model.task import main_output

Predicate = Callable[[Any, Any], Any]
"""``predicate(output, batch)`` gives a truth value for each case, such as an example or a token."""

MOST_GUESSED_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class Chain:
    """Holds events from the coarsest to the finest, among the cases where ``given`` is true."""

    events: Mapping[str, Predicate]
    given: Predicate | None

    def count(self, output: Any, batch: MicroBatch) -> Tensor:
        """Counts all cases, those with the first event, the first two and so on, then the last."""
        named = {f"Event {name!r}": predicate for name, predicate in self.events.items()}
        named = named if self.given is None else {"given": self.given} | named
        truths = {label: _ask(label, test, output, batch) for label, test in named.items()}
        if len({truth.shape for truth in truths.values()}) > 1:
            shapes = ", ".join(f"{label}: {tuple(truth.shape)}" for label, truth in truths.items())
            raise SetupError(f"The predicates must judge the same cases, but gave {shapes}.")
        rows = [truth.flatten() for truth in truths.values()]
        rows = [torch.ones_like(rows[0]), *rows] if self.given is None else rows
        stacked = torch.stack([row.to(rows[0].device) for row in rows])
        return torch.cat([stacked.cumprod(0), stacked[:1] & stacked[-1:]]).sum(1)


def _ask(label: str, predicate: Predicate, output: Any, batch: MicroBatch) -> Tensor:
    try:
        truth = torch.as_tensor(predicate(output, batch.data))
    except Exception as error:
        raise SetupError(
            f"{label} failed with {describe_error(error)}. It is called as predicate(output, "
            "batch), and must return a boolean tensor."
        ) from error
    if truth.dtype != torch.bool or not truth.ndim:
        raise SetupError(
            f"{label} gave {truth.dtype} of shape {tuple(truth.shape)}. Return a boolean for each "
            "example or token, as in output.argmax(-1) == batch[1], and not their mean."
        )
    return truth


@dataclass(eq=False)
class EventCounts(Collector):
    chain: Chain

    def score(self, batch: MicroBatch, output: Any) -> None:
        counts, values = self.chain.count(output, batch), main_output(output)
        broken = counts.new_zeros(()) if values is None else values.isnan().any().to(counts)
        self.parts[batch.index] = torch.cat([counts, broken[None]])

    def total(self) -> list[int]:
        """Returns the sum of ``Chain.count`` over the micro-batches."""
        *counts, broken = torch.stack([part.cpu() for part in self.in_order()]).sum(0).tolist()
        if broken:  # an argmax would take it for a prediction
            raise FloatingPointError(replace(NOT_FINITE, text="The model's outputs contain NaN.")())
        return counts


def count_guesses(model: BoundModel, group: Group, chain: Chain) -> list[int] | None:
    """Sums ``Chain.count`` over guessing each class. Returns ``None`` without class logits."""
    if group.targets is None or group.targets.is_floating_point() or group.misfit:
        return None
    total = torch.zeros((), dtype=torch.int64)
    with model.isolated():
        for batch in model.micro_batches(group.name):
            output = model.run(batch, (), lambda _: None)
            counts = [chain.count(guess, batch) for guess in _guesses(output, batch)]
            if not counts:
                return None
            total = total + torch.stack(counts).sum(0).cpu()
    return total.tolist()


def _guesses(output: Any, batch: MicroBatch) -> Iterator[Any]:
    """Yields the output with other logits. Each class takes each rank once, so top-k is exact."""
    logits, classes = main_output(output), batch.logits(output).shape[-1]
    assert logits is not None
    if classes == 1:
        rankings = logits.new_tensor([-1, 1])
    elif classes == logits.shape[-1] <= MOST_GUESSED_CLASSES:
        ranks = torch.arange(classes, device=logits.device)
        rankings = -((ranks - ranks[:, None]) % classes).to(logits.dtype)
    else:
        return
    for ranking in rankings:
        yield _replacing(output, logits, ranking.expand_as(logits).contiguous())


def _replacing(value: Any, old: Tensor, new: Tensor) -> Any:
    """Copies any container, with ``new`` wherever ``main_output`` would find ``old``."""
    if value is old:
        return new
    if isinstance(value, list | tuple):
        parts = [_replacing(part, old, new) for part in value]
        return getattr(value, "_make", type(value))(parts)
    fields = fields_of(value) or ({"logits": old} if getattr(value, "logits", None) is old else {})
    replaced = copy.copy(value) if fields else value
    for name, part in fields.items():
        if isinstance(value, Mapping):
            replaced[name] = _replacing(part, old, new)
        else:  # it may be a frozen dataclass
            object.__setattr__(replaced, name, _replacing(part, old, new))
    return replaced
