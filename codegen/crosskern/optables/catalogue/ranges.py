"""Ranges, and tensors that are made from a shape or by repeating another."""

import math
from collections.abc import Sequence
from typing import Any

from crosskern.errors import InputError
from crosskern.optables.catalogue.elementwise import is_whole, unary
from crosskern.optables.catalogue.entries import (
    Declared,
    Function,
    Int,
    Ints,
    Number,
    Tensor,
    Tensors,
    dtype_of,
    require,
)
from crosskern.optables.tensors import torch


def _computed_in(dtype: Any) -> Any:
    """None is PyTorch's default type, which is float32 on a target, and float64 for the reference."""
    return None if dtype.is_floating_point and dtype.itemsize < 8 else dtype


def _range(start: Number, limit: Number, delta: Number, *, is_closed: bool = False, declared: Declared) -> Tensor:
    ends = (start, limit, delta)
    given = {
        own or (torch.int32 if isinstance(x, int) else torch.float32)
        for own, x in zip(declared.dtypes, ends, strict=True)
    }
    dtype = declared.dtype(0, given.pop() if len(given) == 1 else torch.float32)
    start, limit, delta = map(float if dtype.is_floating_point else int, ends)
    if not delta or not 0 <= (limit - start) / delta < math.inf:
        raise InputError(f"steps of {delta} do not lead from {start} to {limit}")
    if is_closed and dtype.is_floating_point:
        limit = start + (math.floor((limit - start) / delta) + 0.5) * delta
    elif is_closed:
        limit += 1 if delta > 0 else -1
    return torch.arange(start, limit, delta, dtype=_computed_in(dtype)).to(dtype)


def _lin_space(start: Number, stop: Number, num: Int, *, declared: Declared) -> Tensor:
    dtype = declared.dtype(0, declared.dtypes[0]) or torch.float32
    return torch.linspace(start, stop, int(num), dtype=_computed_in(dtype)).to(dtype)


def _eye(
    *, num_rows: int, num_columns: int = 0, batch_shape: Sequence[int] = (), dtype: int | str = 0, declared: Declared
) -> Tensor:
    matrix = torch.eye(num_rows, num_columns if num_columns > 0 else num_rows, dtype=declared.dtype(0, dtype_of(dtype)))
    return matrix.repeat(*batch_shape, 1, 1)


def _one_hot(x: Tensor, depth: Int, on_value: Tensor, off_value: Tensor, *, axis: int = -1) -> Tensor:
    """An index that is negative or too large gives `off_value` throughout."""
    require(axis >= -1, f"with axis = {axis}")
    is_on = x.long()[..., None] == torch.arange(max(depth, 0))
    return torch.where(is_on.movedim(-1, axis), on_value.reshape(()), off_value.reshape(()))


def _expand(x: Tensor, shape: Ints) -> Tensor:
    """An extent of 1 or -1 leaves that of `x`."""
    return x.expand(torch.broadcast_shapes(x.shape, [1 if n == -1 else n for n in shape])).clone()


def _tile(x: Tensor, multiples: Ints) -> Tensor:
    return torch.tile(x, multiples)


def _diag_part(x: Tensor) -> Tensor:
    half = x.shape[: x.ndim // 2]
    if not half or half * 2 != x.shape:
        raise InputError(f"the shape {list(x.shape)} does not consist of two equal halves")
    return x.reshape(half.numel(), half.numel()).diagonal().reshape(half).clone()


def _get_shape(x: Tensors) -> Tensor:
    require(not any(is_whole(y) and y.shape == (128,) for y in x), "for 128 integers, which describe another tensor")
    return torch.tensor([extent for y in x for extent in y.shape], dtype=torch.int32)


OPERATORS: dict[str, Function] = {
    "diag_part": _diag_part,
    "expand": _expand,
    "eye": _eye,
    "get_shape": _get_shape,
    "lin_space": _lin_space,
    "one_hot": _one_hot,
    "ones_like": unary(torch.ones_like),
    "range": _range,
    "tile": _tile,
}
