"""A small language model in plain PyTorch layers, and its data: a seeded chain of 65 symbols."""

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

SYMBOLS, LENGTH, BATCH = 65, 32, 32


class LanguageModel(pl.LightningModule):
    def __init__(self, layers: int = 3, width: int = 64) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.places = nn.Embedding(SYMBOLS, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embed(tokens) + self.places.weight
        for block in self.blocks:
            states = block(states, self.mask, is_causal=True)
        return self.head(states)

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        return cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-3)


def loaders() -> tuple[DataLoader, DataLoader]:
    """Each symbol depends on the two before it."""
    generator = torch.Generator().manual_seed(0)
    near, far = 2 * torch.randn(2, SYMBOLS, SYMBOLS, generator=generator)
    text = [torch.randint(SYMBOLS, (50_000,), generator=generator) for _ in range(2)]
    while len(text) <= LENGTH:
        odds = (near[text[-1]] + far[text[-2]]).softmax(-1)
        text.append(torch.multinomial(odds, 1, generator=generator)[:, 0])
    rows = torch.stack(text, 1)
    train, val = (TensorDataset(x[:, :-1], x[:, 1:]) for x in (rows[2000:], rows[:2000]))
    return DataLoader(train, BATCH, shuffle=True), DataLoader(val, BATCH)
