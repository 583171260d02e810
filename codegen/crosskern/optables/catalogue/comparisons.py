"""Comparisons, logic and selection."""

from crosskern.optables.catalogue.elementwise import binary, unary
from crosskern.optables.catalogue.entries import Function, Tensor, dtype_of, fused, in_own_types
from crosskern.optables.catalogue.unsigned import ordering
from crosskern.optables.tensors import torch


@fused
def _is_close(x1: Tensor, x2: Tensor, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    return torch.isclose(x1, x2, rtol, atol, equal_nan)


@in_own_types
def _data_compare(x1: Tensor, x2: Tensor, *, atol: float = 1e-5, rtol: float = 1e-3) -> Tensor:
    """Counts the values that differ by more than the tolerance, which a NaN never does."""
    x1, x2 = x1.float(), x2.float()
    return ((x1 - x2).abs() > atol + rtol * x2.abs()).sum().float()


def _tensor_equal(input_x: Tensor, input_y: Tensor) -> Tensor:
    if input_x.shape != input_y.shape:
        return torch.zeros(1, dtype=torch.bool)
    return (input_x == input_y).all().reshape(1)


def _adjacent_difference(x: Tensor, *, y_dtype: int | str = "int32") -> Tensor:
    """Marks each value that is unlike the one before it."""
    flat = x.flatten()
    marks = torch.cat([torch.zeros(flat[:1].shape, dtype=torch.bool), flat[1:] != flat[:-1]])
    return marks.reshape(x.shape).to(dtype_of(y_dtype))


def _select(condition: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    """A condition of lower rank stands for the first axes, and not the last."""
    return torch.where(condition.reshape((*condition.shape, *[1] * (x1.ndim - condition.ndim))), x1, x2)


_ORDERING = ("greater", "greater_equal", "less", "less_equal", "maximum", "minimum")
_TESTS = ("is_finite", "is_inf", "is_nan", "is_neg_inf", "is_pos_inf")

OPERATORS: dict[str, Function] = {
    **{name: ordering(binary(getattr(torch, name))) for name in _ORDERING},
    **{name: unary(getattr(torch, name.replace("_", ""))) for name in _TESTS},
    "adjacent_difference": _adjacent_difference,
    "data_compare": _data_compare,
    "equal": binary(torch.eq),
    "is_close": _is_close,
    "logical_and": binary(torch.logical_and),
    "logical_not": unary(torch.logical_not),
    "logical_or": binary(torch.logical_or),
    "not_equal": binary(torch.ne),
    "select": _select,
    "select_v2": lambda condition, then, else_: torch.where(condition, then, else_),
    "signbit": unary(torch.signbit),
    "tensor_equal": _tensor_equal,
}
