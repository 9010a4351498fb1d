"""Finding the targets that a step trains the model to give.

Under any loss, the gradient at the output pulls it towards its targets. So a candidate is
accepted if its usual loss pulls in the same direction, and at the same positions.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..activations.flow import BinaryOp, DataFlow
from ..data.batches import copied, leaves_of, plain
from ..steps import GIVE_TARGETS, Step
from ..task import IGNORE, TargetKind, Task
from .alignment import TargetSource
from .candidates import Candidates, Match, are_same, with_loss_options
from .observer import Observation, Observer, Output

_AGREEMENT = 0.7  # 1 if every entry is pulled the same way, and about 0 for other targets
_EXACT = 0.9999
_SAMPLE = 256
_DIFFERENCES = ("sub", "mse_loss", "l1_loss", "huber_loss", "gaussian_nll_loss")
_MAY_MASK = (
    "the step weighs each target's loss itself, so some that are scored may not count. Turn those "
    f"into -100 with HeldOut({GIVE_TARGETS})"
)


class TaskSearch:
    """Tests the candidates against a step's loss: by its value, or else by its gradient.

    Attributes:
        is_refuted: Whether some step's gradient has been seen, and pulls towards no targets.
    """

    def __init__(self, observer: Observer, candidates: Candidates) -> None:
        self._observer, self._candidates, self._aligner = observer, candidates, candidates.aligner
        self._usual, self.is_refuted = candidates.usual, False

    def find(self, seen: Observation) -> Match | None:
        """Returns the task that the step's loss confirms."""
        if self._observer.runner.spec.targets is False or seen.loss is None:
            return None
        if (guess := self._candidates.guess(seen)) and self._candidates.explains_loss(guess, seen):
            return guess._replace(
                aligned=with_loss_options(guess.aligned, seen), is_usual_loss=True
            )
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
        is_usual_loss = self._candidates.explains_loss(match, seen)
        return match._replace(
            aligned=with_loss_options(match.aligned, seen),
            output=output,
            is_usual_loss=is_usual_loss,
        )

    def _matches(
        self, seen: Observation, outputs: list[Output], sources: list[TargetSource]
    ) -> list[Match]:
        """Returns each source's best match. Of heads that are as good, the main one pulls most."""
        found = []
        for source in sources:
            heads: dict[int, Match] = {}
            for output in (each for each in outputs if source is self._usual or not each.head):
                for task in self._tasks(seen, source, output):
                    best = heads.get(depth := output.origin.depth)
                    if best and best.similarity > _EXACT:
                        break
                    with self._candidates.isolated_for(output):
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
        masks = [x for x in self._candidates.masks(source.raw, seen.uses) if x != source.read]
        variants: list[dict[str, Any]] = [{"ignored": value} for value in sorted(ignored)]
        variants += [{"mask": leaf} for leaf in masks if leaf not in seen.feeds] + [{}]
        variants += [{"mask": leaf} for leaf in masks if leaf in seen.feeds]
        variants += [{"ignored": x} for x in sorted((compared | {-1}) - ignored - {IGNORE})]
        for kind, variant in itertools.product(kinds, variants):
            yield from (
                replace(x, **variant) for x in self._aligner.candidates(source, output, kind)
            )

    def _compared(self, task: Task, raw: Tensor, output: Output) -> Match | None:
        assert output.gradient is not None
        with torch.enable_grad():
            tensor = plain(output.tensor).detach().requires_grad_()
            if not (aligned := self._aligner.align(task, raw, tensor)):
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
        by_row = replace(task, output=None).scores(
            output.gradient, self._aligner.data, aligned.targets
        )
        is_masked = task.kind is TargetKind.CLASSES and not task.is_resized and by_row.shape[1] > 1
        is_masked = is_masked and bool((~by_row.any(-1) & (aligned.targets.scored != IGNORE)).any())
        return Match(
            aligned, output, raw, similarity=similarity, doubt=_MAY_MASK if is_masked else None
        )

    def _one_of(self, found: list[Match]) -> Match:
        """Chooses among several targets. The usual ones win, and the ends of a span are joined."""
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
            aligned = self._aligner.align(task, raw := read(self._aligner.data), scores)
            return first._replace(aligned=aligned, raw=raw) if aligned else first
        if not others or (self._usual and task.read == self._usual.read):
            return first
        doubt = (
            f"the step trains several outputs, and only the {task} are scored. Choose with "
            f"HeldOut({GIVE_TARGETS})"
        )
        return first._replace(doubt=doubt)

    def _leaves(self, seen: Observation) -> list[TargetSource]:
        usual = [self._usual] if self._usual else []
        found = [
            self._candidates.source(f"batch{leaf}", leaf)
            for leaf, tensor in leaves_of(self._aligner.data)
            if leaf in seen.uses and tensor.layout == torch.strided and tensor.numel()
        ]
        return usual + [each for each in found if each and not are_same(each, self._usual)]

    def _derived(self, seen: Observation) -> Iterator[TargetSource]:
        """Yields what the step makes of the batch for its loss, as by scaling or renumbering."""
        for index, op in enumerate(_with_data(seen.trace.flow)[:4]):
            read = partial(_operand, seen.step, index)
            where = f"{seen.step.name}'s {op.name.strip('_')}"
            yield TargetSource(where, read, plain(op.other).detach(), is_derived=True)


def _ranking(match: Match) -> tuple[Any, ...]:
    """Ranks matches. A later call of a module comes last, as it may be an attack or a view."""
    call, gradient = match.output.call, match.output.gradient
    assert gradient is not None
    return (
        round(match.similarity, 1),
        not (call and call.number),
        float(plain(gradient).abs().sum()),
    )


def _with_data(flow: DataFlow) -> list[BinaryOp]:
    found = (op for op in flow.ops if op.other_origin.leaves and op.other.ndim)
    return [op for op in found if op.is_against_data and not op.other_origin.is_random]


def _operand(step: Step, index: int, data: Any) -> Tensor:
    with torch.no_grad(), DataFlow(data := copied(data)) as flow:
        step.run(data)
    return _with_data(flow)[index].other


def _is_difference(op: BinaryOp, output: Tensor, targets: Tensor) -> bool:
    """Returns whether the loss compares these very values, and not some in other units."""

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
