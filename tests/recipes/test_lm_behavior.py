"""The recipes' measures, each against a closed form or brute force."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from geomrecipes.algorithmic.spelling import IGNORE
from geomrecipes.icl_regression import Tasks
from geomrecipes.icl_regression.behavior import Behavior as RegressionBehavior
from geomrecipes.induction import Induction, Language
from geomrecipes.induction.behavior import Behavior, echolalia, in_context_score
from geomrecipes.induction.ngrams import NGrams
from geomrecipes.induction.text import read_text, tokenize
from geomrecipes.posttraining import DPO, RL
from geomrecipes.posttraining.answers import log_probability, repeated, sample_answers
from geomrecipes.posttraining.objectives import Models
from geomrecipes.posttraining.pass_at_k import ExactPassAtK, SampledPassAtK, estimate_pass_at_k

# Token 300 makes the suffix array work on wide symbols.
CORPUS = np.random.default_rng(0).choice([0, 1, 2, 300], 400).astype(np.int32)


def counts(n):
    return Counter(tuple(CORPUS[i : i + n].tolist()) for i in range(len(CORPUS) - n + 1))


def test_infinigram_backs_off_to_the_longest_known_suffix():
    sequence = [*CORPUS[50:60].tolist(), 7, 1, 2, *CORPUS[-9:].tolist(), 0, 0, 1]
    expected = []
    for end in range(1, len(sequence)):
        for start in range(end + 1):
            context = tuple(sequence[start:end])
            after = {g[-1]: c for g, c in counts(len(context) + 1).items() if g[:-1] == context}
            if after:
                expected.append(after.get(sequence[end], 0) / sum(after.values()))
                break
    found = NGrams(CORPUS, 301).infinigram(np.array(sequence, np.int32))
    assert found == pytest.approx(expected)


def test_commonest_ngrams():
    found = NGrams(CORPUS, 301).commonest(3, 5)
    assert [counts(3)[tuple(row)] for row in found] == [c for _, c in counts(3).most_common(5)]


def test_a_bigram_model_has_the_least_bigram_score():
    ngrams, net = NGrams(CORPUS, 301), nn.Embedding(301, 301).requires_grad_(False)
    net.weight.fill_(-50)
    for pair, count in counts(2).items():
        net.weight[pair] = math.log(count)
    windows = torch.from_numpy(CORPUS.reshape(20, 20)).long()
    inputs, targets = windows[:, :-1], windows[:, 1:]
    own = net(inputs).softmax(-1).gather(-1, targets[..., None])[..., 0]
    found = Behavior(ngrams)(net, [(inputs, targets, own)])
    assert found["bigram_score"] == pytest.approx(float(found["bigram_entropy"]), abs=1e-5)
    assert found["in_context_score"] == pytest.approx(0, abs=1e-6)
    assert found["bigram_entropy"] == pytest.approx(math.log(4), abs=0.05)
    assert found["ngram_memorization"] == pytest.approx(1, abs=0.01)


def test_echolalia():
    prompts, echo = torch.arange(4)[None], nn.Embedding.from_pretrained(torch.eye(4))
    assert echolalia(echo, prompts) == 1
    assert echolalia(nn.Embedding.from_pretrained(torch.eye(4).roll(1, 1)), prompts) == 0


def test_in_context_score_is_what_the_longer_context_saves():
    def knows_after_ten_tokens(tokens):
        logits = torch.zeros(*tokens.shape, 4)
        logits[:, 10:, 0] = 50
        return logits

    tokens = torch.zeros(2, 64, dtype=torch.long)
    losses = -knows_after_ten_tokens(tokens).log_softmax(-1)[..., 0]
    found = in_context_score(knows_after_ten_tokens, tokens, tokens, losses)
    assert found.tolist() == pytest.approx([-math.log(4)] * 2)


def test_names_are_what_recurs_in_the_generated_corpus():
    def repeats(language):
        documents = language.generate(1000, seed=0).reshape(-1, 100).tolist()
        runs = [{tuple(d[i : i + 4]) for i in range(97)} for d in documents]
        return 1 - np.mean([len(distinct) for distinct in runs]) / 97

    assert repeats(Language(5000, idioms=0)) > 0.2 > repeats(Language(5000, names=0, idioms=0))


def test_text_is_the_same_however_it_was_saved(tmp_path):
    pytest.importorskip("tokenizers")
    text = "Un café, s'il vous plaît.\nAnd another.\n" * 20
    windows, wide = tmp_path / "windows.txt", tmp_path / "wide.txt"
    windows.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    wide.write_bytes(text.encode("utf-16"))
    assert read_text(windows, "utf-8-sig") == read_text(wide, "utf-16") == text
    tokens = tokenize(text, 270, 0.9)
    assert np.array_equal(tokens, tokenize(text.replace("é", "e\u0301"), 270, 0.9))
    assert len(tokens) < len(text) and tokens.max() < 270


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("cp1252"), "--model.encoding"),
        ("cafe".encode("utf-16-le"), "NUL characters"),
        (b"", "has 0 tokens"),
        (b"too short", "Give more text"),
    ],
)
def test_unusable_text(tmp_path, content, message):
    pytest.importorskip("tokenizers")
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Induction(text="text", vocabulary=256)


def test_ridge_is_scikit_learns():
    from sklearn.linear_model import Ridge

    tokens, y = Tasks().sample(3, np.random.default_rng(0))
    found = Tasks().ridge(tokens)
    assert not found[:, 0].any()
    for row, k in itertools.product(range(3), range(1, 8)):
        x = tokens[row, ::2, 1:].double().numpy()
        fitted = Ridge(0.125, fit_intercept=False).fit(x[:k], y[row, :k, 0].double().numpy())
        assert float(found[row, k]) == pytest.approx(fitted.predict(x[k : k + 1])[0])


def test_the_ridge_predictor_is_at_no_distance_from_itself():
    net = nn.Identity()
    net.forward = Tasks().ridge
    found = RegressionBehavior(Tasks(), net)(net, [Tasks().sample(4000, np.random.default_rng(0))])
    assert found["ridge_distance"] == 0
    assert found["loss_at/1"] == pytest.approx(4.125, rel=0.1)
    # The posterior mean is uncorrelated with its error.
    assert found["zero_distance"] + found["ridge_loss"] == pytest.approx(4.125, rel=0.05)


def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        expected = np.mean([min(subset) < right for subset in subsets])
        assert float(estimate_pass_at_k(torch.tensor([right]), 6, k)) == pytest.approx(expected)


END = 2
# Prompts of two lengths, whose answers are "1 END" and "END".
PROBLEMS = (
    torch.tensor([[0, 1, 0], [1, 1, 0]]),
    torch.tensor([[1, END, IGNORE], [IGNORE, IGNORE, END]]),
)


def markov():
    table = torch.tensor([[0.2, 0.5, 0.3], [0.3, 0.1, 0.6], [0.4, 0.4, 0.2]])
    return nn.Embedding.from_pretrained(table.log(), freeze=False)


def sample(net, batch):
    return sample_answers(net, batch, END, torch.rand(batch[0].shape))


@torch.no_grad()
def test_sampled_pass_at_k_agrees_with_the_exact_one():
    torch.manual_seed(0)
    batches = [repeated(PROBLEMS, 2000)]
    exact = ExactPassAtK([1, 4])(markov(), batches)
    sampled = SampledPassAtK([1, 4, 100], 6, END)(markov(), batches)
    expected = [0.3, 1 - 0.7**4]
    assert [*map(float, exact.values())] == pytest.approx(expected)
    assert [*map(float, sampled.values())] == pytest.approx(expected, abs=0.015)


def test_rl_follows_the_gradient_of_the_success_rate():
    torch.manual_seed(0)
    net = markov()
    loss = RL(rollouts=4000).loss(Models(net, net, sample), PROBLEMS)
    success = log_probability(net, PROBLEMS).exp().mean()
    [found], [exact] = (torch.autograd.grad(value, net.weight) for value in (-loss, success))
    torch.testing.assert_close(found, exact / math.sqrt(0.3 * 0.7), atol=0.02, rtol=0)


def test_dpo_scores_only_pairs_that_differ():
    policy, reference = markov(), nn.Embedding.from_pretrained(torch.zeros(3, 3))
    rejected = PROBLEMS[0], torch.tensor([[1, END, IGNORE], [IGNORE, IGNORE, 0]])
    loss = DPO(beta=0.5).loss(Models(policy, reference, lambda *_: rejected), PROBLEMS)
    assert loss.item() == pytest.approx(math.log1p((0.2 / 0.3) ** 0.5))
