"""Float32 at its full precision, whatever training uses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from geomcallbacks.checks import is_a


def uses_tf32(model: nn.Module) -> bool:
    """Whether the process's settings let this model's products or convolutions use TF32."""
    backends: Any = torch.backends
    if not any(parameter.is_cuda for parameter in model.parameters()):
        return False
    convolves = any(is_a(module, "_ConvNd") for module in model.modules())
    switches = [backends.cuda.matmul, *[backends.cudnn.conv] * convolves]
    return any(switch.fp32_precision == "tf32" for switch in switches)


@contextmanager
def without_tf32(older_cudnn_flag: bool = False) -> Iterator[None]:
    """TF32 keeps ten bits, and its rounding would pass for rank in a collapsed layer.

    Args:
        older_cudnn_flag: Clear ``cudnn.allow_tf32`` too, for a model that reads it. That stops
            cuDNN's switches from following their parent, which can't be undone.
    """
    backends: Any = torch.backends
    cudnn, products = backends.cudnn, (backends.cuda.matmul, backends.mkldnn.matmul)
    with ExitStack() as stack:
        # torch refuses older and newer settings that disagree, and the older can't then be read.
        with suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for switch in products:
                    stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if older_cudnn_flag:
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
        # Parents first. A switch that doesn't follow them has its own value, which is put back.
        for switch in (backends, cudnn, *products, cudnn.conv, cudnn.rnn):
            if switch.fp32_precision != "ieee":
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield
