"""Choosing parameters and buffers by layer, and keeping them as they are."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.model.activations.layers import Layer


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a tensor. A forward pass may put a new one there."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.name)


def select_slots(model: nn.Module, layers: Sequence[Layer]) -> list[Slot]:
    """The parameters and saved buffers of these layers. Unsaved buffers are caches."""
    modules = {
        _uncompiled(path): module for path, module in model.named_modules(remove_duplicate=False)
    }
    slots = {
        f"{path}.{name}".lstrip("."): Slot(module, name)
        for path, module in modules.items()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    chosen = []
    for layer in layers:
        if isinstance(layer, type):
            label, paths = layer.__name__, [p for p, m in modules.items() if isinstance(m, layer)]
        else:
            label, known = _uncompiled(layer), [*modules, *slots]
            paths = [label] if label in known else fnmatch.filter(known, label)
        if not paths:
            raise SetupError(f"The model has no layer {label!r}. {near_matches(label, modules)}")
        prefixes = tuple(f"{path}." if path else "" for path in paths)
        inside = [slot for name, slot in slots.items() if f"{name}.".startswith(prefixes)]
        if not inside:
            raise SetupError(f"Layer {label!r} has no parameters or buffers to freeze.")
        chosen += inside
    return list(dict.fromkeys(chosen))


def _uncompiled(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


class FrozenState:
    """A copy of what some slots hold now, which can be put back."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        if any(nn.parameter.is_lazy(slot.tensor) for slot in slots):
            raise SetupError(
                "A lazy layer has no weights to freeze yet. Run the model once before training, "
                "or freeze it from a later step."
            )
        self._copies = {slot: slot.tensor.detach().clone() for slot in slots}

    def drop_gradients(self) -> None:
        """Optimizers skip a parameter with no gradient: no decay, and its moments stand still."""
        for slot in self._copies:
            slot.tensor.grad = None

    def restore(self) -> None:
        """Undoes what needs no gradient: running statistics, clamps, L-BFGS's directions."""
        for slot, copy in self._copies.items():
            if slot.tensor.shape == copy.shape:
                slot.tensor.data.copy_(copy)  # through .data, or a pending backward would refuse
            else:
                slot.tensor.data = copy.clone()
