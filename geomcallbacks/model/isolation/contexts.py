"""The blocks in which the user's model, datasets and steps run without affecting training."""

import io
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from geomcallbacks.checks import is_a
from geomcallbacks.errors import SetupError, UnmeasurableError
from geomcallbacks.interrupts import signals_deferred

from .flex import in_chunks
from .introspection import variables_of
from .randomness import devices_kept, private_randomness
from .snapshot import Snapshot

_STAY_IN_EVAL = (
    "_DropoutNd",
    "_NormBase",
    "MultiheadAttention",
    "RNNBase",
    "DropPath",
    "StochasticDepth",
)
_backends: Any = torch.backends
# torch 2.9 added a tree of switches beside the older flags.
_HAS_SWITCHES = hasattr(_backends, "fp32_precision")
_SIDE_EFFECTS = ("print", "toggle_optimizer", "untoggle_optimizer", "clip_gradients")


@contextmanager
def isolated(
    model: nn.Module,
    *others: Any,
    seed: int = 0,
    copied: Collection[int] = (),
    stand_ins: Mapping[int, Any] | None = None,
    older_cudnn_flag: bool = False,
    training: bool = False,
    keeps_tf32: bool = False,
) -> Iterator[Snapshot]:
    """Puts ``model`` in eval mode on stand-ins for its state, and undoes everything on exit.

    Parameters become fresh leaves, so the user's tensor hooks and ``.grad`` are out of reach.
    They share storage with the originals, except those whose ids are ``copied``. The state of the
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
        if flex := sys.modules.get("torch._higher_order_ops.flex_attention"):
            chunked = partial(in_chunks, flex.math_attention)
            stack.enter_context(attributes_set(flex, math_attention=chunked))
        # A device's own backward thread would see the real weights, and none of these settings.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if not keeps_tf32:
            stack.enter_context(without_tf32(older_cudnn_flag))
        stack.enter_context(without_autocast(devices))
        # The fast path skips the hooks of a TransformerEncoder's parts, or nests their tensors.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # Within parametrize.cached(), training would go on with the weights that we computed.
        stack.enter_context(attributes_set(parametrize, _cache={}, _cache_enabled=0))

        stack.enter_context(_modes_restored(model))
        snapshot = Snapshot(_model_refusal, copied, stand_ins)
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
    with _modes_restored(model):
        _set_modes(model, True)
        yield


def set_modes_by(hook: Callable[[], Any], model: nn.Module) -> None:
    """Lets the user's hook set an isolated model's modes, past any override of ``train``."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(attributes_set(module, train=partial(nn.Module.train, module)))
        hook()


def _set_modes(model: nn.Module, training: bool) -> None:
    for module in model.modules():  # not eval(): overrides of it may merge weights in place
        module.training = training and not is_a(module, *_STAY_IN_EVAL)


def _model_refusal(stream: str) -> UnmeasurableError:
    return UnmeasurableError(
        f"It takes items from a {stream}, which can't be put back, so training would miss them. "
        "Take them only while the module is in training mode (`if self.training:`)."
    )


@contextmanager
def _modes_restored(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            if module.training != training:  # scripted and compiled modules keep it elsewhere
                module.training = training


@contextmanager
def isolated_data(*sources: Any, seed: int) -> Iterator[None]:
    """Undoes whatever reading does to datasets, and to their samplers, transforms and collators."""
    snapshot = Snapshot(_data_refusal, is_data=True)
    with (
        signals_deferred(),
        snapshot.of(*sources),
        devices_kept(),
        private_randomness(seed, snapshot.generators),
    ):
        yield


def _data_refusal(stream: str) -> SetupError:
    return SetupError(
        f"The data is read from an open {stream}, so the examples that we drew would be lost to "
        "training. Give the measures their own, from a stream that you open for them: "
        "HeldOut(list(itertools.islice(new_stream, 512)))."
    )


def uses_tf32(model: nn.Module) -> bool:
    """Returns whether the process's settings let this model's products or convolutions use TF32."""
    if not any(parameter.is_cuda for parameter in model.parameters()):
        return False
    convolves = any(is_a(module, "_ConvNd") for module in model.modules())
    in_products, in_convolutions = tf32_allowed()
    return in_products or (convolves and in_convolutions)


def tf32_allowed() -> tuple[bool, bool]:
    """Returns whether TF32 is allowed in CUDA's products, and in cuDNN's convolutions."""
    products, cudnn = _backends.cuda.matmul, _backends.cudnn
    if _HAS_SWITCHES:
        return products.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    return products.allow_tf32, cudnn.allow_tf32


@contextmanager
def without_tf32(older_cudnn_flag: bool = False) -> Iterator[None]:
    """Turns off TF32, whose rounding to ten bits would pass for rank in a collapsed layer.

    Args:
        older_cudnn_flag: Clear ``cudnn.allow_tf32`` too, for a model that reads it. That stops
            cuDNN's switches from following their parent, which can't be undone.
    """
    cudnn = _backends.cudnn
    products = [_backends.cuda.matmul, _backends.mkldnn.matmul] if _HAS_SWITCHES else []
    switches = [_backends, cudnn, *products, cudnn.conv, cudnn.rnn] if _HAS_SWITCHES else []
    with ExitStack() as stack:
        # torch refuses older and newer settings that disagree, and the older can't then be read.
        with suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for switch in products:
                    stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                stack.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if older_cudnn_flag or not _HAS_SWITCHES:
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
        # Parents first. A switch that doesn't follow them has its own value, which is put back.
        for switch in switches:
            if switch.fp32_precision != "ieee":
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield


class StepEnded(BaseException):
    """Ends a step that has done all that we need. ``except Exception`` lets it pass."""

    def __init__(self, result: Any) -> None:
        self.result = result


@contextmanager
def steps_contained(root: nn.Module, steppers: Iterable[Any] = ()) -> Iterator[None]:
    """Keeps an isolated model's steps from stepping optimizers and from printing.

    Args:
        steppers: Optimizers and schedulers, besides those that the module holds or names.
    """
    values = [
        variable.get() for variable in variables_of(tuple(dict.fromkeys(map(type, root.modules()))))
    ]
    held = [each for module in root.modules() for each in vars(module).values()]
    with ExitStack() as stack:
        own = [each for each in (*values, *held) if issubclass(type(each), Optimizer | LRScheduler)]
        for each in (*steppers, *own):
            stack.enter_context(attributes_set(each, step=_only_closure, zero_grad=ignore))
            for group in getattr(each, "param_groups", ()):
                stack.callback(group.update, dict(group))
        for module in root.modules():
            if hasattr(type(module), "log_dict"):
                vars(module).update(dict.fromkeys(_SIDE_EFFECTS, ignore), manual_backward=_end_step)
        if wandb := sys.modules.get("wandb"):
            stack.enter_context(attributes_set(wandb, log=ignore))
        yield


def quietly(step: Any, *arguments: Any) -> Any:
    """Calls a step, and drops what it prints."""
    with redirect_stdout(io.StringIO()):
        return step(*arguments)


@contextmanager
def attributes_set(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for the block, on the instance and past any ``__setattr__``."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            own.pop(name, None)
        own.update(before)


def ignore(*_: Any, **__: Any) -> None:
    pass


def _end_step(loss: Any, *_: Any, **__: Any) -> None:
    raise StepEnded(loss)


def _only_closure(closure: Any = None, *_: Any, **__: Any) -> Any:
    return closure() if callable(closure) else None
