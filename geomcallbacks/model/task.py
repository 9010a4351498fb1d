"""How a batch's targets and the model's output line up, and the usual loss between them.

Classes are ``(examples, positions)`` integers and real values ``(examples, positions, outputs)``,
with a single position when there is one target per example. Yes-or-no labels are classes, with a
position for each label.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import pad

from geomcallbacks.errors import SetupError

from .data.batches import Leaf, fields_of, first_tensor, plain, segments_of
from .data.layout import Layout

_SCORES_AT_ONCE = 2**24
IGNORE = -100
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


class TargetKind(Enum):
    """Names the kinds of target, in the words that the user is shown."""

    CLASSES = "classes"
    LABELS = "yes-or-no labels"
    VALUES = "real values"


CRITERIA = {
    TargetKind.CLASSES: "cross-entropy",
    TargetKind.LABELS: "binary cross-entropy",
    TargetKind.VALUES: "mean squared error",
}


class Loss(NamedTuple):
    """Holds a micro-batch's loss as a sum and a count, so that unequal batches add up correctly."""

    total: Tensor
    weight: Tensor


class Targets(NamedTuple):
    """Holds the targets of one micro-batch."""

    scored: Tensor
    """As accuracies and probes take them."""
    exact: Tensor | None
    """Labels or distributions as the loss takes them, ``(examples, positions, columns)``."""


@dataclass(frozen=True, eq=False)
class Task:
    """Reads targets from a batch, and lines an output up with them.

    Attributes:
        where: What the user is told of ``read``, which takes the targets from a batch.
        source, layout: Of the targets and of the output. Class indices have no feature axis.
        output: Takes the scores from the model's output. ``None`` takes the main tensor.
        lead: Positions of the output before the first target. If negative, the reverse.
        position: The only one of the output's that is scored, if there is one target an example.
        mask: Is nonzero at the positions that count.
        takes_probabilities: Whether the output has been through a softmax or a sigmoid.
        class_weights: Those of the user's loss, by whose sum its mean divides.
        is_resized: Whether the output has fewer pixels than the targets.
        head: Makes logits of the output, which is hidden states where the step never forms them.
        is_joint: Whether its positions are the parts of one answer, such as the ends of a span.
        is_derived: Whether ``read`` has to run the step, which computes the targets.
    """

    where: str
    read: Callable[[Any], Any]
    kind: TargetKind
    source: Layout
    layout: Layout = field(default_factory=Layout)
    output: Callable[[Any], Any] | None = None
    shift: bool = False
    lead: int = 0
    position: int | None = None
    ignored: int = IGNORE
    mask: Leaf | None = None
    takes_probabilities: bool = False
    class_weights: Tensor | None = None
    is_resized: bool = False
    head: nn.Module | None = None
    is_joint: bool = False
    is_derived: bool = False

    @property
    def is_soft(self) -> bool:
        """Whether each target is a distribution over the classes."""
        return self.kind is TargetKind.CLASSES and self.source.features is not None

    def __str__(self) -> str:
        parts = [
            f"{'distributions over ' * self.is_soft}{self.kind.value} from {self.where}",
            self.shift and "shifted by one",
            self.position is not None and f"at the {'last' if self.position else 'first'} position",
            self.ignored != IGNORE and f"ignoring {self.ignored}",
            self.mask and f"where batch{self.mask}",
            isinstance(self.output, Leaf) and f"against output{self.output}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def targets(self, raw: Any, data: Any, count: int) -> Targets:
        """Arranges what ``read`` gave for a batch of ``count`` examples."""
        raw, segments = plain(torch.as_tensor(raw)), segments_of(data)
        are_indices = self.kind is TargetKind.CLASSES and not self.is_soft
        filler = IGNORE if are_indices else torch.nan
        raw = raw.long() if are_indices else raw if raw.is_floating_point() else raw.float()
        found = self.source.states(raw, count, segments, filler) if raw.ndim else None
        if found is None or len(found) != count:
            raise SetupError(
                f"A batch of {count} examples has targets of shape {tuple(raw.shape)}. "
                "Return one row per example from HeldOut(targets=...), or pass targets=False."
            )
        if self.kind is TargetKind.VALUES and raw.ndim > 3:
            found = found.reshape(count, 1, -1)
        is_kept = self.kind is TargetKind.VALUES
        found = found.clone() if is_kept else found.where(found != self.ignored, filler)
        if self.mask:
            layout = Layout(self.source.examples, None, self.source.order)
            found = found.where(layout.states(plain(self.mask(data)), count, segments) != 0, filler)
        found = pad(found, (0, 0, self.lead, 0), value=filler) if self.lead else found
        found = pad(found[:, 1:], (0, 0, 0, 1), value=filler) if self.shift else found
        if self.kind is TargetKind.VALUES:
            return Targets(found, None)
        if are_indices:
            return Targets(found[..., 0], None)
        if self.kind is TargetKind.LABELS:
            return Targets((found > 0.5).long().where(~found.isnan(), IGNORE).flatten(1), found)
        return Targets(found.argmax(-1).where(found.sum(-1) > 0, IGNORE), found)

    def scores(self, output: Any, data: Any, targets: Targets) -> Tensor:
        """Arranges the output as ``(examples, positions, columns)``."""
        found = self.tensor_in(output)
        like = targets.scored if targets.exact is None else targets.exact
        if found is not None and found.is_floating_point():
            states = plain(found)
            if self.is_resized:
                size = self.read(data).shape[-2:]
                states = functional.interpolate(states, size, mode="bilinear")
            states = self.layout.states(states, len(like), segments_of(data))
            states = states if self.position is None else states[:, self.position, None]
            if like.ndim == 2 and states.shape[:2] == like.shape and states.shape[2] > 1:
                return states
            if like.ndim == 3 and len(states) == len(like) and states.numel() == like.numel():
                return states.reshape(like.shape)
        shown = "no tensor" if found is None else f"{found.dtype} of shape {tuple(found.shape)}"
        raise SetupError(
            f"The model's output ({shown}) doesn't fit targets of shape "
            f"{tuple(targets.scored.squeeze(1).shape)}. Return logits for every target with "
            "HeldOut(forward=lambda module, batch: module(*batch)), pick the targets with "
            "HeldOut(targets=lambda batch: batch[-1]), or pass HeldOut(targets=False)."
        )

    def tensor_in(self, output: Any) -> Tensor | None:
        return (self.output or main_output)(output)

    def logits(self, scores: Tensor) -> Tensor:
        """Lines the scores up with the scored targets. A yes-or-no label has a single logit."""
        scores = self._logits(scores)
        return scores.flatten(1)[..., None] if self.kind is TargetKind.LABELS else scores

    def best(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the largest logit and its class, at each position."""
        if self.head is None:
            return class_logits(self.logits(scores)).max(-1)
        parts = [self.head(rows).max(-1) for rows in scores.flatten(0, 1).split(self._rows(scores))]
        tops, classes = (
            torch.cat(each).view(scores.shape[:2]) for each in zip(*parts, strict=True)
        )
        return tops, classes

    def classes(self, scores: Tensor) -> int:
        return self.logits(scores[:1, :1]).shape[-1]

    def loss(self, scores: Tensor, targets: Targets) -> Loss:
        """Computes the usual loss for its kind of targets."""
        scored, exact = targets
        if self.kind is TargetKind.CLASSES:
            given = scored.flatten() if exact is None else exact.nan_to_num(0).flatten(0, 1)
            total = self._cross_entropy(scores.flatten(0, 1), given)
        else:
            scores = at_least_float32(self._logits(scores))
            given = (scored if exact is None else exact).to(scores.dtype)
            is_binary = self.kind is TargetKind.LABELS
            each = functional.binary_cross_entropy_with_logits if is_binary else functional.mse_loss
            total = (
                each(scores, given.nan_to_num(0), reduction="none").where(~given.isnan(), 0).sum()
            )
        return Loss(total, self.weight(targets).to(total.device))

    def weight(self, targets: Targets) -> Tensor:
        """Returns what a mean over these targets divides by."""
        scored = targets.scored
        counts = ~scored.isnan() if scored.is_floating_point() else scored != IGNORE
        if self.class_weights is None or self.is_soft:
            return counts.sum()
        return self.class_weights.to(scored.device)[scored.clamp_min(0)].where(counts, 0).sum()

    def _logits(self, scores: Tensor) -> Tensor:
        if not self.takes_probabilities:
            return self.head(scores) if self.head else scores
        scores = at_least_float32(scores)
        info = torch.finfo(scores.dtype)
        logs = scores.clamp_min(info.tiny).log()
        is_binary = self.kind is TargetKind.LABELS
        return logs - (-scores.clamp_max(1 - info.eps / 2)).log1p() if is_binary else logs

    def _rows(self, scores: Tensor) -> int:
        columns = (
            self._logits(scores.flatten(0, -2)[:1]).shape[-1] if self.head else scores.shape[-1]
        )
        return max(1, _SCORES_AT_ONCE // columns)

    def _cross_entropy(self, scores: Tensor, given: Tensor) -> Tensor:
        """Sums it in chunks, since a softmax over a large vocabulary makes two more copies."""
        if len(scores) > (rows := self._rows(scores)) and not scores.requires_grad:
            chunks = map(self._cross_entropy, scores.split(rows), given.split(rows))
            return torch.stack(list(chunks)).sum()
        logits = at_least_float32(self._logits(scores))
        weights = None if self.class_weights is None else self.class_weights.to(logits)
        return functional.cross_entropy(logits, given, weights, reduction="none").sum()


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def are_zero_or_one(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1) | (values == IGNORE) | values.isnan()).all())


def has_target(targets: Tensor) -> Tensor:
    """Returns which of the ``(examples, positions)`` are neither padding nor ignored."""
    return ~targets.isnan().any(-1) if targets.is_floating_point() else targets != IGNORE


def main_output(output: Any) -> Tensor | None:
    """Returns the output itself, its ``logits``, or its first element that isn't a scalar loss."""
    logits = (fields_of(output) or {}).get("logits", getattr(output, "logits", None))
    return logits if isinstance(logits, Tensor) else first_tensor(output)


def class_logits(logits: Tensor) -> Tensor:
    """Returns one column for each class: a single logit z becomes (0, z)."""
    return pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
