"""The model, its data and what is measured."""

import copy
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from geomcallbacks import Every, Measure, RankMe, SetupError, TaskAccuracy

from ..algorithmic import Algorithmic
from ..algorithmic.data import TaskMixture
from ..algorithmic.spelling import END, Style
from ..algorithmic.tasks import select
from ..recipe import Optimization
from ..transformer import Size
from .answers import Batch, answer_loss, sample_answers
from .objectives import SFT, Models, Objective
from .pass_at_k import ExactPassAtK, SampledPassAtK

_PRETRAINING_STREAM = 2**31  # in the place of a training batch's rank


@dataclass(frozen=True)
class Pretraining:
    """Says how to train the base model if none is given. It should leave the tasks half learned."""

    steps: int = 300
    batch_size: int = 64
    lr: float = 3e-3


class PostTraining(Algorithmic):
    """Post-trains an algorithmic model on some of its tasks, and measures it on all of them.

    Args:
        objective: ``SFT``, ``DPO`` or ``RL``.
        base: A checkpoint of the algorithmic recipe. ``size``, ``style``, ``held_out`` and ``seed``
            must be that run's. Without one, ``base.ckpt`` in the run's folder is pretrained first.
        pretraining: How that is done.
        size: The transformer.
        style: How problems are spelled.
        tasks: What is pretrained and measured.
        trained: Which of those are post-trained.
        optimization: The optimizer and its schedule.
        batch_size: Problems in a training batch.
        held_out: Problems of each task to measure on.
        ks: The k of pass@k.
        samples: Answers to sample for each problem at the first and last step, to estimate pass@k
            in the usual way too. 0 leaves that out.
        every: When to measure.
        seed: Fixes the data. ``--seed_everything`` fixes the initial weights.
    """

    def __init__(
        self,
        objective: Objective | None = None,
        base: str | None = None,
        pretraining: Pretraining = Pretraining(),
        size: Size = Size(width=64),
        style: Style = "terse",
        tasks: tuple[str, ...] = ("COPY2", "REV2", "SORT2", "ADD2"),
        trained: tuple[str, ...] = ("SORT2", "ADD2"),
        optimization: Optimization = Optimization(lr=3e-4, warmup=20, decay="none"),
        batch_size: int = 64,
        held_out: int = 200,
        ks: tuple[int, ...] = (1, 4, 16, 64, 256),
        samples: int = 16,
        every: Every | None = 25,
        seed: int = 0,
    ) -> None:
        super().__init__(
            size=size,
            optimization=optimization,
            tasks=list(tasks),
            style=style,
            batch_size=batch_size,
            held_out=held_out,
            every=every,
            seed=seed,
            pool="prompt",
        )
        if not trained or not set(select(list(trained))) <= {p.task for p in self.data.parts}:
            raise SetupError(f"trained must name some of the tasks {tasks}, not {trained}.")
        if not ks or min(ks) < 1:
            raise SetupError(f"ks must be positive numbers of tries, not {ks}.")
        self.objective, self.base, self.pretraining = objective or SFT(), base, pretraining
        self.ks, self.samples, self.end = ks, samples, self.spelling.vocabulary.index(END)
        self.reference = copy.deepcopy(self.net).requires_grad_(False)
        self.trained = TaskMixture(
            select(list(trained)), self.spelling, held_out=held_out, random_answers=(), seed=seed
        )

    def prepare_data(self) -> None:
        if self.base is None and not self._base_path.exists():
            self._pretrain()

    def setup(self, stage: str) -> None:
        weights = _read_weights(self._base_path)
        try:
            for model in (self.net, self.reference):
                model.load_state_dict(weights)
        except RuntimeError as error:
            raise SetupError(
                f"{self._base_path} holds another model. Set --model.size and --model.style to "
                f"those in its run's config.yaml. {' '.join(str(error).split())[:300]}"
            ) from None
        self.print(f"Post-training starts from {self._base_path}.")

    def make_batch(self, rng: np.random.Generator) -> Any:
        return *self.trained.batch(self.batch_size, rng), int(rng.integers(2**63))

    def loss(self, batch: Any) -> Tensor:
        inputs, targets, seed = batch
        generator = torch.Generator().manual_seed(seed)

        def sample(net: nn.Module, problems: Batch) -> Batch:
            noise = torch.rand(problems[0].shape, generator=generator).to(self.device)
            return sample_answers(net, problems, self.end, noise)

        return self.objective.loss(Models(self.net, self.reference, sample), (inputs, targets))

    def measures(self) -> list[Callback]:
        exact, sampled = ExactPassAtK(self.ks), SampledPassAtK(self.ks, self.samples, self.end)
        callbacks: list[Callback] = [
            RankMe(self.held_out, every=self.every, spectrum="covariance"),
            TaskAccuracy(
                replace(self.held_out, loss=answer_loss), every=self.every, unit="sequence"
            ),
            Measure(self.held_out, function=exact, metrics=exact.metrics, every=self.every),
        ]
        if sampled.metrics:
            callbacks += [
                Measure(self.held_out, function=sampled, metrics=sampled.metrics, every=[])
            ]
        return callbacks

    @property
    def _base_path(self) -> Path:
        return Path(self.base or Path(self.trainer.default_root_dir, "base.ckpt"))

    def _pretrain(self) -> None:
        # Not in a second Trainer, which would join the process group of a distributed run.
        settings, net = self.pretraining, copy.deepcopy(self.net)
        print(f"Pretraining a base model for {settings.steps} steps. --model.base skips this.")
        schedule, models = Optimization(settings.lr), Models(net, net, lambda _, batch: batch)
        optimizer = torch.optim.AdamW(
            net.parameters(), betas=schedule.betas, weight_decay=schedule.weight_decay, foreach=True
        )
        for step in range(settings.steps):
            rng = np.random.default_rng([self.seed, _PRETRAINING_STREAM, step])
            optimizer.param_groups[0]["lr"] = settings.lr * schedule.factor(step, settings.steps)
            optimizer.zero_grad()
            SFT().loss(models, self.data.batch(settings.batch_size, rng)).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
        self._base_path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"state_dict": net.state_dict(prefix="net.")}, self._base_path)


def _read_weights(path: Path) -> dict[str, Tensor]:
    remedy = "Give --model.base a file such as DIR/checkpoints/last.ckpt of an algorithmic run."
    if not path.is_file():
        raise SetupError(f"There is no file {path}. {remedy}")
    try:
        state = torch.load(path, "cpu", weights_only=True)["state_dict"]
    except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError, TypeError):
        raise SetupError(f"{path} is not a checkpoint of plain weights. {remedy}") from None
    return {k.removeprefix("net."): value for k, value in state.items() if k.startswith("net.")}
