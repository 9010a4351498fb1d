"""Reads Lightning checkpoints without running anything in them."""

import inspect
import pickle
import zipfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from geomcallbacks.errors import SetupError
from geomcallbacks.model.names import uncompiled

Checkpoint = dict[str, Any]


def read_checkpoint(path: Path, trust_code: bool) -> Checkpoint:
    """Reads a checkpoint or a bare state dict. Its tensors stay on disk until they are used."""
    if path.is_dir():
        raise SetupError(
            f"{path} is a sharded checkpoint. Make one file of it with "
            f"`python -m lightning.pytorch.utilities.consolidate_checkpoint {path}`."
        )
    try:
        with torch.serialization.safe_globals([Namespace]):
            found = torch.load(
                path, "cpu", weights_only=not trust_code, mmap=zipfile.is_zipfile(path)
            )
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path):
            objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            raise SetupError(
                f"{path} holds Python objects ({', '.join(sorted(objects))}), and loading them can "
                "run code. If you trust the file, pass --trust-code (in Python, trust_code=True)."
            ) from error
        raise SetupError(
            f"{path} can't be read as a checkpoint ({type(error).__name__}). It may be cut short, "
            "or still being written."
        ) from error
    if isinstance(found, Mapping) and "state_dict" in found:
        return dict(found)
    if isinstance(found, Mapping) and all(isinstance(each, Tensor) for each in found.values()):
        return {"state_dict": found}
    raise SetupError(f"{path} is neither a Lightning checkpoint nor a state dict.")


def have_same_weights(first: Checkpoint, second: Checkpoint) -> bool:
    one, other = first["state_dict"], second["state_dict"]
    return one.keys() == other.keys() and all(
        one[name].shape == other[name].shape and one[name].allclose(other[name], 0, 0, True)
        for name in one
        if isinstance(one[name], Tensor)
    )


def build_module(make: Callable[..., nn.Module], checkpoint: Checkpoint) -> nn.Module:
    """Builds the module, and gives a class the saved hyperparameters.

    Unlike in Lightning, they can't name code to import.
    """
    saved = checkpoint.get("hyper_parameters", {}) if isinstance(make, type) else {}
    accepted = inspect.signature(make).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    arguments = {
        name: value
        for name, value in saved.items()
        if not name.startswith("_") and (takes_any or name in accepted)
    }
    try:
        return make(**arguments)
    except TypeError as error:
        raise SetupError(
            f"The module can't be built from the checkpoint's hyperparameters ({error}). Pass "
            "module=lambda: MyModule(...)."
        ) from error


def load_weights(module: nn.Module, checkpoint: Checkpoint, path: Path) -> None:
    if "global_step" in checkpoint and hasattr(module, "on_load_checkpoint"):
        module.on_load_checkpoint(checkpoint)  # type: ignore[operator]
    own = {uncompiled(name): name for name in module.state_dict()}
    weights = {
        own.get(uncompiled(name), name): value for name, value in checkpoint["state_dict"].items()
    }
    try:
        module.load_state_dict(weights, strict=getattr(module, "strict_loading", True))
    except RuntimeError as error:
        raise SetupError(
            f"{path} doesn't fit the {type(module).__name__}. Give the config or module of the "
            f"run that saved it.\n{str(error)[:600]}"
        ) from error
