"""The collector of attention scores, which has a pass of its own."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError
from geomcallbacks.functional.attention import (
    Attended,
    even_attention,
    prefix_matching,
    previous_token,
)
from geomcallbacks.model.activations.attention import AttentionWatch, plain_attention
from geomcallbacks.model.activations.pooling import Activation
from geomcallbacks.model.activations.tracing import Site, hooked
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.batches import fields_of, first_tensor
from geomcallbacks.model.objective import MicroBatch
from geomcallbacks.model.ranks import Ranks

from .shared_pass import Collector

PREVIOUS, PREFIX, CHANCE = "previous_token", "prefix_matching", "prefix_matching_chance"


class HeadScores(Collector):
    """Sums by metric and layer. A layer that attends several times has all their heads in turn."""

    # Another attention kernel rounds differently, which other callbacks' values must not depend on.
    needs_forward = False

    def __init__(
        self,
        subject: Subject,
        group: Group,
        layers: Sequence[Site],
        tokens: Callable[..., Any] | None,
    ) -> None:
        super().__init__(subject, group)
        self._layers, self._tokens = layers, tokens
        self.sums: dict[tuple[str, str], Attended] = {}

    def finish(self, ranks: Ranks) -> None:
        subject = self.subject
        with subject.isolated(), plain_attention(subject.model):
            for batch in subject.micro_batches(self.group.name, ranks.rank, ranks.size):
                self._run(batch)

    def rehearse(self) -> dict[tuple[str, str], int]:
        """How many heads each metric and layer has, from one micro-batch."""
        with self.subject.isolated(), plain_attention(self.subject.model):
            self._run(next(self.subject.micro_batches(self.group.name)))
        return {key: len(sums.total) for key, sums in self.sums.items()}

    def state(self) -> Any:
        return {key: tuple(sums) for key, sums in self.sums.items()}

    def merge(self, state: Any) -> None:
        for key, sums in state.items():
            self._add(key, Attended(*sums))

    def _run(self, batch: MicroBatch) -> None:
        watch = AttentionWatch(self.subject.model, batch.examples)
        tokens = self._find_tokens(batch.data)
        found: dict[Site, list[dict[str, Attended]]] = {site: [] for site in self._layers}

        def enter(site: Site, _: Any = None) -> None:
            watch.open[site] = []

        def leave(activation: Activation) -> None:
            for weights in watch.open.pop(activation.site, ()):
                found[activation.site].append(_scores(weights, tokens, activation))

        with ExitStack() as stack:
            for site in self._layers:
                if site.module is None:
                    enter(site)
                else:
                    stack.enter_context(hooked(site.module, True, partial(enter, site)))
            stack.enter_context(watch)
            self.subject.run(batch, self._layers, leave)
        for site, calls in found.items():
            for metric, first in calls[0].items() if calls else ():
                totals = torch.cat([call[metric].total for call in calls])
                self._add((metric, site.name), Attended(totals, first.queries))

    def _add(self, key: tuple[str, str], more: Attended) -> None:
        if key in self.sums:
            more = Attended(*(a + b.to(a) for a, b in zip(self.sums[key], more, strict=True)))
        self.sums[key] = more

    def _find_tokens(self, data: Any) -> Tensor | None:
        if self._tokens is not None:
            if not _are_tokens(tokens := self._tokens(data)):
                raise SetupError("tokens(batch) must return (examples, positions) integers.")
        elif not _are_tokens(tokens := (fields_of(data) or {}).get("input_ids")):
            tokens = first_tensor(data)
        return tokens.clone() if _are_tokens(tokens) else None  # the model may write to its batch


def _are_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()


def _scores(weights: Tensor, tokens: Tensor | None, activation: Activation) -> dict[str, Attended]:
    shape = (len(weights), weights.shape[-1])
    masks = (mask.to(weights.device) for mask in reversed(activation.masks) if mask.shape == shape)
    real = next(masks, weights.new_ones(shape, dtype=torch.bool))
    scores = {PREVIOUS: previous_token(weights, real)}
    if tokens is None:
        return scores
    if tokens.shape != shape:
        raise SetupError(
            f"Layer {activation.site.name!r} attends over {shape[1]} positions, but the batch has "
            f"{tokens.shape[1]} tokens. Say which it sees, as in "
            "AttentionPatterns(tokens=lambda batch: batch[0][:, :-1])."
        )
    tokens = tokens.to(weights.device)
    scores[PREFIX] = prefix_matching(weights, tokens, real)
    scores[CHANCE] = prefix_matching(even_attention(real), tokens, real)
    return scores
