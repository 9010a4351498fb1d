"""Deciding a group's forward pass, task and loss from what the user's steps are seen to do."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from geomcallbacks.errors import SetupError, describe_error

from ..calling import DefaultForward
from ..data.layout import Layout
from ..data.targets import main_output
from ..losses import LossSource, reported_loss
from ..objective import Objective, Program
from ..runner import Runner, explained
from .finding import GIVE_FORWARD, GIVE_LOSS, Finding
from .following import head_on, repeated, up_to
from .matching import Match, are_close
from .task_search import TaskSearch
from .watching import Made, Sighting
from .witness import Witness, agrees, overlaps, resembles


def usual_forward(runner: Runner, data: Any) -> Program:
    if (given := runner.spec.forward) is not None:
        return runner.program("your function", partial(given, runner.module))
    default = DefaultForward(runner.module)
    return runner.program(default.describe(data), default)


class Inference:
    """For one group.

    Args:
        hint: The layout of the usual forward's output.
        failure: Why that forward can't be run, if it can't.
    """

    def __init__(
        self, runner: Runner, group: str, hint: Layout, failure: SetupError | None
    ) -> None:
        self._runner, self._spec, self._failure = runner, runner.spec, failure
        default = None
        with suppress(SetupError):  # then that is the failure
            default = None if runner.spec.forward else DefaultForward(runner.module)
        self._witness = Witness(runner, group, default.module if default else runner.module)
        self._search = TaskSearch(self._witness, default, hint)
        self._usual: tuple[Program, Sighting] | None = None
        if failure is None:
            forward = usual_forward(runner, self._witness.data)
            self._usual = forward, self._witness.watch(forward, False)

    @torch.no_grad()
    def conclude(self) -> Finding:
        findings: list[Finding] = []
        failures = []
        for step in self._steps():
            try:
                seen = self._watch(step)
            except Exception as error:
                if self._spec.loss is not None and self._usual:
                    with explained("Computing the loss", GIVE_LOSS):
                        raise
                failures.append(f"{step.name} failed on these examples ({describe_error(error)})")
                continue
            tells = bool(seen.calls) or seen.value is not None
            tells = tells and not self._witness.ignores_batch(step, seen)
            if tells and (found := self._judge(step, seen)):
                findings.insert(0, found)  # of two that are as good, the validation's
                if found.is_final:
                    break
        best = min(findings, key=lambda each: each.shortcomings) if findings else self._unchecked()
        if best.refusal:
            raise SetupError(best.refusal)
        if failures and not best.checked_by and best.objective.loss_source is LossSource.CRITERION:
            doubt = f"the loss is assumed, since {failures[0]}. Give it with HeldOut({GIVE_LOSS})"
            best = replace(best, loss_doubt=doubt)
        inputs = self._usual[1].feeds if self._usual else frozenset()
        return replace(best, objective=self._search.with_labels(best.objective, inputs))

    def _steps(self) -> list[Program]:
        runner, loss, index = self._runner, self._spec.loss, self._witness.index
        if callable(loss):
            return [runner.program("your function", partial(loss, runner.module))]
        steps = runner.setting.steps
        if loss and loss not in steps:
            raise SetupError(f"The module has no {loss}. Give HeldOut({GIVE_LOSS}).")
        # A sharded model has no stand-ins for a training step to write to.
        names = [loss] if loss else [n for n in steps if not runner.sharded or n != "training_step"]
        found = [runner.program(name, partial(steps[name], index)) for name in names]
        # Inputs that are held out alone may come in a list of one when they are trained on.
        is_bare = not loss and isinstance(self._witness.data, torch.Tensor)
        return found + [Program(x.name, partial(_in_a_list, x)) for x in found if is_bare]

    def _watch(self, step: Program) -> Sighting:
        """A loss with a gradient in it, such as a force, may keep its graph in training alone."""
        needs, seen = self._runner.needs, self._witness.watch(step, True)
        if seen.detaches and not needs.training:
            needs.training = True
            needs.training = not self._witness.watch(step, True).detaches
        return seen

    def _judge(self, step: Program, seen: Sighting) -> Finding | None:
        if self._usual and (match := self._search.match(seen, Made(self._usual[1]))):
            return self._matched(step, seen, self._usual[0], self._usual[1].output, match)
        is_steady = self._witness.is_steady(step, seen)
        may_follow = is_steady and self._spec.forward is None and not seen.talks
        if may_follow and (found := self._follow(step, seen)):
            return found
        if self._usual is None:
            return None
        forward, ours = self._usual
        finding = self._unmatched(step, seen, forward, Made(ours), is_steady)
        if self._spec.forward is not None or not overlaps(ours, seen) or agrees(ours, seen):
            return finding
        reason = self._why_unlike(step, seen)
        refusal = reason if seen.feeds and ours.feeds - seen.feeds else None
        return replace(finding, is_exact=False, forward_doubt=reason, refusal=refusal)

    def _follow(self, step: Program, seen: Sighting) -> Finding | None:
        """Run the model as the step does, if that gives a task or isn't the usual way."""
        ours, calls = self._usual[1] if self._usual else None, seen.calls
        is_usual = ours is not None and agrees(ours, seen)
        measured = [n for n, call in enumerate(calls) if call.module is self._witness.measured]
        is_single = len({call.module for call in calls}) == len(calls)
        for index in reversed(
            range(len(calls)) if is_single and not self._spec.model else measured[:1]
        ):
            match = self._search.match(seen, Made(seen, index))
            if match and (match.is_whole or not is_usual):
                return self._following(step, seen, index, match)
        if ours and is_single and self._search.is_used(seen) and head_on(Made(ours), seen):
            return self._following(step, seen, len(calls) - 1, None)
        if is_usual or not measured:
            return None
        if ours is None or is_single or (overlaps(ours, seen) and self._why_unlike(step, seen)):
            return self._following(step, seen, measured[0], None)
        return None

    def _following(self, step: Program, seen: Sighting, index: int, match: Match | None) -> Finding:
        call = seen.calls[index]
        again = None if index else repeated(call, seen)
        forward = again or up_to(call, step, self._runner.root, self._witness.measured)
        forward = self._runner.program(*forward)
        if match:
            finding = self._matched(step, seen, forward, call.output, match)
        else:
            finding = self._unmatched(step, seen, forward, Made(seen, index), True)
        return replace(finding, runs_steps=finding.runs_steps or again is None)

    def _why_unlike(self, step: Program, seen: Sighting) -> str | None:
        assert self._usual
        forward, ours = self._usual
        strangers = sorted(map(str, ours.feeds - seen.feeds)) if seen.feeds else []
        if not strangers and resembles(ours, seen):
            return None
        gives = f"never gives it batch{strangers[0]}" if strangers else "gives it other inputs"
        return (
            f"The model is run as {forward.name}, but {step.name} {gives}. Say how to run it with "
            f"HeldOut({GIVE_FORWARD})"
        )

    def _matched(
        self, step: Program, seen: Sighting, forward: Program, output: Any, match: Match | None
    ) -> Finding:
        """The loss is the task's or the output's if that is all of the step's, or else the step."""
        reported, is_whole = reported_loss(output), match is not None and match.is_whole
        if reported is not None and seen.value is not None:
            is_whole = are_close(float(reported), seen.value, reported) or math.isnan(seen.value)
            is_whole |= self._spec.forward is not None  # that function chose to report it
        objective = Objective(forward, match.task if match else None, None, reported is not None)
        finding = Finding(
            objective, step.name, is_exact=True, task_doubt=match.doubt if match else None
        )
        if self._spec.loss is None and is_whole:
            return finding
        if self._spec.loss is None and (seen.talks or seen.value is None):
            doubt = f"{step.name} computes another loss. Give it with HeldOut({GIVE_LOSS})"
            return replace(finding, loss_doubt=doubt)
        objective = replace(objective, own_loss=step)
        return replace(finding, objective=objective, runs_steps=not callable(self._spec.loss))

    def _unmatched(
        self, step: Program, seen: Sighting, forward: Program, made: Made, is_steady: bool
    ) -> Finding:
        """No standard loss of this output and a part of the batch is the step's."""
        search, spec, output = self._search, self._spec, made.output
        is_other_model = bool(self._usual and not overlaps(self._usual[1], seen))
        # Such as a call on augmented inputs, or of the model behind an average.
        for index, call in enumerate(seen.calls):
            is_alike = _shape(call.output) == _shape(output)
            is_alike &= is_other_model or made.last_layer in set(call.module.modules())
            if is_alike and (match := search.match(seen, Made(seen, index))):
                match = match._replace(is_whole=match.is_whole or is_other_model)
                finding = self._matched(step, seen, forward, call.output, match)
                return replace(finding, is_exact=False)
        guess = search.guess(output)
        if seen.value is None or (spec.forward and spec.targets):
            return self._assumed(forward, output)
        if guess and not search.is_used(seen):
            if spec.forward and search.has_head_for(guess.task, output):
                return self._assumed(forward, output)
            guess = None
        elif guess and is_other_model:
            return self._assumed(forward, output)
        elif guess and search.comes_to(guess.task, forward, step):
            guess = Match(guess.task, True)
        elif guess:
            doubt = (
                f"{step.name} isn't seen to reward an output that gives the {guess.task}. If they "
                "are for probes alone, write HeldOut(targets=False, labels=lambda batch: ...)"
            )
            is_last = head_on(made, seen) is None  # or a random head may agree with it by chance
            is_rewarded = is_last and search.is_rewarded(guess.task, forward, step)
            guess = Match(guess.task, False, None if is_rewarded else doubt)
        may_ask = (guess is None or guess.doubt) and is_steady and not seen.talks
        if may_ask and (own := search.match_own_targets(step, seen, made)):
            return replace(self._matched(step, seen, forward, output, own), runs_steps=True)
        if guess is None and spec.loss is None:
            objective = Objective(forward, reports_loss=reported_loss(output) is not None)
            head = head_on(made, seen)
            return Finding(replace(objective, head=head), step.name)
        return replace(self._matched(step, seen, forward, output, guess), is_exact=is_steady)

    def _unchecked(self) -> Finding:
        """With no step to go by, a model that reports its loss is its own evidence."""
        if self._usual is None:
            assert self._failure
            raise self._failure
        forward, seen = self._usual
        is_own = self._spec.loss is None and reported_loss(seen.output) is not None
        if is_own and (match := self._search.match(seen, Made(seen))):
            objective = Objective(forward, match.task, reports_loss=True)
            return Finding(objective, "the output's loss", task_doubt=match.doubt)
        return self._assumed(forward, seen.output)

    def _assumed(self, forward: Program, output: Any) -> Finding:
        guess, loss = self._search.guess(output), self._spec.loss
        task, doubt = (guess.task, guess.doubt) if guess else (None, None)
        own_loss = None if loss is None else self._steps()[0]
        objective = Objective(forward, task, own_loss, reported_loss(output) is not None)
        loss_doubt = doubt if objective.loss_source is LossSource.CRITERION else None
        return Finding(
            objective, None, isinstance(loss, str), task_doubt=doubt, loss_doubt=loss_doubt
        )


def _in_a_list(step: Program, data: Any) -> Any:
    return step.run([data])


def _shape(output: Any) -> Any:
    return getattr(main_output(output), "shape", None)
