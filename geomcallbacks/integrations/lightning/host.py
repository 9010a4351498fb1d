"""Making Subjects from what a Trainer has: its module, its validation data and its hooks."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from geomcallbacks.errors import SetupError
from geomcallbacks.model.bound import Host, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.data.sampling import Drawn, draw, draw_batches
from geomcallbacks.model.isolation import isolated
from geomcallbacks.model.randomness import generators_of, private_randomness
from geomcallbacks.model.sharding import WAY_OUT

_DEFAULT_GROUP, _TRAINING_DATA = "val", "train"
_UNSUPPORTED = {
    "DeepSpeedStrategy",
    "FSDPStrategy",
    "SingleDeviceXLAStrategy",
    "XLAStrategy",
    "tensor parallelism",
}
_REMEDY = "Give the callbacks data of their own, as in geometry_suite(HeldOut(dataset))."


def make_subject(trainer: Trainer, module: LightningModule, spec: HeldOut) -> Subject:
    _require_supported(trainer.strategy)
    if spec.groups is not None:
        drawn = {name: draw(source, spec) for name, source in spec.groups.items()}
    elif isinstance(spec.data, str) and spec.data == _TRAINING_DATA:
        source = trainer.fit_loop._data_source
        drawn = _draw_from_source(source, _TRAINING_DATA, module, spec)
    elif spec.data is not None:
        drawn = {_DEFAULT_GROUP: draw(spec.data, spec)}
    else:
        fitting = trainer.state.fn == "fit"
        loop = trainer.fit_loop.epoch_loop.val_loop if fitting else trainer.validate_loop
        drawn = _draw_from_source(loop._data_source, _DEFAULT_GROUP, module, spec)
    transfer = partial(_transfer, trainer, module)
    evaluating = partial(_evaluating, trainer, module, spec)
    try:
        return Subject(module, spec, drawn, Host(transfer, partial(evaluating, mixed=False)))
    except SetupError as error:
        if error.__cause__ is None or not str(trainer.precision).endswith("mixed"):
            raise
    # Full precision is better for measuring, but some models run only under autocast.
    return Subject(module, spec, drawn, Host(transfer, partial(evaluating, mixed=True)))


def _require_supported(strategy: Any) -> None:
    kinds = {base.__name__ for base in type(strategy).__mro__}
    mesh = getattr(strategy, "_device_mesh", None)
    if "ModelParallelStrategy" in kinds and mesh and mesh["tensor_parallel"].size() > 1:
        kinds.add("tensor parallelism")
    for kind in kinds & _UNSUPPORTED:
        raise SetupError(
            f"The callbacks can't isolate their passes from training under {kind}. Use DDP, or "
            f"FSDP2 through ModelParallelStrategy. Or: {WAY_OUT}"
        )


def _transfer(trainer: Trainer, module: LightningModule, batch: Any, index: int) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = module._on_before_batch_transfer(batch, dataloader_idx=index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=index)


@contextmanager
def _evaluating(
    trainer: Trainer, module: LightningModule, spec: HeldOut, mixed: bool
) -> Iterator[None]:
    """Hooks that ask ``trainer.training`` skip their augmentation, and ``self.log`` is mute."""
    for part in module.modules():
        if hasattr(type(part), "log_dict"):  # isolation removes these again
            vars(part).update(log=_ignore, log_dict=_ignore)
    stage = trainer.state.stage
    owned = generators_of([getattr(trainer, "datamodule", None)])
    # Cached casts would hide from a forward pass that a sampler has moved the weights.
    half = torch.bfloat16 if str(trainer.precision).startswith("bf16") else torch.float16
    autocast = (
        torch.autocast(module.device.type, half, cache_enabled=False) if mixed else nullcontext()
    )
    with private_randomness(spec.seed, owned), autocast:
        trainer.validating = True
        try:
            yield
        finally:
            trainer.state.stage = stage


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _draw_from_source(
    source: Any, split: str, module: LightningModule, spec: HeldOut
) -> dict[str, list[Drawn]]:
    """Not from the loaders that Lightning holds: those have this rank's sampler."""
    found = source.instance if source.is_defined() else None
    if found is not None and source.is_module():
        # The hook may count its calls or draw numbers, so it runs on state that is thrown away.
        owner = found if found is module else copy.copy(found)
        with isolated(module), private_randomness(spec.seed, generators_of([owner])):
            found = getattr(owner, source.name)()
    loaders = _by_name(getattr(found, "iterables", found), split)
    kind = "training" if split == _TRAINING_DATA else "validation"
    if not loaders:
        raise SetupError(
            f"The Trainer has no {kind} data to measure on. Pass {split}_dataloaders to "
            f"trainer.fit. Or: {_REMEDY}"
        )
    if any(isinstance(loader, Iterator) for loader in loaders.values()):
        raise SetupError(f"The {kind} data is an iterator, which reading uses up. {_REMEDY}")
    return {name: draw_batches(loader, spec) for name, loader in loaders.items()}


def _by_name(found: Any, split: str) -> dict[str, Any]:
    if isinstance(found, Mapping):
        return {str(name): loader for name, loader in found.items()}
    if not isinstance(found, list | tuple):
        return {} if found is None else {split: found}
    if len(found) == 1:
        return {split: found[0]}
    return {f"{split}{index}": loader for index, loader in enumerate(found)}
