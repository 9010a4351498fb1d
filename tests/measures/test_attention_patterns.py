import copy
import pickle

import pytest
import torch
from measures.lm_kit import Wrapped, fit, same_weights
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from geomcallbacks import AttentionPatterns, HeldOut, Monitor, SetupError
from geomcallbacks.functional import repeated_tokens
from geomcallbacks.measures.attention_patterns import HeadScores
from geomcallbacks.model.parallel.ranks import Ranks

TOKENS = torch.randint(1, 6, (6, 12), generator=torch.Generator().manual_seed(0))
CAUSAL = torch.ones(12, 12, dtype=torch.bool).tril()


def by_loops(weights, tokens):
    """Each head's two scores, straight from their definitions. Examples may differ in length."""
    previous, prefix = [], []
    for heads, row in zip(weights, tokens, strict=True):
        for query in range(1, len(row)):
            previous.append(heads[:, query, query - 1])
            if keys := [k + 1 for k in range(query) if row[k] == row[query]]:
                prefix.append(heads[:, query, keys].sum(1))
    return torch.stack(previous).mean(0).tolist(), torch.stack(prefix).mean(0).tolist()


def measure(net, data, **arguments):
    callback = AttentionPatterns(HeldOut(data, model="net", batch_size=4), strict=True, **arguments)
    fit(Wrapped(net, data), [callback])
    return callback


def assert_scores(callback, layer, expected):
    for metric, scores in zip(("previous_token", "prefix_matching"), expected, strict=True):
        keys = [f"{metric}_heads/val/{layer}/{head}" for head in range(len(scores))]
        assert [callback.history.first(key)[1] for key in keys] == pytest.approx(scores, abs=1e-5)


class Tiny(nn.Module):
    """Four query heads on two key heads, computed in the way that ``kind`` names."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.embedding, self.head = kind, nn.Embedding(6, 24), nn.Linear(16, 6)

    def parts(self, tokens):
        return self.embedding(tokens).unflatten(-1, (6, 4)).transpose(1, 2).split([4, 2], 1)

    def weights(self, tokens):
        q, k = self.parts(tokens)
        scores = 0.3 * q @ k.repeat_interleave(2, 1).mT
        return scores.masked_fill(~CAUSAL, -torch.inf).softmax(dim=-1)

    def forward(self, tokens):
        q, k = self.parts(tokens)
        if self.kind == "softmax":
            mixed = self.weights(tokens) @ q
        else:
            mask = {
                "causal": {"is_causal": True},
                "boolean": {"attn_mask": CAUSAL},
                "additive": {"attn_mask": CAUSAL.float().log()},
            }[self.kind]
            mixed = scaled_dot_product_attention(q, k, k, scale=0.3, enable_gqa=True, **mask)
        return self.head(mixed.transpose(1, 2).flatten(2)).softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["softmax", "causal", "boolean", "additive"])
def test_fused_and_written_out_attention(kind):
    expected = by_loops(Tiny(kind).weights(TOKENS), TOKENS)
    callback = measure(Tiny(kind), TOKENS)
    assert_scores(callback, "output", expected)
    assert callback.history.first("prefix_matching/val")[1] == pytest.approx(max(expected[1]))
    even = (CAUSAL / CAUSAL.sum(1, keepdim=True)).expand(6, 1, 12, 12)
    chance = callback.history.first("prefix_matching_chance/val")[1]
    assert [chance] == pytest.approx(by_loops(even, TOKENS)[1])


class Encoder(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.batch_first = nn.Embedding(6, 8), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        x = self.embedding(tokens if self.batch_first else tokens.T)
        return self.encoder(x, src_key_padding_mask=tokens == 0)


@pytest.mark.slow
@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention_leaves_padding_out(batch_first):
    net, padded = Encoder(batch_first).eval(), TOKENS.clone()
    padded[::2, 7:] = 0
    rows = [row[row != 0] for row in padded]
    attention = net.encoder.layers[0].self_attn
    weights = [attention(*[net.embedding(row)] * 3, average_attn_weights=False)[1] for row in rows]
    assert_scores(measure(net.train(), padded), "encoder.layers.0", by_loops(weights, rows))


def test_training_is_unchanged_and_nothing_stays_on_the_model():
    measured = measure(Encoder(), TOKENS, every=1).bound.model.module
    assert same_weights(measured, fit(Wrapped(Encoder(), TOKENS)).lightning_module.net)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in measured.modules())


def test_the_ranks_shares_add_up_to_the_whole():
    callback = measure(Encoder(), TOKENS)
    bound = callback.bound.model

    def collect(ranks):
        scores = HeadScores(bound, bound.groups["val"], bound.layers.select(None), None)
        scores.finish(ranks)
        return scores

    whole, merged = collect(Ranks()), collect(Ranks(0, 3))
    for rank in (1, 2):  # the last has no micro-batch
        merged.merge(pickle.loads(pickle.dumps(collect(Ranks(rank, 3)).state())))
    torch.testing.assert_close(merged.state(), whole.state())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "implementation"),
    [("gpt2", "sdpa"), ("gpt2", "eager"), ("llama", "flash_attention_2"), ("gpt_oss", "eager")],
)
def test_hugging_face_models_with_left_padding(family, implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    more = {"num_key_value_heads": 2, "head_dim": 4, "intermediate_size": 8, "num_local_experts": 4}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=6, initializer_range=0.5, bos_token_id=0, eos_token_id=0, **sizes, **more
    )
    net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    mask = torch.ones_like(TOKENS)
    mask[::2, :5] = 0
    rows = [row[real == 1] for row, real in zip(TOKENS, mask, strict=True)]
    reference = copy.deepcopy(net).eval()
    weights = [reference(row[None], output_attentions=True).attentions[1][0] for row in rows]

    data = {"input_ids": TOKENS, "attention_mask": mask}
    callback = AttentionPatterns(HeldOut(data, model="net", batch_size=4), strict=True)
    if implementation == "flash_attention_2":  # it can't run here, so only a measurement sees it
        fit(Wrapped(copy.deepcopy(net), data), [callback])
        bound = callback.bound.model
        bound.module.config._attn_implementation_internal = implementation
        assert HeadScores(bound, bound.groups["val"], callback.bound._sites, None).count_heads()
        net = bound.module
    else:
        net.set_attn_implementation(implementation)
        fit(Wrapped(net, data), [callback])
    layer = "transformer.h.1" if family == "gpt2" else "model.layers.1"
    assert_scores(callback, layer, by_loops(weights, rows))
    assert net.config._attn_implementation == implementation
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())


def test_layers_choose_the_heads():
    callback = measure(Encoder(), TOKENS, layers="*.1.self_attn")
    heads = [key for key in callback.bound.keys("val") if key.startswith("previous_token_heads")]
    assert heads == [f"previous_token_heads/val/encoder.layers.1.self_attn/{h}" for h in (0, 1)]


def test_without_a_repeated_token_there_is_a_gap():
    history = measure(Encoder(), torch.arange(1, 6)[None]).history
    assert "no token occurs twice" in history.notes("prefix_matching/val")[0]
    assert history.notes("previous_token/val")[0] == "a mean over only 4 positions"


def test_without_token_ids_there_is_no_prefix_matching():
    history = measure(Encoder().encoder, torch.randn(4, 12, 8)).history
    assert "previous_token/val" in history
    assert "prefix_matching/val" not in history


class DropsLastToken(Encoder):
    def forward(self, tokens):
        return super().forward(tokens[:, :-1])


@pytest.mark.slow
def test_tokens_that_the_model_does_not_see_are_an_error():
    with pytest.raises(SetupError, match="11 positions, but the batch has 12 tokens"):
        measure(DropsLastToken(), TOKENS)
    told = measure(DropsLastToken(), TOKENS, tokens=lambda batch: batch[:, :-1]).history
    plain = measure(Encoder(), TOKENS[:, :-1]).history
    assert told.first("prefix_matching/val") == plain.first("prefix_matching/val")


def test_a_model_without_attention_is_an_error():
    with pytest.raises(SetupError, match="Found no self-attention in the model"):
        measure(nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6)), TOKENS)


def test_repeated_tokens_have_one_right_continuation():
    tokens = repeated_tokens(20, length=11, count=5)
    assert all(len(row[:6].unique()) == 6 for row in tokens)
    assert torch.equal(tokens[:, 6:], tokens[:, :5])


def test_cross_attention_between_sequences_of_one_length_is_left_out():
    from transformers import BartConfig, BartModel

    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2}
    model = BartModel(BartConfig(vocab_size=9, attn_implementation="eager", **sizes)).eval()
    tokens = torch.randint(3, 9, (4, 6))
    batch = {"input_ids": tokens, "decoder_input_ids": tokens}
    patterns = AttentionPatterns(HeldOut(batch), layers="decoder.layers.0", strict=True)
    history = Monitor(model, patterns).history
    heads = [history.last(k)[1] for k in history.keys() if k.startswith("previous_token_heads")]  # noqa: SIM118
    [weights] = model(**batch, output_attentions=True).decoder_attentions
    assert heads == pytest.approx(weights.diagonal(-1, 2, 3).mean((0, 2)).tolist(), rel=1e-4)
