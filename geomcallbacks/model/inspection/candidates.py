"""The targets that the user names or that convention suggests, and whether a loss is theirs."""

import math
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError

from ..data.batches import Leaf, fields_of, first_tensor, is_mask_of, leaves_of, plain
from ..huggingface import is_causal_lm
from ..runner import explained
from ..steps import GIVE_TARGETS
from ..task import IGNORE, LABEL_KEYS, TargetKind, are_zero_or_one
from .alignment import Aligned, Aligner, TargetSource, are_probabilities
from .observer import Observation, Observer, Output
from .trials import DefaultForward


class Match(NamedTuple):
    """Holds a task that a step trains an output on."""

    aligned: Aligned
    output: Output
    raw: Tensor
    is_usual_loss: bool = False
    """Whether the task's usual loss is all that the step computes."""
    has_own_loss: bool = False
    """Whether its targets differ from the step's, whose loss is then not theirs."""
    similarity: float = 1.0
    doubt: str | None = None


class Candidates:
    """Holds what may be the targets of a group's first micro-batch.

    Attributes:
        usual: The targets that the user named, or else those in the usual place.
        labels: Those that the user named for probes.
    """

    def __init__(self, observer: Observer) -> None:
        self._runner, self._axes = observer.runner, observer.drawn.axes
        spec, drawn = self._runner.spec, observer.drawn
        with self._runner.isolated():
            self.data = data = self._runner.on_device(drawn, 0, observer.index)
            with explained("Reading the targets", GIVE_TARGETS):
                self.labels = self.source("your function", spec.labels)
                self.usual = self.source("your function", spec.targets)
        if spec.targets is None and (leaf := _usual_targets(data, self._count_inputs())):
            self.usual = self.source(f"batch{leaf}", leaf)
            self.usual = None if are_same(self.usual, self.labels) else self.usual
        is_named = spec.targets is None and "labels" in (fields_of(data) or {})
        shift = is_named and is_causal_lm(self._runner.module)
        shifts = [shift, not shift] if spec.shift == "auto" else [spec.shift]
        self.aligner = Aligner(data, drawn.examples, shifts)

    def guess(self, seen: Observation) -> Match | None:
        """Returns the match that convention suggests, for the likeliest output that has one."""
        for output in filter(seen.is_scored, seen.outputs) if self.usual else ():
            assert self.usual
            with self.isolated_for(output):
                if aligned := self.aligner.usual(self.usual, output):
                    return Match(aligned, output, self.usual.raw)
            if seen.step.returns_output and not seen.loss:
                break
        return None

    def explains_loss(self, match: Match, seen: Observation) -> bool:
        """Returns whether the usual loss is the step's, and wouldn't be for other targets."""
        aligned, scores = with_loss_options(match.aligned, seen), match.aligned.scores
        tolerance = 1e-5 if scores.dtype.itemsize > 2 else 2e-3
        with self.isolated_for(match.output), torch.no_grad():
            if not (seen.loss and math.isclose(aligned.mean(), seen.loss.value, rel_tol=tolerance)):
                return False
            if self._runner.needs.engine or match.output.gradient is not None:
                return True
            other = float(
                aligned._replace(scores=scores.flatten(0, 1).roll(1, 0).view_as(scores)).mean()
            )
        return not math.isclose(other, seen.loss.value, rel_tol=10 * tolerance)

    def carried_over(self, match: Match, seen: Observation) -> Match | None:
        """Returns the same task for the output of another step, if that has one like it."""
        own, task = match.output, match.aligned.task
        alike = [each for each in seen.outputs if each.tensor.shape == own.tensor.shape]
        same = [each for each in alike if each.place == own.place]
        if task.is_joint or task.head:
            return match._replace(output=same[0]) if same else None
        for output in same + alike * seen.step.returns_output:
            squashed = task.kind is not TargetKind.VALUES and are_probabilities(output)
            task = replace(task, output=output.leaf, takes_probabilities=squashed)
            if aligned := self.aligner.align(task, match.raw, output.tensor):
                return match._replace(aligned=aligned, output=output)
        return None

    def masks(self, raw: Tensor, among: frozenset[Leaf]) -> list[Leaf]:
        """Returns those parts of the batch that could say which targets count."""
        return [
            leaf
            for leaf, tensor in leaves_of(self.data)
            if leaf in among and tensor.shape in (raw.shape, raw.shape[:-1])
            if tensor.layout == torch.strided and are_zero_or_one(plain(tensor))
        ]

    def source(self, where: str, read: Any) -> TargetSource | None:
        if not read or (found := read(self.data)) is None:
            return None
        raw, axes = plain(torch.as_tensor(found)), self._axes
        shapes = {x.shape[:2] for leaf, x in leaves_of(self.data) if axes.get(leaf) == 1}
        axis = axes.get(read, 0) if isinstance(read, Leaf) else int(raw.shape[:2] in shapes)
        return TargetSource(where, read, raw, axis)

    def isolated_for(self, output: Output) -> AbstractContextManager[Any]:
        """Isolates the model if the output needs its head, which is the user's code."""
        return self._runner.isolated() if output.head else nullcontext()

    def _count_inputs(self) -> int:
        """Returns how many elements of a tuple come before its targets."""
        with suppress(SetupError):
            if self._runner.spec.forward is None and isinstance(self.data, tuple | list):
                return DefaultForward(self._runner.module).count_inputs(self.data)
        return 1


def with_loss_options(aligned: Aligned, seen: Observation) -> Aligned:
    """Adds the class weights and the ignored class that the step gives its loss."""
    task = aligned.task
    for op in seen.ops if task.kind is TargetKind.CLASSES else ():
        if op.name in ("cross_entropy", "nll_loss"):
            weights = op.options.get("weight")
            if weights is not None and len(weights) == aligned.scores.shape[-1]:
                task = replace(task, class_weights=weights.detach().clone())
            if (
                task.ignored == IGNORE
                and not (aligned.targets.scored == op.options["ignore_index"]).any()
            ):
                task = replace(task, ignored=op.options["ignore_index"])
    return aligned._replace(task=task)


def are_same(one: TargetSource | None, other: TargetSource | None) -> bool:
    if one is None or other is None or one.raw.numel() != other.raw.numel():
        return False
    return bool((one.raw.flatten() == other.raw.to(one.raw.device).flatten()).all())


def _usual_targets(batch: Any, inputs: int) -> Leaf | None:
    """Returns where batches usually keep targets. A tuple starts with this many ``inputs``."""
    fields = fields_of(batch)
    key: Any
    if fields is not None:
        key = next((key for key in LABEL_KEYS if key in fields), None)
        source = first_tensor([value for name, value in fields.items() if name != key])
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        key, source = inputs if inputs < len(batch) else 1, first_tensor(batch[0])
    else:
        return None
    found = None if key is None else Leaf((key,))(batch)
    if not isinstance(found, Tensor) or not found.ndim or is_mask_of(found, source):
        return None
    found, source = plain(found), source if source is None else plain(source)
    if found.is_floating_point() and source is not None and found.shape == source.shape:
        is_mask = are_zero_or_one(found) and not are_zero_or_one(source)
        return Leaf((key,)) if is_mask else None  # a second view
    return Leaf((key,))
