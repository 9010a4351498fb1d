"""Running a model so that nothing about it, or about the process, is different afterwards."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .float_precision import without_tf32
from .randomness import generators_of, private_randomness

_CONTAINERS = {dict, OrderedDict, defaultdict, list, set, deque}
_LARGEST_COPIED_ATTRIBUTE = 2**22  # elements; a larger plain tensor is data, not state


@contextmanager
def isolated(
    model: nn.Module, *, seed: int = 0, copies: Callable[[nn.Parameter], bool] = lambda _: False
) -> Iterator[None]:
    """Put ``model`` in eval mode on stand-ins for its state, and undo everything on exit.

    Parameters become fresh leaves, so the user's tensor hooks and ``.grad`` are out of reach.
    They share storage with the originals, except those that ``copies`` selects. Buffers and plain
    attributes are copied. Gradients, autocast, TF32 and compilation are off inside.
    """
    modules = list(model.modules())
    devices = {parameter.device for parameter in model.parameters()}
    with ExitStack() as stack:
        stack.enter_context(private_randomness(seed, generators_of(modules), devices))
        stack.enter_context(torch.inference_mode(False))  # its tensors would poison caches
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(without_tf32())
        for kind in {device.type for device in devices}:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        # The fast path skips the hooks of a TransformerEncoder's parts, or nests their tensors.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)

        stand_ins = _StandIns(copies)
        for module in modules:
            stack.callback(_restore, module, dict(vars(module)), module.training)
        for module in modules:
            vars(module).update(stand_ins.for_attributes(module))
            module.training = False  # not eval(): overrides of it may merge weights in place
        yield


def _restore(module: nn.Module, attributes: dict[str, Any], training: bool) -> None:
    for name in vars(module).keys() - attributes.keys():
        del vars(module)[name]
    vars(module).update(attributes)
    if module.training != training:  # scripted and compiled modules keep the flag elsewhere
        module.training = training


class _StandIns:
    """Makes one stand-in per tensor, so that tied weights stay tied."""

    def __init__(self, copies: Callable[[nn.Parameter], bool]) -> None:
        self._copies = copies
        self._made: dict[int, Tensor] = {}

    def for_attributes(self, module: nn.Module) -> dict[str, Any]:
        replaced: dict[str, Any] = {}
        for name, value in vars(module).items():
            kind = type(value)
            if kind in _CONTAINERS:
                replaced[name] = value.copy()
                if value and name in ("_parameters", "_buffers"):
                    replaced[name].update({k: self._of(v) for k, v in value.items()})
            elif kind in (Tensor, nn.Parameter) and value.numel() <= _LARGEST_COPIED_ATTRIBUTE:
                replaced[name] = self._of(value)
        return replaced

    def _of(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or type(tensor) not in (Tensor, nn.Parameter):
            return tensor  # quantised and sharded tensors are managed by their own code
        if id(tensor) not in self._made:
            if isinstance(tensor, nn.Parameter):
                data = tensor.data.clone() if self._copies(tensor) else tensor.data
                stand_in: Tensor = nn.Parameter(data, tensor.requires_grad)
            else:
                stand_in = tensor.detach().clone()
            vars(stand_in).update(vars(tensor))
            self._made[id(tensor)] = stand_in
        return self._made[id(tensor)]


class WriteWatch(TorchDispatchMode):
    """Finds the parameters that a forward pass writes to, and undoes those writes on exit.

    ``Embedding(max_norm=...)`` and ``weight.data.clamp_()`` write even in eval mode. One watched
    rehearsal tells later passes which parameters to copy, and whether the pass talks to other
    processes. Create it outside :func:`isolated`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.written: set[int] = set()
        self.saw_collective = False
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._owners = defaultdict(list)
        for parameter in model.parameters():
            self._owners[_address(parameter.data)].append(parameter)
        self._owners.pop(None, None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.saw_collective |= "c10d" in getattr(func, "namespace", "")
        declared = func._schema.arguments if hasattr(func, "_schema") else []
        for index, argument in enumerate(declared):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                for tensor in value if isinstance(value, list | tuple) else [value]:
                    for parameter in self._owners.pop(_address(tensor), ()):
                        self.written.add(id(parameter))
                        self._backups.append((parameter.data, parameter.data.clone()))
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        while self._backups:
            data, backup = self._backups.pop()
            data.copy_(backup)


def _address(tensor: Any) -> int | None:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        return int(tensor.untyped_storage().data_ptr())
    return None
