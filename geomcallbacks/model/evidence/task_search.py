"""Finding a batch's targets, and how they meet an output."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot

from ..calling import DefaultForward
from ..criteria import Kind
from ..data.batches import Leaf, fields_of
from ..data.layout import Layout
from ..data.targets import class_logits, usual_targets
from ..huggingface import is_causal_lm
from ..objective import Objective, Program
from ..runner import explained
from ..task import Task
from .convention import bare_task, usual_task
from .finding import GIVE_TARGETS
from .following import target_of
from .matching import Fit, Match, Matcher, Source, are_close
from .watching import Made, Sighting
from .witness import Witness

_NO_ERROR = 0.05  # of the loss; what a small penalty may leave when every value is right


class TaskSearch:
    """On one micro-batch. ``hint`` is the likeliest layout of an output.

    Attributes:
        usual: The targets that the user named, or else those in the usual place.
    """

    def __init__(self, witness: Witness, default: DefaultForward | None, hint: Layout) -> None:
        self._witness, self._spec, self._hint = witness, witness.runner.spec, hint
        self._matcher = Matcher(witness.data, witness.drawn.examples, self._shifts())
        labels = self._spec.labels
        with explained(f"Preparing a batch of group {witness.group!r}", GIVE_TARGETS):
            self._labels = witness.source("your function", labels) if labels else None
            self.usual = self._usual_source(default)

    def match(self, seen: Sighting, made: Made) -> Match | None:
        """The task that a step was seen to train this output on."""
        if self._spec.targets is False:
            return None
        usual = [self.usual] if self.usual else []
        others = [
            each for each in self._witness.leaves() if not usual or each.read != usual[0].read
        ]
        match = self._matcher.match(seen, made, usual + others, self._hint)
        is_other = match and callable(self._spec.targets) and match.task.read != self._spec.targets
        return self._retargeted(match.task, made.output) if match and is_other else match

    def match_own_targets(self, step: Program, seen: Sighting, made: Made) -> Match | None:
        """With those that the step computes from the batch, as by scaling or renumbering."""
        for index, call in enumerate(seen.losses if self._spec.targets is None else ()):
            read, raw = target_of(index, step, self._witness.runner.root), call.arguments["target"]
            source = Source(f"{step.name}'s {call.criterion.name}", read, raw, 0)
            if call.target_is_data and (
                found := self._matcher.match(seen, made, [source], self._hint)
            ):
                return found
        return None

    def guess(self, output: Any) -> Match | None:
        """By convention. A task that doesn't fit is kept, for the error that says so."""
        if self.usual is None:
            return None
        match = usual_task(self._matcher, self.usual, output, self._hint)
        return match or Match(bare_task(self.usual, self._matcher.shifts[0]), False)

    def is_used(self, seen: Sighting) -> bool:
        """Whether the step's loss may depend on the usual targets."""
        if self.usual is None:
            return False
        places = {each.read for each in self._witness.leaves() if _are_same(each, self.usual)}
        return not (places and seen.uses) or bool(places & seen.uses)

    def has_head_for(self, task: Task, output: Any) -> bool:
        """Whether the output has about as many classes as the targets."""
        fit = self._matcher.fit(task, self.usual.raw, output) if self.usual else None
        return fit is not None and fit.scores.shape[-1] <= 2 * (fit.targets.scored.max().item() + 1)

    def comes_to(self, task: Task, forward: Program, step: Program) -> bool:
        """Whether the task's loss is the step's, however the step cuts up the batch."""
        fit, loss = self._plain_fit(task, forward), self._loss_with(None, step)
        return fit is not None and are_close(fit.mean(), loss, fit.scores)

    def is_rewarded(self, task: Task, forward: Program, step: Program) -> bool:
        """Whether the step's loss falls if the targets are the model's answers, as we read them."""
        fit = self._plain_fit(task, forward)
        if fit is None or not isinstance(task.read, Leaf) or task.shift:
            return False
        logits, loss = class_logits(task.logits(fit.scores)), self._loss_with(None, step)
        try:
            if task.kind is Kind.VALUES:
                return abs(self._loss_with(fit.scores, step)) < _NO_ERROR * abs(loss)
            if task.kind is Kind.CLASSES and logits.shape[1] > 1:  # it may leave out positions
                return False
            right = logits.argmax(-1)
            answers = [right, logits.argmin(-1), (right + 1) % logits.shape[-1]]
            answers = [one_hot(x, logits.shape[-1]) for x in answers] if task.is_soft else answers
            best, worst, renamed = (self._loss_with(each, step) for each in answers)
        except Exception:
            return False
        if are_close(best, renamed, logits):  # it only asks which examples belong together
            return False
        return best < worst if task.is_soft else best < loss < worst

    def with_labels(self, objective: Objective, inputs: frozenset[Leaf]) -> Objective:
        """Labels in the batch that the task makes no use of are for the probes."""
        source, task = self._labels, objective.task
        is_autoencoder = task is not None and task.kind is Kind.VALUES and task.read in inputs
        if source is None and self.usual and (task is None or is_autoencoder):
            source = None if task and task.read == self.usual.read else self.usual
        return replace(objective, labels=bare_task(source, False)) if source else objective

    def _plain_fit(self, task: Task, forward: Program) -> Fit | None:
        """Without noise, which differs between runs that have other shapes."""
        output = self._witness.watch(forward, True, noise=0).output
        return self._matcher.fit(task, self.usual.raw, output) if self.usual else None

    def _loss_with(self, targets: Tensor | None, step: Program) -> float:
        """In place of the usual ones."""

        def change(data: Any) -> None:
            if self.usual and targets is not None:
                own = self.usual.read(data)
                own.copy_(targets.reshape(own.shape))

        value = self._witness.watch(step, True, change=change, noise=0).value
        assert value is not None
        return value

    def _retargeted(self, task: Task, output: Any) -> Match | None:
        """The user asked for other targets than the step's. Its criterion holds if they fit it."""
        if (usual := self.usual) is None:
            return None
        own = replace(task, where=usual.where, read=usual.read, mask=None)
        own = replace(own, shift=self._matcher.shifts[0], lead=max(0, task.lead))
        return Match(own, True) if self._matcher.fit(own, usual.raw, output) else None

    def _usual_source(self, default: DefaultForward | None) -> Source | None:
        witness, targets, data = self._witness, self._spec.targets, self._witness.data
        if targets is not None:
            return witness.source("your function", targets) if targets else None
        inputs = default.count_inputs(data) if default and isinstance(data, tuple | list) else 1
        leaf = usual_targets(data, inputs)
        found = None if leaf is None else witness.source(f"batch{leaf}", leaf)
        return None if found and self._labels and _are_same(found, self._labels) else found

    def _shifts(self) -> list[bool]:
        if self._spec.shift != "auto":
            return [self._spec.shift]
        is_named = self._spec.targets is None and "labels" in (fields_of(self._witness.data) or {})
        is_usual = is_named and is_causal_lm(self._witness.runner.module)
        return [is_usual, not is_usual]


def _are_same(one: Source, other: Source) -> bool:
    a, b = one.raw.flatten(), other.raw.to(one.raw.device).flatten()
    return len(a) == len(b) and bool((a == b).all())
