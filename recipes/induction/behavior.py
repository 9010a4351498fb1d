"""What a language model has learned so far: pairs, n-grams, or to use its context."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from geomcallbacks.functional import Estimate

from .ngrams import NGrams

_ORDERS, _COMMONEST = (3, 4), 100
_GENERATED = _LATE_TOKENS = 8


class Behavior:
    """Scores a language model, as the function of a ``Measure``.

    Its batches are inputs, targets and ∞-gram probabilities.
    """

    metrics = (
        "in_context_score",
        "bigram_score",
        "bigram_entropy",
        *(f"ngram_loss/{n}" for n in _ORDERS),
        "ngram_memorization",
        "echolalia",
    )

    def __init__(self, ngrams: NGrams) -> None:
        self._ngrams = ngrams
        self._commonest = {
            n: torch.from_numpy(ngrams.commonest(n, _COMMONEST)).long() for n in _ORDERS
        }

    def __call__(self, net: nn.Module, batches: Sequence[Sequence[Tensor]]) -> dict[str, object]:
        inputs, _, infinigram = (torch.cat(parts) for parts in zip(*batches, strict=True))
        scores, gains = [], []
        for tokens, targets, _ in batches:
            scores.append(self._by_token(net, tokens, targets))
            gains.append(in_context_score(net, tokens, targets, losses=scores[-1][0]))
        losses, bigram_score, bigram_entropy = torch.cat(scores, dim=1)
        by_position = losses.mean(0)
        return {
            "in_context_score": torch.cat(gains).mean(),
            "bigram_score": bigram_score.mean(),
            "bigram_entropy": bigram_entropy.mean(),
            **{
                f"ngram_loss/{n}": last_token_loss(net, ngrams.to(inputs.device))
                for n, ngrams in self._commonest.items()
            },
            "ngram_memorization": rank_correlation(-losses, infinigram),
            "echolalia": echolalia(net, inputs[:, : min(_GENERATED, inputs.shape[1] // 2)]),
            "loss_by_position": {"position": range(1, len(by_position) + 1), "loss": by_position},
        }

    def _by_token(self, net: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the loss, the cross-entropy against the corpus's bigrams, and its least value."""
        predicted = net(inputs).float().log_softmax(-1)
        bigrams = self._ngrams.bigram_distribution(inputs.cpu().numpy())
        expected = torch.from_numpy(bigrams).to(predicted)
        loss = -predicted.gather(-1, targets[..., None])[..., 0]
        entropy = torch.special.entr(expected).sum(-1)
        return torch.stack([loss, -(expected * predicted).sum(-1), entropy])


def in_context_score(net: nn.Module, inputs: Tensor, targets: Tensor, losses: Tensor) -> Tensor:
    """Returns each sequence's loss halfway through the context, minus that a twentieth in.

    Both are on the same tokens, with the earlier ones cut off, so that it doesn't matter how hard
    these are. Without any use of context the score is then 0, and not sampling noise.
    """
    context = inputs.shape[1]
    short, middle = max(1, round(context / 20)), context // 2
    late = range(middle - _LATE_TOKENS // 2, middle + _LATE_TOKENS // 2)
    logits = torch.stack([net(inputs[:, t + 1 - short : t + 1])[:, -1] for t in late], -1)
    early = cross_entropy(logits.float(), targets[:, late], reduction="none")
    return (losses[:, late] - early).mean(1)


def last_token_loss(net: nn.Module, ngrams: Tensor) -> float:
    if not len(ngrams):
        return Estimate.gap("no n-gram of this length occurs twice in the corpus")
    return float(cross_entropy(net(ngrams[:, :-1])[:, -1].float(), ngrams[:, -1]))


def rank_correlation(model: Tensor, reference: Tensor) -> float:
    a, b = (values.double().flatten().cpu().numpy() for values in (model, reference))
    if not np.ptp(a) or not np.ptp(b):
        return Estimate.gap("one of the two models gives every token the same probability")
    return float(spearmanr(a, b).statistic)


def echolalia(net: nn.Module, prompts: Tensor) -> float:
    """Returns the share of greedily generated tokens that repeat the one before.

    It generates as many as the prompts have.
    """
    tokens, length = prompts, prompts.shape[1]
    for _ in range(length):
        top, chosen = net(tokens)[:, -1:].max(-1)
        tokens = torch.cat([tokens, chosen], 1)
    if not top.isfinite().all():
        return Estimate.gap("the model's outputs are not finite")
    return float((tokens[:, length:] == tokens[:, length - 1 : -1]).float().mean())
