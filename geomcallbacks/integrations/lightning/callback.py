"""What makes a measure a Lightning callback: the first in a Trainer sets up one adapter for all."""

from typing import TYPE_CHECKING, Any

import lightning.pytorch
from lightning.pytorch import LightningModule, Trainer

from geomcallbacks.engine.observer import Observer
from geomcallbacks.errors import SetupError

from .adapter import FitAdapter, measure_once

if TYPE_CHECKING:
    from lightning.pytorch import Callback as EitherCallback
else:
    import pytorch_lightning

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """Belongs to the class trees of both Lightning packages."""


class Callback(EitherCallback, Observer):
    """Passes on the hooks before and after training. The adapter gets those in between itself."""

    adapter: FitAdapter | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        members = _members(trainer)
        if self is members[0] and stage == "fit":
            adapters = (each.adapter for each in members if each.adapter and trainer.global_step)
            earlier = next((each for each in adapters if each.trainer is trainer), None)
            for member in members:
                member.adapter = None
            self.adapter = FitAdapter(trainer, members, earlier)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.adapter and trainer.state.fn == "fit":
            self.adapter.resume_from(checkpoint)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.adapter:
            self.adapter.save_into(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.adapter:
            self.adapter.join(before=self)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.adapter:
            self.adapter.revisit_if_finished()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate" and self is (members := _members(trainer))[0]:
            measure_once(trainer, members)

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Refuses Hugging Face's Trainer, which alone calls this and ``on_train_begin``."""
        raise SetupError(
            f"{type(self).__name__} can't go straight into a Hugging Face Trainer. Write "
            f"callbacks=[GeometryCallback([{type(self).__name__}(...), ...])], with "
            "`from geomcallbacks.integrations.transformers import GeometryCallback`."
        )

    def on_after_setup(self, *_: Any, **__: Any) -> None:
        """Refuses Fabric, which alone calls this and ``on_after_optimizer_step``."""
        raise SetupError(
            f"Fabric has no loop for {type(self).__name__} to follow. Leave it out of callbacks=, "
            f"write `with Monitor(model, [{type(self).__name__}(HeldOut(data)), ...], "
            "loggers=fabric.loggers) as monitor:`, and call monitor.step() after each step."
        )

    on_train_begin, on_after_optimizer_step = on_init_end, on_after_setup


def _members(trainer: Any) -> list[Callback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Callback)]
