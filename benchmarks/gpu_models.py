"""GPT-2 124M, ResNet-50 and a 1B Llama with LoRA, with random weights and data. Or tiny ones."""

from dataclasses import dataclass

import lightning.pytorch as pl
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

Batch = dict[str, Tensor]


class Training(pl.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net.train()

    def forward(self, **batch: Tensor):
        return self.net(**batch)

    def training_step(self, batch: Batch, _: int) -> Tensor:
        return self(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 1e-4)


@dataclass
class Case:
    module: Training
    examples: Batch
    batch_size: int
    precision: str

    def batches(self, count: int, size: int | None = None) -> list[Batch]:
        """Of the first ``count`` examples, on the CPU."""
        size = size or self.batch_size
        starts = range(0, count, size)
        return [{name: x[n : n + size] for name, x in self.examples.items()} for n in starts]


def text(examples: int, length: int, vocabulary: int) -> Batch:
    """Zipf's law, so that the probes' hundred commonest tokens cover much of it."""
    odds = 1 / torch.arange(1.0, vocabulary + 1)
    ids = torch.multinomial(odds, examples * length, replacement=True).view(examples, length)
    return {"input_ids": ids, "labels": ids}


def gpt2(small: bool) -> Case:
    tiny = {"n_layer": 2, "n_embd": 24, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(use_cache=False, **tiny if small else {})
    data = text(*(32, 8) if small else (512, 512), config.vocab_size)
    net = transformers.GPT2LMHeadModel(config)
    return Case(Training(net), data, 8 if small else 32, "bf16-mixed")


def resnet(small: bool) -> Case:
    tiny = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}
    config = transformers.ResNetConfig(num_labels=4 if small else 1000, **tiny if small else {})
    count, side = (32, 16) if small else (512, 224)
    data = {
        "pixel_values": torch.randn(count, 3, side, side),
        "labels": torch.randint(min(config.num_labels, 100), (count,)),
    }
    net = transformers.ResNetForImageClassification(config)
    return Case(Training(net), data, 8 if small else 128, "bf16-mixed")


def llama(small: bool) -> Case:
    vocabulary, width, layers, heads = (50, 32, 2, 4) if small else (128_256, 2048, 16, 32)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    adapter = LoraConfig(r=2 if small else 16, target_modules=["q_proj", "v_proj"])
    net = get_peft_model(transformers.LlamaForCausalLM(config), adapter)
    data = text(*(32, 8) if small else (512, 1024), vocabulary)
    return Case(Training(net), data, 8, "bf16-true")


MODELS = {"gpt2": gpt2, "resnet": resnet, "llama": llama}
