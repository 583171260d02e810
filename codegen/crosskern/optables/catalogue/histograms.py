"""Histograms and counts."""

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.elementwise import single
from crosskern.optables.catalogue.entries import (
    Declared,
    Function,
    Int,
    Ints,
    Number,
    Tensor,
    dtype_of,
    fused,
    in_own_types,
    mended_by,
    require,
)
from crosskern.optables.tensors import torch


def _totals(bins: Tensor, is_counted: Tensor, weights: Tensor, size: int) -> Tensor:
    """What is not counted goes to one more bin, which is dropped."""
    indices = torch.where(is_counted, bins.long(), size).flatten()
    return weights.new_zeros(size + 1).index_add(0, indices, weights.flatten())[:size]


def _or_ones(weights: Tensor | None, values: Tensor, dtype: object) -> Tensor:
    return weights.to(dtype) if weights is not None and weights.numel() else torch.ones(values.shape, dtype=dtype)


@mended_by(lambda array: np.abs(array, out=array))
@fused
def _bincount(array: Tensor, size: Int, weights: Tensor | None = None, *, declared: Declared) -> Tensor:
    """A value of `size` or more is left out, and a negative one is an error."""
    if size < 0:
        raise InputError(f"the size is {size}; it cannot be negative")
    own = torch.int32 if weights is None else weights.dtype
    dtype = own if own.is_floating_point else declared.dtype(0, own)
    return _totals(array, array < size, _or_ones(weights, array, dtype), size)


def _ragged_bin_count(
    splits: Ints, values: Tensor, size: Int, weights: Tensor | None = None, *, binary_output: bool = False
) -> Tensor:
    """As CANN specifies, everything is 0 if a value is negative, or if the splits do not divide the values."""
    rows, dtype = max(len(splits) - 1, 0), torch.float32 if weights is None else weights.dtype
    if splits != sorted(splits) or splits[:1] + splits[-1:] != [0, values.numel()]:
        return torch.zeros(rows, size, dtype=dtype)
    starts = torch.tensor(np.repeat(np.arange(rows) * size, np.diff(splits)))
    flat, weights = values.flatten(), _or_ones(None if binary_output else weights, values, dtype)
    totals = _totals(starts + flat, (flat < size) & (flat >= 0).all(), weights, rows * size).reshape(rows, size)
    return totals.clamp(max=1) if binary_output else totals


def _order_ends(min: Array, max: Array) -> None:
    min[...], max[...] = np.minimum(min, max), np.maximum(min, max)


@mended_by(_order_ends)
@in_own_types
def _histogram_v2(
    x: Tensor, min: Number, max: Number, *, bins: int = 100, y_dtype: int | str = "int32", declared: Declared
) -> Tensor:
    """The last bin includes `max`. If that equals `min`, the range is widened by 1 each way."""
    if min > max or bins < 1:
        raise InputError(f"there can be no {bins} bins from {min} to {max}")
    low, high = (min - 1, max + 1) if min == max else (min, max)
    if x.is_floating_point():
        x, low, high = x.float(), single(low), single(high)
        require(0 < (high - low) * bins < torch.finfo(torch.float32).max, f"for a range from {min} to {max}")
        places = (x - low) * bins / (high - low)
    else:
        require((high - low) * bins < 2**63, f"for a range from {min} to {max}")
        x, low, high = x.long(), int(low), int(high)
        places = (x - low) * bins // (high - low)
    counts = _totals(places.clamp(max=bins - 1), (low <= x) & (x <= high), torch.ones_like(x, dtype=torch.int32), bins)
    return counts.to(declared.dtype(0, dtype_of(y_dtype)))


OPERATORS: dict[str, Function] = {
    "bincount": _bincount,
    "histogram_v2": _histogram_v2,
    "ragged_bin_count": _ragged_bin_count,
}
