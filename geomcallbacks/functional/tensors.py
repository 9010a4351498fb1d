"""Moving tensors to float64 and to the CPU, and checking that they are finite."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from geomcallbacks.notes import NoteKind

NOT_FINITE = NoteKind(
    "not_finite",
    "{what} contain NaN or infinity; has the model diverged?",
    "Check the learning rate, precision and data.",
)


def as_float64(tensor: Tensor) -> Tensor:
    """Converts to float64 on the same device, or on the CPU for Apple's MPS, which lacks it."""
    tensor = tensor.detach()
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).to(torch.float64)


def require_finite(tensor: Tensor, what: str) -> None:
    if not torch.isfinite(tensor).all():
        raise ValueError(NOT_FINITE(what=what))


def on_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies tensors to the CPU. A copy waits for the device, so those of one dtype share it."""
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    found: dict[int, Tensor] = {}
    for indices in alike.values():
        flat = torch.cat([tensors[index].detach().flatten() for index in indices]).cpu()
        parts = flat.split([tensors[index].numel() for index in indices])
        found |= {n: part.view(tensors[n].shape) for n, part in zip(indices, parts, strict=True)}
    return [found[index] for index in range(len(tensors))]
