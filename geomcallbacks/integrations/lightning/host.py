"""Reaching the model and the data as Lightning's Trainer does, or Fabric."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger

from geomcallbacks.checks import is_a
from geomcallbacks.model import HeldOut, Host, Ranks
from geomcallbacks.model.data.drawn import DrawnBatch
from geomcallbacks.model.host import Examples, unwrapped
from geomcallbacks.model.isolation.contexts import (
    attributes_set,
    ignore,
    set_modes_by,
    steps_contained,
)
from geomcallbacks.model.logged import catch_logging
from geomcallbacks.model.parallel.engines import unsupported

from .data import batch_size_of, draw_from_trainer, is_stream, zipped

_TRUE_PRECISIONS = ("bf16-true", "16-true", "64-true")
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class TrainerHost(Host):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.lightning_module, Ranks(trainer.global_rank, trainer.world_size))
        self.trainer, self.sets_default_dtype = trainer, trainer.precision in _TRUE_PRECISIONS

    def require_supported(self) -> None:
        _require_supported(self.trainer.strategy)

    def has_validation_data(self) -> bool:
        return self.trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()

    def trains_on_a_stream(self) -> bool:
        return is_stream(self.trainer.train_dataloader)

    def batch_size(self) -> int | None:
        size = batch_size_of(self.trainer.train_dataloader)
        return size and size * self.trainer.accumulate_grad_batches

    def examples(self, training: bool, spec: HeldOut) -> Examples:
        return draw_from_trainer(self.trainer, training, spec)

    def joined(self, by_loader: Examples) -> list[DrawnBatch]:
        return zipped(by_loader, self.trainer.train_dataloader)

    def transfer(self, batch: Any, group_index: int | None) -> Any:
        if group_index is None:
            return super().transfer(batch, None)
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, group_index)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=group_index)

    def half_precision(self) -> torch.dtype | None:
        return _AUTOCAST.get(str(self.trainer.precision))

    def helpers(self) -> list[Any]:
        return [] if (datamodule := self.trainer.datamodule) is None else [datamodule]

    @contextmanager
    def evaluating(self, spec: HeldOut) -> Iterator[None]:
        """Makes hooks that ask ``trainer.training`` skip augmenting, and catches ``self.log``."""
        trainer, stage = self.trainer, self.trainer.state.stage
        catch_logging(self.module)
        hook = trainer.lightning_module.on_validation_model_eval
        if not spec.training and not hook.__qualname__.startswith("ModelHooks."):
            set_modes_by(hook, self.module)
        try:
            trainer.validating = True
            yield
        finally:
            trainer.state.stage = stage

    @contextmanager
    def stepping(self) -> Iterator[None]:
        trainer = self.trainer
        wrappers = self.module.optimizers() if trainer.optimizers else []  # type: ignore[operator]
        steppers = [*trainer.optimizers, *(wrappers if isinstance(wrappers, list) else [wrappers])]
        steppers += [config.scheduler for config in trainer.lr_scheduler_configs]
        with ExitStack() as stack:
            stack.enter_context(steps_contained(self.module, steppers))
            for name in ("loggers", "should_stop"):
                stack.callback(setattr, trainer, name, getattr(trainer, name))
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            stack.enter_context(attributes_set(trainer, save_checkpoint=ignore))
            yield


class FabricHost(Host):
    """Runs the module inside Fabric's wrapper, with the wrapper's conversion of its inputs."""

    def __init__(self, wrapper: Any, ranks: Ranks) -> None:
        super().__init__(unwrapped(wrapper.module), ranks)
        self._fabric, self._precision = wrapper._strategy, wrapper._strategy.precision
        self.sets_default_dtype = self._precision.precision in _TRUE_PRECISIONS

    def require_supported(self) -> None:
        _require_supported(self._fabric)

    def transfer(self, batch: Any, group_index: int | None) -> Any:
        # In mixed precision Fabric rounds the inputs too, which a pass in float32 must not.
        is_mixed = self._precision.precision in _AUTOCAST
        return super().transfer(batch if is_mixed else self._precision.convert_input(batch), 0)

    def half_precision(self) -> torch.dtype | None:
        return _AUTOCAST.get(self._precision.precision) or super().half_precision()


def is_set_up_by_fabric(module: object) -> bool:
    return is_a(module, "_FabricModule")


def _require_supported(strategy: Any) -> None:
    if is_a(strategy, "SingleDeviceXLAStrategy", "XLAStrategy", "XLAFSDPStrategy"):
        raise unsupported("XLA")
