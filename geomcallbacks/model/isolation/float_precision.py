"""Float32 at its full precision, whatever training uses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from geomcallbacks.checks import is_a

_backends: Any = torch.backends
# torch 2.9 added a tree of switches beside the older flags.
HAS_SWITCHES = hasattr(_backends, "fp32_precision")


def uses_tf32(model: nn.Module) -> bool:
    """Whether the process's settings let this model's products or convolutions use TF32."""
    if not any(parameter.is_cuda for parameter in model.parameters()):
        return False
    convolves = any(is_a(module, "_ConvNd") for module in model.modules())
    in_products, in_convolutions = tf32_allowed()
    return in_products or (convolves and in_convolutions)


def tf32_allowed() -> tuple[bool, bool]:
    """In CUDA's matrix products, and in cuDNN's convolutions."""
    products, cudnn = _backends.cuda.matmul, _backends.cudnn
    if HAS_SWITCHES:
        return products.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return products.allow_tf32, cudnn.allow_tf32


@contextmanager
def without_tf32(older_cudnn_flag: bool = False) -> Iterator[None]:
    """TF32 keeps ten bits, and its rounding would pass for rank in a collapsed layer.

    Args:
        older_cudnn_flag: Clear ``cudnn.allow_tf32`` too, for a model that reads it. That stops
            cuDNN's switches from following their parent, which can't be undone.
    """
    cudnn = _backends.cudnn
    products = [_backends.cuda.matmul, _backends.mkldnn.matmul] if HAS_SWITCHES else []
    switches = [_backends, cudnn, *products, cudnn.conv, cudnn.rnn] if HAS_SWITCHES else []
    with ExitStack() as stack:
        # torch refuses older and newer settings that disagree, and the older can't then be read.
        with suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for switch in products:
                    stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if older_cudnn_flag or not HAS_SWITCHES:
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
        # Parents first. A switch that doesn't follow them has its own value, which is put back.
        for switch in switches:
            if switch.fp32_precision != "ieee":
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield
