"""Arithmetic, casts and functions of single elements."""

import math
from functools import reduce

import numpy as np

from crosskern.errors import InputError
from crosskern.optables.catalogue.entries import (
    Declared,
    Function,
    Number,
    Tensor,
    Tensors,
    dtype_of,
    fused,
    in_own_types,
    require,
)
from crosskern.optables.catalogue.unsigned import wrapping
from crosskern.optables.rows import BLOCKED
from crosskern.optables.tensors import torch

_NATURAL = -1.0  # as a base
_PRODUCT, _SUM, _MAXIMUM = range(3)  # the modes of `eltwise`


def unary(function: Function) -> Function:
    return lambda x: function(x)


def binary(function: Function) -> Function:
    """CANN promotes a tensor of rank 0 like any other, where PyTorch would take it for a mere number."""

    def run(x1: Tensor, x2: Tensor) -> Tensor:
        dtype = x1.dtype if x1.dtype == x2.dtype else torch.promote_types(x1.dtype, x2.dtype)
        return function(x1.to(dtype), x2.to(dtype))

    return run


def is_whole(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def single(attribute: float) -> float:
    """A kernel gets its attributes as float32, which shows where terms cancel."""
    return float(np.float32(attribute))


def _like(y: Tensor, x: Tensor) -> Tensor:
    """Integers are combined with an attribute in float32. Those of 32 or 64 bits saturate on the way back."""
    if not is_whole(x) or x.element_size() < 4:
        return y.to(x.dtype)
    require(x.dtype.is_signed, "for uint32 or uint64")
    limits = torch.iinfo(x.dtype)
    return y.to(x.dtype).masked_fill(y >= float(limits.max), limits.max).masked_fill(y <= float(limits.min), limits.min)


def _affine(x: Tensor, scale: float, shift: float) -> Tensor:
    return x if (scale, shift) == (1, 0) else x * single(scale) + single(shift)


def _log_of_base(base: float) -> float:
    if not base > 0:
        raise InputError(f"the base is {base}; it must be positive, or -1 for e")
    return math.log(base)


@fused
def _exp(x: Tensor, *, base: float = _NATURAL, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    exponent = _affine(x, scale, shift)
    return torch.exp(exponent if base == _NATURAL else exponent * _log_of_base(base))


@fused
def _log(x: Tensor, *, base: float = _NATURAL, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    y = torch.log(_affine(x, scale, shift))
    return y if base == _NATURAL else y / _log_of_base(base)


@fused
def _power(x: Tensor, *, power: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    return _affine(x, scale, shift) ** power


@in_own_types
def _round(x: Tensor, *, decimals: int = 0) -> Tensor:
    require(not (decimals and is_whole(x)), "for integers with decimals")
    return torch.round(x, decimals=decimals) if decimals else torch.round(x)


@in_own_types
def _cast(x: Tensor, *, dst_type: int | str | None = None, declared: Declared) -> Tensor:
    require(not {"int4", "uint4"} & set(declared.narrow_outputs), "for integers of 4 bits")
    if (dtype := declared.dtype() if dst_type is None else dtype_of(dst_type)) is None:
        raise InputError("cast needs the attribute dst_type, or output_dtypes")
    if x.is_complex() and not dtype.is_complex and dtype != torch.bool:
        x = x.real
    if dtype == torch.float8_e4m3fn:  # PyTorch saturates what would round to more than 448, and CANN gives NaN
        x = x.float().masked_fill(x.float().abs() > 464, math.nan)
    return x.to(dtype, copy=True)


@in_own_types
def _ada_cast(x: Tensor, *, pixel: int = 65535) -> Tensor:
    if pixel <= 0:
        raise InputError(f"the attribute pixel is {pixel}; it must be positive")
    return (x.float() * (1 / pixel)).clamp(max=torch.finfo(torch.float16).max).half()


@fused
def _axpy(x1: Tensor, x2: Tensor, *, alpha: float) -> Tensor:
    if is_whole(x1):
        return x1 + x2 if alpha == 1 else _like(x1 + x2 * single(alpha), x1)
    return torch.add(x1, x2, alpha=single(alpha))


def _addcmul(input_data: Tensor, x1: Tensor, x2: Tensor, value: Number) -> Tensor:
    return torch.addcmul(input_data, x1, x2, value=value)


def _addcdiv(input_data: Tensor, x1: Tensor, x2: Tensor, value: Number) -> Tensor:
    return torch.addcdiv(input_data, x1, x2, value=value)


def _fused_mul_add_n(x1: Tensor, x2: Tensor, x3: Tensor) -> Tensor:
    require(x3.numel() == 1, "with more than one value in x3")
    return torch.addcmul(x2, x1, x3.reshape(()))


@fused
def _fused_mul_addn_l2loss(x1: Tensor, x2: Tensor, x3: Tensor) -> tuple[Tensor, Tensor]:
    return _fused_mul_add_n(x1, x2, x3), (x1 * x1).sum().reshape(1) / 2


def _counted(x: list[Tensor], count: int | None) -> list[Tensor]:
    if count not in (None, len(x)):
        raise InputError(f"the attribute N is {count}, but the row has {len(x)} tensor(s)")
    return x


@fused
def _add_n(x: Tensors, *, n: int | None = None) -> Tensor:
    return reduce(wrapping(binary(torch.add)), _counted(x, n))


@fused
def _eltwise(x: Tensors, *, n: int | None = None, mode: int = _SUM, coeff: tuple[float, ...] = ()) -> Tensor:
    require(mode in (_PRODUCT, _SUM, _MAXIMUM), f"with mode = {mode}")
    if mode == _SUM and (factors := np.ravel(coeff).tolist()):
        if len(factors) != len(x):
            raise InputError(f"the attribute coeff has {len(factors)} value(s) for {len(x)} tensor(s)")
        x = [term * single(factor) for term, factor in zip(x, factors, strict=True)]
    return reduce({_PRODUCT: torch.mul, _SUM: torch.add, _MAXIMUM: torch.maximum}[mode], _counted(x, n))


def bias_axis(x: Tensor, data_format: str, declared: Declared) -> int:
    require(data_format in ("NCHW", "NCDHW", "NHWC", "NDHWC"), f"with data_format = {data_format!r}")
    require(declared.formats[0] not in BLOCKED, f"in the format {declared.formats[0]}")
    if x.ndim < 2:
        raise InputError(f"x has {x.ndim} axes, but a bias needs at least 2")
    return 1 if data_format.startswith("NC") else int(x.ndim) - 1


def _bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC", declared: Declared) -> Tensor:
    axis = bias_axis(x, data_format, declared)
    return _add(x, bias.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1)))


@fused
def _squared_difference(x1: Tensor, x2: Tensor) -> Tensor:
    difference = x1 - x2
    return difference * (difference.conj() if difference.is_complex() else difference)


@fused
def _rsqrt_grad(y: Tensor, dy: Tensor) -> Tensor:
    """Of integers, CANN's reference truncates int32 before the last product, and int8 after it."""
    if y.dtype == torch.int8:
        return (dy.float() * y * y * y / -2).int().to(y.dtype)
    return torch.div(dy * y, -2, rounding_mode="trunc" if is_whole(y) else None) * (y * y)


def _tanh_grad(y: Tensor, dy: Tensor, *, complex_conj: bool = False) -> Tensor:
    require(not y.is_complex(), "for complex numbers")
    return torch.ops.aten.tanh_backward(dy, y)


_add = wrapping(binary(torch.add))
_sub = wrapping(binary(lambda x1, x2: x1 ^ x2 if x1.dtype == torch.bool else x1 - x2))
_ALIKE = "acos acosh asin asinh atan atanh ceil cos cosh erf erfc expm1 floor log1p neg reciprocal rsqrt sin sinc sinh"
_ALIKE += " sqrt square tan tanh trunc"

OPERATORS: dict[str, Function] = {
    **{name: unary(getattr(torch, name)) for name in _ALIKE.split()},
    "abs": lambda x: x.clone() if x.dtype == torch.bool else torch.abs(x),
    "ada_cast": _ada_cast,
    "add": _add,
    "add_n": _add_n,
    "addcdiv": _addcdiv,
    "addcmul": _addcmul,
    "adds": fused(lambda x, *, value: _like(x + single(value), x)),
    "assign_add": lambda ref, value, *, use_locking=False: _add(ref, value).to(ref.dtype),
    "assign_sub": lambda var, value, *, use_locking=False: _sub(var, value).to(var.dtype),
    "axpy": _axpy,
    "axpy_v2": fused(lambda x1, x2, alpha: x1 + x2 * alpha),
    "bias_add": _bias_add,
    "cast": _cast,
    "eltwise": _eltwise,
    "exp": _exp,
    "fused_mul_add_n": fused(_fused_mul_add_n),
    "fused_mul_addn_l2loss": _fused_mul_addn_l2loss,
    "lerp": lambda start, end, weight: torch.lerp(start, end, weight),
    "log": _log,
    "masked_scale": fused(lambda x, mask, *, value: x * mask * value),
    "mul": wrapping(binary(torch.mul)),
    "muls": lambda x, *, value: _like(x * single(value), x),
    "nan_to_num": in_own_types(lambda x, *, nan, posinf, neginf: torch.nan_to_num(x, nan, posinf, neginf)),
    "pow": binary(torch.pow),
    "power": _power,
    "round": _round,
    "rsqrt_grad": _rsqrt_grad,
    "sign": lambda x: torch.sgn(x) if x.is_complex() else torch.sign(x),
    "sqrt_grad": fused(lambda y, dy: dy / y / 2),
    "squared_difference": _squared_difference,
    "sub": _sub,
    "tanh_grad": _tanh_grad,
}
