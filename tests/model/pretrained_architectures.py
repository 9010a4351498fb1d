"""Tiny Hugging Face models for the table in ``architectures``."""

import peft
import torch
import transformers as hf
from model.architectures import (
    SIZE,
    Case,
    N,
    case,
    classes,
    classify,
    examples,
    first_token,
    last_real,
    masked_mean,
    padded_tokens,
)

ENCODER = {"hidden_size": SIZE, "num_attention_heads": 2, "intermediate_size": SIZE}
ENCODER |= {"num_hidden_layers": 2}
TEXT = {"vocab_size": SIZE, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}


def own_loss(net, batch):
    output = net(**batch)
    return output.loss, *classify(output.logits, batch["labels"])[1:]


def next_tokens(net, batch):
    output = net(**batch)
    return output.loss, *classify(output.logits[:, -SIZE:-1], batch["labels"][:, 1:])[1:]


def images(net, layer, rows, side):
    data = examples(pixel_values=torch.randn(N, 3, side, side), labels=classes())
    return Case(net, data, own_loss, layer, rows)


def text(net, labels, step, layer, rows):
    tokens, real = padded_tokens()
    labels = tokens.where(real, -100) if labels is None else labels
    data = examples(input_ids=tokens, attention_mask=real.long(), labels=labels)
    return Case(net, data, step, layer, rows)


def causal(net, layer, step=next_tokens):
    return text(net, None, step, layer, lambda z, b: last_real(z[:, -SIZE:], b["attention_mask"]))


def real_mean(z, batch):
    return masked_mean(z, batch["attention_mask"])


def scored(z, batch):
    return z[batch["labels"] != -100]


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**ENCODER, **TEXT))


def t5():
    sizes = {"d_model": SIZE, "d_kv": 4, "d_ff": SIZE, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **TEXT, decoder_start_token_id=0))


def answers():
    return padded_tokens()[0].where(padded_tokens()[1], -100)


@case
def vit():
    config = hf.ViTConfig(**ENCODER, image_size=(2, 14), patch_size=2, num_labels=SIZE)
    data = examples(pixel_values=torch.randn(N, 3, 2, 14), labels=classes())
    return Case(hf.ViTForImageClassification(config), data, own_loss, "", first_token)


@case
def convnext():
    config = hf.ConvNextConfig(
        patch_size=2, num_stages=2, hidden_sizes=[SIZE] * 2, depths=[1, 1], num_labels=SIZE
    )
    return images(hf.ConvNextForImageClassification(config), "", lambda z, _: z.mean((2, 3)), 32)


@case
def swin():
    sizes = {"image_size": 8, "patch_size": 2, "embed_dim": SIZE, "window_size": 2}
    config = hf.SwinConfig(**sizes, depths=[2, 2], num_heads=[2, 2], num_labels=SIZE)
    return images(hf.SwinForImageClassification(config), "", lambda z, _: z.mean(1), 8)


@case
def resnet():
    config = hf.ResNetConfig(
        embedding_size=SIZE, hidden_sizes=[SIZE] * 2, depths=[1, 1], num_labels=SIZE
    )
    return images(hf.ResNetForImageClassification(config), "", lambda z, _: z.mean((2, 3)), 64)


def whisper(layer, rows):
    sizes = {"d_model": SIZE, "num_mel_bins": SIZE, "max_source_positions": SIZE}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": SIZE}
    config = hf.WhisperConfig(**sizes, **TEXT, decoder_start_token_id=1)
    data = examples(input_features=torch.randn(N, SIZE, 2 * SIZE), labels=answers())
    return Case(hf.WhisperForConditionalGeneration(config), data, own_loss, layer, rows)


@case
def whisper_encoder():
    return whisper("model.encoder.layers.1", lambda z, _: z.mean(1))


@case
def whisper_decoder():
    return whisper("", scored)


@case
def t5_encoder():
    return text(t5(), answers(), own_loss, "encoder.block.1", real_mean)


@case
def t5_decoder():
    return text(t5(), answers(), own_loss, "", scored)


@case
def bert_classes():
    net = hf.BertForSequenceClassification(hf.BertConfig(**ENCODER, **TEXT, num_labels=SIZE))
    return text(net, classes(), own_loss, "", first_token)


@case
def bert_multi_label():
    def step(net, batch):
        output = net(**batch)
        return output.loss, output.logits > 0, batch["labels"]

    net = hf.BertForSequenceClassification(hf.BertConfig(**ENCODER, **TEXT, num_labels=SIZE))
    return text(net, (classes(SIZE) > 5).float(), step, "", first_token)


@case
def roberta_masked():
    net = hf.RobertaForMaskedLM(hf.RobertaConfig(**ENCODER, **TEXT))
    labels = classes(SIZE).where(torch.arange(SIZE) == classes(1) % 3, -100)
    return text(net, labels, own_loss, "", scored)


@case
def roberta_causal():
    return causal(hf.RobertaForCausalLM(hf.RobertaConfig(**ENCODER, **TEXT, is_decoder=True)), "")


@case
def llama_causal():
    return causal(llama(), "")


@case
def llama_with_its_loss_outside():
    def step(net, batch):
        logits = net(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return classify(logits[:, :-1], batch["labels"][:, 1:], label_smoothing=0.2)

    return causal(llama(), "", step)


@case
def mamba():
    config = hf.MambaConfig(hidden_size=SIZE, state_size=SIZE, num_hidden_layers=2, **TEXT)
    return causal(hf.MambaForCausalLM(config), "")


@case
def prompt_tuning():
    def step(net, batch):
        output = net(**batch)
        return output.loss, *classify(output.logits[:, -SIZE - 1 : -1], batch["labels"])[1:]

    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return causal(peft.get_peft_model(llama(), tuning), "", step)


@case
def prefix_tuning():
    tuning = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=SIZE)
    return causal(peft.get_peft_model(llama(), tuning), "")
