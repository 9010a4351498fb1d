"""Choosing a group's forward pass, task and loss from what the user's steps are seen to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from geomcallbacks.errors import describe_error

from ..data.batches import Leaf, first_tensor
from ..logged import is_accuracy
from ..objective import Objective
from ..steps import GIVE_LOSS, Step
from ..task import IGNORE, TargetKind, Task, are_zero_or_one
from .alignment import bare_task
from .candidates import Candidates, Match
from .endpoint import compares_outputs, output_of, with_output
from .observer import Observation, Observer, Output
from .task_search import TaskSearch
from .trials import StepTrials

_ALIKE = 1.5  # as a ratio of sizes; augmentation keeps within it, and a missing /255 doesn't


@dataclass(frozen=True)
class Finding:
    """Holds an objective, with what about it is unconfirmed, and the remedy.

    Attributes:
        seen: The run of its forward step.
        output: The tensor that the task scores, or else the one that stands for the output.
        is_usual_loss: Whether the loss is just the task's usual one.
        is_embedding: Whether the loss compares the outputs of examples or views.
        confirming: The step that confirms the task.
        logged: All names that the scoring step logs.
        is_by_group: Whether a step is told which group it is given.
        communicates: Whether any of its steps talks to other processes.
    """

    objective: Objective
    seen: Observation
    output: Output | None
    is_usual_loss: bool
    is_embedding: bool
    confirming: Step | None
    logged: Sequence[str]
    is_by_group: bool
    communicates: bool
    task_doubt: str | None
    loss_doubt: str | None


class ObjectiveSearch:
    """Chooses, for each purpose, the first of the user's steps that can serve it."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._spec = observer, observer.runner.spec
        self._candidates = candidates = Candidates(observer)
        self._search = TaskSearch(observer, candidates)
        self._trials = StepTrials(observer, candidates.data, candidates.usual)
        self._is_augmented = False
        self._forward = self._chosen_forward()
        self._confirming: Observation | None = None
        self._match = self._trained_task()
        self._loss_run = self._chosen_loss_run()
        self._is_embedding = not self._match and self._has_embedding()
        self._match = self._match or self._assumed_task()

    def finding(self) -> Finding:
        forward, match, loss_run = self._forward, self._match, self._loss_run
        if match and (match.has_own_loss or (match.is_usual_loss and loss_run is not forward)):
            loss_run = self._trials.given  # the usual loss saves a second pass
        is_embedding, scoring = self._is_embedding and not match, self._scoring(loss_run)
        output = match.output if match else output_of(forward, is_embedding)
        steps = {each: each.as_run for each in (loss_run, scoring) if each}
        own = forward.as_run if loss_run is forward else replace(forward.as_run, loss=None)
        steps[forward] = with_output(own, forward, output)
        task = match.aligned.task if match else self._misfit()
        names = self._observer.runner.user_steps
        evaluates = scoring.step.name != "training_step"  # that logs rates and rewards too
        objective = Objective(
            steps[forward],
            task,
            self._labels(task),
            steps[loss_run] if loss_run else None,
            self._differentiated(),
            steps[scoring],
            [each.name for each in scoring.numbers if each.is_logged and evaluates],
            {name: describe_error(x) for name, x in self._trials.failures.items() if name in names},
        )
        return Finding(
            objective,
            forward,
            output,
            is_usual_loss=bool(match and (match.is_usual_loss or not loss_run)),
            is_embedding=is_embedding,
            confirming=self._confirming.as_run if self._confirming else None,
            logged=list(scoring.result.logged),
            is_by_group=self._trials.validation is not None,
            communicates=any(each.communicates for each in steps),
            task_doubt=match.doubt if match else None,
            loss_doubt=self._loss_doubt(loss_run),
        )

    def _chosen_forward(self) -> Observation:
        trials = self._trials
        if self._spec.forward is not None:
            return trials.plain_call or trials.refuse()
        if whole := [each for each in trials.usable if not each.trace.is_in_pieces]:
            self._is_augmented = whole[0] is trials.training and self._only_augments(whole[0])
            return trials.plain_call if self._is_augmented and trials.plain_call else whole[0]
        feeds = frozenset().union(*(each.feeds for each in trials.steps))
        if trials.plain_call and (not feeds or trials.plain_call.feeds <= feeds):
            return trials.plain_call
        return next(iter(trials.usable + trials.steps), None) or trials.refuse()

    def _only_augments(self, seen: Observation) -> bool:
        """Returns whether the step's input is the plain call's, but for something random."""
        if any(each.is_as_drawn for each in seen.trace.calls if each.is_outermost):
            return False
        sites, sums = seen.trace.sites.values(), seen.trace.sums
        name = next((site.name for site in sites if site.origin.leaves and site.name in sums), "")
        if not name or compares_outputs(seen):  # the loss is about its views
            return False
        again = self._observer.run(seen.step, seed=1).trace.sums
        if torch.equal(sums[name], again[name]) or not (plain_call := self._trials.plain_call):
            return False
        ratio = float(plain_call.trace.sums.get(name, torch.zeros(())).sum() / sums[name].sum())
        return plain_call.feeds <= seen.feeds and 1 / _ALIKE < ratio < _ALIKE

    def _trained_task(self) -> Match | None:
        """Returns the task that some step's loss confirms, for the forward step's output."""
        candidates, trials, forward = self._candidates, self._trials, self._forward
        for seen in dict.fromkeys([trials.given or forward, *trials.usable]):
            if match := self._search.find(seen):
                break
        else:
            return None
        if callable(self._spec.targets) and (
            match.aligned.task.read != self._spec.targets or match.doubt
        ):
            guess = candidates.guess(seen)  # the user asks for other targets than the step's
            match = guess and guess._replace(has_own_loss=True)
        if match and seen is not forward:
            if moved := candidates.carried_over(match, forward):
                match = self._with_own_mask(moved)
            elif seen in trials.usable and not forward.step.returns_output:
                self._forward = seen  # validation may go by windows, or decode
            else:
                match = None
        self._confirming = seen if match else None
        return match

    def _with_own_mask(self, match: Match) -> Match:
        """Swaps in the forward step's mask, since training's may pick the training examples."""
        seen, task = self._forward, match.aligned.task
        used = frozenset().union(*(op.other_origin.leaves for op in seen.trace.flow.ops))
        masks = [x for x in self._candidates.masks(match.raw, used - seen.feeds) if x != task.read]
        if task.mask in (None, *used) or not masks:
            return match
        aligned = match.aligned._replace(task=replace(task, mask=masks[0]))
        return match._replace(aligned=aligned, has_own_loss=True)

    def _chosen_loss_run(self) -> Observation | None:
        """Returns the run whose loss is the held-out loss."""
        own = [self._forward] if self._spec.forward is not None else []
        order = [self._trials.given, *own, *self._trials.usable, self._forward]
        return next((each for each in order if each and each.loss), None)

    def _has_embedding(self) -> bool:
        seen = self._trials.on_training_batch() or (self._forward if self._forward.loss else None)
        if seen is None:
            return self._spec.targets is False or self._spec.labels is not None
        return compares_outputs(seen)

    def _assumed_task(self) -> Match | None:
        """Falls back on convention, where no gradient has confirmed a task."""
        candidates, usual, loss_run = self._candidates, self._candidates.usual, self._loss_run
        if usual is None or not (guess := candidates.guess(self._forward)):
            return None
        if not (loss_run or self._spec.targets) and _is_reconstruction(guess, self._forward):
            return None
        if loss_run and candidates.explains_loss(guess, loss_run):
            self._confirming = loss_run
            return guess._replace(is_usual_loss=True)
        if _logs_accuracy_of(guess, self._forward):
            self._confirming = self._forward
            return guess
        task = guess.aligned.task
        is_unused = loss_run and isinstance(usual.read, Leaf) and usual.read not in loss_run.uses
        if is_unused or self._is_embedding or (self._search.is_refuted and not self._is_augmented):
            doubt = (
                f"the step isn't seen to reward an output that gives the {task}. If they are for "
                "probes alone, write HeldOut(targets=False, labels=lambda batch: ...)"
            )
            is_asked = self._spec.targets or (self._spec.forward and not self._is_embedding)
            return guess._replace(doubt=doubt) if is_asked else None
        may_be_values = usual.raw.is_floating_point() and (
            task.is_soft or are_zero_or_one(usual.raw)
        )
        doubt = f"the {task} may be meant otherwise. Show what they are with HeldOut({GIVE_LOSS})"
        return guess._replace(
            doubt=doubt if may_be_values and not task.takes_probabilities else None
        )

    def _misfit(self) -> Task | None:
        """Returns targets that fit no output, for the message that says so."""
        candidates = self._candidates
        if (self._loss_run and not self._spec.targets) or candidates.guess(self._forward):
            return None
        return candidates.usual and bare_task(candidates.usual, candidates.aligner.shifts[0])

    def _labels(self, task: Task | None) -> Task | None:
        """Returns the probes' labels: the user's, or those that the task makes no use of."""
        source, usual = self._candidates.labels, self._candidates.usual
        is_free = task is None or (
            task.kind is TargetKind.VALUES and task.read in self._forward.feeds
        )
        if source is None and usual and is_free and not (task and task.read == usual.read):
            source = usual
        return bare_task(source) if source else None

    def _scoring(self, loss_run: Observation | None) -> Observation:
        """Returns the run whose scores are recorded: validation's, unless that adds a pass."""
        seen = self._trials.validation
        is_run = seen is loss_run or not self._forward.step.returns_output
        return seen if seen and is_run and seen in self._trials.usable else self._forward

    def _differentiated(self) -> Step | None:
        """Returns the training step, for derivatives. Validation may run without gradients."""
        candidates, seen, match = self._candidates, self._trials.training, self._match
        is_plain = self._forward.step.returns_output
        if self._trials.given or is_plain or seen is None or seen not in self._trials.usable:
            return None
        own = match and candidates.carried_over(match, seen)
        if match and own and own.aligned.task.output == match.aligned.task.output:
            is_known = seen is self._confirming
            is_usual = match.is_usual_loss if is_known else candidates.explains_loss(own, seen)
            if is_usual or match.has_own_loss:  # the rest of the step only logs
                return replace(seen.as_run, call=own.output.call, loss=None, ends_at_output=True)
        return seen.as_run if seen.loss else None

    def _loss_doubt(self, loss_run: Observation | None) -> str | None:
        trials, remedy = self._trials, f"Give it with HeldOut({GIVE_LOSS})"
        if trials.given or (not loss_run and (self._confirming or not self._match)):
            return None
        communicates = any(each.communicates for each in ([loss_run] if loss_run else trials.steps))
        if communicates and not self._observer.runner.needs.engine:
            return f"the step computes its loss with the other ranks. {remedy}"
        if loss_run and "compute_loss" not in trials.failures:
            doubt = f"{loss_run.step.name} ignores its batch. {remedy}"
            return doubt if loss_run.ignores_batch else None
        for name, error in trials.failures.items():
            why = f"{name} failed on these examples ({describe_error(error)})"
            return f"the loss is assumed, since {why}. {remedy}"
        return self._match.doubt if self._match else None


def _is_reconstruction(match: Match, seen: Observation) -> bool:
    """Returns whether the output has the input's size, and far more columns than classes."""
    given, (task, scores, targets) = first_tensor(seen.data), match.aligned
    is_alike = given is not None and given.is_floating_point() and given.numel() == scores.numel()
    has_classes = task.kind is TargetKind.CLASSES
    return is_alike and has_classes and scores.shape[-1] > 3 * max(8, int(targets.scored.max()))


def _logs_accuracy_of(match: Match, seen: Observation) -> bool:
    task, scores, (targets, _) = match.aligned
    if task.kind is TargetKind.VALUES or task.head:
        return False
    ours = float((task.best(scores)[1] == targets)[targets != IGNORE].float().mean())
    theirs = (each.value for each in seen.numbers if is_accuracy(each.name))
    return any(math.isclose(ours * unit, x, abs_tol=1e-4) for x in theirs for unit in (1, 100))
