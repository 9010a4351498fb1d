"""A Trainer that never runs, for the parts of a LightningModule that expect one."""

import logging
from typing import Any

import lightning.pytorch
import pytorch_lightning

TREES: tuple[Any, ...] = (lightning.pytorch, pytorch_lightning)


def idle_trainer(module: object, **options: Any) -> Any:
    """One of the module's own Lightning package, as if in a fit. ``None`` for a plain module."""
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


def has_validation_data(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined())
