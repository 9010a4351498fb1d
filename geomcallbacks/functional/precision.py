"""Where double-precision work happens."""

import torch
from torch import Tensor

NOT_FINITE = "contain NaN or infinity; has the model diverged?"


def as_float64(tensor: Tensor) -> Tensor:
    """A float64 version on the same device, or on the CPU for Apple's MPS, which has no float64."""
    tensor = tensor.detach()
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).to(torch.float64)


def require_finite(tensor: Tensor, what: str) -> None:
    if not torch.isfinite(tensor).all():
        raise ValueError(f"{what} {NOT_FINITE}")
