"""Activation functions and softmax, with their gradients."""

from collections.abc import Sequence
from typing import TypeAlias

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import Declared, Function, Tensor, fused, require
from crosskern.optables.catalogue.scales import real
from crosskern.optables.tensors import torch

_Axes: TypeAlias = int | Sequence[int]
_aten, _functional = torch.ops.aten, torch.nn.functional
_FAST_GELU = 1.702  # the slope with which x * sigmoid(slope * x) comes near to GELU


def _elu(x: Tensor, *, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return _aten.elu(x, alpha, scale, input_scale)


def _elu_grad_v2(
    grads: Tensor,
    activations: Tensor,
    *,
    alpha: float = 1.0,
    scale: float = 1.0,
    input_scale: float = 1.0,
    is_result: bool = False,
) -> Tensor:
    return _aten.elu_backward(grads, alpha, scale, input_scale, is_result, activations)


def _gelu_grad_v2(dy: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    # The exact form has its limits at the infinities, which it reaches in float64 well before 50.
    return _aten.gelu_backward(dy, x.clamp(-50, 50) if approximate == "none" else x, approximate=approximate)


def _hard_sigmoid(x: Tensor, *, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
    return (real(x) * alpha + beta).clamp(0, 1).to(x.dtype)


@fused
def _hardtanh_grad(result: Tensor, grad: Tensor, *, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return torch.where((result <= min_val) | (result >= max_val), 0, grad)


def _leaky_relu_grad(gradients: Tensor, features: Tensor, *, negative_slope: float = 0.0) -> Tensor:
    return _aten.leaky_relu_backward(gradients, features, negative_slope, False)


@fused
def _mish_grad(grad: Tensor, x: Tensor, tanhx: Tensor = None) -> Tensor:
    tanhx = _functional.softplus(x).tanh() if tanhx is None else tanhx
    return grad * (tanhx + x * (1 - tanhx * tanhx) * x.sigmoid())


def _prelu(x: Tensor, weight: Tensor, *, declared: Declared) -> Tensor:
    require(weight.numel() == 1 or not declared.formats[0].endswith("C"), "with the channels last")
    return _functional.prelu(x, weight.flatten())


def _bits() -> Tensor:
    """A packed mask has eight elements in a byte, the first in the lowest bit."""
    return torch.tensor([1 << n for n in range(8)], dtype=torch.uint8)


def _relu_v2(x: Tensor, *, declared: Declared) -> tuple[Tensor, Tensor]:
    mask, shape = x > 0, declared.shape(1)
    if shape in (None, x.shape):
        return x.relu(), mask.to(declared.dtype(1, torch.bool))
    require(x.ndim and shape == (*x.shape[:-1], x.shape[-1] / 8), "with a mask in blocks of channels")
    return x.relu(), (mask.unflatten(-1, (-1, 8)) * _bits()).sum(-1).to(torch.uint8)


def _relu_grad_v2(gradients: Tensor, mask: Tensor) -> Tensor:
    if mask.shape != gradients.shape:
        is_packed = mask.ndim <= gradients.ndim and 8 * mask.numel() == gradients.numel()
        require(is_packed, "unless the mask has the gradients' shape, or one bit for each of them in that order")
        mask = (mask[..., None] & _bits()).reshape(gradients.shape)
    return torch.where(mask != 0, gradients, 0)


@fused
def _swish(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * (scale * x).sigmoid()


@fused
def _swish_grad(grad: Tensor, x: Tensor, y: Tensor = None, *, scale: float = 1.0) -> Tensor:
    return _aten.silu_backward(grad, scale * x)


def _threshold_v2(x: Tensor, threshold: Tensor, value: Tensor = None) -> Tensor:
    return torch.where(x > threshold, x, 0 if value is None else value)


def _axes(x: Tensor, axes: _Axes) -> list[int]:
    """Sorted, and each once. No axes mean the last."""
    rank, given = max(x.ndim, 1), [axes] if isinstance(axes, int) else axes or [-1]
    if not all(-rank <= axis < rank for axis in given):
        raise InputError(f"a tensor of rank {x.ndim} does not have the axes {list(given)}")
    return sorted({axis % rank for axis in given})


def _over(function: Function, x: Tensor, axes: _Axes) -> Tensor:
    """Applies a function of one axis to several, as if they were one."""
    if len(chosen := _axes(x, axes)) == 1:
        return function(x, chosen[0])
    last = list(range(-len(chosen), 0))
    moved = x.movedim(chosen, last)
    return function(moved.flatten(last[0]), -1).reshape(moved.shape).movedim(last, chosen)


def _softmax_v2(x: Tensor, *, axes: _Axes = -1, half_to_float: bool = False) -> Tensor:
    return _over(torch.softmax, real(x) if half_to_float else x, axes)


@fused
def _softmax_grad(softmax: Tensor, grad_softmax: Tensor, *, axes: _Axes = -1) -> Tensor:
    return softmax * (grad_softmax - (softmax * grad_softmax).sum(_axes(softmax, axes), keepdim=True))


@fused
def _softmax_grad_ext(grad: Tensor, x1: Tensor, x2: Tensor, *, axes: _Axes = 1, keep_dims: bool = True) -> Tensor:
    require(keep_dims, "without keep_dims")
    return x2 * x1 * (grad - (grad * x1).sum(_axes(grad, axes), keepdim=True))


@fused
def _log_softmax_grad(grad: Tensor, x: Tensor, *, axis: _Axes = -1) -> Tensor:
    return grad - x.exp() * grad.sum(_axes(grad, axis), keepdim=True)


OPERATORS: dict[str, Function] = {
    "elu": _elu,
    "elu_grad": lambda grads, activations: _elu_grad_v2(grads, activations, is_result=True),
    "elu_grad_v2": _elu_grad_v2,
    "fast_gelu": lambda x: _swish(x, scale=_FAST_GELU),
    "fast_gelu_grad": lambda dy, x: _swish_grad(dy, x, scale=_FAST_GELU),
    "gelu": lambda x: _functional.gelu(x, approximate="tanh"),
    "gelu_grad": lambda dy, x, y=None: _gelu_grad_v2(dy, x, approximate="tanh"),
    "gelu_grad_v2": _gelu_grad_v2,
    "gelu_v2": lambda x, *, approximate="none": _functional.gelu(x, approximate=approximate),
    "hard_sigmoid": _hard_sigmoid,
    "hardtanh_grad": _hardtanh_grad,
    "leaky_relu": lambda x, *, negative_slope=0.0: _functional.leaky_relu(x, negative_slope),
    "leaky_relu_grad": _leaky_relu_grad,
    "log_sigmoid": lambda x: _functional.logsigmoid(x),
    "log_sigmoid_grad": fused(lambda grads, features: grads * (-features).sigmoid()),
    "log_softmax_grad": _log_softmax_grad,
    "log_softmax_v2": fused(lambda logits, *, axes=-1: _over(torch.log_softmax, logits, axes)),
    "mish": lambda x: _functional.mish(x),
    "mish_grad": _mish_grad,
    "prelu": _prelu,
    "relu": lambda x: torch.relu(x),
    "relu_grad": lambda gradients, features: gradients * (features > 0),
    "relu_grad_v2": _relu_grad_v2,
    "relu_v2": _relu_v2,
    "selu": lambda x: torch.selu(x),
    "sigmoid": lambda x: torch.sigmoid(x),
    "sigmoid_grad": fused(lambda y, dy: _aten.sigmoid_backward(dy, y)),
    "silu_grad": lambda dy, x: _swish_grad(dy, x),
    "softmax_grad": _softmax_grad,
    "softmax_grad_ext": _softmax_grad_ext,
    "softmax_v2": _softmax_v2,
    "softplus": lambda x: _functional.softplus(x),
    "softsign": fused(lambda x: _functional.softsign(x)),
    "swish": _swish,
    "swish_grad": _swish_grad,
    "threshold_v2": _threshold_v2,
}
