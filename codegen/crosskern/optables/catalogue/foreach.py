"""One operation on each tensor of a list."""

import math

from crosskern.optables.catalogue.entries import Function, Number, Numbers, Tensor, Tensors, fused
from crosskern.optables.tensors import torch

_UNARY = "abs acos asin atan cos cosh erf erfc exp expm1 log log10 log1p log2 neg reciprocal sigmoid sign sin sinh"
_UNARY += " sqrt tan tanh"


def _unary(name: str) -> dict[str, Function]:
    def apply(x: Tensors) -> Tensors:
        return list(getattr(torch, f"_foreach_{name}")(x))

    return {f"foreach_{name}": apply}


def _binary(name: str) -> dict[str, Function]:
    """The second operand is one number, a number for each tensor, or a tensor for each."""
    function = getattr(torch, f"_foreach_{name}")

    def with_scalar(x: Tensors, scalar: Number) -> Tensors:
        return list(function(x, scalar))

    def with_scalars(x: Tensors, scalars: Numbers) -> Tensors:
        return list(function(x, scalars))

    def with_list(x1: Tensors, x2: Tensors) -> Tensors:
        return list(function(x1, x2))

    def with_scaled_list(x1: Tensors, x2: Tensors, alpha: Number = 1) -> Tensors:
        return list(function(x1, x2, alpha=alpha))

    return {
        f"foreach_{name}_scalar": fused(with_scalar),
        f"foreach_{name}_scalar_list": fused(with_scalars),
        f"foreach_{name}_list": fused(with_scaled_list) if name in ("add", "sub") else with_list,
    }


def _ternary(name: str) -> dict[str, Function]:
    function = getattr(torch, f"_foreach_{name}")

    @fused
    def with_scalar(x1: Tensors, x2: Tensors, x3: Tensors, scalar: Number) -> Tensors:
        return list(function(x1, x2, x3, scalar))

    @fused
    def with_scalars(x1: Tensors, x2: Tensors, x3: Tensors, scalars: Numbers) -> Tensors:
        return list(function(x1, x2, x3, scalars))

    forms: dict[str, Function] = {"scalar": with_scalar, "scalar_list": with_scalars, "list": with_scalars}
    return {f"foreach_{name}_{form}": entry for form, entry in forms.items()}


@fused
def _lerp_scalar(x1: Tensors, x2: Tensors, weight: Number) -> Tensors:
    return list(torch._foreach_lerp(x1, x2, weight))


def _lerp_list(x1: Tensors, x2: Tensors, weight: Tensors) -> Tensors:
    return list(torch._foreach_lerp(x1, x2, weight))


@fused
def _pow_scalar_and_tensor(scalar: Number, x: Tensors) -> Tensors:
    return [torch.pow(scalar, exponent) for exponent in x]


@fused
def _norm(x: Tensors, scalar: Number) -> Tensors:
    """CANN has three norms, and takes any other order for 2."""
    order = math.inf if math.isinf(scalar) else 1 if 1 <= scalar < 2 else 2
    return list(torch._foreach_norm(x, order))


@fused
def _pow_scalar(x: Tensors, scalar: Number) -> Tensors:
    """PyTorch refuses a negative power of an integer, which CANN truncates."""
    if scalar < 0 and not x[0].is_floating_point():
        return [torch.where(base.abs() == 1, base if scalar % 2 else 1, 0).to(base.dtype) for base in x]
    return list(torch._foreach_pow(x, scalar))


def _non_finite_check_and_unscale(
    scaled_grads: Tensors, found_inf: Tensor, inv_scale: Number, *, inf_or_nan: bool = False
) -> tuple[Tensors, Tensor]:
    """Huawei's tables have `inf_or_nan` for the hook that makes their inputs."""
    is_finite = torch.stack([x.isfinite().all() for x in scaled_grads]).all()
    return list(torch._foreach_mul(scaled_grads, inv_scale)), torch.where(is_finite, found_inf, 1)


_GROUPS = [
    *map(_unary, _UNARY.split()),
    *map(_binary, ("add", "div", "maximum", "minimum", "mul", "pow", "sub")),
    *map(_ternary, ("addcdiv", "addcmul")),
]
OPERATORS: dict[str, Function] = {
    **{name: entry for group in _GROUPS for name, entry in group.items()},
    "foreach_lerp_list": _lerp_list,
    "foreach_lerp_scalar": _lerp_scalar,
    "foreach_non_finite_check_and_unscale": _non_finite_check_and_unscale,
    "foreach_norm": _norm,
    "foreach_pow_scalar": _pow_scalar,
    "foreach_pow_scalar_and_tensor": _pow_scalar_and_tensor,
}
