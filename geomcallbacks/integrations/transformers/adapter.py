"""Translating the hooks of Hugging Face's Trainer into the engine's calls, and its actions back."""

import inspect
import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache, wraps
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

from geomcallbacks.engine.adapter import Actions, Loop, StepInfo, as_loss
from geomcallbacks.engine.engine import STATE_KEY, Engine
from geomcallbacks.engine.observer import as_observers
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History
from geomcallbacks.model.isolation.contexts import attributes_set
from geomcallbacks.reporting.dashboards.board import Logger

from .host import TransformersHost

_WANDB_AXIS = "train/global_step"


class GeometryCallback(TrainerCallback):
    """Runs measures and a ``PhaseDetector`` in a Hugging Face ``Trainer``.

    A measure without data of its own takes the Trainer's ``eval_dataset`` and collator. The
    history goes to ``output_dir``, and the values to the Trainer's TensorBoard or W&B run.

    Args:
        measures: Such as ``geometry_suite()``. A ``PhaseDetector`` among them may follow what the
            Trainer logs, as in ``behavior="eval_accuracy"``.
    """

    _engine: Engine | None = None
    _watching: ExitStack

    def __init__(self, measures: Any) -> None:
        self.measures = as_observers(measures)

    @property
    def history(self) -> History:
        """The records of the latest run. Empty until training starts."""
        return self._engine.history if self._engine else History()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, checkpoint = _calling_trainer()
        if self._engine:  # an error may have ended the last run in the midst of a step
            self._watching.close()
        self._trainer, self._watching, self._losses = trainer, ExitStack(), list[Any]()
        self._logged, self._evaluated_at = dict[str, None](), set[int]()
        self._should_stop = self._should_save = self._has_ended = False
        self._stored: object = None
        loggers = cache(lambda: _loggers_of(trainer))
        loop = Loop(lambda: args.output_dir, loggers, should_stop=lambda: self._should_stop)
        engine = self._engine = Engine(TransformersHost(trainer), self.measures, loop)
        # A fresh run's state lists no callback of ours, and a resumed one's is the checkpoint's.
        own = state.stateful_callbacks.get(STATE_KEY)
        engine.load_state_dict(own, checkpoint and f"{checkpoint}/")
        engine.start(self._now())

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._engine:  # only now have all callbacks opened their loggers
            self._remember(self._engine.update(self._now()))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._engine:
            self._remember(self._engine.before_step(self._now()))
            if self._engine.is_waiting or self._engine.watcher:
                self._watch_batches(self._engine)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._engine:
            self._watching.close()
            now, losses, self._losses = self._now(control), self._losses, []
            now.loss = sum(losses[1:], losses[0]) if losses else None
            self._apply(self._engine.on_step(now), control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._engine:
            now = self._now(control)
            if state.epoch and float(state.epoch).is_integer():  # it is also called after a stop
                now.finished_epochs = int(state.epoch)
            self._apply(self._engine.on_step(now), control)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (self._engine and self._engine.is_running):
            return
        logs = given["logs"]
        numbers = {key: value for key, value in logs.items() if isinstance(value, int | float)}
        self._logged |= dict.fromkeys(numbers)
        if is_evaluation := any(key.startswith("eval_") for key in logs):
            self._evaluated_at.add(state.global_step)
        now, best = self._now(control), (args.metric_for_best_model or "").removeprefix("eval_")
        now.metrics = {key: numbers[key] for key in self._engine.followed if key in numbers}
        if is_evaluation:
            # With that strategy, no hook need come between an early stop and loading the best.
            now.is_last |= args.load_best_model_at_end and args.save_strategy == "best"
            now.reads = [best]
        actions = self._engine.update(now)
        if is_evaluation and best in actions.values:  # it is ours, and picks the best model
            logs[f"eval_{best}"] = (
                math.nan if actions.values[best] is None else actions.values[best]
            )
        self._apply(actions, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._engine and self._engine.is_running:
            self._should_save = False
            self._apply(self._engine.update(self._now(control)), control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._engine:
            now = self._now()
            # By now the weights may be those of the best step, and no longer of the last.
            now.may_measure = not args.load_best_model_at_end
            self._engine.finish(now)
            # The Trainer has closed its writer by now, so the last figures opened it again.
            for logger in self._engine.run.loop.loggers():
                if logger.kind == "tensorboard":
                    logger.experiment().close()

    def __getstate__(self) -> dict[str, Any]:
        return {"measures": self.measures}

    def _now(self, control: Any = None) -> StepInfo:
        state = self._trainer.state
        now = StepInfo(state.global_step, state.max_steps, metric_names=self._logged)
        now.has_logged_all = len(self._evaluated_at) > 1 or 2 * now.step > state.max_steps
        if control and control.should_training_stop and not self._has_ended:
            now.is_last = self._has_ended = True  # once, while the weights are the last step's
        return now

    def _remember(self, actions: Actions) -> None:
        self._should_stop |= actions.stop
        self._should_save |= bool(actions.save)

    def _apply(self, actions: Actions, control: Any) -> None:
        """Passes decisions on to the Trainer, and keeps our state in the one that it saves."""
        assert self._engine
        self._remember(actions)
        control.should_training_stop |= self._should_stop
        control.should_save |= self._should_save
        with self._engine.shielded():
            if self._stored != (now := (len(self.history.entries), self._engine.agenda.is_behind)):
                self._stored = now
                self._trainer.state.stateful_callbacks[STATE_KEY] = self._engine.state_dict()

    def _watch_batches(self, engine: Engine) -> None:
        """Shows the engine the batches and losses of this step, which no callback is given."""
        self._watching.close()
        step = self._trainer.training_step

        @wraps(step)
        def watched(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            with suppress(Exception):  # then there is no data, which is reported
                engine.measures.examples.keep(inputs)
            result = step(model, inputs, *args, **kwargs)
            self._losses += [loss for loss in [as_loss(result)] if loss is not None]
            return result

        self._watching.enter_context(attributes_set(self._trainer, training_step=watched))


def _calling_trainer() -> tuple[Any, str | None]:
    """Returns the Trainer and the checkpoint that it resumes from. A callback is told neither."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer, frame.f_locals.get("resume_from_checkpoint")
        frame = frame.f_back
    raise SetupError("GeometryCallback needs transformers.Trainer. In another loop, use Monitor.")


def _loggers_of(trainer: Any) -> list[Logger]:
    """Finds the writers themselves, since ``trainer.log`` would cancel the log of that step."""
    loggers = []
    for callback in trainer.callback_handler.callbacks if trainer.args.process_index == 0 else ():
        if isinstance(callback, TensorBoardCallback) and callback.tb_writer:
            loggers.append(_tensorboard(callback.tb_writer))
        elif isinstance(callback, WandbCallback):
            import wandb

            loggers += [_wandb(wandb.run)] if wandb.run else []
    return loggers


def _tensorboard(writer: Any) -> Logger:
    def log(values: Mapping[str, Any], step: int) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return Logger("TensorBoard", log, "tensorboard", lambda: writer)


def _wandb(run: Any) -> Logger:
    def log(values: Mapping[str, Any], step: int) -> None:
        run.log({**values, _WANDB_AXIS: step})

    return Logger("W&B", log, "wandb", lambda: run, step_axis=_WANDB_AXIS)
