"""Models that FSDP2 has spread over several processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError, UnmeasurableError

WAY_OUT = "Save checkpoints, and measure them afterwards with `geomcallbacks analyze`."


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_a(module, "FSDPModule")]


def unsupported(strategy: str) -> SetupError:
    return UnmeasurableError(
        f"Measuring can't be isolated from training under {strategy}. Use DDP, or FSDP2 (in "
        f"Lightning, ModelParallelStrategy). Or: {WAY_OUT}"
    )


def require_supported(root: nn.Module) -> None:
    for module in root.modules():
        if is_a(module, "FullyShardedDataParallel", "DeepSpeedEngine"):
            raise unsupported(type(module).__name__)
    if not sharded_modules(root) and any(is_a(each, "DTensor") for each in root.parameters()):
        raise unsupported("tensor parallelism")


def require_whole_unit(root: nn.Module, model: nn.Module) -> None:
    """A part of a sharded module can't be run alone: the module around it gathers the weights."""
    for unit in sharded_modules(root):
        if unit is not model and any(part is model for part in unit.modules()):
            raise SetupError(
                f"HeldOut's model lies inside a {type(unit).__name__}, which FSDP must run as a "
                "whole. Give the outermost sharded module as model, and choose parts with layers."
            )


@contextmanager
def resharded(modules: list[Any]) -> Iterator[None]:
    """After a pass without a backward, FSDP leaves its root gathered."""
    for module in modules:
        module.reshard()
    try:
        yield
    finally:
        for module in modules:
            module.reshard()
