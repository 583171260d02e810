"""Reading a tensor at indices or under a mask, searching in one, and repeating its values."""

import math
from typing import Any

import numpy as np
from numpy.random import Generator

from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.entries import (
    Declared,
    Function,
    Int,
    Ints,
    Tensor,
    Tensors,
    dtype_of,
    fused,
    mended_by,
    require,
)
from crosskern.optables.catalogue.positions import any_type, flat_positions, from_first, from_start, insist
from crosskern.optables.catalogue.random_indices import columns_of, confine, confine_each, make_sorted, make_total
from crosskern.optables.tensors import torch

_NO_AXIS = 1000


@mended_by(lambda x, index, dim: confine(index, np.atleast_1d(x).shape[dim]))
def _gather_elements(x: Tensor, index: Tensor, *, dim: int = 0) -> Tensor:
    return x.gather(dim, index.long())


def _indices_on_axis(x: Array, indices: Array, axis: Array, negative_index_support: bool) -> None:
    confine(axis, x.ndim, from_end=True)
    confine(indices, x.shape[axis.item()], negative_index_support)


@mended_by(_indices_on_axis)
def _gather_v2(
    x: Tensor,
    indices: Tensor,
    axis: Int,
    *,
    batch_dims: int = 0,
    is_preprocessed: bool = False,
    negative_index_support: bool = False,
) -> Tensor:
    require(not is_preprocessed, "with is_preprocessed")
    axis, shared = from_first(axis, x.ndim), batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    batch, extent, picks = x.shape[:shared], x.shape[axis], indices.shape[shared:]
    insist(0 <= shared <= axis and batch == indices.shape[:shared], f"x and indices share no {batch_dims} batch_dims")
    indices = from_start(indices, extent) if negative_index_support else indices.long()
    shape = (*x.shape[:axis], *picks, *x.shape[axis + 1 :])
    if not shared:
        return x.index_select(axis, indices.reshape(-1)).reshape(shape)
    indices = indices.reshape(*batch, *[1] * (axis - shared), math.prod(picks), *[1] * (x.ndim - axis - 1))
    return x.gather(axis, indices.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :])).reshape(shape)


def _indices_on_axes(x: Array, indices: Array, batch_dims: int, negative_index_support: bool) -> None:
    confine_each(columns_of(indices), x.shape[batch_dims:], negative_index_support)


@mended_by(_indices_on_axes)
def _gather_nd(x: Tensor, indices: Tensor, *, negative_index_support: bool = False, batch_dims: int = 0) -> Tensor:
    """`batch_dims` is ONNX's."""
    *outer, depth = indices.shape
    batch = [torch.arange(n).reshape(n, *[1] * (len(outer) - 1 - axis)) for axis, n in enumerate(outer[:batch_dims])]
    columns, extents = [*batch, *indices.unbind(-1)], x.shape[: batch_dims + depth]
    insist(len(columns) <= x.ndim, f"{len(columns)} indices are too many for a tensor of rank {x.ndim}")
    if not columns:
        return x.expand(*outer, *x.shape).contiguous()
    rows = flat_positions(list(map(from_start, columns, extents)) if negative_index_support else columns, extents)
    return x.flatten(0, len(columns) - 1)[rows.expand(outer).reshape(-1)].reshape((*outer, *x.shape[len(columns) :]))


def subscript(indexed_sizes: Ints, indices: Tensors) -> list[Any]:
    """An index for each axis that `indexed_sizes` marks, and None for the others."""
    marked = sum(n != 0 for n in indexed_sizes)
    insist(marked == len(indices), f"indexed_sizes marks {marked} axes, but there are indices for {len(indices)}")
    rest = iter(indices)
    return [next(rest).long() if is_indexed else None for is_indexed in indexed_sizes]


def valid_subscript(x: Array, indexed_sizes: Array, indices: list[Array]) -> None:
    if np.count_nonzero(indexed_sizes) != len(indices):
        indexed_sizes[...] = np.arange(indexed_sizes.size) < len(indices)
    confine_each(indices, [x.shape[axis] for axis in np.flatnonzero(indexed_sizes)], from_end=True)


@mended_by(valid_subscript)
def _index(x: Tensor, indexed_sizes: Ints, indexed_strides: Tensor | None, indices: Tensors) -> Tensor:
    """`indexed_strides` follows from the shape of `x`, and CANN does not read it."""
    return torch.ops.aten.index(x, subscript(indexed_sizes, indices))


@mended_by(lambda boundaries: make_sorted(boundaries))
def _bucketize_v2(x: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    insist(~(boundaries[1:] < boundaries[:-1]), "the boundaries are not sorted")
    return torch.bucketize(x, boundaries, out_int32=bool(out_int32), right=bool(right))


def _table_with_key(x: Array, data_seq: Array, random: Generator) -> None:
    """A random table would never hold the key. Here its absence is as likely as any one place."""
    start = random.integers(data_seq.size // x.size + 1) * x.size
    if start < data_seq.size and not (data_seq.reshape(-1, x.size) == x).all(1).any():
        data_seq[start : start + x.size] = x


@mended_by(_table_with_key)
def _map_index(x: Tensor, data_seq: Tensor, level_index: Tensor | None = None, *, transpose: bool = False) -> Tensor:
    require(level_index is None and not transpose, "with level_index or transpose")
    matches = (data_seq.reshape(-1, x.numel()) == x).all(1)
    return torch.where(matches.any(), matches.int().argmax(), -1).to(x.dtype)


def _unique_consecutive(
    x: Tensor, *, return_idx: bool = False, return_counts: bool = False, axis: int = _NO_AXIS, out_idx: int | str = 9
) -> Tensors:
    y, idx, count = torch.unique_consecutive(x, True, True, None if axis == _NO_AXIS else axis)
    return [
        y,
        idx.to(dtype_of(out_idx)) if return_idx else None,
        count.to(dtype_of(out_idx)) if return_counts else None,
    ]


def _repeats_for_output(x: Array, repeats: Array, axis: int, declared: Declared, random: Generator) -> None:
    repeats[...] = abs(repeats)
    if shape := declared.shape():
        axis %= x.ndim
        make_total(repeats, shape[axis] // x.shape[axis] if repeats.size == 1 else shape[axis], random)


@mended_by(_repeats_for_output)
def _repeat_interleave(x: Tensor, repeats: Ints, *, axis: int = _NO_AXIS) -> Tensor:
    require(axis != _NO_AXIS or x.ndim <= 1, "without an axis, unless x is a vector")
    counts = repeats[0] if len(repeats) == 1 else torch.tensor(repeats, dtype=torch.int64)
    return x.repeat_interleave(counts, None if axis == _NO_AXIS else axis)


def _repeats_for_input(y_grad: Array, repeats: Array, axis: int, declared: Declared, random: Generator) -> None:
    total, shape = y_grad.shape[axis], declared.shape()
    if repeats.size == 1:
        total = total // shape[axis] if shape else math.gcd(total, repeats.item())
    make_total(repeats, total, random)


@fused
@mended_by(_repeats_for_input)
def _repeat_interleave_grad(y_grad: Tensor, repeats: Ints, *, axis: int = -1) -> Tensor:
    shape = list(y_grad.shape)
    counts = repeats * (shape[axis] // repeats[0]) if len(repeats) == 1 and repeats[0] else repeats
    insist(sum(counts) == shape[axis], f"the repeats add up to {sum(counts)}, but y_grad has {shape[axis]} values")
    shape[axis] = len(counts)
    sources = torch.tensor(np.arange(len(counts)).repeat(counts).tolist(), dtype=torch.int64)
    return y_grad.new_zeros(shape).index_add(axis, sources, y_grad)


OPERATORS: dict[str, Function] = {
    "bucketize_v2": _bucketize_v2,
    "gather_elements": any_type(_gather_elements),
    "gather_nd": _gather_nd,
    "gather_v2": any_type(_gather_v2),
    "index": _index,
    "map_index": _map_index,
    "masked_select_v3": any_type(lambda x, mask: x.masked_select(mask.bool())),
    "repeat_interleave": any_type(_repeat_interleave),
    "repeat_interleave_grad": _repeat_interleave_grad,
    "unique_consecutive": _unique_consecutive,
}
