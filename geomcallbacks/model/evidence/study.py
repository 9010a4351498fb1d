"""Choosing a group's forward pass, task and loss from what the user's steps are seen to do."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from geomcallbacks.errors import SetupError, UnmeasurableError, describe_error

from ..calling import DefaultForward
from ..data.batches import Leaf
from ..data.targets import IGNORE, are_zero_or_one
from ..logged import is_accuracy
from ..objective import Objective
from ..runner import explained
from ..steps import GIVE_FORWARD, GIVE_LOSS, Report, Step
from ..task import Kind, Task
from .endings import compares_outputs
from .observing import HiddenStateError, Number, Observation, Observer, Output
from .readings import bare_task
from .task_search import Match, TaskSearch

_DEARER = 10  # times the layers of a training step, as in generating or sampling


@dataclass(frozen=True)
class Finding:
    """An objective, with what about it is unconfirmed, and the remedy.

    Attributes:
        seen: The run of its forward step.
        output: The tensor that the task scores.
        is_whole: Whether its loss is just the task's usual one.
        is_embedding: Whether the loss compares the outputs of examples or views.
        witness: The step that bears the task out.
        logged: All names that the scoring step logs.
    """

    objective: Objective
    seen: Observation
    output: Output | None
    is_whole: bool
    is_embedding: bool
    witness: Step | None
    logged: Sequence[str]
    task_doubt: str | None
    loss_doubt: str | None

    @property
    def checked_by(self) -> str | None:
        return self.witness.name if self.witness else None


class Study:
    """Runs the steps on one group, and takes the first of them that serves each purpose."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._runner, self._spec = observer, observer.runner, observer.runner.spec
        self._failures: dict[str, Exception] = {}
        self._search = TaskSearch(observer, self._count_inputs)
        steps, loss = self._runner.setting.steps, self._spec.loss
        if isinstance(loss, str) and loss not in steps:
            raise SetupError(f"The module has no {loss}. Give HeldOut({GIVE_LOSS}).")
        self._training = self._observe_training()
        self._validation = self._observe_validation()
        self._given = self._validation if loss == "validation_step" else loss and self._training
        if loss and not (self._given and self._given.loss):
            with explained("Computing the loss", GIVE_LOSS):
                raise next(iter(self._failures.values()), ValueError("it returned no loss"))

    def conclude(self) -> Finding:
        forward = self._forward()
        steps = [each for each in (self._validation, self._training) if self._serves(each)]
        witnesses = [self._given or forward, *steps]
        witness, match = self._evidence(list(dict.fromkeys(filter(None, witnesses))))
        if match and witness is not forward:
            moved = self._search.moved(match, forward)
            if not moved and witness in steps and not forward.step.returns_output:
                forward, moved = witness, match  # validation may go by windows, or decode
            match = moved and self._with_mask_of(forward, moved)
        reporter = self._reporter(forward, match)
        is_embedding = not match and self._is_embedding(forward)
        if not match:
            witness, match = self._assumed(forward, reporter, is_embedding)
        is_retargeted = match and match.likeness < 0
        if is_retargeted or (match and match.is_whole and reporter is not forward):
            reporter = self._given
        return Finding(
            self._objective(forward, reporter, match, witness),
            forward,
            match.output if match else None,
            bool(match and (match.is_whole if reporter else True)),
            is_embedding and not match,
            witness.as_run if witness else None,
            [*self._scoring(forward, reporter).report.logged],
            match.doubt if match else None,
            self._loss_doubt(forward, reporter, match, witness),
        )

    def _observe_training(self) -> Observation | None:
        runner, loss = self._runner, self._spec.loss
        if callable(loss):
            step = runner.step("your function", partial(loss, runner.module))
            if seen := self._try(step):
                with explained("Computing the loss", GIVE_LOSS):
                    found = replace(step, loss=_own_loss).loss_in(seen.report, _ONE)
                origin = next((each.origin for each in seen.numbers), seen.trace.flow.of(None))
                seen.loss = Number(
                    "", _own_loss, float(found.total.detach() / found.weight), origin
                )
            return seen
        name = next((each for each in runner.setting.steps if each != "validation_step"), None)
        # A sharded model has no stand-ins for a training step to write to.
        if name is None or (runner.sharded and name == "training_step" and not loss):
            return None
        seen = self._try_step(name)
        # Detectors give their losses, and force fields their graphs, only in training mode.
        if not self._spec.training and (seen is None or seen.trace.flow.detaches):
            seen = self._try_step(name, training=True) or seen
        if seen:
            returned = [each for each in seen.numbers if not each.is_logged]
            named = [each for each in (*returned, *seen.numbers) if each.is_named_loss]
            is_bare = isinstance(seen.report.returned, Tensor)
            seen.loss = next(iter(returned if is_bare else named), None)
        return seen

    def _observe_validation(self) -> Observation | None:
        training, is_wanted = self._training, self._spec.loss == "validation_step"
        if "validation_step" not in self._runner.setting.steps:
            return None
        is_bounded = training and self._serves(training) and not is_wanted
        most = _DEARER * len(training.trace.writers) if training and is_bounded else math.inf
        if not (seen := self._try_step("validation_step", most_layers=most or math.inf)):
            return None
        known = training.loss.value if training and training.loss else math.nan
        equal = [each for each in seen.numbers if math.isclose(each.value, known, rel_tol=1e-6)]
        seen.loss = next(iter([each for each in seen.numbers if each.is_named_loss] + equal), None)
        if seen.loss is None and isinstance(seen.report.returned, Tensor):
            seen.loss = next((each for each in seen.numbers if not each.is_logged), None)
            # What it returns may as well be an accuracy, which has no gradient.
            seen.loss = seen.loss if is_wanted or self._observer.with_gradients(seen) else None
        return seen

    def _try_step(self, name: str, training: bool = False, **options: Any) -> Observation | None:
        """Inputs that are held out alone may come in a list of one when they are trained on."""
        function = partial(self._runner.setting.steps[name], self._observer.index)
        is_bare = isinstance(self._observer.drawn.data, Tensor)
        for each in [lambda data: function([data])] * is_bare + [function]:
            if seen := self._try(self._runner.step(name, each, training), **options):
                self._failures.pop(name, None)
                return seen
        return None

    def _try(self, step: Step, **options: Any) -> Observation | None:
        try:
            return self._observer.observe(step, **options)
        except HiddenStateError:
            raise
        except Exception as error:
            if "allow_tf32" in str(error) and not self._runner.needs.older_cudnn_flag:
                self._runner.needs.older_cudnn_flag = True
                return self._try(step, **options)
            self._failures.setdefault(step.name, error)
            return None

    def _serves(self, seen: Observation | None) -> bool:
        """Whether it runs the model on the batch, in a way that the ranks can share."""
        if seen is None or not seen.trace.calls or seen.ignores_batch:
            return False
        return not seen.talks or self._runner.lockstep or bool(self._direct and self._direct.talks)

    def _forward(self) -> Observation:
        if self._spec.forward is not None:
            if seen := self._direct:
                return seen
            with explained("Running your function", GIVE_FORWARD):
                raise self._failures["your forward"]
        steps = [each for each in (self._validation, self._training) if each and each.trace.calls]
        serving = [each for each in steps if self._serves(each)]
        if whole := [each for each in serving if not each.trace.is_in_pieces]:
            return whole[0]
        feeds = frozenset().union(*(each.feeds for each in steps))
        if (direct := self._direct) and (not feeds or direct.feeds <= feeds):
            return direct
        if steps:
            return (serving or steps)[0]
        name, error = next(iter(self._failures.items()))
        if isinstance(error, SetupError):
            raise UnmeasurableError(str(error)) from error.__cause__
        raise UnmeasurableError(
            f"Running {name} on held-out data failed with {describe_error(error)}\n"
            f"Say how to run the model with HeldOut({GIVE_FORWARD})."
        ) from error

    @cached_property
    def _direct(self) -> Observation | None:
        """The run of the user's ``forward``, or else of the usual call of the model."""
        runner, given = self._runner, self._spec.forward
        try:
            default = None if given else DefaultForward(runner.module)
        except SetupError as error:
            self._failures["forward"] = error
            return None
        name = default.describe(self._search.readings.data) if default else "your forward"
        step = runner.step(name, default or partial(given or id, runner.module))
        if seen := self._try(replace(step, returns_output=True)):
            usual = self._search.usual.read if self._search.usual else None
            unfed = {usual} - seen.feeds
            seen.loss = next((each for each in seen.numbers if each.is_named_loss), None)
            seen.loss = seen.loss or next(
                (x for x in seen.numbers if unfed & x.origin.leaves), None
            )
        return seen

    def _count_inputs(self, data: Any) -> int:
        with suppress(SetupError):
            if self._spec.forward is None and isinstance(data, tuple | list):
                return DefaultForward(self._runner.module).count_inputs(data)
        return 1

    def _evidence(self, witnesses: list[Observation]) -> tuple[Observation | None, Match | None]:
        search, usual = self._search, self._search.usual
        for seen in witnesses:
            if match := search.find(seen):
                is_other = match.fit.task.read != self._spec.targets or match.doubt
                if callable(self._spec.targets) and usual and is_other:
                    # The user asks for other targets than the step's, and so for their loss.
                    guess = search.guess(seen)
                    return seen, guess and guess._replace(likeness=-1)
                return seen, match
        return None, None

    def _with_mask_of(self, seen: Observation, match: Match) -> Match:
        """A mask that the training step applies may pick the training examples."""
        used = frozenset().union(*(met.others.leaves for met in seen.trace.flow.meetings))
        task, masks = match.fit.task, self._search.masks(match.raw, used - seen.feeds)
        if task.mask in (None, *used) or not (masks := [x for x in masks if x != task.read]):
            return match
        return match._replace(
            fit=match.fit._replace(task=replace(task, mask=masks[0])), likeness=-1
        )

    def _reporter(self, forward: Observation, match: Match | None) -> Observation | None:
        """Returns the run whose loss is the held-out loss."""
        steps = [each for each in (self._validation, self._training) if self._serves(each)]
        is_own = forward.step.returns_output and self._spec.forward is not None
        order = [self._given, *[forward] * is_own, *steps, forward]
        return next((each for each in order if each and each.loss), None)

    def _is_embedding(self, forward: Observation) -> bool:
        """Where the step fails on held-out examples, it is asked on a training batch."""
        if (seen := self._training) is None and "training_step" in self._failures:
            with suppress(Exception):
                step = self._runner.step(
                    "", partial(self._runner.setting.steps["training_step"], 0)
                )
                seen = self._observer.run(step, self._runner.setting.training_batch())
        if seen := seen or (forward if forward.loss else None):
            return compares_outputs(seen)
        return self._spec.targets is False or self._spec.labels is not None

    def _assumed(
        self, forward: Observation, reporter: Observation | None, is_embedding: bool
    ) -> tuple[Observation | None, Match | None]:
        """Falls back on convention, where no gradient has borne a task out."""
        search, usual = self._search, self._search.usual
        if usual is None or not (guess := search.guess(forward)):
            return None, None
        if reporter and search.gives(guess, reporter):
            return reporter, guess._replace(is_whole=True)
        if _logs_accuracy_of(guess, forward):
            return forward, guess
        is_unused = reporter and isinstance(usual.read, Leaf) and usual.read not in reporter.uses
        if search.is_refuted or is_unused or is_embedding:
            doubt = (
                f"the step isn't seen to reward an output that gives the {guess.fit.task}. If they "
                "are for probes alone, write HeldOut(targets=False, labels=lambda batch: ...)"
            )
            is_asked = self._spec.targets or (self._spec.forward and not is_embedding)
            return None, guess._replace(doubt=doubt) if is_asked else None
        task = guess.fit.task
        may_be_values = usual.raw.is_floating_point() and (
            task.is_soft or are_zero_or_one(usual.raw)
        )
        if may_be_values and not task.takes_probabilities:
            doubt = (
                f"the {task} may be meant otherwise. Show what they are with HeldOut({GIVE_LOSS})"
            )
            guess = guess._replace(doubt=doubt)
        return None, guess

    def _objective(
        self,
        forward: Observation,
        reporter: Observation | None,
        match: Match | None,
        witness: Observation | None,
    ) -> Objective:
        steps = {each: each.as_run for each in (forward, reporter, self._validation) if each}
        steps[forward] = replace(steps[forward], call=match.output.call if match else None)
        steps[forward] = (
            steps[forward] if reporter is forward else replace(steps[forward], loss=None)
        )
        scoring = self._scoring(forward, reporter)
        task = match.fit.task if match else self._misfit(forward, reporter)
        return Objective(
            steps[forward],
            task,
            self._labels(task, forward),
            steps[reporter] if reporter else None,
            self._differentiated(forward, match, witness),
            steps[scoring],
            [each.name for each in scoring.numbers if each.is_logged],
        )

    def _scoring(self, forward: Observation, reporter: Observation | None) -> Observation:
        """Validation's scores are recorded, unless that would add a pass to the user's own."""
        seen = self._validation
        is_run = seen is reporter or not forward.step.returns_output
        return seen if seen and is_run and self._serves(seen) else forward

    def _differentiated(
        self, forward: Observation, match: Match | None, witness: Observation | None
    ) -> Step | None:
        """Validation may run without gradients, so derivatives are those of the training step."""
        seen = self._training
        if self._given or forward.step.returns_output or not (seen and self._serves(seen)):
            return None
        if match and (own := self._search.moved(match, seen)):
            is_same = own.fit.task.output == match.fit.task.output
            if is_same and (match.likeness < 0 or (match.is_whole and self._gives(own, seen))):
                return replace(seen.as_run, call=own.output.call, loss=None, ends_at_output=True)
        return seen.as_run if seen.loss else None

    def _gives(self, match: Match, seen: Observation) -> bool:
        fit = self._search.readings.fit(match.fit.task, match.raw, match.output.tensor)
        return bool(fit and self._search.gives(match._replace(fit=fit), seen))

    def _misfit(self, forward: Observation, reporter: Observation | None) -> Task | None:
        """Returns targets that fit no output, for the message that says so."""
        usual = self._search.usual
        is_known = (reporter and not self._spec.targets) or self._search.guess(forward)
        return bare_task(usual, self._search.readings.shifts[0]) if usual and not is_known else None

    def _labels(self, task: Task | None, forward: Observation) -> Task | None:
        """Labels in the batch that the task makes no use of are for the probes."""
        source, usual = self._search.labels, self._search.usual
        is_free = task is None or (task.kind is Kind.VALUES and task.read in forward.feeds)
        if source is None and usual and is_free and not (task and task.read == usual.read):
            source = usual
        return bare_task(source) if source else None

    def _loss_doubt(
        self,
        forward: Observation,
        reporter: Observation | None,
        match: Match | None,
        witness: Observation | None,
    ) -> str | None:
        remedy = f"Give it with HeldOut({GIVE_LOSS})"
        if reporter is not None and not self._given:
            if reporter.talks and not self._runner.sharded:
                return f"{reporter.step.name} computes its loss with the other ranks. {remedy}"
            return (
                f"{reporter.step.name} ignores its batch. {remedy}" * reporter.ignores_batch or None
            )
        if reporter or witness or not match:
            return None
        for name, error in self._failures.items():
            why = f"{name} failed on these examples ({describe_error(error)})"
            return f"the loss is assumed, since {why}. {remedy}"
        if any(each and each.talks for each in (self._validation, self._training)):
            return f"the step computes its loss with the other ranks. {remedy}"
        return match.doubt


def _logs_accuracy_of(match: Match, seen: Observation) -> bool:
    task, scores, (targets, _) = match.fit
    if task.kind is Kind.VALUES or task.head:
        return False
    ours = float((task.best(scores)[1] == targets)[targets != IGNORE].float().mean())
    theirs = (each.value for each in seen.numbers if is_accuracy(each.name))
    return any(math.isclose(ours * unit, x, abs_tol=1e-4) for x in theirs for unit in (1, 100))


def _own_loss(report: Report) -> Any:
    returned = report.returned
    return returned["loss"] if isinstance(returned, dict) else getattr(returned, "loss", returned)


_ONE = Tensor([1.0])[0]
