"""Kernels for a gradient that is differentiated again, many times over.

PyTorch's second derivatives of GELU, SiLU and layer norm take dozens of passes over the
activations, and repeat them for every product. These work out once what doesn't change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .differentiable import SavedBytes
from .live_rows import linear


class QuickSecondDerivatives(TorchFunctionMode):
    """Substitutes them in the forward passes of its block."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DIFFERENTIATING:
            raise NotImplementedError("a loss that holds a gradient needs third derivatives")
        if func in _SUBSTITUTED and _are_plain([*args, *kwargs.values()]):
            if func is functional.layer_norm:
                return _layer_norm(*args, **kwargs)
            if func is functional.linear and len(args) > 1 and args[1].ndim == 2:
                return linear(*args, **kwargs)
            if func is torch.addmm and len(args) == 3 and not kwargs:  # Hugging Face's Conv1D
                return linear(args[1], args[2].T, args[0])
            if func in _POINTWISE and args and not kwargs.get("inplace"):
                return _Pointwise.apply(args[0], lambda x: func(x, *args[1:], **kwargs))
        return func(*args, **kwargs)


def _are_plain(arguments: list[Any]) -> bool:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    # Others' hooks on saved tensors mean checkpointing, whose second pass would not come here.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return (
        (hooks is None or isinstance(getattr(hooks[0], "__self__", None), SavedBytes))
        and torch.is_grad_enabled()
        and not torch._C._are_functorch_transforms_active()
        and any(tensor.requires_grad for tensor in tensors)
        and all(map(_is_plain, tensors))
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
        and not torch.is_autocast_enabled(tensor.device.type)
    )


class _Pointwise(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
            point = x.detach().requires_grad_()
            y, ones = function(point), x.new_ones(()).expand_as(x)
            [slope] = torch.autograd.grad(y, point, ones, create_graph=True)
            [bend] = torch.autograd.grad(slope, point, ones)
        ctx.save_for_backward(x, slope.detach(), bend)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        x, slope, bend = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _PointwiseBackward.apply(incoming, x, slope, bend), None
        return incoming * slope, None


class _PointwiseBackward(Function):
    @staticmethod
    def forward(ctx: Any, incoming: Tensor, x: Tensor, slope: Tensor, bend: Tensor) -> Tensor:
        ctx.save_for_backward(slope, incoming * bend)
        return incoming * slope

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor, Tensor, None, None]:
        slope, bent = ctx.saved_tensors
        return change * slope, change * bent, None, None


def _layer_norm(
    x: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if list(normalized_shape) != [x.shape[-1]] or weight is None:
        return functional.layer_norm(x, normalized_shape, weight, bias, eps)
    unit = _Normalise.apply(x.contiguous(), eps)
    return unit * weight if bias is None else (unit * weight).add_(bias)


class _Normalise(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        unit, mean, scale = torch.native_layer_norm(x, x.shape[-1:], None, None, eps)
        ctx.save_for_backward(x, mean, scale, unit.detach())
        return unit

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        x, mean, scale, unit = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _NormaliseBackward.apply(incoming, x, mean, scale, unit), None
        return _times_jacobian(incoming, x, mean, scale), None


class _NormaliseBackward(Function):
    """With u the normalised row and s its scale, the Jacobian is J = s (I - 11ᵀ/n - uuᵀ/n).

    The Hessian of ``g · u`` times c is ``-s (u mean(c Jg) + Jc mean(g u) + Jg mean(c u))``.
    """

    @staticmethod
    def forward(
        ctx: Any, incoming: Tensor, x: Tensor, mean: Tensor, scale: Tensor, unit: Tensor
    ) -> Tensor:
        outgoing = _times_jacobian(incoming, x, mean, scale)
        ctx.save_for_backward(x, mean, scale, unit, outgoing, _mean_product(incoming, unit))
        return outgoing

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, scale, unit, outgoing, along_unit = ctx.saved_tensors
        moved = _times_jacobian(change, x, mean, scale)
        bent = moved * (-scale * along_unit)
        bent.addcmul_(unit, -scale * _mean_product(change, outgoing))
        bent.addcmul_(outgoing, -scale * _mean_product(change, unit))
        return moved, bent, None, None, None


def _times_jacobian(vector: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(vector.contiguous(), x, x.shape[-1:], mean, scale, None, None, _ONLY_INPUT)[0]


def _mean_product(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).mean(-1, keepdim=True)


def _same(tensor: Tensor) -> Tensor:
    return tensor


_POINTWISE = (functional.gelu, functional.silu)
_SUBSTITUTED = (*_POINTWISE, functional.layer_norm, functional.linear, torch.addmm)
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_ONLY_INPUT = [True, False, False]
