"""The measures under Hugging Face's ``Trainer``."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial, wraps
from itertools import groupby
from typing import Any

import torch
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

from geomcallbacks.errors import SetupError
from geomcallbacks.history import History
from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.model import HeldOut, Ranks
from geomcallbacks.model.data.sampling import Drawn, draw_batches
from geomcallbacks.model.isolation.randomness import private_randomness
from geomcallbacks.model.isolation.steps import attributes_set, ignore, quietly, steps_contained
from geomcallbacks.model.logged import log
from geomcallbacks.model.parallel.sharding import unsupported
from geomcallbacks.model.runner import StepFunction
from geomcallbacks.monitor import STATE_KEY, Monitor
from geomcallbacks.monitor.host import Examples, no_data
from geomcallbacks.monitor.loop_host import LoopHost
from geomcallbacks.monitor.monitor import as_observers, contained
from geomcallbacks.reporting.dashboards.board import Logger

__all__ = ["GeometryCallback"]

_WANDB_AXIS = "train/global_step"


class GeometryCallback(TrainerCallback):
    """Runs measures and a ``PhaseDetector`` in a Hugging Face ``Trainer``.

    A measure without data of its own takes the Trainer's ``eval_dataset`` and collator. The
    history goes to ``output_dir``, and the values to the Trainer's TensorBoard or W&B run.

    Args:
        measures: Such as ``geometry_suite()``. A ``PhaseDetector`` among them may follow what the
            Trainer logs, as in ``behavior="eval_accuracy"``.
    """

    def __init__(self, measures: Any) -> None:
        self.measures = as_observers(measures)
        self._monitor: TrainMonitor | None = None

    @property
    def history(self) -> History:
        """The records of the latest run. Empty until training starts."""
        return self._monitor.history if self._monitor else History()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor = TrainMonitor(TransformersHost(*_calling_trainer()), self.measures)
        # A fresh run's state lists no callback of ours, and a resumed one's is the checkpoint's.
        self._monitor.load_state_dict(state.stateful_callbacks.get(STATE_KEY))
        self._monitor.start()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor:  # only now have all callbacks opened their loggers
            self._monitor.update()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor:
            self._monitor.catch_up()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor:
            self._monitor.advance()
            self._monitor.steer(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor:
            is_whole = float(state.epoch or 0).is_integer()  # it is also called after a stop
            self._monitor.advance(int(state.epoch) if is_whole and state.epoch else None)
            self._monitor.steer(control)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._monitor and self._monitor.is_running:
            self._monitor.read_logs(given["logs"])
            self._monitor.steer(control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor and self._monitor.is_running:
            self._monitor.host.should_save = False
            self._monitor.steer(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor:
            # By now the weights may be those of the best step, and no longer of the last.
            self._monitor.finish(measure=not args.load_best_model_at_end)
            self._monitor.host.close_writers()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_monitor": None}


class TransformersHost(LoopHost):
    """Hugging Face's Trainer as a Host.

    Attributes:
        evaluated_at: The steps at which the Trainer has logged an evaluation.
    """

    def __init__(self, trainer: Any, checkpoint: str | None) -> None:
        args = trainer.args
        ranks = Ranks(args.process_index, args.world_size)
        super().__init__(trainer.model, ranks, trainer.state.max_steps, args.output_dir)
        self.trainer, self.checkpoint = trainer, checkpoint and f"{checkpoint}/"
        self.evaluated_at: set[int] = set()
        self._watching = ExitStack()

    def require_supported(self) -> None:
        if self.trainer.is_deepspeed_enabled:
            raise unsupported("DeepSpeed")

    def has_validation_data(self) -> bool:
        return self.trainer.eval_dataset is not None

    def trains_on_a_stream(self) -> bool:
        data = self.trainer.train_dataset
        return isinstance(data, IterableDataset) or not hasattr(data, "__getitem__")

    def awaits_batches(self, size: int) -> bool:
        """No callback is shown a batch, so until then the Trainer's step is watched."""
        self._watching.close()
        if is_waiting := super().awaits_batches(size):
            step = self.trainer.training_step

            @wraps(step)
            def watched(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                with suppress(Exception):  # then there is no data, which is reported
                    self.keep(inputs)
                return step(model, inputs, *args, **kwargs)

            self._watching.enter_context(attributes_set(self.trainer, training_step=watched))
        return is_waiting

    def default_data(self, training: bool, spec: HeldOut) -> Examples:
        """Through the Trainer's own methods, which drop unused columns and may be overridden."""
        # On a copy whose accelerator neither splits a loader among the ranks nor keeps it.
        trainer = copy.copy(self.trainer)
        trainer.accelerator = copy.copy(trainer.accelerator)
        trainer.accelerator.prepare = lambda loader: loader
        vars(trainer).pop("_eval_dataloaders", None)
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
        """For mixed precision, Accelerate put autocast in ``forward``. Isolation restores it."""
        self.trainer.accelerator.unwrap_model(self.module, keep_fp32_wrapper=False)
        yield

    def half_precision(self) -> torch.dtype | None:
        halves = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return halves.get(self.trainer.accelerator.mixed_precision) or super().half_precision()

    def steps(self) -> Mapping[str, StepFunction]:
        """A Trainer without a loss of its own takes the model's."""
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

    def current_step(self) -> int:
        return self.trainer.state.global_step

    def batch_size(self) -> int:
        args = self.trainer.args
        return args.train_batch_size * args.gradient_accumulation_steps

    def take_logged(self, followed: Collection[str]) -> dict[str, float]:
        logged = super().take_logged(followed)
        return {key: logged[key] for key in followed if key in logged}

    def logged_names(self, final: bool) -> Collection[str] | None:
        return super().logged_names(final or len(self.evaluated_at) > 1)

    def loggers(self) -> Sequence[Logger]:
        return self._found_loggers

    def close_writers(self) -> None:
        """The Trainer has closed its writer by now, so the last figures opened it again."""
        for logger in self.loggers():
            if logger.kind == "tensorboard":
                logger.experiment().close()

    @property
    def _samples(self) -> bool:
        """Whether it trains on the model's own answers to prompts, as TRL's GRPO does."""
        return hasattr(self.trainer, "reward_funcs")

    def _compute_loss(self, group_index: int, batch: Any) -> Any:
        """TRL's trainers keep the scores of each batch in lists, until they next log."""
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

    def _tokenised(self, drawn: Drawn) -> Drawn:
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
        return Drawn({key: batch[key] for key in ("input_ids", "attention_mask")}, len(prompts))

    @cached_property
    def _found_loggers(self) -> list[Logger]:
        """Not through ``trainer.log``, which would cancel the Trainer's own log of that step."""
        loggers = []
        for callback in self.trainer.callback_handler.callbacks if self.ranks.is_first else ():
            if isinstance(callback, TensorBoardCallback) and callback.tb_writer:
                loggers.append(_tensorboard(callback.tb_writer))
            elif isinstance(callback, WandbCallback):
                import wandb

                loggers += [_wandb(wandb.run)] if wandb.run else []
        return loggers


class TrainMonitor(Monitor):
    """The Monitor of one ``trainer.train``."""

    host: TransformersHost
    _saved, _has_ended = (-1, 0), False

    @contained
    def read_logs(self, logs: dict[str, Any]) -> None:
        """An evaluation gains our metric, if that is the one that picks the best model."""
        host, args = self.host, self.host.trainer.args
        host.logged |= {key: value for key, value in logs.items() if isinstance(value, int | float)}
        if not any(key.startswith("eval_") for key in logs):
            self.update()
            return
        host.evaluated_at.add(host.current_step())
        key = (args.metric_for_best_model or "").removeprefix("eval_")
        # With that strategy, no hook need come between an early stop and loading the best model.
        may_be_last = args.load_best_model_at_end and args.save_strategy == "best"
        self.update(self.measures.active if may_be_last else self.owners_of([key]))
        for value in self.current_values([key]).values():
            logs[f"eval_{key}"] = math.nan if value is None else value

    @contained
    def steer(self, control: Any) -> None:
        """Pass decisions on to the Trainer, and keep our state in the one that it saves."""
        if control.should_training_stop and not self._has_ended:
            self._has_ended = True  # once, while the weights are still those of the last step
            self.update(self.measures.active)
        control.should_training_stop |= self.host.should_stop
        control.should_save |= self.host.should_save
        if self._saved != (now := (len(self.history.entries), len(self.backlog.labels))):
            self._saved = now
            self.host.trainer.state.stateful_callbacks[STATE_KEY] = self.state_dict()


def _alone(value: Any, *_: Any, **__: Any) -> Any:
    return value[None] if isinstance(value, torch.Tensor) and not value.ndim else value


def _calling_trainer() -> tuple[Any, str | None]:
    """With the checkpoint that it resumes from. A callback is told neither, nor the eval data."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer, frame.f_locals.get("resume_from_checkpoint")
        frame = frame.f_back
    raise SetupError("GeometryCallback needs transformers.Trainer. In another loop, use Monitor.")


def _tensorboard(writer: Any) -> Logger:
    def log(values: Mapping[str, Any], step: int) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return Logger("TensorBoard", log, "tensorboard", lambda: writer)


def _wandb(run: Any) -> Logger:
    def log(values: Mapping[str, Any], step: int) -> None:
        run.log({**values, _WANDB_AXIS: step})

    return Logger("W&B", log, "wandb", lambda: run, step_axis=_WANDB_AXIS)
