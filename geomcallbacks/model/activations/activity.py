"""Which units respond in a forward pass, and how sharp its attention is."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..isolation.contexts import without_autocast
from ..names import device_of, named_modules
from .attention import MULTI_HEAD, fused_logits, is_over_last_axis
from .tracing import is_weighted

# For each activation, the inputs below and above which it hardly changes.
_FLAT = {
    "relu": (0, math.inf),
    "relu6": (0, 6),
    "gelu": (-3, math.inf),
    "hardswish": (-3, math.inf),
    "elu": (-5, math.inf),
    "silu": (-6, math.inf),
    "mish": (-6, math.inf),
    "tanh": (-3, 3),
    "sigmoid": (-6, 6),
}
_CONSTANT = 1e-3  # of the widest units' range, as where weight decay has emptied one
_FEWEST_UNITS = 8
_EXAMPLES, _QUERIES = 4, 32


class _Layer(NamedTuple):
    name: str
    axis: int
    width: int
    output: "weakref.ref[Tensor]"


class ActivityWatch(TorchFunctionMode):
    """Reads what activation functions and attention get, and leaves their kernels as they are.

    Attributes:
        silent: By the layer whose units they are, which of them stayed constant or where the
            function is flat, and over how many rows.
        attention: By module, the largest logit and the mean entropy, for each call.
    """

    def __init__(self, model: nn.Module, reads_attention: bool) -> None:
        super().__init__()
        self.silent: dict[str, tuple[Tensor, int]] = {}
        self.attention: dict[str, list[Tensor]] = {}
        self._model, self._reads_attention = model, reads_attention
        self._running: list[str] = []
        self._recent: deque[_Layer] = deque(maxlen=2)  # a gate's activation may follow both
        self._last_softmaxes: list[str] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in named_modules(self._model).items():
                has_weights = next(module.parameters(), None) is not None
                if name and has_weights and not isinstance(module, torch.jit.ScriptModule):
                    leave = partial(self._leave, name if is_weighted(module) else None)
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, name))
                    )
                    stack.enter_context(module.register_forward_hook(leave))
            stack.enter_context(self)
            yield
        if self._recent:  # what follows the last layer belongs to the loss
            self.silent.pop(self._recent[-1].name, None)
        for name in self._last_softmaxes:
            self.attention[name].pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").removesuffix("_")
        # First, since it may work in place. An exotic tensor that can't be read is passed over.
        if name in _FLAT and args and self._recent:
            with suppress(Exception):
                self._read_units(args[0], *_FLAT[name])
        elif self._reads_attention and (logits_of := _LOGITS.get(name)):
            with suppress(Exception), without_autocast([device_of(self._model)]):
                self._read_attention(logits_of(*args, **kwargs), name == "softmax")
        return func(*args, **kwargs)

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def _leave(self, name: str | None, module: nn.Module, _: Any, output: Any) -> None:
        del self._running[-1:]
        if name and isinstance(output, Tensor) and output.ndim > 1:
            axis = 1 if hasattr(module, "kernel_size") else -1
            self._recent.append(_Layer(name, axis, output.shape[axis], weakref.ref(output)))
            self._last_softmaxes.clear()

    def _read_units(self, inputs: Tensor, low: float, high: float) -> None:
        own = (layer for layer in self._recent if layer.output() is inputs)
        name, axis, width, _ = next(own, self._recent[-1])
        if width < _FEWEST_UNITS or type(inputs) is not Tensor or inputs.ndim < 2:
            return
        if inputs.shape[axis] == width and inputs.numel():
            others = [each for each in range(inputs.ndim) if each != axis % inputs.ndim]
            least, most = inputs.amin(others), inputs.amax(others)
            wide = (most - least).sort().values[int(0.9 * (width - 1))]  # quantile() may wait
            is_constant = most - least < _CONSTANT * wide
            silent = (most <= low) | (least >= high) | is_constant
            before, rows = self.silent.get(name, (silent, 0))
            self.silent[name] = silent & before, rows + inputs.numel() // width

    def _read_attention(self, logits: Tensor | None, is_softmax: bool) -> None:
        name = self._running[-1] if self._running else self._recent[-1].name
        if logits is not None and logits.shape[-1] > 1:
            entropy = torch.special.entr(logits.softmax(-1)).sum(-1).nanmean()
            self.attention.setdefault(name, []).append(torch.stack([logits.max(), entropy]))
            self._last_softmaxes += [name] * is_softmax


def _some(tensor: Tensor, queries: int) -> Tensor:
    """Returns a few examples and queries, the last among them, of a tensor or of its mask."""
    stride = max(1, queries // _QUERIES)
    tensor = tensor[:_EXAMPLES] if tensor.ndim > 2 else tensor
    return tensor[..., (queries - 1) % stride :: stride, :] if tensor.shape[-2] > 1 else tensor


def _of_softmax(*args: Any, **kwargs: Any) -> Tensor | None:
    logits = args[0]
    is_square = logits.ndim > 2 and logits.shape[-2] == logits.shape[-1]
    is_attention = is_square and is_over_last_axis(logits, args, kwargs)
    return _some(logits, logits.shape[-2]).float() if is_attention else None


def _of_fused(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return fused_logits(query, *args, some=partial(_some, queries=query.shape[-2]), **kwargs)


def _of_multi_head(*args: Any, **kwargs: Any) -> Tensor:
    given = MULTI_HEAD.bind(*args, **kwargs).arguments
    heads, packed, bias = given["num_heads"], given["in_proj_weight"], given["in_proj_bias"]
    weights = (
        [given["q_proj_weight"], given["k_proj_weight"]] if packed is None else packed.chunk(3)
    )
    biases = [None, None] if bias is None else bias.chunk(3)
    query, key = (
        functional.linear(given[name][:, :_EXAMPLES].to(weight.dtype), weight, bias)
        .unflatten(-1, (heads, -1))
        .permute(1, 2, 0, 3)
        for name, weight, bias in zip(("query", "key"), weights, biases, strict=False)
    )
    # nn.MultiheadAttention has made both masks additive by now.
    mask = query.new_zeros(1, 1, 1, key.shape[-2])
    if (padding := given.get("key_padding_mask")) is not None:
        mask = padding[:_EXAMPLES, None, None]
    if (own := given.get("attn_mask")) is not None:
        mask = mask + (own.unflatten(0, (-1, heads))[:_EXAMPLES] if own.ndim == 3 else own)
    return _of_fused(query, key, attn_mask=mask)


_LOGITS: dict[str, Callable[..., Tensor | None]] = {
    "softmax": _of_softmax,
    "scaled_dot_product_attention": _of_fused,
    "multi_head_attention_forward": _of_multi_head,
}
