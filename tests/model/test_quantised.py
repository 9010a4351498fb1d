"""LoRA on quantised weights, which keep their scales in tensor subclasses."""

import copy

import peft
import pytest
import torch
import transformers as hf
from kit import last

import geomcallbacks as g
from geomcallbacks.model.isolation import tensors

TOKENS = (torch.arange(16)[:, None] + torch.arange(8)) % 32
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
BITSANDBYTES = {
    "8-bit": {"load_in_8bit": True},
    "4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4-bit twice": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
}


def lora(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    base = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes))
    if kind in BITSANDBYTES:
        pytest.importorskip("bitsandbytes")
        base.save_pretrained("base")
        config = hf.BitsAndBytesConfig(**BITSANDBYTES[kind])
        base = type(base).from_pretrained("base", quantization_config=config, device_map="cpu")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    if kind == "torchao":
        ao = pytest.importorskip("torchao.quantization")
        ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda _, name: name.endswith("up_proj"))
    return model.train()


def merged(model, batch):
    model.merge_adapter()
    return model(**batch)


def train(model, measures):
    optimizer, losses = (
        torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02),
        [],
    )
    with g.Monitor(model, measures) as monitor:
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(**BATCH).loss).backward()
            optimizer.step()
            losses.append(loss.item())
            monitor.step()
    state = {k: getattr(v, "qdata", v).tolist() for k, v in model.state_dict().items()}
    return losses, state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "forward", "room"),
    [
        *((kind, None, 2**27) for kind in (*BITSANDBYTES, "torchao")),
        *((kind, merged, 0) for kind in ("float", "8-bit", "4-bit")),
    ],
)
def test_training_is_bit_identical_and_the_loss_is_the_models(kind, forward, room, monkeypatch):
    monkeypatch.setattr(tensors, "COPIED_BYTES", room)
    alone = train(twin := lora(kind), [])
    suite = g.geometry_suite(g.HeldOut(copy.deepcopy(BATCH), forward=forward), every=2, strict=True)
    assert train(lora(kind), suite) == alone
    with torch.no_grad():
        expected = (forward or (lambda model, batch: model(**batch)))(twin.eval(), BATCH).loss
    assert last(suite[0].history, "heldout_loss/val") == pytest.approx(float(expected), rel=1e-3)
