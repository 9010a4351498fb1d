"""Trying the model on each group before training, to learn its task, its sites and their axes."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomcallbacks.errors import SetupError

from ..activations.axes import examples_interact, settle_axes
from ..activations.layers import Endpoint
from ..activations.padding import PaddingWatch, padding_in
from ..activations.pooling import choose_pool, lines_up
from ..activations.tracing import OUTPUT, Site, Trace
from ..data.batches import copied, leaves_of, plain, segments_of
from ..huggingface import (
    count_positions_from_mask,
    hide_padding,
    pretrained_models,
    takes_positions,
)
from ..objective import Group, MicroBatch
from ..runner import Runner, explained
from ..steps import GIVE_TARGETS, Step
from ..task import IGNORE
from .endpoint import endpoint_of
from .objective_search import Finding, ObjectiveSearch
from .observer import Observer
from .task_checks import (
    as_probe_labels,
    count_classes,
    predicts_next_token,
    why_ambiguous,
    why_answer_shows,
    why_misfit,
)

_COUPLING = 0.01  # relative; above the rounding of bf16
_FEW = 8
_INTERACT = (
    "the examples of a batch affect each other, as if its first axis were time. Give HeldOut a "
    "Dataset with the collate_fn that makes such batches"
)


class DryRun:
    """Inspects one group, unless what was found for the ``earlier`` one holds for it too."""

    trace: Trace
    endpoint: Endpoint
    group: Group
    _doubt: str | None

    def __init__(
        self, runner: Runner, padding: PaddingWatch, name: str, earlier: "DryRun | None"
    ) -> None:
        if not sum(drawn.examples for drawn in runner.drawn[name]):
            raise SetupError(f"Group {name!r} has no examples. Give it some, or leave it out.")
        self._runner, self._padding, self._name = runner, padding, name
        self._observer, self._first = Observer(runner, padding, name), runner.drawn[name][0]
        if not (earlier and self._adopt(earlier)):
            self._inspect()

    def pool(self, site: Site) -> str:
        """Returns what ``pool="auto"`` means for a site."""
        endpoint, output = self.endpoint, self.trace.sites.get(OUTPUT)
        has_pixels = output and output.layout.features == 1 and (output.positions or 0) > 1
        is_dense = bool(has_pixels and endpoint.is_fitted and not endpoint.reconstructs)
        targets = self._batch.targets if self.group.columns == 1 else None
        return choose_pool(site, targets, self._is_causal, endpoint.origin, is_dense)

    def lines_up(self, site: Site) -> bool:
        return self._batch.labels is not None and lines_up(site, self._batch.labels)

    def _inspect(self) -> None:
        runner, padding = self._runner, self._padding
        self._finding = finding = ObjectiveSearch(self._observer).finding()
        self.trace, seen = finding.seen.trace, finding.seen
        runner.talks |= finding.communicates
        larger = self._settle_axes()
        self._choose_positions(finding.objective.forward)
        objective, output = finding.objective, seen.output_of(finding.objective.forward.call)
        with runner.noting_memory(), runner.isolated():
            try:
                self.group = self._described(output)
            except Exception:
                if runner.spec.targets or runner.spec.labels or not objective.loss:
                    raise
                # What we took for targets doesn't hold for every batch. The step's loss does.
                alone = replace(objective, task=None, labels=None, training=None)
                self._finding = replace(finding, objective=alone, confirming=None, task_doubt=None)
                self.group = self._described(output)
        has_task, is_embedding = self.group.kind is not None, self._finding.is_embedding
        self.endpoint = endpoint_of(seen, finding.output, has_task, is_embedding)
        readers = dict(padding_in(self._batch, self._first.axes, self.trace))
        padding.in_batch |= readers
        masks: dict[Any, Tensor] = {leaf: read(self._batch.data) for leaf, read in readers.items()}
        padding.settle(self.trace, masks | seen.masks, larger, self._first.examples)

    def _adopt(self, earlier: "DryRun") -> bool:
        """Takes over its finding, if the same steps do the same with a few of these examples."""
        runner, finding = self._runner, earlier._finding
        if (
            finding.is_by_group
            or earlier.group.misfit
            or _form(earlier._first.data) != _form(self._first.data)
        ):
            return False
        self._finding, self._doubt = finding, earlier._doubt
        self.trace, self.endpoint = earlier.trace, earlier.endpoint
        rows = range(min(_FEW, self._first.examples)) if self._first.can_split else None
        with suppress(Exception), runner.dry_run() as writes:  # inspecting will say what is wrong
            few = runner.fresh_copy(next(runner.batches(self._name, finding.objective)), rows)
            output = few.forward()
            if not (_does_the_same(finding, few) and writes.written <= runner.needs.written):
                return False
            self.group = self._described(output, few, earlier.group.coupled)
            self._padding.in_batch |= dict(padding_in(self._batch, self._first.axes, self.trace))
            return self.group.misfit is None
        return False

    def _settle_axes(self) -> Any:
        """Runs the step on one more example, and returns the masks that it had then."""
        seen, first, larger, self._doubt = self._finding.seen, self._first, None, None
        if (more := first.with_first_again()) is not None:
            with suppress(Exception):  # it is written for one batch size
                forward = self._finding.objective.forward
                larger = self._observer.run(forward, more)
                larger.trace.record(OUTPUT, None, False, forward.main(larger.result.output))
        larger = None if larger and larger.trace.is_in_pieces else larger
        is_batch_first = bool(pretrained_models(self._runner.module))
        trace, segments = larger.trace if larger else None, segments_of(seen.data)
        settle_axes(seen.trace, trace, first.examples, segments, is_batch_first)
        if trace and first.larger is None and examples_interact(trace, first.examples):
            again = self._observer.run(seen.step, seed=1).trace.sums
            if all(torch.equal(x, seen.trace.sums[name]) for name, x in again.items()):
                self._doubt = _INTERACT
        return larger.masks if larger else {}

    def _choose_positions(self, forward: Step) -> None:
        """Decides to supply ``position_ids`` if, without padding, ours change nothing."""
        runner, outputs = self._runner, []
        if self._observer.index or runner.spec.forward or not takes_positions(runner.module):
            return
        for counts in (False, True):
            with suppress(Exception), runner.dry_run():
                hide_padding(runner.module)
                if counts:
                    count_positions_from_mask(runner.module)
                result = forward.run(runner.on_device(self._first, 0, 0))
                outputs.append(plain(forward.main(result.output)))
        runner.needs.positions_from_mask = len(outputs) == 2 and torch.equal(*outputs)

    def _described(
        self, output: Any, few: MicroBatch | None = None, coupled: bool | None = None
    ) -> Group:
        """Describes the group by the output of its first batch, or of ``few``. Call isolated."""
        runner, name, finding = self._runner, self._name, self._finding
        objective, task = finding.objective, finding.objective.task
        with explained(f"Reading the targets of group {name!r}", GIVE_TARGETS):
            self._batch = batch = next(runner.batches(name, objective))
            read = [(b.targets, b.labels) for b in runner.batches(name, objective)]
        targets, labels = (_stacked(list(each)) for each in zip(*read, strict=True))
        misfit = why_misfit(few or batch, output, targets)
        has_classes = targets is not None and not (misfit or targets.is_floating_point())
        classes = count_classes(few or batch, output) if has_classes else None
        coupled = self._couples_examples(batch) if coupled is None else coupled
        raw = task.read(batch.data) if task and batch.exact is not None else None
        is_real = raw is not None and torch.as_tensor(raw).is_floating_point()
        leak = why_answer_shows(runner.module, batch)
        if not finding.confirming and (alone := as_probe_labels(batch, self.trace, targets)):
            self._finding = replace(
                finding, objective=alone, is_embedding=True, task_doubt=None, loss_doubt=None
            )
            return self._described(output, few, coupled)
        task_doubt, loss_doubt = leak or finding.task_doubt, leak or finding.loss_doubt
        if not (finding.confirming or misfit or task_doubt):
            task_doubt = why_ambiguous(batch, self.trace, targets)
            loss_doubt = loss_doubt or task_doubt
        self._is_causal = predicts_next_token(runner.module, batch)
        return Group(
            name=name,
            examples=sum(drawn.examples for drawn in runner.drawn[name]),
            targets=targets,
            labels=labels,
            objective=objective,
            misfit=misfit,
            coupled=coupled,
            is_separable=not coupled and all(drawn.can_split for drawn in runner.drawn[name]),
            checked_by=finding.confirming.name if finding.confirming else None,
            forward_doubt=self._doubt,
            task_doubt=task_doubt,
            loss_doubt=loss_doubt,
            columns=batch.exact.shape[-1] if batch.exact is not None and classes == 1 else 1,
            is_binary=classes in (1, 2),
            gives_probabilities=has_classes and is_real,
        )

    def _couples_examples(self, batch: MicroBatch) -> bool:
        """Returns whether the mean loss changes when each example is there twice."""
        runner, finding, step = self._runner, self._finding, batch.objective.loss
        if step is None or step.returns_output or finding.is_usual_loss:
            return False
        if not self._first.can_split:
            return finding.is_embedding
        try:
            with runner.noting_memory():
                rows = [*range(batch.examples)]
                copies = (runner.fresh_copy(batch, each) for each in (rows, 2 * rows))
                losses = [each.loss_in(step, step.run(each.data)) for each in copies]
        except Exception:  # it is written for one batch size
            return True
        a, b = (float((loss.total / loss.weight).detach()) for loss in losses)
        return abs(a - b) > _COUPLING * max(abs(a), abs(b))


def _does_the_same(finding: Finding, batch: MicroBatch) -> bool:
    """Returns whether the steps log the same names for this batch, with the same kind of loss."""
    objective, results = finding.objective, batch.results
    confirming = objective.loss or finding.confirming
    for step in {objective.scoring, confirming} - {objective.forward}:
        results |= {step: step.run(copied(batch.data))} if step else {}
    if objective.scoring and [*results[objective.scoring].logged] != finding.logged:
        return False
    if not (finding.is_usual_loss and confirming and confirming.loss):
        return True
    usual = batch.loss_in(replace(objective.forward, loss=None), results[objective.forward])
    return math.isclose(
        usual.total, batch.loss_in(confirming, results[confirming]).total, rel_tol=_COUPLING
    )


def _form(data: Any) -> list[Any]:
    return [(leaf, tensor.dtype, tensor.ndim) for leaf, tensor in leaves_of(data)]


def _stacked(parts: list[Tensor | None]) -> Tensor | None:
    """Returns the targets of all micro-batches on the CPU, or ``None`` if none of them counts."""
    found = [part.cpu() for part in parts if part is not None]
    if all((part == IGNORE).all() for part in found):
        return None
    filler = torch.nan if found[0].is_floating_point() else IGNORE
    longest, later_axes = max(part.shape[1] for part in found), (0, 0) * (found[0].ndim - 2)
    return torch.cat([pad(p, (*later_axes, 0, longest - p.shape[1]), value=filler) for p in found])
