"""In-context recall: read pairs of key and value, then give each key's value again."""

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from geomcallbacks import Every, HeldOut, SetupError, geometry_suite

from .recipe import Optimization, Recipe
from .transformer import Size, Transformer

_IGNORE = -100


class SummedEmbedding(nn.Embedding):
    """Embeds a key and a value at one position, as the sum of their vectors."""

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens).sum(-2)


class Recall(Recipe):
    """Trains on key-value pairs that are new in each sequence, so only the context has the answer.

    Args:
        pairs: For each task, how many pairs a sequence holds.
        random_answers: Those of ``pairs`` whose answers are random, as a negative control.
        symbols: How many keys there are, and as many values.
        size: The transformer.
        optimization: The optimizer and its schedule.
        batch_size: Sequences in a training batch.
        held_out: Sequences of each task to measure on.
        every: When to measure.
        seed: Fixes the data.
    """

    def __init__(
        self,
        pairs: tuple[int, ...] = (4, 8, 12),
        random_answers: tuple[int, ...] = (),
        symbols: int = 64,
        size: Size = Size(width=32, mlp_ratio=2),
        optimization: Optimization = Optimization(1e-3),
        batch_size: int = 48,
        held_out: int = 200,
        every: Every | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(optimization, seed)
        if not pairs or not 1 <= min(pairs) <= max(pairs) <= symbols:
            raise SetupError(f"pairs must be between 1 and symbols ({symbols}), not {pairs}.")
        self.pairs, self.random_answers, self.symbols = pairs, random_answers, symbols
        self.net = Transformer(
            size,
            2 * max(pairs),
            SummedEmbedding(2 * symbols + 1, size.width),
            nn.Linear(size.width, symbols),
        )
        rng = np.random.default_rng([seed, symbols])
        groups = {f"pairs{count}": self._sequences(count, held_out, rng) for count in pairs}
        self.held_out = HeldOut(
            groups=groups, size=held_out, batch_size=256, model="net", pool="prompt"
        )
        self.batch_size, self.every = batch_size, every

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens)

    def make_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        each = max(1, self.batch_size // len(self.pairs))
        inputs, targets = zip(*(self._sequences(n, each, rng) for n in self.pairs), strict=True)
        return torch.cat(inputs), torch.cat(targets)

    def measures(self) -> list[Callback]:
        return geometry_suite(self.held_out, every=self.every)

    def _sequences(self, pairs: int, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        def orders(length: int) -> np.ndarray:
            return rng.random((count, length)).argsort(1)[:, :pairs]

        keys, values, asked = orders(self.symbols), orders(self.symbols), orders(pairs)
        answers = orders(self.symbols) if pairs in self.random_answers else values
        inputs = np.zeros((count, 2 * max(self.pairs), 2), np.int64)
        targets = np.full(inputs.shape[:2], _IGNORE)
        inputs[..., 1] = 2 * self.symbols  # no value
        inputs[:, :pairs, 0], inputs[:, :pairs, 1] = keys, self.symbols + values
        inputs[:, pairs : 2 * pairs, 0] = np.take_along_axis(keys, asked, 1)
        targets[:, pairs : 2 * pairs] = np.take_along_axis(answers, asked, 1)
        return torch.from_numpy(inputs), torch.from_numpy(targets)
