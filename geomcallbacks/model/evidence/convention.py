"""How targets are read where no loss shows it: by what they and the output can be."""

from dataclasses import replace
from typing import Any

import torch

from ..criteria import (
    BINARY,
    BINARY_OF_PROBABILITIES,
    CROSS_ENTROPY,
    OF_PROBABILITIES,
    SQUARED_ERROR,
    Criterion,
)
from ..data.layout import Layout
from ..data.targets import are_zero_or_one, main_output
from ..task import Task
from .matching import Match, Matcher, Source

_GIVE_LOSS = "Show what they are with HeldOut(loss=lambda module, batch: ...)"


def usual_task(matcher: Matcher, source: Source, output: Any, hint: Layout) -> Match | None:
    """``None`` if the output doesn't fit. It must come from a run with noise, to show its range."""
    criteria, doubt = _usual_criteria(source, output)
    usual = replace(matcher, shifts=matcher.shifts[:1])
    for criterion in criteria:
        for task in usual.readings(source, output, criterion, hint):
            is_plain = (not task.lead or task.shift) and task.position is None
            if is_plain and matcher.fit(task, source.raw, output):
                unsure = f"the {task} may be meant otherwise. {_GIVE_LOSS}"
                is_unsure = doubt or (task.is_soft and not criterion.takes_probabilities)
                return Match(task, False, unsure if is_unsure else None)
    return None


def bare_task(source: Source, shift: bool) -> Task:
    """Classes or values that are lined up with no output, as a probe's are."""
    is_real = source.raw.is_floating_point()
    is_column = is_real and source.raw.ndim == 1 and are_zero_or_one(source.raw)
    if is_real and not is_column:
        return Task(source.where, source.read, SQUARED_ERROR, Layout(source.axis))
    return Task(source.where, source.read, CROSS_ENTROPY, Layout(source.axis, None), shift=shift)


def _usual_criteria(source: Source, output: Any) -> tuple[list[Criterion], bool]:
    """With whether the targets could as well be of another kind."""
    raw, tensor = source.raw, main_output(output)
    if tensor is None or not tensor.is_floating_point():
        return [], False
    is_squashed = bool(((tensor >= 0) & (tensor <= 1)).all())
    binary = BINARY_OF_PROBABILITIES if is_squashed else BINARY
    sums = (tensor.float().sum(axis) for axis in range(1, tensor.ndim) if tensor.shape[axis] > 1)
    is_softmax = is_squashed and any(torch.allclose(s, s.new_ones(()), atol=1e-2) for s in sums)
    classes = OF_PROBABILITIES if is_softmax else CROSS_ENTROPY
    if not raw.is_floating_point():
        return [classes, *[binary] * are_zero_or_one(raw)], False
    if are_zero_or_one(raw):
        return [binary] if is_squashed and not is_softmax else [classes, binary], not is_squashed
    return [classes, SQUARED_ERROR], False
