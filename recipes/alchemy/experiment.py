"""The model, its data and what is measured."""

from typing import Any, get_args

import numpy as np
from lightning.pytorch import Callback
from torch import Tensor
from torch.nn.functional import cross_entropy

from geomcallbacks import (
    EventFactorization,
    Every,
    HeldOut,
    LayerwiseCollapse,
    LinearProbe,
    PhaseDetector,
    RankMe,
    SetupError,
    TaskAccuracy,
)

from ..recipe import Optimization, Recipe
from ..transformer import Size
from .chemistry import split_chemistries
from .encodings import Batch, EncodingName, encode
from .episodes import Task, TaskName
from .events import STAGES, adjacent_in_reward, adjacent_on_cube, in_chemistry
from .models import CompactTransformer, PaperTransformer


class Alchemy(Recipe):
    """Trains a transformer on Alchemy episodes.

    The defaults are those of the compact encoding, which learns in seconds on a CPU.

    Args:
        task: What an episode shows and asks.
        hops: The length of composition's queries, or of decomposition's support items.
        encoding: One position for each item, or the paper's tokens. Each has its own transformer.
        size: That transformer.
        optimization: The optimizer and its schedule.
        batch_size: Episodes in a training batch.
        queries: Queries that share each episode's support. The paper's encoding takes one.
        held_out: Episodes to measure on. They take the 154 unseen chemistries in turn.
        every: When to measure.
        probe_every: When to fit probes, if not as often.
        geometry: Whether to measure the layers too, or only what the model answers.
        stop_when_complete: End the run once all three stages are complete.
        seed: Fixes the split and the data. ``--seed_everything`` fixes the initial weights.
    """

    works_ahead = True

    def __init__(
        self,
        task: TaskName = "withheld",
        hops: int = 2,
        encoding: EncodingName = "compact",
        size: Size = Size(layers=3, width=64, heads=4, mlp_ratio=2),
        optimization: Optimization = Optimization(2e-3, 50, decay="none", weight_decay=0.01),
        batch_size: int = 16,
        queries: int = 8,
        held_out: int = 154,
        every: Every = 20,
        probe_every: Every | None = None,
        geometry: bool = True,
        stop_when_complete: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(optimization, seed)
        if encoding not in get_args(EncodingName):
            raise SetupError(f"encoding must be 'compact' or 'paper', not {encoding!r}.")
        if encoding == "paper" and queries != 1:
            raise SetupError("The paper's encoding ends with a single query. Set queries to 1.")
        if min(batch_size, held_out, size.layers, size.mlp_ratio) < 1:
            raise SetupError("batch_size, held_out, layers and mlp_ratio must be at least 1.")
        self.task, self.encoding = Task(task, hops), encoding
        self.net = PaperTransformer(size) if encoding == "paper" else CompactTransformer(size)
        self.batch_size, self.queries = batch_size, queries
        self.every, self.probe_every = every, every if probe_every is None else probe_every
        self.geometry, self.stop_when_complete = geometry, stop_when_complete
        self.seen, self.unseen = split_chemistries(seed)
        rng = np.random.default_rng(seed).spawn(1)[0]
        episodes = self.task.episodes(np.resize(self.unseen, held_out), queries, rng)
        self.held_out = HeldOut(
            encode(episodes, encoding),
            size=held_out,
            batch_size=batch_size if encoding == "paper" else 4 * batch_size,
            model="net",
            pool="last" if encoding == "paper" else "answer",
        )

    def forward(self, support: Tensor, queries: Tensor) -> Tensor:
        return self.net(support, queries)

    def make_batch(self, rng: np.random.Generator) -> Batch:
        chemistries = rng.choice(self.seen, self.batch_size)
        return encode(self.task.episodes(chemistries, self.queries, rng), self.encoding)

    def loss(self, batch: Batch) -> Tensor:
        logits = self(batch["support"], batch["queries"])
        return cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    def measures(self) -> list[Callback]:
        held_out, every = self.held_out, self.every
        adjacency = [
            EventFactorization(
                held_out,
                events={"adjacent": predicate},
                given=in_chemistry,
                threshold=None,
                every=every,
                name=name,
            )
            for name, predicate in (("reward", adjacent_in_reward), ("cube", adjacent_on_cube))
        ]
        behaviour: list[Callback] = [
            EventFactorization(held_out, events=STAGES, every=every),
            *adjacency,
            TaskAccuracy(held_out, every=every),
        ]
        if not self.geometry:
            return behaviour
        return [
            *behaviour,
            RankMe(held_out, every=every),
            LayerwiseCollapse(held_out, every=every),
            LinearProbe(held_out, every=self.probe_every),
            PhaseDetector(),
        ]

    def on_train_batch_end(self, *_: Any) -> None:
        if self.stop_when_complete:
            recorded = self.trainer.callback_metrics
            if all(f"event_{stage}_completed/val" in recorded for stage in STAGES):
                self.trainer.should_stop = True
