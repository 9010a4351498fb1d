"""Trainers of the kinds that post-training uses: fused losses, packing, pairs and sampling."""

from collections import defaultdict
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from kit import last, needs, reference_rankme
from torch.nn.functional import cross_entropy, logsigmoid

from geomcallbacks import geometry_suite
from geomcallbacks.integrations.transformers import GeometryCallback

pytestmark = [
    pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning"),
    needs(accelerate="1.10"),  # with less, transformers 4.56 can't train a language model itself
]
TEXTS = [[(n + place) % 10 + 2 for place in range(3 + n % 4)] for n in range(32)]


def trained(kind, rows, collator, has_evaluation=True, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=12, num_attention_heads=2, use_cache=False, **sizes
    )
    arguments = transformers.TrainingArguments(
        "run",
        max_steps=2,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        remove_unused_columns=False,
    )
    model, geometry = (
        transformers.LlamaForCausalLM(config),
        GeometryCallback(geometry_suite(strict=True)),
    )
    held = rows if has_evaluation else None
    trainer = kind(model, arguments, collator, rows, held, callbacks=[geometry], **options)
    trainer.train()
    return model.eval().requires_grad_(False), geometry.history, trainer


def last_states(model, texts):
    states = []
    with model.model.layers[1].register_forward_hook(lambda *call: states.append(call[2][0, -1])):
        logits = [model(torch.tensor([text])).logits[0, :-1] for text in texts]
    return torch.stack(states), torch.cat(logits)


def padded(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(x["input_ids"]) for x in rows], True)
    labels = tokens.where(tokens > 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def packed(rows):
    """Two sequences in each row, and then padding that counts its positions from 0."""
    texts = [row["input_ids"] for row in rows]
    pairs = zip(texts[::2], texts[1::2], strict=True)
    parts = [(a, b, [0] * (13 - len(a + b))) for a, b in pairs]
    tokens = torch.tensor([[*a, *b, *rest] for a, b, rest in parts])
    places = torch.tensor([[n for text in row for n in range(len(text))] for row in parts])
    labels = tokens.where((tokens > 0) & (places > 0), -100)
    return {"input_ids": tokens, "position_ids": places, "labels": labels}


class Fused(transformers.Trainer):
    """Never has the model make logits, and keeps its scores in lists."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._metrics = {"train": defaultdict(list), "eval": defaultdict(list)}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        states = model.model(**inputs).last_hidden_state[:, :-1][labels >= 0]
        self._metrics["train" if model.training else "eval"]["size"].append(states.norm().item())
        return cross_entropy(states @ model.lm_head.weight.T, labels[labels >= 0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [transformers.Trainer, Fused])
@pytest.mark.parametrize(
    "collator",
    [
        padded,
        pytest.param(packed, marks=needs(transformers="5.0")),
        pytest.param(transformers.DataCollatorWithFlattening(), marks=needs(transformers="5.0")),
    ],
    ids=["padded", "packed", "flattened"],
)
def test_each_sequence_is_measured_as_if_it_were_alone(kind, collator):
    model, history, trainer = trained(kind, [{"input_ids": text} for text in TEXTS], collator)
    states, logits = last_states(model, TEXTS)
    targets = torch.tensor([token for text in TEXTS for token in text[1:]])
    expected = {
        "rankme": reference_rankme(states),
        "heldout_loss": cross_entropy(logits, targets).item(),
        "heldout_accuracy": (logits.argmax(1) == targets).float().mean().item(),
    }
    assert {k: last(history, f"{k}/val") for k in expected} == pytest.approx(expected, rel=1e-4)
    if kind is Fused:
        assert "eval_size/val" in history and not trainer._metrics["eval"]


@pytest.mark.slow
@needs(transformers="5.0")
def test_a_loss_function_gets_the_count_that_evaluation_gives_it():
    def loss(outputs, labels, num_items_in_batch):
        return outputs.logits.square().sum() / num_items_in_batch

    rows = [{"input_ids": [n % 9 + 2, 3, 4]} for n in range(32)]
    _, history, trainer = trained(transformers.Trainer, rows, padded, compute_loss_func=loss)
    assert last(history, "heldout_loss/val") == pytest.approx(
        trainer.evaluate()["eval_loss"], rel=1e-4
    )


@pytest.mark.slow
def test_a_loss_of_pairs_is_the_trainers_and_makes_no_accuracy():
    class Pairs(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits[:, :-1]
            each = -cross_entropy(logits.mT, inputs["labels"][:, 1:], reduction="none")
            chosen, rejected = each.sum(1).chunk(2)
            return -logsigmoid(chosen - rejected).mean()

    def both(rows):
        return padded([*rows, *({"input_ids": row["input_ids"][::-1]} for row in rows)])

    model, history, trainer = trained(Pairs, rows := [{"input_ids": x} for x in TEXTS], both)
    expected = trainer.compute_loss(model, both(rows)).item()
    assert last(history, "heldout_loss/val") == pytest.approx(expected, rel=1e-4)
    states, _ = last_states(model, TEXTS + [text[::-1] for text in TEXTS])
    assert last(history, "rankme/val") == pytest.approx(reference_rankme(states), rel=1e-4)
    assert "heldout_accuracy/val" not in history and "embedding_spread/val" not in history


def test_a_trainer_that_samples_is_measured_on_its_prompts_and_calls_no_reward():
    vocabulary = {f"w{number}": number for number in range(12)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0")

    class Sampling(transformers.Trainer):
        reward_funcs = mock.Mock(return_value=1.0)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return self.reward_funcs() * model(torch.tensor([[2]])).logits.mean()

        def _get_num_items_in_batch(self, *_):
            return None

    rows = [{"prompt": " ".join(f"w{token}" for token in text)} for text in TEXTS]
    model, history, _ = trained(Sampling, rows, list, False, processing_class=tokenizer)
    expected = reference_rankme(last_states(model, TEXTS)[0])
    assert last(history, "rankme/train") == pytest.approx(expected, rel=1e-4)
    assert Sampling.reward_funcs.call_count == 2
