"""The two kinds of head that make an induction circuit."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from typing_extensions import Unpack

from geomcallbacks.errors import NotApplicableError, SetupError
from geomcallbacks.functional import Estimate
from geomcallbacks.functional.attention import Attended
from geomcallbacks.model.activations.layers import Layers
from geomcallbacks.model.activations.tracing import OUTPUT, Site
from geomcallbacks.model.bound import Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.huggingface import pretrained_models
from geomcallbacks.monitor.measuring import Reading

from .base import MeasuringCallback, Options
from .head_scores import CHANCE, PREFIX, PREVIOUS, HeadScores
from .shared_pass import SharedPass

_FEW_QUERIES = 30
_NO_QUERIES = {
    PREVIOUS: "no sequence has two tokens",
    PREFIX: "no token occurs twice in a sequence; add a group of functional.repeated_tokens(...)",
}
_NO_ATTENTION = (
    "Found no self-attention in {}. AttentionPatterns sees scaled_dot_product_attention, "
    "nn.MultiheadAttention, a softmax over (..., positions, positions) and Hugging Face models."
)


class AttentionPatterns(MeasuringCallback):
    """Each head's previous-token and prefix-matching score, and the highest of each.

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

    works_alone = runs_on_all_ranks = True

    def __init__(
        self,
        held_out: HeldOut | None = None,
        *,
        layers: Layers | None = None,
        tokens: Callable[..., Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(held_out, **options)
        if tokens is not None and not callable(tokens):
            raise SetupError(f"tokens must be a function of the batch, not {tokens!r}.")
        self.layers, self.tokens = layers, tokens

    def prepare(self, subject: Subject) -> str:
        if self.layers is None and _has_encoder_and_decoder(subject):
            raise NotApplicableError(
                "An encoder and a decoder see different tokens. Name the self-attention of one "
                "with AttentionPatterns(layers=...), and for the decoder give tokens=... too."
            )
        group = subject.groups[self.groups[0]]
        for sites in self._candidates(subject):
            if heads := HeadScores(subject, group, sites, self.tokens).rehearse():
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

    def keys(self, group: str) -> list[str]:
        overall = [*self._metrics, CHANCE] if PREFIX in self._metrics else self._metrics
        return [f"{metric}/{group}" for metric in overall] + [
            f"{metric}_heads/{group}/{layer}/{head}"
            for metric in self._metrics
            for layer, count in self._heads.items()
            for head in range(count)
        ]

    def request(self, shared: SharedPass) -> None:
        shared.request(HeadScores, self._sites, self.tokens)

    def measure(self, shared: SharedPass) -> Iterator[Reading]:
        sums, group = shared.result(HeadScores, self._sites, self.tokens).sums, shared.group.name
        for metric in self._metrics:
            scores = {
                f"{metric}_heads/{group}/{layer}/{head}": score
                for layer in self._heads
                for head, score in enumerate(_estimates(sums.get((metric, layer)), metric))
            }
            yield f"{metric}/{group}", _highest(list(scores.values()))
            yield from scores.items()
        if PREFIX in self._metrics:
            yield f"{CHANCE}/{group}", _estimates(sums[CHANCE, self._sites[0].name], PREFIX)[0]

    def _candidates(self, subject: Subject) -> Iterator[Sequence[Site]]:
        """A model without blocks has its attention in a child, or in its own forward."""
        for layers in (None, "*", OUTPUT) if self.layers is None else (self.layers,):
            try:
                yield [site for site in subject.layers.select(layers) if not site.is_input]
            except SetupError:
                if self.layers is not None:
                    raise


def _has_encoder_and_decoder(subject: Subject) -> bool:
    outermost = pretrained_models(subject.model)[:1]
    return any(getattr(model.config, "is_encoder_decoder", False) for model in outermost)


def _estimates(sums: Attended | None, metric: str) -> list[Estimate]:
    if sums is None:
        raise SetupError(
            "This group lacks the token ids, or skips a layer, that the first one has. Give it an "
            "AttentionPatterns of its own."
        )
    queries = int(sums.queries)
    if not queries:
        return [Estimate.gap(_NO_QUERIES[metric])] * len(sums.total)
    note = f"a mean over only {queries} positions" if queries < _FEW_QUERIES else None
    return [
        Estimate(score, note) if math.isfinite(score) else Estimate.gap("attention is not finite")
        for score in sums.score.tolist()
    ]


def _highest(scores: Sequence[Estimate]) -> Estimate:
    """Unknown if any head's is."""
    return next((score for score in scores if math.isnan(score)), max(scores))
