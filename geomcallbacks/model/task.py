"""How a batch's targets and the model's output line up, and the loss between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomcallbacks.errors import SetupError

from .criteria import Criterion, Kind
from .data.batches import Leaf, segments_of
from .data.layout import Layout
from .data.targets import IGNORE, main_output
from .losses import Loss, at_least_float32

_SCORES_AT_ONCE = 2**24


class Targets(NamedTuple):
    """Those of one micro-batch."""

    scored: Tensor
    """As accuracies and probes take them."""
    exact: Tensor | None
    """Labels or distributions as the loss takes them, ``(examples, positions, columns)``."""


@dataclass(frozen=True, eq=False)
class Task:
    """One way to read targets, and an output against them.

    Attributes:
        where: What the user is told of ``read``, which takes the targets from a batch.
        source, layout: Of the targets and of the output. Class indices have no feature axis.
        output: ``None`` is the main one.
        lead: Positions of the output before the first target. If negative, the reverse.
        position: The only one of the output's that is scored, if there is one target an example.
        mask: Is nonzero at the positions that count.
    """

    where: str
    read: Callable[[Any], Any]
    criterion: Criterion
    source: Layout
    layout: Layout = field(default_factory=Layout)
    output: Leaf | None = None
    shift: bool = False
    lead: int = 0
    position: int | None = None
    ignored: int = IGNORE
    mask: Leaf | None = None

    @property
    def kind(self) -> Kind:
        return self.criterion.kind

    @property
    def is_soft(self) -> bool:
        """Whether each target is a distribution over the classes."""
        return self.kind is Kind.CLASSES and self.source.features is not None

    def __str__(self) -> str:
        parts = [
            f"{'distributions over ' * self.is_soft}{self.kind.value} from {self.where}",
            self.shift and "shifted by one",
            self.position is not None and f"at the {'last' if self.position else 'first'} position",
            self.ignored != IGNORE and f"ignoring {self.ignored}",
            self.mask and f"where batch{self.mask}",
            self.output and f"against output{self.output}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def targets(self, data: Any, count: int) -> Targets:
        return self.arranged(torch.as_tensor(self.read(data)), data, count)

    def arranged(self, raw: Tensor, data: Any, count: int) -> Targets:
        """The targets, from what ``read`` gave."""
        segments = segments_of(data)
        are_indices = self.kind is Kind.CLASSES and not self.is_soft
        filler = IGNORE if are_indices else torch.nan
        raw = raw.long() if are_indices else raw if raw.is_floating_point() else raw.float()
        found = self.source.states(raw, count, segments, filler) if raw.ndim else None
        if found is None or len(found) != count:
            raise SetupError(
                f"A batch of {count} examples has targets of shape {tuple(raw.shape)}. "
                "Return one row per example from HeldOut(targets=...), or pass targets=False."
            )
        if self.kind is Kind.VALUES and raw.ndim > 3:
            found = found.reshape(count, 1, -1)
        found = (
            found.clone()
            if self.kind is Kind.VALUES
            else found.where(found != self.ignored, filler)
        )
        if self.mask:
            layout = Layout(self.source.examples, None, self.source.fold)
            found = found.where(layout.states(self.mask(data), count, segments) != 0, filler)
        found = pad(found, (0, 0, self.lead, 0), value=filler) if self.lead else found
        found = pad(found[:, 1:], (0, 0, 0, 1), value=filler) if self.shift else found
        if self.kind is Kind.VALUES:
            return Targets(found, None)
        if are_indices:
            return Targets(found[..., 0], None)
        if self.kind is Kind.LABELS:
            return Targets((found > 0.5).long().where(~found.isnan(), IGNORE).flatten(1), found)
        return Targets(found.argmax(-1).where(found.sum(-1) > 0, IGNORE), found)

    def scores(self, output: Any, data: Any, targets: Targets) -> Tensor:
        """The output as ``(examples, positions, columns)``, as the criterion takes it."""
        found = self.tensor_in(output)
        like = targets.scored if targets.exact is None else targets.exact
        if found is not None and found.is_floating_point():
            states = self.layout.states(found, len(like), segments_of(data))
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
        return main_output(output) if self.output is None else self.output(output)

    def logits(self, scores: Tensor) -> Tensor:
        """Lined up with the scored targets. A yes-or-no label has a single logit."""
        if self.criterion.takes_probabilities:
            scores = at_least_float32(scores)
            info = torch.finfo(scores.dtype)
            logs = scores.clamp_min(info.tiny).log()
            is_binary = self.kind is Kind.LABELS
            scores = logs - (-scores.clamp_max(1 - info.eps / 2)).log1p() if is_binary else logs
        return scores.flatten(1)[..., None] if self.kind is Kind.LABELS else scores

    def loss(self, scores: Tensor, targets: Targets) -> Loss:
        scored, exact = targets
        if self.kind is Kind.CLASSES:
            given = scored.flatten() if exact is None else exact.nan_to_num(0).flatten(0, 1)
            each = self._by_row(scores.flatten(0, 1), given)
        else:
            scores = at_least_float32(scores)
            given = (scored if exact is None else exact).to(scores.dtype)
            each = self.criterion.each(scores, given.nan_to_num(0)).where(~given.isnan(), 0)
        return Loss(each.sum(), self.weight(targets).to(each.device))

    def _by_row(self, scores: Tensor, given: Tensor) -> Tensor:
        """In chunks: over a large vocabulary, the softmax would hold two more copies of them."""
        rows = max(1, _SCORES_AT_ONCE // scores.shape[1])
        if len(scores) <= rows or scores.requires_grad:  # a graph would keep every chunk
            return self.criterion.each(at_least_float32(scores), given)
        return torch.cat(list(map(self._by_row, scores.split(rows), given.split(rows))))

    def weight(self, targets: Targets) -> Tensor:
        """What the criterion's mean divides by."""
        scored = targets.scored
        counts = ~scored.isnan() if scored.is_floating_point() else scored != IGNORE
        by_class = self.criterion.options.get("weight")
        if by_class is None or self.kind is not Kind.CLASSES or self.is_soft:
            return counts.sum()
        return by_class.to(scored.device)[scored.clamp_min(0)].where(counts, 0).sum()
