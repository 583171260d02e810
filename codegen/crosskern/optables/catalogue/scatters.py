"""Writing or accumulating into a tensor at indices or under a mask. Of two writes to one place, the later stays."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue import random_indices as drawn
from crosskern.optables.catalogue.entries import (
    Function,
    Ints,
    Tensor,
    Tensors,
    fused,
    in_own_types,
    mended_by,
    require,
)
from crosskern.optables.catalogue.gathers import subscript, valid_subscript
from crosskern.optables.catalogue.positions import (
    any_type,
    flat_positions,
    from_first,
    from_start,
    insist,
    scattered,
    scattered_within,
)
from crosskern.optables.tensors import torch

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_E4M3_LIMIT = 464  # what is larger rounds to NaN, though PyTorch would saturate


def _distinct_rows(var: Array, indices: Array, random: Generator) -> None:
    drawn.confine(indices, len(var))
    drawn.make_distinct([indices], var.shape, random)


def _scatter_rows(reduction: str) -> Function:
    def run(var: Tensor, indices: Tensor, updates: Tensor, *, use_locking: bool = False) -> Tensor:
        return scattered(var, indices, updates, reduction)

    return any_type(run)


def _inplace(sign: int) -> Function:
    """An index wraps around, as on Ascend 950. Other chips do not define one that is out of range."""

    @mended_by(lambda x, indices, random: drawn.make_distinct([indices], x.shape, random))
    def run(x: Tensor, indices: Tensor, v: Tensor) -> Tensor:
        return scattered(x, indices.long() % max(len(x), 1), v if sign > 0 else -v, "sum")

    return fused(any_type(run))


@mended_by(lambda var, indices, axis: drawn.confine(indices, var.shape[axis]))
def _inplace_index_add(
    var: Tensor, indices: Tensor, updates: Tensor, alpha: Tensor | None = None, *, axis: int = 0
) -> Tensor:
    return var.index_add(axis, indices, updates if alpha is None else updates * alpha.reshape(()).to(var.dtype))


@mended_by(lambda x, indices, dim: drawn.confine(indices, x.shape[dim], from_end=True))
def _index_fill(x: Tensor, indices: Tensor, value: Tensor, *, dim: int) -> Tensor:
    return x.index_fill(dim, indices.long(), value.reshape(()).to(x.dtype))


def _index_fill_d(x: Tensor, assist1: Tensor, assist2: Tensor, *, dim: int = 0) -> Tensor:
    """`assist1` and `assist2` hold what `dim`, the indices and the value come to."""
    return torch.where(assist1 > 0, x, assist2)


def _rows_of(indices: Tensor, shape: Sequence[int], checks: bool = True) -> Tensor:
    insist(0 < indices.shape[-1] <= len(shape), f"{indices.shape[-1]} indices do not fit a tensor of rank {len(shape)}")
    return flat_positions(indices.unbind(-1), shape[: indices.shape[-1]], checks)


def _distinct_positions(var: Array, indices: Array, random: Generator) -> None:
    _valid_positions(var, indices)
    drawn.make_distinct(drawn.columns_of(indices), var.shape, random)


def _valid_positions(var: Array, indices: Array) -> None:
    drawn.confine_each(drawn.columns_of(indices), var.shape)


def _scatter_positions(reduction: str) -> Function:
    @mended_by(_valid_positions if reduction else _distinct_positions)
    def run(var: Tensor, indices: Tensor, updates: Tensor, *, use_locking: bool = False) -> Tensor:
        return scattered(var, _rows_of(indices, var.shape), updates, reduction, indices.shape[-1])

    return any_type(run, compares=True)


def _scatter_nd_add(var: Tensor, indices: Tensor, updates: Tensor, *, use_locking: bool = False) -> Tensor:
    """CANN tests only the flat position, and leaves out an update that is outside the tensor."""
    return scattered_within(var, _rows_of(indices, var.shape, checks=False), updates, "sum", indices.shape[-1])


@mended_by(lambda indices, shape: drawn.confine_each(drawn.columns_of(indices), shape))
def _scatter_nd(indices: Tensor, x: Tensor, shape: Ints) -> Tensor:
    return scattered(x.new_zeros(shape), _rows_of(indices, shape), x, "sum", indices.shape[-1])


def _valid_elements(var: Array, indices: Array, axis: int, reduction: str, random: Generator) -> None:
    drawn.confine(indices, var.shape[axis], from_end=True)
    if reduction == "none":
        drawn.make_distinct_along(indices, axis, var.shape[axis], random)


@mended_by(_valid_elements)
def _scatter_elements_v2(
    var: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none", include_self: bool = True
) -> Tensor:
    indices = from_start(indices, var.shape[axis])
    if reduction == "none":
        return var.scatter(axis, indices, updates)
    require(reduction in _REDUCTIONS, f"with the reduction {reduction!r}")
    return var.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction], include_self=include_self)


@mended_by(lambda data, indices, axis, reduction, random: _valid_elements(data, indices, axis, reduction, random))
def _scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scatter_elements_v2(data, indices, updates, axis=axis, reduction=reduction)


def _distinct_subscript(
    x: Array, indexed_sizes: Array, indices: list[Array], accumulate: bool, random: Generator
) -> None:
    valid_subscript(x, indexed_sizes, indices)
    if not accumulate:
        drawn.make_distinct(indices, [x.shape[axis] for axis in np.flatnonzero(indexed_sizes)], random)


@mended_by(_distinct_subscript)
def _index_put_v2(
    x: Tensor,
    value: Tensor,
    indexed_sizes: Ints,
    indexed_strides: Tensor | None,
    indices: Tensors,
    *,
    accumulate: bool = False,
) -> Tensor:
    return torch.ops.aten.index_put(x, subscript(indexed_sizes, indices), value, accumulate)


def _sorted_offsets(
    self: Array, linear_index: Array, pos_idx: Array, indexed_sizes: Sequence[int], random: Generator
) -> None:
    starts = [
        random.integers(n if on else 1, size=linear_index.shape)
        for n, on in zip(self.shape, indexed_sizes, strict=True)
    ]
    linear_index[...] = np.ravel_multi_index(starts, self.shape)
    drawn.make_sorted(linear_index)
    drawn.make_permutation(pos_idx, random)


@mended_by(_sorted_offsets)
def _index_put_with_sort_v2(
    self: Tensor,
    linear_index: Tensor,
    pos_idx: Tensor,
    values: Tensor,
    *,
    indexed_sizes: Sequence[int],
    accumulate: bool = False,
) -> Tensor:
    """`linear_index` has the offset of each slice's first value. Of the writes to one slice, the first stays."""
    insist(len(indexed_sizes) == self.ndim and any(indexed_sizes), "indexed_sizes needs a 1 or a 0 for each axis")
    axes, offsets = [axis for axis, on in enumerate(indexed_sizes) if on], linear_index.reshape(-1).long()
    insist(offsets[1:] >= offsets[:-1], "linear_index is not sorted")
    columns = [offsets // math.prod(self.shape[axis + 1 :]) % self.shape[axis] for axis in axes]
    starts = sum(column * math.prod(self.shape[axis + 1 :]) for axis, column in zip(axes, columns, strict=True))
    insist(starts == offsets, "linear_index has an offset where no slice starts")
    before = math.prod(self.shape[: axes[0]]) if axes[-1] - axes[0] < len(axes) else 1  # as in PyTorch's subscripts
    updates = values.reshape(before, len(offsets), -1).movedim(1, 0).index_select(0, pos_idx.reshape(-1).flip(0))
    rows, front = flat_positions(columns, [self.shape[axis] for axis in axes]).flip(0), list(range(len(axes)))
    result = scattered(self.movedim(axes, front), rows, updates, "sum" if accumulate else "", len(axes))
    return result.movedim(front, axes).contiguous()


def _sorted_rows(var: Array, sorted_index: Array, pos: Array | None, random: Generator) -> None:
    drawn.confine(sorted_index, len(var))
    drawn.make_sorted(sorted_index)
    if pos is not None:
        drawn.make_permutation(pos, random)


@mended_by(_sorted_rows)
def _scatter_add_with_sorted(
    var: Tensor, value: Tensor, sorted_index: Tensor, pos: Tensor | None = None, *, reduction: str = "add"
) -> Tensor:
    require(reduction == "add", f"with the reduction {reduction!r}")
    if pos is not None and value.numel() > 1:
        value = value.reshape(-1, math.prod(var.shape[1:])).index_select(0, pos.reshape(-1))
    return scattered_within(var, sorted_index, value, "sum")


def _separate_runs(var: Array, indices: Array, updates: Array, axis: int, random: Generator) -> None:
    extent, length = var.shape[axis], updates.shape[axis]
    if indices.ndim < 2:
        drawn.confine(indices, extent - length + 1)
        return
    batches, starts = drawn.columns_of(indices)
    drawn.confine_each([batches, starts], [len(var), extent - length + 1])
    slots, shift = starts // length, starts[0] % length % (extent % length + 1)
    drawn.make_distinct([batches, slots], [len(var), extent // length], random)
    starts[...] = slots * length + shift


@mended_by(_separate_runs)
def _scatter(var: Tensor, indices: Tensor, updates: Tensor, *, reduce: str = "update", axis: int = -1) -> Tensor:
    """Writes each item of `updates` from a start along `axis`, as into a cache. A pair names the item too."""
    require(reduce in ("update", "none"), f"with reduce = {reduce!r}")
    require(from_first(axis, var.ndim) > 0, "along the first axis")
    batches, starts = indices.unbind(1) if indices.ndim == 2 else (torch.arange(len(updates)), indices.reshape(-1))
    cache, runs = var.movedim(axis, 1), updates.movedim(axis, 1)
    insist(runs.shape[2:] == cache.shape[2:], f"updates of {list(updates.shape)} do not fit {list(var.shape)}")
    rows = flat_positions([batches[:, None], starts[:, None] + torch.arange(runs.shape[1])], cache.shape[:2])
    return scattered(cache, rows, runs, depth=2).movedim(1, axis).contiguous()


@in_own_types
@mended_by(_separate_runs)
def _quant_update_scatter(
    var: Tensor,
    indices: Tensor,
    updates: Tensor,
    quant_scales: Tensor,
    quant_zero_points: Tensor | None = None,
    *,
    reduce: str = "update",
    axis: int = -2,
    quant_axis: int = -1,
    reciprocal_scale: bool = False,
    round_mode: str = "rint",
) -> Tensor:
    require(quant_axis in (-1, updates.ndim - 1), "with scales along another axis than the last")
    require(round_mode == "rint", f"with the round_mode {round_mode!r}")
    scales = quant_scales.reshape(-1).float()
    scaled = updates.float() * scales if reciprocal_scale else updates.float() / scales
    if quant_zero_points is not None:
        scaled = scaled + quant_zero_points.reshape(-1).float()
    if var.dtype == torch.int8:
        scaled = scaled.round().clamp(-128, 127)
    elif var.dtype == torch.float8_e4m3fn:
        scaled = torch.where(scaled.abs() > _E4M3_LIMIT, math.nan, scaled)
    return any_type(_scatter)(var, indices, scaled.to(var.dtype), reduce=reduce, axis=axis)


def _enough_updates(x: Array, mask: Array, updates: Array) -> None:
    picked = np.flatnonzero(mask)
    mask.flat[picked[updates.size // max(x.size // mask.size, 1) :]] = False


def _counted_mask(x: Array, mask: Array, position: Array, updates: Array) -> None:
    _enough_updates(x, mask, updates)
    position[...] = np.cumsum(mask != 0).reshape(position.shape)


@mended_by(_enough_updates)
def _masked_scatter(x: Tensor, mask: Tensor, updates: Tensor) -> Tensor:
    return x.masked_scatter(mask.bool(), updates)


@mended_by(_counted_mask)
def _masked_scatter_with_position(x: Tensor, mask: Tensor, position: Tensor, updates: Tensor) -> Tensor:
    insist(position.reshape(-1) == mask.reshape(-1).cumsum(0), "position is not the running sum of mask")
    return _masked_scatter(x, mask, updates)


OPERATORS: dict[str, Function] = {
    "index_fill": any_type(_index_fill),
    "index_fill_d": _index_fill_d,
    "index_put_v2": fused(any_type(_index_put_v2)),
    "index_put_with_sort_v2": fused(_index_put_with_sort_v2),
    "inplace_add": _inplace(1),
    "inplace_index_add": fused(any_type(_inplace_index_add)),
    "inplace_sub": _inplace(-1),
    "masked_scatter": any_type(_masked_scatter),
    "masked_scatter_with_position": any_type(_masked_scatter_with_position),
    "quant_update_scatter": _quant_update_scatter,
    "scatter": any_type(_scatter),
    "scatter_add": mended_by(lambda var, indices: drawn.confine(indices, len(var)))(fused(_scatter_rows("sum"))),
    "scatter_add_with_sorted": fused(_scatter_add_with_sorted),
    "scatter_elements": fused(any_type(_scatter_elements)),
    "scatter_elements_v2": fused(any_type(_scatter_elements_v2)),
    "scatter_nd": fused(any_type(_scatter_nd)),
    "scatter_nd_add": fused(any_type(_scatter_nd_add)),
    "scatter_nd_max": _scatter_positions("amax"),
    "scatter_nd_min": _scatter_positions("amin"),
    "scatter_nd_update": _scatter_positions(""),
    "scatter_update": mended_by(_distinct_rows)(_scatter_rows("")),
}
