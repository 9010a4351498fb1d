"""A Trainer that never runs, for the parts of a LightningModule that expect one."""

import logging
from contextlib import ExitStack
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from .host import TrainerHost

TREES: tuple[Any, ...] = (lightning.pytorch, pytorch_lightning)


def idle_trainer(module: object, **options: Any) -> Any:
    """Returns a Trainer of the module's own package, as if in a fit. A plain module has none."""
    tree = next((tree for tree in TREES if isinstance(module, tree.LightningModule)), None)
    if tree is None:
        return None
    # Its greeting, about GPUs and loggers, would be of a run that isn't taking place.
    muted = logging.root.manager.disable
    logging.disable(max(muted, logging.INFO))
    try:
        trainer = tree.Trainer(
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
    finally:
        logging.disable(muted)
    trainer.state.fn = tree.trainer.states.TrainerFn.FITTING
    return trainer


def lend_trainer(
    module: Any, datamodule: Any, device: torch.device, precision: str, undo: ExitStack
) -> TrainerHost | None:
    """Returns a host with a LightningModule's data and hooks, which lasts until ``undo`` ends."""
    devices = 1 if device.index is None else [device.index]
    trainer = idle_trainer(module, accelerator=device.type, devices=devices, precision=precision)
    if trainer is None:
        return None
    undo.callback(setattr, module, "trainer", module._trainer)
    if datamodule is not None:
        undo.callback(setattr, datamodule, "trainer", datamodule.trainer)
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=datamodule)
    return TrainerHost(trainer)
