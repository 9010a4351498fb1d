"""The ways in which targets may line up with an output, and the usual one among them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError

from ..data.batches import plain, segments_of
from ..data.layout import Layout, RowOrder
from ..task import IGNORE, TargetKind, Targets, Task, are_zero_or_one
from .observer import Output


class TargetSource(NamedTuple):
    """Holds something that may be the targets."""

    where: str
    read: Callable[[Any], Any]
    raw: Tensor
    axis: int = 0
    """The examples'."""
    is_derived: bool = False


class Aligned(NamedTuple):
    """Holds a task with one micro-batch's targets, and a score for each."""

    task: Task
    scores: Tensor
    targets: Targets

    def mean(self) -> Tensor:
        total, weight = self.task.loss(self.scores, self.targets)
        return total / weight


@dataclass
class Aligner:
    """Lines targets up with outputs, in one micro-batch of ``count`` examples.

    Attributes:
        shifts: The allowed values of ``Task.shift``, the usual one first.
    """

    data: Any
    count: int
    shifts: Sequence[bool]

    def usual(self, source: TargetSource, output: Output) -> Aligned | None:
        """Returns the alignment that convention suggests for these targets and this output."""
        raw, usual = source.raw, replace(self, shifts=self.shifts[:1])
        if are_zero_or_one(raw):
            is_sigmoid = are_probabilities(output) and not _sums_to_one(plain(output.tensor))
            kinds = [TargetKind.LABELS] if is_sigmoid else [TargetKind.CLASSES, TargetKind.LABELS]
        else:
            kinds = [TargetKind.CLASSES, *[TargetKind.VALUES] * raw.is_floating_point()]
        is_padded = raw.ndim > 1 and not raw.is_floating_point() and raw.min() == -1
        for task in (task for kind in kinds for task in usual.candidates(source, output, kind)):
            task = replace(task, ignored=-1) if is_padded else task
            is_index = task.kind is TargetKind.CLASSES and not task.is_soft
            is_plain = (not task.lead or task.shift) and task.position is None
            is_plain &= not (
                is_index and raw.is_floating_point() and raw.ndim == output.tensor.ndim
            )
            if is_plain and (aligned := self.align(task, raw, output.tensor)):
                return aligned
        return None

    def candidates(self, source: TargetSource, output: Output, kind: TargetKind) -> Iterator[Task]:
        """Yields the possible tasks of one kind, the likeliest first. They need not fit."""
        tensor, raw = output.tensor, source.raw
        first = Task(
            source.where,
            source.read,
            kind,
            Layout(),
            output=output.leaf,
            takes_probabilities=kind is not TargetKind.VALUES and are_probabilities(output),
            is_resized=kind is not TargetKind.VALUES and _has_fewer_pixels(tensor, raw),
            head=output.head,
            is_derived=source.is_derived,
        )
        are_whole = not raw.is_floating_point() or bool((raw == raw.round()).all())
        for layout, own in itertools.product(self._layouts(output, source), self._rows(source)):
            if kind is TargetKind.VALUES:
                layout, forms = replace(layout, features=-1), [replace(own, features=-1)]
            else:
                forms = [own] if are_whole or kind is TargetKind.LABELS else []
                as_output = [replace(own, features=layout.features)]
                if raw.ndim == tensor.ndim:
                    forms = as_output if kind is TargetKind.LABELS else forms + as_output
            for form, shift in itertools.product(forms, self.shifts):
                task = replace(first, layout=layout, source=form, shift=shift)
                yield task
                if lead := _lead(task, raw, tensor):
                    yield replace(task, lead=lead)
                if tensor.ndim == 3 and raw.ndim == 1 and layout.features == -1 and not shift:
                    yield from (replace(task, position=position) for position in (-1, 0))

    def align(self, task: Task, raw: Tensor, tensor: Tensor) -> Aligned | None:
        """Returns ``None`` unless there is a score for each target, and all are in range."""
        try:
            targets = task.targets(raw, self.data, self.count)
            scores = replace(task, output=None).scores(tensor, self.data, targets)
            return Aligned(task, scores, targets) if _are_in_range(task, targets, scores) else None
        except (SetupError, RuntimeError, IndexError, ValueError):
            return None

    def _layouts(self, output: Output, source: TargetSource) -> list[Layout]:
        tensor, written = output.tensor, output.origin.features
        rows = [Layout(axis) for axis, size in enumerate(tensor.shape[:2]) if size == self.count]
        found = [
            replace(each, features=features)
            for each in self._folded(tensor) + rows
            for features in (-1, *([1] if tensor.ndim > 2 and not each.examples else []), None)
        ]
        usual = 1 if written == 1 and tensor.ndim > 2 else -1
        return sorted(found, key=lambda x: (x.features != usual, x.examples != source.axis))

    def _rows(self, source: TargetSource) -> list[Layout]:
        raw, axis = source.raw, source.axis
        folded = [replace(each, features=None) for each in self._folded(raw)]
        if raw.shape[axis] == self.count and not folded:
            return [Layout(axis, None)]
        return folded + ([Layout(1, None)] if raw.shape[1:2] == (self.count,) else [])

    def _folded(self, tensor: Tensor) -> list[Layout]:
        if by_segment := Layout.by_segment(tensor.shape, self.count, segments_of(self.data)):
            return [by_segment]
        if len(tensor) > self.count and not len(tensor) % self.count:
            return [Layout(), Layout(order=RowOrder.BY_POSITION)]
        return []


def bare_task(source: TargetSource, shift: bool = False) -> Task:
    """Returns classes or values that are lined up with no output, as a probe's are."""
    is_real = source.raw.is_floating_point()
    if is_real and not (source.raw.ndim == 1 and are_zero_or_one(source.raw)):
        return Task(source.where, source.read, TargetKind.VALUES, Layout(source.axis))
    return Task(
        source.where, source.read, TargetKind.CLASSES, Layout(source.axis, None), shift=shift
    )


def are_probabilities(output: Output) -> bool:
    tensor = plain(output.tensor)
    return output.origin.is_squashed and bool(((tensor >= 0) & (tensor <= 1)).all())


def _sums_to_one(tensor: Tensor) -> bool:
    sums = (tensor.float().sum(axis) for axis in range(1, tensor.ndim) if tensor.shape[axis] > 1)
    return any(torch.allclose(each, each.new_ones(()), atol=1e-3) for each in sums)


def _has_fewer_pixels(tensor: Tensor, raw: Tensor) -> bool:
    sizes = zip(tensor.shape[-2:], raw.shape[-2:], strict=False)
    return tensor.ndim == 4 and raw.ndim in (3, 4) and all(1 < own < full for own, full in sizes)


def _lead(task: Task, raw: Tensor, tensor: Tensor) -> int:
    """Returns by how much the output is longer: by virtual tokens, or -1 by teacher forcing."""
    if tensor.ndim != 3 or raw.ndim != 2 or task.layout.features != -1:
        return 0
    lead = tensor.shape[1 - task.layout.examples] - raw.shape[1 - task.source.examples]
    return lead if lead >= -1 and raw.shape[1 - task.source.examples] > 1 else 0


def _are_in_range(task: Task, targets: Targets, scores: Tensor) -> bool:
    """Returns whether the targets are in range. On a GPU, others would end the process."""
    scored, exact = targets
    if task.kind is TargetKind.VALUES:
        return True
    if exact is None:
        return bool((((scored >= 0) & (scored < task.classes(scores))) | (scored == IGNORE)).all())
    if not ((exact.nan_to_num(0) >= 0) & (exact.nan_to_num(0) <= 1)).all():
        return False
    if task.kind is TargetKind.LABELS:
        return True
    sums = exact.float().sum(-1)[scored != IGNORE]
    return scores.shape[-1] > 1 and bool(len(sums)) and bool(((sums - 1).abs() < 1e-2).all())
