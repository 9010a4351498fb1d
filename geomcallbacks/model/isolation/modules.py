"""Running a model so that nothing about it, or about the process, is different afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from geomcallbacks.checks import is_a
from geomcallbacks.errors import UnmeasurableError
from geomcallbacks.interrupts import signals_deferred

from .float_precision import without_tf32
from .randomness import devices_kept, private_randomness
from .snapshot import Snapshot
from .steps import attributes_set

_STAY_IN_EVAL = (
    "_DropoutNd",
    "_NormBase",
    "MultiheadAttention",
    "RNNBase",
    "DropPath",
    "StochasticDepth",
)


@contextmanager
def isolated(
    model: nn.Module,
    *others: Any,
    seed: int = 0,
    copies: Callable[[Tensor], bool] = lambda _: False,
    older_cudnn_flag: bool = False,
    training: bool = False,
    keeps_tf32: bool = False,
) -> Iterator[Snapshot]:
    """Put ``model`` in eval mode on stand-ins for its state, and undo everything on exit.

    Parameters become fresh leaves, so the user's tensor hooks and ``.grad`` are out of reach.
    They share storage with the originals, except those that ``copies`` selects. The state of the
    ``others`` is restored too. Gradients, autocast, compilation and by default TF32 are off inside,
    and signal handlers wait. With ``training``, only the layers that drop units or keep statistics
    are in eval mode.
    """
    devices = {parameter.device for parameter in model.parameters()}
    with ExitStack() as stack:
        stack.enter_context(signals_deferred())
        stack.enter_context(torch.inference_mode(False))  # its tensors would poison caches
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not keeps_tf32:
            stack.enter_context(without_tf32(older_cudnn_flag))
        stack.enter_context(without_autocast(devices))
        # The fast path skips the hooks of a TransformerEncoder's parts, or nests their tensors.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # Within parametrize.cached(), training would go on with the weights that we computed.
        stack.enter_context(attributes_set(parametrize, _cache={}, _cache_enabled=0))

        modes = {module: module.training for module in model.modules()}
        stack.callback(_restore_modes, modes)
        snapshot = Snapshot(_refusal, copies)
        stack.enter_context(snapshot.of(model, *others))
        stack.enter_context(devices_kept())
        stack.enter_context(private_randomness(seed, snapshot.generators, devices))
        _set_modes(model, training)
        yield snapshot


@contextmanager
def without_autocast(devices: Iterable[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in filter(torch.amp.is_autocast_available, {device.type for device in devices}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """Leaves only the layers that drop units or keep statistics in eval mode."""
    modes = {module: module.training for module in model.modules()}
    try:
        _set_modes(model, True)
        yield
    finally:
        _restore_modes(modes)


def set_modes_by(hook: Callable[[], Any], model: nn.Module) -> None:
    """Lets the user's hook set an isolated model's modes, past any override of ``train``."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes_set(module, train=partial(nn.Module.train, module)))
        hook()


def _set_modes(model: nn.Module, training: bool) -> None:
    for module in model.modules():  # not eval(): overrides of it may merge weights in place
        module.training = training and not is_a(module, *_STAY_IN_EVAL)


def _refusal(stream: str) -> UnmeasurableError:
    return UnmeasurableError(
        f"It takes items from a {stream}, which can't be put back, so training would miss them. "
        "Take them only while the module is in training mode (`if self.training:`)."
    )


def _restore_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        if module.training != training:  # scripted and compiled modules keep the flag elsewhere
            module.training = training
