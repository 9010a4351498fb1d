"""A transformer for each encoding. Both give ``(episodes, queries, classes)`` logits."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ..transformer import Size
from .chemistry import CLASSES
from .encodings import COMPACT_VOCABULARY, PAPER_VOCABULARY


class PaperTransformer(nn.Module):
    """Answers at the last token. It is causal and post-norm, with ReLU and sinusoidal positions."""

    def __init__(self, size: Size, dropout: float = 0.1) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(PAPER_VOCABULARY), size.width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                size.width, size.heads, size.mlp_ratio * size.width, dropout, batch_first=True
            )
            for _ in range(size.layers)
        )
        self.head = nn.Linear(size.width, CLASSES)

    def forward(self, support: Tensor, queries: Tensor) -> Tensor:
        x = self.embedding(torch.cat([support.flatten(1), queries.flatten(1)], 1))
        x = self.dropout(x + _sinusoids(x.shape[1], x.shape[2], x.device).to(x.dtype))
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x[:, -1:])


def _sinusoids(length: int, width: int, device: torch.device) -> Tensor:
    frequencies = 10_000 ** -(torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]


class CompactTransformer(nn.Module):
    """Reads each item at one position, with no order among them. It is pre-norm.

    Everything attends to the support and nothing to a query, so an episode's queries are answered
    independently, for the price of reading the support once.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = SummedEmbedding(len(COMPACT_VOCABULARY), size.width)
        self.blocks = nn.ModuleList(
            CompactBlock(size, is_last=index == size.layers - 1) for index in range(size.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, CLASSES))

    def forward(self, support: Tensor, queries: Tensor) -> Tensor:
        queries, support = self.embedding(queries), self.embedding(support)
        for block in self.blocks:
            queries, support = block(queries, support)
        return self.head(queries)


class SummedEmbedding(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(vocabulary, width))

    def forward(self, tokens: Tensor) -> Tensor:
        # With so few tokens, a product is much faster to differentiate than a look-up.
        present = self.weight.new_zeros(*tokens.shape[:-1], len(self.weight))
        return present.scatter_(-1, tokens, 1.0) @ self.weight


class CompactBlock(nn.Module):
    """Puts the queries first in its output, so that they are what the callbacks measure."""

    def __init__(self, size: Size, is_last: bool) -> None:
        super().__init__()
        width, hidden = size.width, size.mlp_ratio * size.width
        self.heads, self.is_last = size.heads, is_last
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width)
        )

    def forward(self, queries: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        # Nothing would read what the last block made of the support.
        x = queries if self.is_last else torch.cat([queries, support], 1)
        q = self.query(self.norm(x)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        pairs = self.key_value(self.norm(support)).unflatten(-1, (2, self.heads, -1))
        mixed = scaled_dot_product_attention(q, *pairs.permute(2, 0, 3, 1, 4))
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.mlp(x)
        return x[:, : queries.shape[1]], x[:, queries.shape[1] :]
