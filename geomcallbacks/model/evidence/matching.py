"""The ways in which targets may line up with an output, and which of them a loss bears out."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError

from ..criteria import CRITERIA, CROSS_ENTROPY, Criterion, Kind
from ..data.batches import Leaf, leaves_of, segments_of
from ..data.layout import Fold, Layout
from ..data.targets import IGNORE, are_zero_or_one, main_output
from ..task import Targets, Task
from .finding import GIVE_TARGETS
from .watching import LossCall, Made, Sighting, is_in_range

_MOST_OUTPUTS = 4
_MAY_MASK = (
    "the step weighs each target's loss itself, so some that are scored may not count. Turn those "
    f"into -100 with HeldOut({GIVE_TARGETS})"
)
_DEFAULTS = {"label_smoothing": 0.0, "beta": 1.0, "delta": 1.0}


class Source(NamedTuple):
    """Something that may be the targets."""

    where: str
    read: Callable[[Any], Any]
    raw: Tensor
    axis: int
    """The examples'."""


class Match(NamedTuple):
    task: Task
    is_whole: bool
    """Whether the task's loss is all that the step computes."""
    doubt: str | None = None


class Fit(NamedTuple):
    task: Task
    scores: Tensor
    targets: Targets

    def mean(self) -> float:
        total, weight = self.task.loss(self.scores, self.targets)
        return float(total / weight)


@dataclass
class Matcher:
    """Tries readings of one micro-batch.

    Attributes:
        shifts: The allowed values of ``Task.shift``, the usual one first.
    """

    data: Any
    count: int
    shifts: Sequence[bool]

    def match(
        self, seen: Sighting, made: Made, sources: Sequence[Source], hint: Layout
    ) -> Match | None:
        """The task for which this output gives what the step's loss was given, or came to."""
        output = made.output
        options = [(each, place) for place in _places(output) for each in sources]
        for call, (source, place) in itertools.product(seen.losses, options):
            for fit in self._fits_of_call(call, source, output, place, hint):
                return self._completed(fit, call, seen, source, made)
        used = [
            each for each in sources if not isinstance(each.read, Leaf) or each.read in seen.uses
        ]
        for source, criterion in itertools.product(used, CRITERIA):  # for a loss written by hand
            for task in self.readings(source, output, criterion, hint):
                for variant in self._variants(task, source):
                    if self._comes_to(variant, source, seen, made):
                        return Match(variant, True)
        return None

    def _comes_to(self, task: Task, source: Source, seen: Sighting, made: Made) -> bool:
        """Under two kinds of noise, since among many readings one may do so once by chance."""

        def holds(seen: Sighting, made: Made) -> bool:
            fit = self.fit(task, source.raw, made.output)
            return bool(fit and seen.value and are_close(fit.mean(), seen.value, fit.scores))

        assert seen.again and made.run.again
        return holds(seen, made) and holds(seen.again(), Made(made.run.again(), made.call))

    def readings(
        self,
        source: Source,
        output: Any,
        criterion: Criterion,
        hint: Layout,
        place: Leaf | None = None,
        ignored: int = IGNORE,
    ) -> Iterator[Task]:
        """The likeliest first. They need not fit."""
        tensor, raw = main_output(output) if place is None else place(output), source.raw
        if tensor is None or not tensor.is_floating_point():
            return
        first = Task(source.where, source.read, criterion, Layout(), hint, place, ignored=ignored)
        for layout, own in itertools.product(self._layouts(tensor, hint), self._rows(source)):
            as_output = replace(own, features=layout.features)
            if criterion.kind is Kind.VALUES:
                layout, forms = replace(layout, features=-1), [replace(own, features=-1)]
            elif raw.ndim != tensor.ndim:
                forms = [own]
            else:
                is_column = criterion.kind is Kind.CLASSES and not raw.is_floating_point()
                forms = [own, as_output] if is_column else [as_output]
            for form, shift in itertools.product(forms, self.shifts):
                task = replace(first, layout=layout, source=form, shift=shift)
                yield task
                if lead := self._lead(task, raw, tensor):
                    yield replace(task, lead=lead)
                if tensor.ndim == 3 and raw.ndim == 1 and layout.features == -1 and not shift:
                    yield from (replace(task, position=position) for position in (-1, 0))

    def fit(self, task: Task, raw: Tensor, output: Any) -> Fit | None:
        """``None`` unless there is a score for each target, and the loss can be computed."""
        try:
            targets = task.arranged(raw, self.data, self.count)
            scores = task.scores(output, self.data, targets)
            if task.is_soft and not _are_distributions(targets, scores):
                return None
            given = targets.scored if targets.exact is None else targets.exact
            rows = scores.flatten(0, 1), given.flatten(0, 1)
            if not is_in_range(task.criterion, *rows, IGNORE):
                return None
            exact = None if targets.exact is None else targets.exact[:1]
            task.loss(scores[:1], Targets(targets.scored[:1], exact))
        except (SetupError, RuntimeError, IndexError, ValueError):
            return None
        return Fit(task, scores, targets)

    def _fits_of_call(
        self, call: LossCall, source: Source, output: Any, place: Leaf | None, hint: Layout
    ) -> Iterator[Fit]:
        """Those with the call's targets, and with its mean when both have no options."""
        given, target, kind = call.arguments["input"], call.arguments["target"], call.criterion.kind
        has_ignored = kind is Kind.CLASSES and not target.is_floating_point()
        plain = {"ignore_index": call.ignored} if has_ignored else {}
        wanted = (target[target != call.ignored] if has_ignored else target).flatten().sort()[0]
        mean = float(call.criterion.function(given.float(), _as_real(target, kind), **plain))
        for criterion in (each for each in CRITERIA if _is_akin(each, call.criterion)):
            for task in self.readings(source, output, criterion, hint, place, call.ignored):
                for variant in self._variants(task, source):
                    fit = self.fit(variant, source.raw, output)
                    if fit is None or not _are_same(_counted(fit.targets), wanted):
                        continue
                    if not len(wanted) or are_close(fit.mean(), mean, given):
                        yield fit

    def _completed(
        self, fit: Fit, call: LossCall, seen: Sighting, source: Source, made: Made
    ) -> Match:
        """With the call's options, and whatever the step masks afterwards."""
        task, result = fit.task, float(call.result.float().mean())
        full = replace(task, criterion=_as_called(task.criterion, call, fit.scores.shape[-1]))
        value = result if seen.value is None else seen.value
        is_sum = call.arguments.get("reduction") == "sum" and are_close(result, value, fit.scores)
        for variant in self._variants(full, source):
            is_guess = variant is not full and seen.value is not None and not is_sum
            if is_guess and not self._comes_to(variant, source, seen, made):
                continue
            if found := self.fit(variant, source.raw, made.output):
                total, weight = variant.loss(found.scores, found.targets)
                ours = float(total if is_sum else total / weight)
                if are_close(ours, value, fit.scores) or (math.isnan(value) and not weight):
                    return Match(variant, True)
        may_mask = call.result.ndim > 0 and task.kind is Kind.CLASSES and fit.scores.shape[1] > 1
        return Match(task, False, _MAY_MASK if may_mask else None)

    def _variants(self, task: Task, source: Source) -> Iterator[Task]:
        """The task, and then with only some of its targets."""
        yield task
        raw = source.raw
        if task.mask is not None:
            return
        for leaf, tensor in leaves_of(self.data):
            fits = tensor.shape in (raw.shape, raw.shape[:-1]) and tensor.layout == torch.strided
            if fits and leaf != source.read and are_zero_or_one(tensor):
                yield replace(task, mask=leaf)
        if task.ignored == IGNORE and task.kind is not Kind.VALUES and not task.is_soft:
            for value in {raw.min().item(), raw.max().item(), raw.flatten().mode()[0].item()}:
                if float(value).is_integer() and value != IGNORE:
                    yield replace(task, ignored=int(value))

    def _layouts(self, tensor: Tensor, hint: Layout) -> list[Layout]:
        rows = [Layout(axis) for axis, size in enumerate(tensor.shape) if size == self.count]
        rows += self._folded(tensor)
        found = [
            replace(each, features=features)
            for each in rows
            for features in (-1, *([1] if tensor.ndim > 2 and not each.examples else []), None)
        ]
        return sorted(found, key=lambda each: each != hint)

    def _rows(self, source: Source) -> list[Layout]:
        raw, axis = source.raw, source.axis
        if raw.shape[axis] == self.count:
            return [Layout(axis, None)]
        across = [Layout(1, None)] if raw.shape[1:2] == (self.count,) else []
        return across + [replace(each, features=None) for each in self._folded(raw)]

    def _folded(self, tensor: Tensor) -> list[Layout]:
        segments = segments_of(self.data)
        if segments is not None and len(segments) == len(tensor) != self.count:
            return [Layout(fold=Fold.BY_SEGMENT)]
        if len(tensor) > self.count and not len(tensor) % self.count:
            return [Layout(), Layout(fold=Fold.BY_POSITION)]
        return []

    def _lead(self, task: Task, raw: Tensor, tensor: Tensor) -> int:
        """Virtual tokens make the output longer, and teacher forcing makes it one shorter."""
        if tensor.ndim != 3 or raw.ndim != 2 or task.layout.features != -1:
            return 0
        lead = tensor.shape[1 - task.layout.examples % 2] - raw.shape[1 - task.source.examples]
        return lead if lead >= -1 and raw.shape[1 - task.source.examples] > 1 else 0


def are_close(ours: float, theirs: float, like: Tensor) -> bool:
    tolerance = 1e-4 if like.dtype.itemsize > 2 else 1e-2
    return math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-8)


def _places(output: Any) -> list[Leaf | None]:
    main = main_output(output)
    others = [leaf for leaf, each in leaves_of(output) if each is not main and len(leaf.path) == 1]
    return [None, *others[:_MOST_OUTPUTS]]


def _is_akin(criterion: Criterion, called: Criterion) -> bool:
    """A step may apply a softmax, sigmoid or logarithm on the way to its loss."""
    if called.kind is Kind.VALUES or called is CROSS_ENTROPY:
        return criterion is called
    return criterion.kind is called.kind


def _as_called(criterion: Criterion, call: LossCall, columns: int) -> Criterion:
    """With the call's options, except weights that belong to this batch's examples."""
    options: dict[str, Any] = {}
    for name in criterion.accepts:
        value = call.arguments.get(name)
        if isinstance(value, Tensor) and value.numel() in (1, columns):
            options[name] = value.detach().flatten()
        elif isinstance(value, float | int) and value != _DEFAULTS[name]:
            options[name] = value
    return replace(criterion, options=options)


def _as_real(target: Tensor, kind: Kind) -> Tensor:
    return target if kind is Kind.CLASSES and not target.is_floating_point() else target.float()


def _counted(targets: Targets) -> Tensor:
    given = targets.scored if targets.exact is None else targets.exact
    return given[~given.isnan() if given.is_floating_point() else given != IGNORE]


def _are_same(ours: Tensor, wanted: Tensor) -> bool:
    return len(ours) == len(wanted) and torch.allclose(ours.sort()[0].float(), wanted.float())


def _are_distributions(targets: Targets, scores: Tensor) -> bool:
    assert targets.exact is not None
    sums = targets.exact.float().sum(-1)[targets.scored != IGNORE]
    return scores.shape[-1] > 1 and bool(len(sums)) and bool(((sums - 1).abs() < 1e-2).all())
