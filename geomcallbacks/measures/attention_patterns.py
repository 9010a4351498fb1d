"""The two kinds of head that make an induction circuit."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geomcallbacks.checks import require
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import Collector, SharedPass
from geomcallbacks.errors import NotApplicableError, SetupError, UnmeasurableError
from geomcallbacks.functional import Estimate, NoteKind, prefix_matching, previous_token
from geomcallbacks.functional.attention import Attended, even_attention
from geomcallbacks.functional.estimate import MORE_EXAMPLES
from geomcallbacks.functional.tensors import NOT_FINITE
from geomcallbacks.model import Activation, BoundModel, Group, Layers, MicroBatch, Ranks, Site
from geomcallbacks.model.activations.attention import AttentionWatch
from geomcallbacks.model.activations.tracing import OUTPUT, hooked
from geomcallbacks.model.data.batches import fields_of, first_tensor
from geomcallbacks.model.huggingface import plain_attention, pretrained_models
from geomcallbacks.model.parallel.engines import WAY_OUT

from .base import BaseMeasure

PREVIOUS, PREFIX, CHANCE = "previous_token", "prefix_matching", "prefix_matching_chance"
_FEW_QUERIES = 30
_FEW = NoteKind("few_queries", "a mean over only {queries} positions", MORE_EXAMPLES)
_NOT_FINITE = NoteKind("attention_not_finite", "attention is not finite", NOT_FINITE.remedy)
_NO_QUERIES = {
    PREVIOUS: NoteKind("one_token", "no sequence has two tokens", "Use longer sequences."),
    PREFIX: NoteKind(
        "no_repeats",
        "no token occurs twice in a sequence",
        "Add a group of functional.repeated_tokens(...).",
        inline=True,
    ),
}
_NO_ATTENTION = (
    "Found no self-attention in {}. AttentionPatterns sees scaled_dot_product_attention, "
    "nn.MultiheadAttention, a softmax over (..., positions, positions) and Hugging Face models."
)


@dataclass(eq=False, kw_only=True)
class AttentionPatterns(BaseMeasure):
    """Scores each attention head as a previous-token head and as an induction head.

    ``previous_token`` is the mean attention to the position before. ``prefix_matching`` is the
    mean attention, from a token that has occurred before, to the tokens that followed it then.
    ``prefix_matching_chance`` is what a causal head with even attention would score on that.

    Args:
        layers: Names, globs or types of modules that have self-attention somewhere inside.
            Defaults to the repeated blocks.
        tokens: ``tokens(batch)`` returns the ``(examples, positions)`` ids that the model sees.
            Defaults to ``input_ids``, or the batch's first tensor if that holds integers.
            Without any, only ``previous_token`` is recorded.
    """

    layers: Layers | None = None
    tokens: Callable[..., Any] | None = None

    works_alone = runs_on_all_ranks = True

    def check_settings(self) -> None:
        is_function = self.tokens is None or callable(self.tokens)
        require("tokens", self.tokens, is_function, "a function of the batch")

    def prepare(self) -> str:
        if self.layers is None and _has_encoder_and_decoder(self.model):
            raise NotApplicableError(
                "An encoder and a decoder see different tokens. Name the self-attention of one "
                "with AttentionPatterns(layers=...), and for the decoder give tokens=... too."
            )
        if self.model.layers.split:
            raise UnmeasurableError(f"Each rank has only some of the heads. {WAY_OUT}")
        group = next(iter(self.groups.values()))
        for sites in self._candidates():
            if heads := HeadScores(self.model, group, sites, self.tokens).count_heads():
                break
        else:
            where = "the model" if self.layers is None else f"layers={self.layers!r}"
            raise NotApplicableError(_NO_ATTENTION.format(where))
        self._sites = tuple(site for site in sites if (PREVIOUS, site.name) in heads)
        self._heads = {site.name: heads[PREVIOUS, site.name] for site in self._sites}
        has_tokens = any(metric == PREFIX for metric, _ in heads)
        self._metrics = [PREVIOUS, PREFIX] if has_tokens else [PREVIOUS]
        first, *others = self._heads
        found = f"{sum(self._heads.values())} heads in {' to '.join([first, *others[-1:]])}"
        return found if has_tokens else f"{found}; no prefix matching, since there are no token ids"

    def metric_names(self, group: Group) -> list[str]:
        overall = [*self._metrics, CHANCE] if PREFIX in self._metrics else self._metrics
        heads = [f"{layer}/{head}" for layer, count in self._heads.items() for head in range(count)]
        return overall + [f"{metric}_heads/{head}" for metric in self._metrics for head in heads]

    def collect(self, shared: SharedPass) -> None:
        shared.request(HeadScores, self._sites, self.tokens)

    def compute(self, shared: SharedPass) -> Readings:
        sums = shared.result(HeadScores, self._sites, self.tokens).parts
        for metric in self._metrics:
            scores = {
                f"{metric}_heads/{layer}/{head}": score
                for layer in self._heads
                for head, score in enumerate(_estimates(sums.get((metric, layer)), metric))
            }
            yield metric, _highest(list(scores.values()))
            yield from scores.items()
        if PREFIX in self._metrics:
            yield CHANCE, _estimates(sums[CHANCE, self._sites[0].name], PREFIX)[0]

    def _candidates(self) -> Iterator[Sequence[Site]]:
        """Yields the layers to search in turn: the blocks, the children, and the whole model."""
        for layers in (None, "*", OUTPUT) if self.layers is None else (self.layers,):
            try:
                yield [site for site in self.model.layers.select(layers) if not site.is_input]
            except SetupError:
                if self.layers is not None:
                    raise


def _has_encoder_and_decoder(model: BoundModel) -> bool:
    outermost = pretrained_models(model.module)[:1]
    return any(getattr(model.config, "is_encoder_decoder", False) for model in outermost)


def _estimates(sums: Attended | None, metric: str) -> list[Estimate]:
    if sums is None:
        raise SetupError(
            "This group lacks the token ids, or skips a layer, that the first one has. Give it an "
            "AttentionPatterns of its own."
        )
    queries = int(sums.queries)
    if not queries:
        return [Estimate.gap(_NO_QUERIES[metric]())] * len(sums.total)
    note = _FEW(queries=queries) if queries < _FEW_QUERIES else None
    return [
        Estimate(score, note) if math.isfinite(score) else Estimate.gap(_NOT_FINITE())
        for score in sums.score.tolist()
    ]


def _highest(scores: Sequence[Estimate]) -> Estimate:
    """Returns the highest score, or a gap if any head has one."""
    return next((score for score in scores if math.isnan(score)), max(scores))


@dataclass(eq=False)
class HeadScores(Collector):
    """Collects sums by metric and layer, with the heads of each of a layer's attentions in turn."""

    layers: Sequence[Site]
    tokens: Callable[..., Any] | None

    # Another attention kernel rounds differently, which other callbacks' values must not depend on.
    needs_forward = False

    def finish(self, ranks: Ranks) -> None:
        model = self.model
        with model.isolated(), plain_attention(model.module):
            for batch in model.micro_batches(self.group.name, ranks.rank, ranks.size):
                self._run(batch)

    def count_heads(self) -> dict[tuple[str, str], int]:
        """Returns how many heads each metric and layer has, from one micro-batch."""
        with self.model.isolated(), plain_attention(self.model.module):
            self._run(next(self.model.micro_batches(self.group.name)))
        return {key: len(sums.total) for key, sums in self.parts.items()}

    def merge(self, state: Any) -> None:
        for key, sums in state.items():
            self._add(key, sums)

    def _run(self, batch: MicroBatch) -> None:
        watch = AttentionWatch(self.model.module, batch.examples)
        tokens = self._find_tokens(batch.data)
        found: dict[Site, list[dict[str, Attended]]] = {site: [] for site in self.layers}

        def enter(site: Site, _: Any = None) -> None:
            watch.open[site] = []

        def leave(activation: Activation) -> None:
            for weights in watch.open.pop(activation.site, ()):
                found[activation.site].append(_scores(weights, tokens, activation))

        with ExitStack() as stack:
            for site in self.layers:
                if site.module is None:
                    enter(site)
                else:
                    stack.enter_context(hooked(site.module, True, partial(enter, site)))
            stack.enter_context(watch.watching())
            self.model.run(batch, self.layers, leave)
        for site, calls in found.items():
            for metric, first in calls[0].items() if calls else ():
                totals = torch.cat([call[metric].total for call in calls])
                self._add((metric, site.name), Attended(totals, first.queries))

    def _add(self, key: tuple[str, str], more: Attended) -> None:
        if key in self.parts:
            more = Attended(*(a + b.to(a) for a, b in zip(self.parts[key], more, strict=True)))
        self.parts[key] = more

    def _find_tokens(self, data: Any) -> Tensor | None:
        if self.tokens is not None:
            if not _are_tokens(tokens := self.tokens(data)):
                raise SetupError("tokens(batch) must return (examples, positions) integers.")
        elif not _are_tokens(tokens := (fields_of(data) or {}).get("input_ids")):
            tokens = first_tensor(data)
        return tokens.clone() if _are_tokens(tokens) else None  # the model may write to its batch


def _are_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()


def _scores(weights: Tensor, tokens: Tensor | None, activation: Activation) -> dict[str, Attended]:
    shape = (len(weights), weights.shape[-1])
    masks = (
        mask.to(weights.device)
        for mask in reversed(activation.masks.values())
        if mask.shape == shape
    )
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
