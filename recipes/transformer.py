"""A small causal transformer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from geomcallbacks import SetupError


@dataclass(frozen=True)
class Size:
    layers: int = 2
    width: int = 128
    heads: int = 4
    mlp_ratio: int = 4
    """0 gives an attention-only model."""

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise SetupError(f"A width of {self.width} can't be split into {self.heads} heads.")


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Applies pre-norm attention, then a pre-norm GELU network."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        width, hidden = size.width, size.mlp_ratio * size.width
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width, size.heads))
        self.mlp = None
        if hidden:
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
            )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x if self.mlp is None else x + self.mlp(x)


class Transformer(nn.Module):
    """Runs ``embedding``, the blocks and ``head``, with learned positions."""

    def __init__(self, size: Size, context: int, embedding: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.positions = nn.Embedding(context, size.width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)
        self.head = head
        self.apply(_initialise)

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embedding(inputs)
        x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def language_model(size: Size, vocabulary: int, context: int, tied: bool = True) -> Transformer:
    embedding = nn.Embedding(vocabulary, size.width)
    head = nn.Linear(size.width, vocabulary, bias=False)
    if tied:
        head.weight = embedding.weight
    return Transformer(size, context, embedding, head)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)
