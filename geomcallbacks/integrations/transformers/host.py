"""Reaching the model and the data as Hugging Face's Trainer does."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.utils.data import IterableDataset
from transformers import Trainer

from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.model import HeldOut, Host, Ranks
from geomcallbacks.model.data.drawn import DrawnBatch
from geomcallbacks.model.data.sampling import draw_batches
from geomcallbacks.model.host import Examples, StepFunction, no_data, unwrapped
from geomcallbacks.model.isolation.contexts import attributes_set, ignore, quietly, steps_contained
from geomcallbacks.model.isolation.randomness import private_randomness
from geomcallbacks.model.logged import log


class TransformersHost(Host):
    def __init__(self, trainer: Any) -> None:
        ranks = Ranks(trainer.args.process_index, trainer.args.world_size)
        super().__init__(unwrapped(trainer.model), ranks)
        self.trainer = trainer

    def has_validation_data(self) -> bool:
        return self.trainer.eval_dataset is not None

    def trains_on_a_stream(self) -> bool:
        data = self.trainer.train_dataset
        return isinstance(data, IterableDataset) or not hasattr(data, "__getitem__")

    def batch_size(self) -> int:
        args = self.trainer.args
        return args.train_batch_size * args.gradient_accumulation_steps

    def examples(self, training: bool, spec: HeldOut) -> Examples:
        """Draws through the Trainer's methods, which drop unused columns and may be overridden."""
        # On a copy whose accelerator neither splits a loader among the ranks nor keeps it.
        trainer = copy.copy(self.trainer)
        trainer.accelerator = copy.copy(trainer.accelerator)
        trainer.accelerator.prepare = lambda loader: loader
        vars(trainer).pop("_eval_dataloaders", None)
        if (cards := trainer.args.n_gpu) > 1:  # DataParallel's batches are for all, and we use one
            trainer.args = copy.copy(trainer.args)
            trainer.args._n_gpu, trainer._train_batch_size = 1, trainer._train_batch_size // cards
        given = trainer.eval_dataset
        if training:
            makers = {"train": trainer.get_train_dataloader}
        elif isinstance(given, Mapping):
            makers = {name: partial(trainer.get_eval_dataloader, name) for name in given}
        else:
            makers = {} if given is None else {DEFAULT_GROUP: trainer.get_eval_dataloader}
        if not makers:
            raise no_data(training, "Or give the Trainer an eval_dataset.")
        with private_randomness(spec.seed):
            groups = {name: draw_batches(make(), spec) for name, make in makers.items()}
        return {name: [*map(self._tokenised, drawn)] for name, drawn in groups.items()}

    @contextmanager
    def evaluating(self, spec: HeldOut) -> Iterator[None]:
        """Takes out the autocast that Accelerate put in ``forward``. Isolation restores it."""
        self.trainer.accelerator.unwrap_model(self.module, keep_fp32_wrapper=False)
        yield

    def half_precision(self) -> torch.dtype | None:
        halves = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return halves.get(self.trainer.accelerator.mixed_precision) or super().half_precision()

    def steps(self) -> Mapping[str, StepFunction]:
        """Returns the Trainer's own loss. Without one, the model's is taken."""
        trainer = self.trainer
        overridden = inspect.unwrap(trainer.compute_loss.__func__) is not Trainer.compute_loss
        has_own = overridden or trainer.compute_loss_func or trainer.label_smoother
        # Sampling costs far more than a pass, and may call on servers and reward functions.
        return {"compute_loss": self._compute_loss} if has_own and not self._samples else {}

    @contextmanager
    def stepping(self) -> Iterator[None]:
        trainer = self.trainer
        steppers = filter(None, (trainer.optimizer, trainer.lr_scheduler))
        with (
            steps_contained(self.module, steppers),
            attributes_set(trainer, log=ignore),
            # Each rank has batches of its own, and we add up what they log.
            attributes_set(trainer.accelerator, gather_for_metrics=_alone, gather=_alone),
            attributes_set(trainer.args, average_tokens_across_devices=False, _n_gpu=1),
        ):
            yield

    def helpers(self) -> list[Any]:
        return [self.trainer] if self.steps() else []

    @property
    def _samples(self) -> bool:
        """Whether it trains on the model's own answers to prompts, as TRL's GRPO does."""
        return hasattr(self.trainer, "reward_funcs")

    def _compute_loss(self, group_index: int, batch: Any) -> Any:
        """Runs the Trainer's loss, and logs the scores that TRL's trainers keep in lists."""
        pending = getattr(self.trainer, "_metrics", {})
        if has_lists := isinstance(pending, dict) and "eval" in pending:
            pending["eval"] = defaultdict(list)  # isolation puts theirs back
        compute = self.trainer.compute_loss
        count = getattr(self.trainer, "_get_num_items_in_batch", None)
        if count and "num_items_in_batch" in inspect.signature(compute).parameters:
            compute = partial(compute, num_items_in_batch=count([batch], self.trainer.args.device))
        loss = quietly(compute, self.module, batch)
        for name, values in pending["eval"].items() if has_lists else ():
            if name != "num_tokens":  # that is training's running count
                log(f"eval_{name}", values[-1])
        return loss

    def _tokenised(self, drawn: DrawnBatch) -> DrawnBatch:
        """Turns a batch of prompts into one of tokens. Such loaders repeat each prompt."""
        if not (self._samples and isinstance(drawn.data, list)):
            return drawn
        prompts = [prompt for prompt, _ in groupby(row["prompt"] for row in drawn.data)]
        tokenizer = self.trainer.processing_class
        tokenizer = copy.deepcopy(getattr(tokenizer, "tokenizer", tokenizer))  # padding sets it up
        if is_chat := not isinstance(prompts[0], str):
            options = getattr(self.trainer, "chat_template_kwargs", None) or {}
            prompts = tokenizer.apply_chat_template(
                prompts, tokenize=False, add_generation_prompt=True, **options
            )
        batch = tokenizer(
            prompts,
            padding=True,
            padding_side="right",
            add_special_tokens=not is_chat,
            return_tensors="pt",
        )
        return DrawnBatch(
            {key: batch[key] for key in ("input_ids", "attention_mask")}, len(prompts)
        )


def _alone(value: Any, *_: Any, **__: Any) -> Any:
    return value[None] if isinstance(value, torch.Tensor) and not value.ndim else value
