"""What all of a group's targets tell about a task that was found on its first micro-batch."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from geomcallbacks.errors import SetupError

from ..activations.tracing import OUTPUT, Trace
from ..data.batches import fields_of, first_tensor
from ..huggingface import pretrained_models, reads_left_to_right
from ..objective import MicroBatch, Objective
from ..task import IGNORE, TargetKind, Targets

_EXAMPLES, _COLUMNS = 4, 3  # for each class


def count_classes(batch: MicroBatch, output: Any) -> int:
    """Returns the number of logits for each target. It raises if the output doesn't fit them."""
    task = batch.objective.task
    assert task and batch.targets is not None
    return task.classes(task.scores(output, batch.data, Targets(batch.targets, batch.exact)))


def why_misfit(batch: MicroBatch, output: Any, targets: Tensor | None) -> str | None:
    if batch.targets is None or targets is None:
        return None
    try:
        classes = max(2, count_classes(batch, output))
    except SetupError as error:
        return str(error)
    if targets.is_floating_point():
        return None
    scored = targets[targets != IGNORE]
    if not 0 <= scored.min() <= scored.max() < classes:
        return (
            f"The targets run from {int(scored.min())} to {int(scored.max())}, but the output has "
            f"{classes} classes. With HeldOut(targets=...), turn ignored positions into -100, or "
            "return floats if they are quantities."
        )
    return None


def as_probe_labels(batch: MicroBatch, trace: Trace, targets: Tensor | None) -> Objective | None:
    """Returns the objective without its task, if the output is an embedding and no head's."""
    objective = batch.objective
    if objective.loss or not _is_wide(batch, trace, targets):
        return None
    last = trace.last_leaves.get(trace.sites[OUTPUT].origin.depth)
    if last is None or isinstance(last, nn.Softmax | nn.LogSoftmax):
        return None
    return replace(objective, task=None, labels=objective.labels or objective.task)


def why_ambiguous(batch: MicroBatch, trace: Trace, targets: Tensor | None) -> str | None:
    has_vocabulary = any(isinstance(site.module, nn.Embedding) for site in trace.sites.values())
    if has_vocabulary or batch.objective.loss or not _is_wide(batch, trace, targets):
        return None
    return (
        f"the output has {trace.sites[OUTPUT].width} columns for far fewer classes. If it is an "
        "embedding, write HeldOut(labels=lambda batch: ...). If not, give HeldOut the loss"
    )


def why_answer_shows(model: nn.Module, batch: MicroBatch) -> str | None:
    """Returns whether a language model can read the tokens that it is asked for."""
    tokens, targets = (fields_of(batch.data) or {}).get("input_ids"), batch.targets
    if not pretrained_models(model) or reads_left_to_right(model) or targets is None:
        return None
    if not isinstance(tokens, Tensor) or tokens.shape != targets.shape:
        return None
    scored = targets != IGNORE
    if not any(scored.any() and (x == targets)[scored].all() for x in (tokens, tokens.roll(-1, 1))):
        return None
    if any(getattr(each.config, "is_encoder_decoder", False) for each in pretrained_models(model)):
        return None
    return (
        "the model reads in both directions, and its inputs hold the tokens that it is asked for. "
        "Mask them with the collate_fn that it was trained with, or measure a causal model"
    )


def predicts_next_token(model: nn.Module, batch: MicroBatch) -> bool:
    """Returns whether the model is a decoder, or its targets are its inputs shifted by one."""
    inputs, targets, task = first_tensor(batch.data), batch.targets, batch.objective.task
    if reads_left_to_right(model):
        return True
    if inputs is None or targets is None or task is None or inputs.ndim != 2:
        return False
    inputs = inputs.T if task.source.examples else inputs
    inputs = inputs[:, :-1] if task.lead == -1 else inputs
    if inputs.shape != targets.shape:
        return False
    follows = (targets[:, :-1] == inputs[:, 1:]) | (targets[:, :-1] < 0)
    return targets.shape[1] > 1 and bool(follows.all() and (targets[:, :-1] >= 0).any())


def _is_wide(batch: MicroBatch, trace: Trace, targets: Tensor | None) -> bool:
    task = batch.objective.task
    if (
        targets is None
        or task is None
        or task.kind is not TargetKind.CLASSES
        or targets.shape[1] > 1
    ):
        return False
    classes = int(targets.max()) + 1
    is_sampled = 1 < classes <= len(targets) / _EXAMPLES and len(targets.unique()) == classes
    return is_sampled and OUTPUT in trace.sites and trace.sites[OUTPUT].width > _COLUMNS * classes
