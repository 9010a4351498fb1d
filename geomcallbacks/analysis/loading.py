"""Brings the models of a series into memory, one at a time."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from geomcallbacks.checks import require
from geomcallbacks.errors import SetupError
from geomcallbacks.integrations.lightning.host import TrainerHost
from geomcallbacks.integrations.lightning.idle import lend_trainer
from geomcallbacks.model import Host
from geomcallbacks.model.names import device_of

from .checkpoints import build_module, load_weights, read_checkpoint
from .pretrained import Pretrained
from .series import SeriesEntry, Source

DTYPES = {
    "32-true": torch.float32,
    "64-true": torch.float64,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "bf16-mixed": torch.float32,
    "16-mixed": torch.float32,
}


@dataclass
class Loader:
    """Loads checkpoints in turn into one module. Other models are dropped before the next comes.

    The fields are the arguments of ``analyze``.
    """

    module: nn.Module | Callable[..., nn.Module] | None
    datamodule: Any
    device: str | torch.device
    precision: str
    trust_code: bool

    def __post_init__(self) -> None:
        require("precision", self.precision, self.precision in DTYPES, f"one of {list(DTYPES)}")
        self._device, self._undo = _find_device(self.device), ExitStack()
        self._current: Host | None = None
        self._takes_checkpoints = self._data_is_set_up = False

    def keeps_module(self, entry: SeriesEntry) -> bool:
        """Tells whether this model will be loaded into the module that is there already."""
        return self._takes_checkpoints and isinstance(entry.source, Path)

    def load(self, entry: SeriesEntry) -> Host:
        if not self.keeps_module(entry):
            self.close()
        source = entry.source
        # Forked but not seeded: a random split must follow from the run's seed, as it did then.
        with torch.random.fork_rng(devices=[]):
            self._restore(source) if isinstance(source, Path) else self._load(source)
        assert self._current is not None
        return self._current

    def close(self) -> None:
        had_model = self._current is not None
        self._undo.close()
        self._current, self._takes_checkpoints = None, False
        if had_model:
            gc.collect()  # a module with hooks or a Trainer is part of a cycle

    def _load(self, source: Source) -> None:
        if isinstance(source, Pretrained):
            model = source.load_model(DTYPES[self.precision], self.trust_code)
            self._current = Host(model.to(self._device))
            return
        assert not isinstance(source, Path)
        model = _require_module(source if isinstance(source, nn.Module) else source())
        self._host(model, device_of(model), _precision_of(model))

    def _restore(self, path: Path) -> None:
        checkpoint = read_checkpoint(path, self.trust_code)
        host = self._current or self._make_module(path, checkpoint)
        load_weights(host.module, checkpoint, path)
        if isinstance(host, TrainerHost) and "fit_loop" in checkpoint.get("loops", ()):
            # A forward pass may depend on global_step or current_epoch.
            host.trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])

    def _make_module(self, path: Path, checkpoint: dict[str, Any]) -> Host:
        given, device, precision = self.module, self._device, self.precision
        if given is None:
            raise SetupError(
                f"{path} holds weights but not the model. Pass the run's --config config.yaml (in "
                "Python, module=MyModule)."
            )
        if isinstance(given, nn.Module):
            module: Any = given
            device, precision, state = device_of(given), _precision_of(given), given.state_dict()
            own = {k: v.to("cpu", copy=True) for k, v in state.items() if _is_tensor(v)}
            self._undo.callback(given.load_state_dict, own, strict=False)
        else:
            module = _require_module(build_module(given, checkpoint))
        host, self._takes_checkpoints = self._host(module, device, precision), True
        if isinstance(host, TrainerHost):
            module.prepare_data()
            module.setup("fit")
            module.configure_model()
        if module is not given and DTYPES[precision] != torch.float32:
            module.to(DTYPES[precision])
        module.to(device)
        return host

    def _host(self, module: nn.Module, device: torch.device, precision: str) -> Host:
        data = self.datamodule
        lent = lend_trainer(module, data, device, precision, self._undo)
        if lent and data is not None and not self._data_is_set_up:
            data.prepare_data()
            data.setup("fit")
            self._data_is_set_up = True
        self._current = lent or Host(module)
        return self._current


def _find_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        return found or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise SetupError(f"The device {device!r} can't be used: {error}") from error


def _require_module(found: object) -> nn.Module:
    if not isinstance(found, nn.Module):
        raise SetupError(f"The function must return a module, not a {type(found).__name__}.")
    return found


def _is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)


def _precision_of(model: nn.Module) -> str:
    dtype = next((parameter.dtype for parameter in model.parameters()), None)
    return next((name for name, each in DTYPES.items() if each == dtype), "32-true")
