"""Holding one model at a time, with the callbacks bound to it."""

import gc
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from geomcallbacks.errors import SetupError
from geomcallbacks.integrations.lightning.host import make_subject
from geomcallbacks.integrations.lightning.idle import has_validation_data, idle_trainer
from geomcallbacks.measures.base import MeasuringCallback
from geomcallbacks.model.bound import Host, Subject
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.model.data.sampling import Drawn, draw
from geomcallbacks.monitor.roster import Roster

from .checkpoints import build_module, load_weights, read_checkpoint
from .pretrained import Pretrained
from .series import Snapshot, Source

DTYPES = {
    "32-true": torch.float32,
    "64-true": torch.float64,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "bf16-mixed": torch.float32,
    "16-mixed": torch.float32,
}


@dataclass(frozen=True)
class Loading:
    """How models are brought into memory. See ``analyze``."""

    module: nn.Module | Callable[..., nn.Module] | None
    datamodule: Any
    device: str | torch.device
    precision: str
    trust_code: bool

    def __post_init__(self) -> None:
        if self.precision not in DTYPES:
            raise SetupError(f"precision must be one of {list(DTYPES)}, not {self.precision!r}.")

    def find_device(self) -> torch.device:
        if self.device == "auto":
            return torch.accelerator.current_accelerator(check_available=True) or torch.device(
                "cpu"
            )
        try:
            return torch.empty(0, device=self.device).device
        except (RuntimeError, AssertionError) as error:
            raise SetupError(f"The device {self.device!r} can't be used: {error}") from error


class Stage:
    """Checkpoints take turns in one module. Other models are dropped before the next is loaded."""

    def __init__(self, callbacks: Sequence[MeasuringCallback], loading: Loading) -> None:
        self._callbacks, self._loading = callbacks, loading
        self._device = loading.find_device()
        self._undo = ExitStack()
        self._roster: Roster | None = None
        self._template: nn.Module | None = None
        self._trainer: Any = None
        self._drawn: dict[Hashable, dict[str, list[Drawn]]] = {}
        self._data_is_set_up = False

    def show(self, snapshot: Snapshot) -> None:
        source = snapshot.source
        if self._template is None or not isinstance(source, Path):
            self.close()
        # Forked but not seeded: a random split must follow from the run's seed, as it did then.
        with torch.random.fork_rng(devices=[]):
            model = self._restore(source) if isinstance(source, Path) else self._load(source)
        if self._roster is None:
            self._bind(model)

    @property
    def roster(self) -> Roster:
        assert self._roster is not None, "a model is shown first"
        return self._roster

    def close(self) -> None:
        had_model = self._roster is not None
        self._undo.close()
        self._roster = self._template = self._trainer = None
        if had_model:
            gc.collect()  # a module with hooks or a Trainer is part of a cycle

    def _load(self, source: Source) -> nn.Module:
        loading = self._loading
        if isinstance(source, Pretrained):
            model = source.load_model(DTYPES[loading.precision], loading.trust_code)
            return model.to(self._device)
        assert not isinstance(source, Path)
        model = _require_module(source if isinstance(source, nn.Module) else source())
        self._attach_trainer(model, _device_of(model), _precision_of(model))
        return model

    def _restore(self, path: Path) -> nn.Module:
        checkpoint = read_checkpoint(path, self._loading.trust_code)
        if self._template is None:
            self._template = self._make_template(path, checkpoint)
        load_weights(self._template, checkpoint, path)
        if self._trainer and "fit_loop" in checkpoint.get("loops", ()):
            # A forward pass may depend on global_step or current_epoch.
            self._trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
        return self._template

    def _make_template(self, path: Path, checkpoint: dict[str, Any]) -> nn.Module:
        given, device, precision = self._loading.module, self._device, self._loading.precision
        if given is None:
            raise SetupError(
                f"{path} holds weights but not the model. Pass the run's --config config.yaml (in "
                "Python, module=MyModule)."
            )
        if isinstance(given, nn.Module):
            module: Any = given
            device, precision = _device_of(given), _precision_of(given)
            own = {
                k: v.to("cpu", copy=True) for k, v in given.state_dict().items() if _is_tensor(v)
            }
            self._undo.callback(given.load_state_dict, own, strict=False)
        else:
            module = _require_module(build_module(given, checkpoint))
        self._attach_trainer(module, device, precision)
        if self._trainer:
            module.prepare_data()
            module.setup("fit")
            module.configure_model()
        if module is not given and DTYPES[precision] != torch.float32:
            module.to(DTYPES[precision])
        return module.to(device)

    def _attach_trainer(self, module: Any, device: torch.device, precision: str) -> None:
        """It lends a LightningModule its data and its batch-transfer hooks."""
        devices = 1 if device.index is None else [device.index]
        trainer = idle_trainer(
            module, accelerator=device.type, devices=devices, precision=precision
        )
        if trainer is None:
            return
        self._trainer = trainer
        data = self._loading.datamodule
        self._undo.callback(setattr, module, "trainer", module._trainer)
        if data is not None:
            self._undo.callback(setattr, data, "trainer", data.trainer)
        trainer.strategy.connect(module)
        trainer._data_connector.attach_data(module, datamodule=data)
        if data is not None and not self._data_is_set_up:
            data.prepare_data()
            data.setup("fit")
            self._data_is_set_up = True

    def _bind(self, model: nn.Module) -> None:
        before = [dict(vars(callback)) for callback in self._callbacks]
        try:
            self._roster = Roster(self._callbacks, partial(self._make_subject, model))
        finally:
            # What binding gave a callback, such as its layers, would keep the model alive.
            for callback, own in zip(self._callbacks, before, strict=True):
                bound = [k for k, v in vars(callback).items() if k not in own or own[k] is not v]
                self._undo.callback(_unbind, callback, bound, own)

    def _make_subject(self, model: Any, spec: HeldOut) -> Subject:
        sources = spec.groups or ({} if spec.data is None else {"val": spec.data})
        if self._trainer is not None:
            if not sources and not has_validation_data(self._trainer):
                raise SetupError(_NO_DATA)
            return make_subject(self._trainer, model, spec)
        if not sources:
            raise SetupError(_NO_DATA)
        if spec.identity() not in self._drawn:
            self._drawn[spec.identity()] = {
                name: draw(data, spec) for name, data in sources.items()
            }
        host = Host(lambda batch, _: move_data_to_device(batch, _device_of(model)))
        return Subject(model, spec, self._drawn[spec.identity()], host)


_NO_DATA = (
    "There is no validation data to measure on. Give the callbacks some, as in "
    "RankMe(HeldOut(dataset)), or give a LightningModule's data as datamodule=... (with --config, "
    "its data section)."
)


def _unbind(callback: MeasuringCallback, bound: list[str], before: dict[str, Any]) -> None:
    for name in bound:
        vars(callback).pop(name, None)
    vars(callback).update({name: before[name] for name in bound if name in before})


def _require_module(found: object) -> nn.Module:
    if not isinstance(found, nn.Module):
        raise SetupError(f"The function must return a module, not a {type(found).__name__}.")
    return found


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)


def _device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def _precision_of(model: nn.Module) -> str:
    dtype = next((parameter.dtype for parameter in model.parameters()), None)
    return next((name for name, each in DTYPES.items() if each == dtype), "32-true")
