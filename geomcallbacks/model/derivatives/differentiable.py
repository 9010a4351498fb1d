"""Making an isolated model fit for derivatives: precision, checkpointing and kernels."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from ..objective import MicroBatch


def widened(tensor: Tensor, least: torch.dtype) -> Tensor:
    """Converts a floating-point tensor to at least this precision."""
    if not tensor.is_floating_point() or tensor.dtype.itemsize >= least.itemsize:
        return tensor
    return tensor.to(least)


def widen_batch(batch: MicroBatch, least: torch.dtype, device: torch.device) -> MicroBatch:
    data = apply_to_collection(batch.data, Tensor, widened, least, allow_frozen=True)
    targets = None if batch.targets is None else widened(batch.targets, least).to(device)
    exact = None if batch.exact is None else widened(batch.exact, least).to(device)
    return dataclasses.replace(batch, data=data, targets=targets, exact=exact)


def widen_and_freeze(model: nn.Module, originals: set[int], least: torch.dtype) -> None:
    """Converts an isolated model's stand-ins. Tensors whose ids are ``originals`` have none."""
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in originals and not is_lazy(tensor):
            tensor.requires_grad_(False).data = widened(tensor.data, least)
    for module in model.modules():
        attributes = vars(module)
        for name, value in attributes.items():
            if type(value) is Tensor:
                attributes[name] = widened(value, least)
            elif _is_own_dtype(value, module):
                attributes[name] = torch.promote_types(value, least)


def _is_own_dtype(value: Any, module: nn.Module) -> bool:
    """Returns whether it is the attribute behind a LightningModule's ``self.dtype``."""
    is_real = isinstance(value, torch.dtype) and value.is_floating_point
    return is_real and value == getattr(module, "dtype", None)


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Makes ``autograd.grad`` work on a model in eval mode."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_without_reentrant_checkpoints())
        stack.callback(torch.clear_autocast_cache)
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            cudnn = torch.backends.cudnn  # its RNNs refuse backward in eval mode
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield


def unfused_attention() -> AbstractContextManager[Any]:
    """Turns off fused attention, which has no second derivative.

    A checkpointed model needs this in the backward pass too.
    """
    return sdpa_kernel(SDPBackend.MATH)


class SavedBytes(torch.autograd.graph.saved_tensors_hooks):
    """Counts the memory that the graphs built in its block hold on to."""

    def __init__(
        self,
        ignored: Iterable[Tensor],
        pack: Callable[[Tensor], Any] = Tensor.detach,  # or a saved output keeps its graph alive
        unpack: Callable[[Any], Any] = lambda tensor: tensor,
    ) -> None:
        self._ignored = {tensor.untyped_storage().data_ptr() for tensor in ignored}
        self._sizes: dict[int, int] = {}
        super().__init__(lambda tensor: self._counted(pack(tensor)), unpack)

    @property
    def total(self) -> int:
        return sum(size for at, size in self._sizes.items() if at not in self._ignored)

    def _counted(self, tensor: Any) -> Any:
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            self._sizes[storage.data_ptr()] = storage.nbytes()
        return tensor


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """Replaces reentrant checkpoints, which refuse ``autograd.grad``, by the other kind."""

    def apply(function: Any, preserve_rng_state: bool, *arguments: Any) -> Any:
        return checkpoint(
            function, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    kind: Any = CheckpointFunction
    earlier = vars(kind).get("apply")
    kind.apply = staticmethod(apply)
    try:
        yield
    finally:
        if earlier is None:
            del kind.apply
        else:
            kind.apply = earlier
