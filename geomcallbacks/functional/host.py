"""Copying results from a device. Each copy waits for the device, so they go together."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU, by one copy for each device and dtype."""
    alike = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    found: dict[int, Tensor] = {}
    for indices in alike.values():
        flat = torch.cat([tensors[index].detach().flatten() for index in indices]).cpu()
        parts = flat.split([tensors[index].numel() for index in indices])
        found |= {n: part.view(tensors[n].shape) for n, part in zip(indices, parts, strict=True)}
    return [found[index] for index in range(len(tensors))]
