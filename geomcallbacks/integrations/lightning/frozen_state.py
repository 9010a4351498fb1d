"""Choosing parameters and buffers by layer, and keeping them as they are."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.model.names import Layer, label_of, matching, named_modules, within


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
    modules = named_modules(model, aliases=True)
    slots = {
        f"{path}.{name}".lstrip("."): Slot(module, name)
        for path, module in modules.items()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    chosen = []
    for layer in layers:
        label = label_of(layer)
        if not (paths := matching(layer, modules, slots)):
            raise SetupError(f"The model has no layer {label!r}. {near_matches(label, modules)}")
        if not (inside := [slots[name] for name in within(slots, paths)]):
            raise SetupError(f"Layer {label!r} has no parameters or buffers to freeze.")
        chosen += inside
    return list(dict.fromkeys(chosen))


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
