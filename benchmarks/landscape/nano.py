"""The algorithmic recipe's smallest model, trained a little so that its spectrum has outliers."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from geomrecipes.algorithmic import Algorithmic


def nano(examples: int, steps: int = 300) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """The network, and a batch of all tasks that it was not trained on."""
    cache = Path(tempfile.gettempdir()) / f"geomcallbacks-nano-{steps}.pt"
    torch.manual_seed(0)
    recipe, rng = Algorithmic(style="terse", held_out=1), np.random.default_rng(0)
    if cache.exists():
        recipe.load_state_dict(torch.load(cache))
    else:
        optimizer = torch.optim.AdamW(recipe.parameters(), 1e-3, (0.9, 0.95))
        for _ in range(steps):
            optimizer.zero_grad()
            recipe.loss(recipe.make_batch(rng)).backward()
            nn.utils.clip_grad_norm_(recipe.parameters(), 1.0)
            optimizer.step()
        recipe.zero_grad()
        torch.save(recipe.state_dict(), cache)
    return recipe.net.eval(), recipe.data.batch(examples, np.random.default_rng(1))
