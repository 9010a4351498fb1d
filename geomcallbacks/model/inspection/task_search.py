"""Finding the targets that a step trains the model to give.

Under any loss, the gradient at the output pulls it towards its targets. So a reading of the
targets holds if its usual loss pulls in the same direction, and at the same positions.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError

from ..activations.flow import BinaryOp, DataFlow
from ..data.batches import Leaf, copied, fields_of, first_tensor, is_mask_of, leaves_of, plain
from ..huggingface import is_causal_lm
from ..runner import explained
from ..steps import GIVE_TARGETS, Step
from ..task import IGNORE, LABEL_KEYS, TargetKind, Task, are_zero_or_one
from .alignment import Aligned, Aligner, TargetSource, are_probabilities
from .observer import Observation, Observer, Output
from .trials import DefaultForward

_AGREEMENT = 0.7  # 1 if every entry is pulled the same way, and about 0 for other targets
_EXACT = 0.9999
_SAMPLE = 256
_DIFFERENCES = ("sub", "mse_loss", "l1_loss", "huber_loss", "gaussian_nll_loss")
_MAY_MASK = (
    "the step weighs each target's loss itself, so some that are scored may not count. Turn those "
    f"into -100 with HeldOut({GIVE_TARGETS})"
)


class Match(NamedTuple):
    """A task that a step trains an output on."""

    aligned: Aligned
    output: Output
    raw: Tensor
    is_usual_loss: bool = False
    """Whether the task's usual loss is all that the step computes."""
    has_own_loss: bool = False
    """Whether its targets differ from the step's, whose loss is then not theirs."""
    similarity: float = 1.0
    doubt: str | None = None


class TaskSearch:
    """Searches one micro-batch.

    Attributes:
        usual: The targets that the user named, or else those in the usual place.
        is_refuted: Whether some step's gradient has been seen, and pulls towards no targets.
    """

    def __init__(self, observer: Observer) -> None:
        self._observer, self._runner = observer, observer.runner
        spec, drawn = self._runner.spec, observer.drawn
        with self._runner.isolated():
            self._data = data = self._runner.on_device(drawn, 0, observer.index)
            with explained("Reading the targets", GIVE_TARGETS):
                self.labels = self._source("your function", spec.labels)
                self.usual = self._source("your function", spec.targets)
        if spec.targets is None and (leaf := usual_targets(data, self._count_inputs())):
            self.usual = self._source(f"batch{leaf}", leaf)
            self.usual = None if _are_same(self.usual, self.labels) else self.usual
        is_named = spec.targets is None and "labels" in (fields_of(data) or {})
        shift = is_named and is_causal_lm(self._runner.module)
        shifts = [shift, not shift] if spec.shift == "auto" else [spec.shift]
        self.aligner, self.is_refuted = Aligner(data, drawn.examples, shifts), False

    def guess(self, seen: Observation) -> Match | None:
        """Returns the reading that convention suggests, of the likeliest output that has one."""
        for output in filter(seen.is_scored, seen.outputs) if self.usual else ():
            assert self.usual
            with self._for(output):
                if aligned := self.aligner.usual(self.usual, output):
                    return Match(aligned, output, self.usual.raw)
            if seen.step.returns_output and not seen.loss:
                break
        return None

    def find(self, seen: Observation) -> Match | None:
        """Returns the task that the step's loss bears out."""
        if self._runner.spec.targets is False or seen.loss is None:
            return None
        if (guess := self.guess(seen)) and self.gives(guess, seen):
            return guess._replace(aligned=_as_called(guess.aligned, seen), is_usual_loss=True)
        if not (again := self._observer.with_gradients(seen)):
            return None
        outputs = [
            each for each in again.outputs if each.gradient is not None and again.is_scored(each)
        ]
        found = self._matches(again, outputs, self._leaves(seen))
        if not (found := found or self._matches(again, outputs, list(self._derived(again)))):
            self.is_refuted |= not seen.trace.is_in_pieces
            return None
        match = self._one_of(found)
        [output] = [each for each in seen.outputs if each.place == match.output.place]
        is_usual_loss = self.gives(match, seen)
        return match._replace(
            aligned=_as_called(match.aligned, seen), output=output, is_usual_loss=is_usual_loss
        )

    def gives(self, match: Match, seen: Observation) -> bool:
        """Whether its usual loss is the step's, as it wouldn't be for other targets too."""
        aligned, scores = _as_called(match.aligned, seen), match.aligned.scores
        tolerance = 1e-5 if scores.dtype.itemsize > 2 else 2e-3
        with self._for(match.output), torch.no_grad():
            if not (seen.loss and math.isclose(aligned.mean(), seen.loss.value, rel_tol=tolerance)):
                return False
            if self._runner.sharded or match.output.gradient is not None:
                return True
            other = float(
                aligned._replace(scores=scores.flatten(0, 1).roll(1, 0).view_as(scores)).mean()
            )
        return not math.isclose(other, seen.loss.value, rel_tol=10 * tolerance)

    def moved(self, match: Match, seen: Observation) -> Match | None:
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
            for leaf, tensor in leaves_of(self._data)
            if leaf in among and tensor.shape in (raw.shape, raw.shape[:-1])
            if tensor.layout == torch.strided and are_zero_or_one(plain(tensor))
        ]

    def _matches(
        self, seen: Observation, outputs: list[Output], sources: list[TargetSource]
    ) -> list[Match]:
        """Returns each source's best match. Of heads that are as good, the main one pulls most."""
        found = []
        for source in sources:
            heads: dict[int, Match] = {}
            for output in (each for each in outputs if source is self.usual or not each.head):
                for task in self._tasks(seen, source, output):
                    best = heads.get(depth := output.origin.depth)
                    if best and best.similarity > _EXACT:
                        break
                    with self._for(output):
                        match = self._compared(task, source.raw, output)
                    if match and (best is None or match.similarity > best.similarity + 1 - _EXACT):
                        heads[depth] = match
            found += [max(heads.values(), key=_ranking)] if heads else []
        return found

    def _tasks(self, seen: Observation, source: TargetSource, output: Output) -> Iterator[Task]:
        flow = seen.trace.flow
        kinds = [TargetKind.CLASSES, TargetKind.LABELS]
        if any(_is_difference(each, output.tensor, source.raw) for each in seen.ops):
            kinds = [TargetKind.VALUES, TargetKind.CLASSES]
        ignored = {each.options.get("ignore_index", IGNORE) for each in seen.ops} - {IGNORE}
        compared = {value for leaf, value in flow.compared if leaf == source.read}
        masks = [x for x in self.masks(source.raw, seen.uses) if x != source.read]
        variants: list[dict[str, Any]] = [{"ignored": value} for value in sorted(ignored)]
        variants += [{"mask": leaf} for leaf in masks if leaf not in seen.feeds] + [{}]
        variants += [{"mask": leaf} for leaf in masks if leaf in seen.feeds]
        variants += [{"ignored": x} for x in sorted((compared | {-1}) - ignored - {IGNORE})]
        for kind, variant in itertools.product(kinds, variants):
            yield from (
                replace(x, **variant) for x in self.aligner.candidates(source, output, kind)
            )

    def _compared(self, task: Task, raw: Tensor, output: Output) -> Match | None:
        assert output.gradient is not None
        with torch.enable_grad():
            tensor = plain(output.tensor).detach().requires_grad_()
            if not (aligned := self.aligner.align(task, raw, tensor)):
                return None
            ours = torch.autograd.grad(aligned.mean(), tensor)[0].double().flatten()
        theirs = plain(output.gradient).double().flatten()
        both, is_idle = ours * theirs, theirs == 0
        if not both.sum() > _AGREEMENT * both.abs().sum():
            return None
        # A mask on a loss of each token, or the action whose value is fitted, is pulled towards
        # too. But then nothing is pushed down, as it is before a softmax.
        is_normalised = task.kind is TargetKind.CLASSES and output.origin.is_squashed
        if task.kind is not TargetKind.VALUES and not (
            is_normalised or (both != 0)[ours > 0].any()
        ):
            return None
        mismatch = float(((ours == 0) != is_idle).double().mean())
        similarity = float(both.sum() / (ours.norm() * theirs.norm())) - mismatch
        aligned = aligned._replace(scores=aligned.scores.detach())
        by_row = replace(task, output=None).scores(output.gradient, self._data, aligned.targets)
        is_masked = task.kind is TargetKind.CLASSES and not task.is_resized and by_row.shape[1] > 1
        is_masked = is_masked and bool((~by_row.any(-1) & (aligned.targets.scored != IGNORE)).any())
        return Match(
            aligned, output, raw, similarity=similarity, doubt=_MAY_MASK if is_masked else None
        )

    def _one_of(self, found: list[Match]) -> Match:
        """Of several targets, the usual ones are the task, and the ends of a span are one."""
        by_output: dict[Any, Match] = {}
        for match in sorted(found, key=lambda each: -round(each.similarity, 3)):
            by_output.setdefault(match.output.place, match)
        first, *others = [each for each in found if any(each is x for x in by_output.values())]
        # A second call, as for the batch of another loader, is no other output.
        task, others = first.aligned.task, [x for x in others if not (x.output.call or (0, 0))[1]]
        if others and all(_are_ends(first, each) for each in others):
            tasks = [each.aligned.task for each in (first, *others)]
            read = partial(_stacked, [each.read for each in tasks])
            output = partial(_stacked, [each.tensor_in for each in tasks])
            where = " and ".join(each.where for each in tasks)
            task = replace(task, where=where, read=read, output=output, is_joint=True)
            scores = torch.stack([each.output.tensor.detach() for each in (first, *others)], 1)
            aligned = self.aligner.align(task, raw := read(self._data), scores)
            return first._replace(aligned=aligned, raw=raw) if aligned else first
        if not others or (self.usual and task.read == self.usual.read):
            return first
        doubt = (
            f"the step trains several outputs, and only the {task} are scored. Choose with "
            f"HeldOut({GIVE_TARGETS})"
        )
        return first._replace(doubt=doubt)

    def _leaves(self, seen: Observation) -> list[TargetSource]:
        usual = [self.usual] if self.usual else []
        found = [
            self._source(f"batch{leaf}", leaf)
            for leaf, tensor in leaves_of(self._data)
            if leaf in seen.uses and tensor.layout == torch.strided and tensor.numel()
        ]
        return usual + [each for each in found if each and not _are_same(each, self.usual)]

    def _derived(self, seen: Observation) -> Iterator[TargetSource]:
        """Yields what the step makes of the batch for its loss, as by scaling or renumbering."""
        for index, op in enumerate(_with_data(seen.trace.flow)[:4]):
            read = partial(_operand, seen.step, index)
            where = f"{seen.step.name}'s {op.name.strip('_')}"
            yield TargetSource(where, read, plain(op.other).detach(), is_derived=True)

    def _source(self, where: str, read: Any) -> TargetSource | None:
        if not read or (found := read(self._data)) is None:
            return None
        raw, axes = plain(torch.as_tensor(found)), self._observer.drawn.axes
        shapes = {x.shape[:2] for leaf, x in leaves_of(self._data) if axes.get(leaf) == 1}
        axis = axes.get(read, 0) if isinstance(read, Leaf) else int(raw.shape[:2] in shapes)
        return TargetSource(where, read, raw, axis)

    def _count_inputs(self) -> int:
        """Returns how many elements of a tuple come before its targets."""
        with suppress(SetupError):
            if self._runner.spec.forward is None and isinstance(self._data, tuple | list):
                return DefaultForward(self._runner.module).count_inputs(self._data)
        return 1

    def _for(self, output: Output) -> AbstractContextManager[Any]:
        """A head is the user's code."""
        return self._runner.isolated() if output.head else nullcontext()


def _ranking(match: Match) -> tuple[Any, ...]:
    """A later call of the same module may be for an attack or another view."""
    call, gradient = match.output.call, match.output.gradient
    assert gradient is not None
    return (
        round(match.similarity, 1),
        not (call and call.number),
        float(plain(gradient).abs().sum()),
    )


def _as_called(aligned: Aligned, seen: Observation) -> Aligned:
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


def _with_data(flow: DataFlow) -> list[BinaryOp]:
    found = (op for op in flow.ops if op.other_origin.leaves and op.other.ndim)
    return [op for op in found if op.is_against_data and not op.other_origin.is_random]


def _operand(step: Step, index: int, data: Any) -> Tensor:
    with torch.no_grad(), DataFlow(data := copied(data)) as flow:
        step.run(data)
    return _with_data(flow)[index].other


def _is_difference(op: BinaryOp, output: Tensor, targets: Tensor) -> bool:
    """Whether the loss compares these very values, and not some in other units."""

    def is_part(part: Tensor, whole: Tensor) -> bool:
        values = plain(part).detach().flatten()[:_SAMPLE].float()
        found = torch.isin(values, plain(whole).detach().float()) | values.isnan()
        return bool(found.float().mean() > 0.5)  # padding and missing values may be filled in

    is_one = any(name in op.name for name in _DIFFERENCES)
    return is_one and is_part(op.activation, output) and is_part(op.other, targets)


def _are_ends(one: Match, other: Match) -> bool:
    is_single = one.aligned.task.kind is TargetKind.CLASSES and one.raw.ndim == 1 == other.raw.ndim
    from_one_layer = one.output.origin.depth == other.output.origin.depth
    return is_single and from_one_layer and one.aligned.scores.shape == other.aligned.scores.shape


def _stacked(reads: list[Callable[[Any], Any]], value: Any) -> Tensor:
    return torch.stack([read(value) for read in reads], 1)


def _are_same(one: TargetSource | None, other: TargetSource | None) -> bool:
    if one is None or other is None or one.raw.numel() != other.raw.numel():
        return False
    return bool((one.raw.flatten() == other.raw.to(one.raw.device).flatten()).all())


def usual_targets(batch: Any, inputs: int = 1) -> Leaf | None:
    """Where batches usually keep targets. ``inputs`` elements of a tuple go to forward."""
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
