"""Finding modules and tensors by the names, globs and types that a user gives."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from geomcallbacks.errors import SetupError

Layer = str | type[nn.Module]
Layers = Layer | Sequence[Layer]

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def uncompiled(name: str) -> str:
    """Returns the name that a module or tensor has without the wrappers that torch may add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def named_modules(model: nn.Module, aliases: bool = False) -> dict[str, nn.Module]:
    """Returns the modules by name. With ``aliases``, one that is registered twice has both."""
    found = model.named_modules(remove_duplicate=not aliases)
    return {uncompiled(name): module for name, module in found}


def device_of(module: nn.Module) -> torch.device:
    """Returns where its first weight is, of those that aren't offloaded."""
    devices = (parameter.device for parameter in module.parameters() if not parameter.is_meta)
    return next(devices, torch.device("cpu"))


def as_list(layers: Layers) -> list[Layer]:
    listed = list(layers) if isinstance(layers, Iterable) and type(layers) is not str else [layers]
    for layer in listed:
        if not isinstance(layer, str | type):
            raise SetupError(f"A layer is a name, a glob or a module type, not {layer!r}.")
    return listed


def label_of(layer: Layer) -> str:
    return layer if isinstance(layer, str) else layer.__name__


def relative(layer: Layer, path: str | None) -> Layer:
    """Returns a name that may start from the user's module, relative to the one at ``path``."""
    if isinstance(layer, type):
        return layer
    name = uncompiled(layer)
    return "" if name == path else name.removeprefix(f"{path}.")


def matching(
    layer: Layer, modules: Mapping[str, nn.Module], tensors: Iterable[str] = ()
) -> list[str]:
    """Returns the names of the modules and tensors that a name, glob or type stands for."""
    if isinstance(layer, type):
        return [name for name, module in modules.items() if isinstance(module, layer)]
    known, glob = [*modules, *tensors], uncompiled(layer)
    return [glob] if glob in known else [name for name in known if name and fnmatchcase(name, glob)]


def within(names: Iterable[str], roots: Iterable[str]) -> list[str]:
    prefixes = tuple(f"{root}." if root else "" for root in roots)
    return [name for name in names if f"{name}.".startswith(prefixes)]
