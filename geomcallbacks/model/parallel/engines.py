"""Taking FSDP, DeepSpeed and tensor parallelism out of an isolated model, so that it runs alone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError, UnmeasurableError

WAY_OUT = "Save checkpoints, and measure them afterwards with `geomcallbacks analyze`."

_TENSOR_PARALLEL = (
    "torch.distributed.tensor",
    "transformers.distributed.tensor_parallel",
    "transformers.integrations.tensor_parallel",
)
_ENGINES = (*_TENSOR_PARALLEL, "torch.distributed.fsdp", "deepspeed")
_HEAD_COUNT = re.compile(r"(^|_)n_?head$|heads$")


def unsupported(strategy: str) -> SetupError:
    return UnmeasurableError(f"The model can't be measured under {strategy}. {WAY_OUT}")


def take_out_engines(root: nn.Module) -> None:
    """Removes their hooks and wrappers from an isolated model."""
    for module in root.modules():
        for holder, key in list(_added_by(_ENGINES, module)):
            del holder[key]
        if is_a(module, "FullyShardedDataParallel"):
            vars(module)["forward"] = module.get_submodule("_fsdp_wrapped_module").__call__


def has_engine(root: nn.Module) -> bool:
    return any(any(_added_by(_ENGINES, module)) for module in root.modules())


def tensor_parallel_size(root: nn.Module) -> int:
    """Returns over how many ranks its layers are split. That is the last axis of their mesh."""
    split = (module for module in root.modules() if any(_added_by(_TENSOR_PARALLEL, module)))
    weights: Iterator[Any] = (weight for module in split for weight in module.parameters())
    return next((x.device_mesh.shape[-1] for x in weights if is_a(x, "DTensor")), 1)


def restore_heads(root: nn.Module, ranks: int) -> None:
    """Undoes ``n_heads //= ranks``, which a script may do for tensor parallelism. Call isolated."""
    for module in root.modules():
        if any(any(_added_by(_TENSOR_PARALLEL, child)) for child in module.children()):
            for name, value in vars(module).items():
                if type(value) is int and _HEAD_COUNT.search(name):
                    vars(module)[name] = value * ranks


def _added_by(packages: tuple[str, ...], module: nn.Module) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yields where the module holds these packages' hooks, and their versions of its methods."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in hooks.items():
            if str(getattr(hook, "__module__", None)).startswith(packages):
                yield hooks, key
    for name, value in vars(module).items():
        is_method = callable(value) and hasattr(type(module), name)
        # By its globals, since a wrapper copies __module__.
        if is_method and getattr(value, "__globals__", {}).get("__name__", "").startswith(packages):
            yield vars(module), name


def fsdp2_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_a(module, "FSDPModule")]


def require_whole_unit(root: nn.Module, model: nn.Module) -> None:
    """Raises for a part of a sharded module, whose weights FSDP gathers only for the whole."""
    for unit in fsdp2_modules(root):
        if unit is not model and any(part is model for part in unit.modules()):
            raise SetupError(
                f"HeldOut's model lies inside a {type(unit).__name__}, which FSDP must run as a "
                "whole. Give the outermost sharded module as model, and choose parts with layers."
            )


@contextmanager
def resharded(modules: list[Any]) -> Iterator[None]:
    """Reshards before and after the block. A pass without a backward leaves the root gathered."""
    for module in modules:
        module.reshard()
    try:
        yield
    finally:
        for module in modules:
            module.reshard()
