"""Reduced-rank regressions, whose learning coefficient has a closed form.

The model is ``y = x A B + noise``. The formula is Aoyagi and Watanabe's (2005).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from geomcallbacks import HeldOut

EXAMPLES, BATCH_SIZE, NOISE = 20_000, 250, 0.1


class Shape(NamedTuple):
    inputs: int
    hidden: int
    outputs: int
    rank: int

    @property
    def case(self) -> int:
        m, h, n, r = self
        return next(
            (i for i, c in enumerate((m + h < n + r, n + h < m + r, m + n < h + r), 1) if c), 4
        )

    @property
    def learning_coefficient(self) -> float:
        m, h, n, r = self
        general = 2 * (h + r) * (m + n) - (m - n) ** 2 - (h + r) ** 2 + (m + n + h + r) % 2
        return {
            1: (h * m - h * r + n * r) / 2,
            2: (h * n - h * r + m * r) / 2,
            3: m * n / 2,
            4: general / 8,
        }[self.case]


SHAPES = [
    Shape(4, 4, 4, 1),
    Shape(3, 3, 9, 2),
    Shape(5, 12, 6, 4),
    Shape(12, 5, 4, 3),
    Shape(8, 8, 8, 3),
    Shape(6, 6, 16, 5),
    Shape(10, 20, 10, 6),
    Shape(20, 20, 20, 10),
]


def regression(
    shape: Shape, seed: int = 0, noise: float = NOISE
) -> tuple[nn.Module, Tensor, Tensor]:
    """A network at true weights of this rank, drawn from a Gaussian, and data made by it."""
    generator = torch.Generator().manual_seed(seed)
    m, h, n, r = shape
    net = nn.Sequential(nn.Linear(m, h, bias=False), nn.Linear(h, n, bias=False))
    with torch.no_grad():
        first, second = (layer.weight.zero_() for layer in net)
        first[:r].normal_(std=m**-0.5, generator=generator)
        second[:, :r].normal_(generator=generator)
        x = torch.randn(EXAMPLES, m, generator=generator)
        return net, x, net(x) + noise * torch.randn(EXAMPLES, n, generator=generator)


def held_out(x: Tensor, y: Tensor, batch_size: int = BATCH_SIZE) -> HeldOut:
    # Real values of the inputs' shape would otherwise be taken for a second view.
    return HeldOut((x, y), size=EXAMPLES, batch_size=batch_size, targets=lambda batch: batch[1])
