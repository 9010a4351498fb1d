"""TRL and sentence-transformers, under their own Trainers."""

import random

import datasets
import peft
import sentence_transformers as st
import tokenizers
import torch
import transformers
import trl
from sentence_transformers.cross_encoder import losses as cross_losses
from sentence_transformers.sentence_transformer import losses

from geomcallbacks.integrations.transformers import GeometryCallback

from .kit import Case, first_token, setup

WORDS = [f"w{number}" for number in range(24)]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "vocab_size": len(WORDS) + 2}
ARGUMENTS = {"output_dir": "out", "max_steps": 12, "learning_rate": 3e-3, "report_to": []}
ARGUMENTS |= {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8}
ARGUMENTS |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}


def saved(model):
    """Returns the name of a folder with the model and a tokenizer."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<eos>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained("model")
    model.save_pretrained("model")
    return "model"


def counting(start, length):
    return " ".join(WORDS[(start + place) % len(WORDS)] for place in range(length))


def prompts(count, **answers):
    """Each answer goes on counting, from this far ahead."""
    rows = []
    for _ in range(count):
        start, length = random.randrange(len(WORDS)), random.randint(2, 8)
        own = {k: " " + counting(start + length + ahead, 4) for k, ahead in answers.items()}
        rows.append({"prompt": counting(start, length), **own})
    return datasets.Dataset.from_list(rows)


def trainer_case(trainer, layer, call, pool, batches=None, has_loss=True):
    def fit(callbacks):
        if callbacks:
            trainer.add_callback(GeometryCallback(callbacks))
        trainer.train()

    loss = (lambda: trainer.evaluate()["eval_loss"]) if has_loss else None
    return Case(trainer.model, fit, batches or trainer.get_eval_dataloader, layer, call, pool, loss)


def last_tokens(states, batch):
    if "attention_mask" in batch:
        return states[torch.arange(len(states)), batch["attention_mask"].sum(1) - 1]
    return states[(batch["position_ids"] == 0).roll(-1, 1) & (batch["input_ids"] != 0)]


def decoder_case(kind, config, rows, layer="model.layers.1", **options):
    name = saved(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)))
    trainer = kind(name, args=config, train_dataset=rows(128), eval_dataset=rows(48), **options)

    def call(batch):
        inputs = ("input_ids", "attention_mask", "position_ids")
        trainer.model(**{key: batch[key] for key in inputs if key in batch}, use_cache=False)

    if kind is not trl.GRPOTrainer:
        return trainer_case(trainer, layer, call, last_tokens)
    texts = list(trainer.eval_dataset["prompt"])
    batches = [trainer.processing_class([text], return_tensors="pt") for text in texts]
    return trainer_case(trainer, layer, call, last_tokens, lambda: batches)


def sft(layer="model.layers.1", options=(), **config):
    config, rows = trl.SFTConfig(**ARGUMENTS, **config), lambda n: prompts(n, completion=0)
    return decoder_case(trl.SFTTrainer, config, rows, layer, **dict(options))


setup("TRL SFT")(sft)
setup("TRL SFT, packed")(lambda: sft(packing=True, max_length=32))
setup("TRL SFT, padding-free")(lambda: sft(padding_free=True, max_length=None))
setup("TRL SFT, LoRA")(
    lambda: sft(
        "base_model.model.model.layers.1", {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    )
)


@setup("TRL DPO")
def dpo():
    config = trl.DPOConfig(**ARGUMENTS)
    return decoder_case(trl.DPOTrainer, config, lambda n: prompts(n, chosen=0, rejected=7))


@setup("TRL GRPO")
def grpo():
    def reward(completions, **_):
        return [float(text.count("w1")) for text in completions]

    config = trl.GRPOConfig(**ARGUMENTS, num_generations=4, max_completion_length=4)
    return decoder_case(trl.GRPOTrainer, config, prompts, reward_funcs=reward)


def pairs(count, scored):
    starts = [(random.randrange(len(WORDS)), random.randrange(2) * scored) for _ in range(count)]
    columns = {
        "first": [counting(start, random.randint(3, 8)) for start, _ in starts],
        "second": [counting(start + 1 + 12 * far, random.randint(3, 8)) for start, far in starts],
    }
    labels = {"label": [1.0 - far for _, far in starts]} if scored else {}
    return datasets.Dataset.from_dict(columns | labels)


def encoder_case(make_loss, scored):
    model = st.SentenceTransformer(saved(transformers.BertModel(transformers.BertConfig(**SIZES))))
    arguments = st.SentenceTransformerTrainingArguments(**ARGUMENTS)
    data = pairs(128, scored), pairs(48, scored)
    trainer = st.SentenceTransformerTrainer(model, arguments, *data, make_loss(model))

    def call(batch):
        model({key: batch[f"first_{key}"] for key in ("input_ids", "attention_mask")})

    def mean(states, batch):
        real = batch["first_attention_mask"][..., None]
        return (states * real).sum(1) / real.sum(1)

    return trainer_case(trainer, "0.model.encoder.layer.1", call, mean)


setup("sentence-transformers, in-batch negatives")(
    lambda: encoder_case(losses.MultipleNegativesRankingLoss, scored=False)
)
setup("sentence-transformers, CoSENT")(lambda: encoder_case(losses.CoSENTLoss, scored=True))


@setup("sentence-transformers CrossEncoder")
def cross_encoder():
    config = transformers.BertConfig(**SIZES, num_labels=1)
    model = st.CrossEncoder(saved(transformers.BertForSequenceClassification(config)))
    arguments, data = (
        st.CrossEncoderTrainingArguments(**ARGUMENTS),
        (pairs(128, True), pairs(48, True)),
    )
    trainer = st.CrossEncoderTrainer(
        model, arguments, *data, cross_losses.BinaryCrossEntropyLoss(model)
    )

    def call(batch):
        model.predict(list(zip(batch["first"], batch["second"], strict=True)))

    return trainer_case(trainer, "0.model.bert.encoder.layer.1", call, first_token)
