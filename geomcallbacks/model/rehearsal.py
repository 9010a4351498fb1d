"""Trying the model on each group before training, to learn its task, its sites and their axes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError, UnmeasurableError

from .activations.axes import examples_interact, settle_axes
from .activations.batch_padding import padding_in
from .activations.padding import Masks, PaddingWatch
from .activations.tracing import OUTPUT, Trace, traced
from .data.batches import segments_of
from .data.layout import Layout
from .data.sampling import Drawn
from .data.targets import main_output, stacked
from .evidence.finding import GIVE_FORWARD, GIVE_LOSS, GIVE_TARGETS, Finding
from .evidence.inference import Inference, usual_forward
from .evidence.reuse import holds_for
from .evidence.task_checks import (
    as_probe_labels,
    predicts_next_token,
    why_ambiguous,
    why_answer_shows,
    why_misfit,
)
from .group import Group
from .huggingface import count_positions_from_mask, hide_padding, takes_positions
from .isolation.kinds import is_native
from .isolation.tensors import again_if_locked
from .objective import MicroBatch, Program
from .runner import Runner, explained

_COUPLING = 0.01  # relative; above the rounding of bf16
_ROUNDINGS = 64  # by which a kernel that adds in any order may differ from itself
_INTERACT = (
    "the examples of a batch affect each other, as if its first axis were time. Give HeldOut a "
    "Dataset with the collate_fn that makes such batches"
)


@dataclass
class Pass:
    """One traced run of a forward pass."""

    trace: Trace
    masks: Masks
    output: Any


class Rehearsal:
    """Of one group. ``earlier`` is what was found for the one before it.

    Attributes:
        is_causal: Whether each position's target is the next position's input.
    """

    def __init__(
        self, runner: Runner, padding: PaddingWatch, name: str, earlier: Finding | None
    ) -> None:
        if not sum(drawn.examples for drawn in runner.drawn[name]):
            raise SetupError(f"Group {name!r} has no examples. Give it some, or leave it out.")
        self._runner, self._padding, self._name = runner, padding, name
        self._index, self._first = list(runner.drawn).index(name), runner.drawn[name][0]
        self._interact = False
        usual = found = failure = None
        try:
            with (
                runner.rehearsing(),
                explained(f"Preparing a batch of group {name!r}", "collate_fn=..."),
            ):
                data = runner.on_device(self._first, 0, self._index)
            usual = usual_forward(runner, data)
            found = self._settled(usual)
        except UnmeasurableError:
            raise
        except SetupError as error:
            failure = error
        site = found and found.trace.sites.get(OUTPUT)
        hint = site.layout if site else Layout()
        if found and site and found.trace.widths[OUTPUT] == 1 and site.width > 1:
            hint = replace(hint, features=None)  # a single logit was squeezed away
        is_alike = earlier and usual and earlier.objective.forward.name == usual.name
        if earlier and found and is_alike and holds_for(name, earlier, runner, found.output):
            finding = earlier
        else:
            finding = Inference(runner, name, hint, failure).conclude()
        runner.needs.runs_steps |= finding.runs_steps
        forward = finding.objective.forward
        if found is None or usual is None or forward.name != usual.name:
            found = self._settled(forward)
        self.trace, self.finding = found.trace, finding
        self.group = self._described(finding, found)

    def _settled(self, forward: Program) -> Pass:
        """With every site's axes and masks known."""
        found, count = self._traced(forward, self._first), self._first.examples
        self._require_repeatable(forward, found)
        self._choose_positions(forward)
        with self._runner.rehearsing():
            data = self._runner.on_device(self._first, 0, self._index)
        try:
            larger = self._traced(forward, self._first.with_first_again())
        except Exception:  # it is written for one batch size
            larger = None
        settle_axes(found.trace, larger.trace if larger else None, count, segments_of(data))
        self._larger_masks = larger.masks if larger else {}
        if larger and self._first.larger is None and examples_interact(larger.trace, count):
            again = self._traced(forward, self._first, seed=1).trace.sums
            self._interact = all(torch.equal(again[n], s) for n, s in found.trace.sums.items())
        return found

    def _require_repeatable(self, forward: Program, found: Pass) -> None:
        """A second pass shows what the first has left where no snapshot sees it."""
        native, flags = [k.__name__ for k in self._runner.kinds if is_native(k)], self._runner.flags
        if not flags and (self._index or not native):
            return
        try:
            outputs = found.output, self._traced(forward, self._first).output
        except SetupError:
            if not flags:
                raise
            for flag in flags:  # it guards something that can be done only once
                flag.set(True)
            return
        first, again = map(main_output, outputs)
        if native and first is not None and again is not None and _differ(first, again):
            raise UnmeasurableError(
                "Its output changes from one pass to the next, so it keeps state that can't be put "
                f"back, probably in its {' or '.join(native[:3])}. The trial passes have reached "
                "that state. Change it only in training mode (`if self.training:`)."
            )

    @again_if_locked
    def _traced(self, forward: Program, drawn: Drawn, seed: int = 0) -> Pass:
        runner = self._runner
        try:
            with runner.rehearsing() as writes:
                data = runner.on_device(drawn, seed, self._index)
                with (
                    explained(f"Running {forward.name}", GIVE_FORWARD),
                    traced(runner.module, data) as trace,
                    self._padding.masks(data) as masks,
                ):
                    output = forward.run(data)
        except SetupError as error:
            if runner.needs.older_cudnn_flag or "allow_tf32" not in str(error.__cause__):
                raise
            runner.needs.older_cudnn_flag = True
            return self._traced(forward, drawn, seed)
        runner.lockstep |= writes.saw_collective
        if not writes.written <= runner.needs.written:  # the writes were diverted
            runner.needs.written |= writes.written
            return self._traced(forward, drawn, seed)
        trace.sites.pop(OUTPUT, None)
        trace.record(OUTPUT, None, False, main_output(output))
        return Pass(trace, masks, output)

    def _choose_positions(self, forward: Program) -> None:
        """Ours are used only if, without padding, they are the model's own."""
        runner, outputs = self._runner, []
        if self._index or runner.spec.forward is not None or not takes_positions(runner.module):
            return
        runner.needs.positions_from_mask = False
        for counts in (False, True):
            with runner.rehearsing():
                hide_padding(runner.module)
                if counts:
                    count_positions_from_mask(runner.module)
                try:
                    outputs.append(main_output(forward.run(runner.on_device(self._first, 0, 0))))
                except Exception:
                    return
        own, ours = outputs
        is_same = own is not None and ours is not None and torch.equal(own, ours)
        runner.needs.positions_from_mask = is_same

    def _described(self, finding: Finding, found: Pass) -> Group:
        runner, name, objective = self._runner, self._name, finding.objective
        with runner.rehearsing() as writes:
            with explained(f"Preparing a batch of group {name!r}", GIVE_TARGETS):
                batch = next(runner.batches(name, objective))
                read = [(b.targets, b.labels) for b in runner.batches(name, objective)]
            targets, labels = (stacked(list(each)) for each in zip(*read, strict=True))
            with explained("Computing the loss", GIVE_LOSS):
                coupled = objective.own_loss is not None and self._couples_examples(batch)
                task = objective.task
                is_real = bool(task and torch.as_tensor(task.read(batch.data)).is_floating_point())
                leak = why_answer_shows(runner.module, batch)
        runner.lockstep |= writes.saw_collective
        misfit = why_misfit(batch, found.output, targets)
        if not finding.checked_by and (alone := as_probe_labels(batch, found.trace, targets)):
            return self._described(
                replace(finding, objective=alone, task_doubt=None, loss_doubt=None), found
            )
        if not (finding.checked_by or misfit or finding.task_doubt):
            doubt = why_ambiguous(batch, found.trace, targets)
            finding = replace(finding, task_doubt=doubt, loss_doubt=finding.loss_doubt or doubt)
        if leak:
            finding = replace(finding, task_doubt=leak, loss_doubt=leak)
        self._settle_padding(batch, found)
        self.batch, self.finding = batch, finding
        self.is_causal = predicts_next_token(runner.module, batch)
        examples = sum(drawn.examples for drawn in runner.drawn[name])
        forward_doubt = finding.forward_doubt or (_INTERACT if self._interact else None)
        has_classes = targets is not None and not (misfit or targets.is_floating_point())
        classes = batch.logits(found.output).shape[-1] if has_classes else None
        return Group(
            name=name,
            examples=examples,
            targets=targets,
            labels=labels,
            objective=objective,
            misfit=misfit,
            coupled=coupled,
            checked_by=finding.checked_by,
            forward_doubt=forward_doubt,
            task_doubt=finding.task_doubt,
            loss_doubt=finding.loss_doubt,
            columns=batch.exact.shape[-1] if batch.exact is not None and classes == 1 else 1,
            is_binary=classes in (1, 2),
            gives_probabilities=batch.exact is not None and has_classes and is_real,
        )

    def _settle_padding(self, batch: MicroBatch, found: Pass) -> None:
        readers = dict(padding_in(batch, self._first.axes, found.trace))
        self._padding.in_batch |= readers
        masks: dict[Any, Tensor] = {leaf: read(batch.data) for leaf, read in readers.items()}
        self._padding.settle(found.trace, masks | found.masks, self._larger_masks, batch.examples)

    def _couples_examples(self, batch: MicroBatch) -> bool:
        """A loss of separate examples is the same if each of them is there twice."""
        once = self._runner.fresh_copy(batch).loss()
        try:
            with self._runner.noting_memory():
                twice = self._runner.fresh_copy(batch, [*range(batch.examples)] * 2).loss()
        except Exception:  # it is written for one batch size
            return True
        a, b = (float((loss.total / loss.weight).detach()) for loss in (once, twice))
        return abs(a - b) > _COUPLING * max(abs(a), abs(b))


def _differ(first: Tensor, again: Tensor) -> bool:
    if first.shape != again.shape or not first.is_floating_point():
        return not torch.equal(first, again)
    tolerance = _ROUNDINGS * torch.finfo(first.dtype).eps
    return bool((first - again).norm() > tolerance * first.norm())
