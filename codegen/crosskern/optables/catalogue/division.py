"""Quotients and remainders. For integers, `div` and `floor_div` round down, and the others towards zero."""

from functools import partial

from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.elementwise import binary, is_whole
from crosskern.optables.catalogue.entries import Declared, Function, Tensor, fused, in_own_types, mended_by, require
from crosskern.optables.catalogue.unsigned import signed
from crosskern.optables.tensors import torch

_truncated = partial(torch.div, rounding_mode="trunc")


def _replace_zeros(x2: Array, declared: Declared) -> None:
    """These operators' references have no integer for a quotient by 0."""
    if x2.dtype.kind in "iu" and not declared.dtype(0, torch.int32).is_floating_point:
        x2[x2 == 0] = 1


_without_zero_divisors = mended_by(_replace_zeros)


def _divided(function: Function, x1: Tensor, x2: Tensor) -> Tensor:
    """The lowest integer over -1 wraps around to itself, where a CPU would trap."""
    if not is_whole(x1):
        return function(x1, x2)
    require(x1.dtype not in (torch.uint64, torch.bool), "for uint64 or booleans")
    if x1.dtype.is_signed:
        x2 = torch.where((x1 == torch.iinfo(x1.dtype).min) & (x2 == -1), 1, x2)
    return function(signed(x1), signed(x2)).to(x1.dtype)


def _even_by_zero(function: Function, x1: Tensor, x2: Tensor) -> Tensor:
    """For the operators whose references give an integer with every bit set where the divisor is 0."""
    if not is_whole(x1):
        return function(x1, x2)
    y = _divided(function, x1, torch.where(x2 == 0, torch.ones_like(x2), x2))
    return torch.where(x2 == 0, ~torch.zeros_like(signed(y)), signed(y)).to(y.dtype)


def _div(x1: Tensor, x2: Tensor) -> Tensor:
    return _divided(torch.floor_divide, x1, x2) if is_whole(x1) else x1 / x2


def _truncate_div(x1: Tensor, x2: Tensor) -> Tensor:
    y = _even_by_zero(_truncated, x1, x2)
    if y.dtype != torch.int64:
        return y
    return torch.where((x2 == 0) & (x1 >= 0) & (x1 < 2**63 - 1), 2**32 - 1, y)  # there, only the low word is set


@_without_zero_divisors
def _real_div(x1: Tensor, x2: Tensor, *, declared: Declared) -> Tensor:
    """Integers give floats only if the row declares those."""
    if is_whole(x1) and x1.dtype != torch.bool and not declared.dtype(0, x1.dtype).is_floating_point:
        return binary(partial(_divided, _truncated))(x1, x2)
    return binary(torch.div)(x1, x2)


def _div_no_nan(x1: Tensor, x2: Tensor) -> Tensor:
    """CANN's reference divides integers as float32."""
    return torch.where(x2 == 0, 0, x1 / x2).to(x1.dtype)


OPERATORS: dict[str, Function] = {
    "div": _without_zero_divisors(binary(_div)),
    "div_no_nan": binary(_div_no_nan),
    "floor_div": _without_zero_divisors(fused(binary(partial(_divided, torch.floor_divide)))),
    "floor_mod": binary(partial(_even_by_zero, torch.remainder)),
    "mod": _without_zero_divisors(binary(partial(_divided, torch.fmod))),
    "real_div": _real_div,
    "truncate_div": in_own_types(binary(_truncate_div)),
    "truncate_mod": binary(partial(_even_by_zero, torch.fmod)),
}
