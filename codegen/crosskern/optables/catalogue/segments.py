"""Reductions over segments of rows, embeddings and their gradients, and sparse tensors."""

import math

import numpy as np
from numpy.random import Generator

from crosskern.errors import InputError
from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue import random_indices as drawn
from crosskern.optables.catalogue.entries import (
    Declared,
    Function,
    Int,
    Ints,
    Tensor,
    Tensors,
    fused,
    in_own_types,
    mended_by,
    require,
)
from crosskern.optables.catalogue.positions import any_type, flat_positions, insist, scattered, scattered_within
from crosskern.optables.tensors import torch

_MODES = ("sum", "mean", "max")


def _sorted_segments(segment_ids: Array, declared: Declared) -> None:
    """The last id decides the output's shape."""
    shape = declared.shape()
    drawn.confine(segment_ids, shape[0] if shape else int(abs(segment_ids).max()) + 1)
    drawn.make_sorted(segment_ids)
    if shape:
        segment_ids[-1] = shape[0] - 1


@mended_by(_sorted_segments)
def _segment_sum(x: Tensor, segment_ids: Ints) -> Tensor:
    insist(len(segment_ids) == len(x), f"there are {len(segment_ids)} segment_ids for {len(x)} rows")
    insist(segment_ids == sorted(segment_ids), "segment_ids is not sorted")
    zeros = x.new_zeros(max(segment_ids, default=-1) + 1, *x.shape[1:])
    return zeros.index_add(0, torch.tensor(segment_ids, dtype=torch.int64), x)


def _picked_segments(x: Array, indices: Array, segment_ids: Array, declared: Declared) -> None:
    drawn.confine(indices, len(x))
    _sorted_segments(segment_ids, declared)


@mended_by(_picked_segments)
def _sparse_segment_mean(x: Tensor, indices: Tensor, segment_ids: Ints) -> Tensor:
    counts = _segment_sum(x.new_ones(len(indices), *[1] * (x.ndim - 1)), segment_ids)
    return _segment_sum(x.index_select(0, indices), segment_ids) / counts.clamp(min=1)


def _known_segments(segment_ids: Array, num_segments: Array) -> None:
    num_segments[...] = max(abs(num_segments.item()), 1)
    segment_ids[...] = np.where(segment_ids < 0, segment_ids, segment_ids % num_segments.item())


def _unsorted(x: Tensor, segment_ids: Tensor, count: int, reduction: str, empty: float) -> Tensor:
    """A row with a negative id is left out."""
    insist(x.shape[: segment_ids.ndim] == segment_ids.shape, "the shape of x does not begin with that of segment_ids")
    insist(segment_ids < count, f"a segment's id is not below {count}")
    return scattered_within(x.new_full((count, *x.shape[segment_ids.ndim :]), empty), segment_ids, x, reduction)


@mended_by(_known_segments)
def _unsorted_segment_sum(
    x: Tensor, segment_ids: Tensor, num_segments: Int, *, is_preprocessed: bool = False, check_ids: bool = False
) -> Tensor:
    require(not is_preprocessed, "with is_preprocessed")
    return _unsorted(x, segment_ids, num_segments, "sum", 0)


@mended_by(_known_segments)
def _unsorted_segment_min(x: Tensor, segment_ids: Tensor, num_segments: Int) -> Tensor:
    largest = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype).max
    return _unsorted(x, segment_ids, num_segments, "amin", largest)


def _covering_rows(indices: list[Array], declared: Declared, random: Generator) -> None:
    rows = np.concatenate([part.ravel() for part in indices])
    count = shape[0] if (shape := declared.shape()) else rows.size
    if not np.array_equal(np.unique(rows), np.arange(count)):
        rows = random.permutation(rows.size) % count
        for part, values in zip(indices, np.split(rows, np.cumsum([x.size for x in indices])), strict=False):
            part[...] = values.reshape(part.shape)


@mended_by(_covering_rows)
def _dynamic_stitch(indices: Tensors, x: Tensors, *, n: int = 1, declared: Declared) -> Tensor:
    insist(len(indices) == len(x) and n in (1, len(x)), "indices and x are not two lists of N tensors")
    rows, tail = torch.cat([part.reshape(-1) for part in indices]).long(), x[0].shape[indices[0].ndim :]
    data = torch.cat([part.reshape(index.numel(), *tail) for index, part in zip(indices, x, strict=True)])
    count = shape[0] if (shape := declared.shape()) else int(rows.max()) + 1 if len(rows) else 0
    latest = scattered(torch.full((count,), -1), rows, torch.arange(len(rows)), "amax")
    insist(latest >= 0, "no index names one of the output's rows, which leaves it undefined")
    return data[latest]


def _valid_bags(weight: Array, indices: Array, offsets: Array | None, include_last_offset: bool) -> None:
    drawn.confine(indices, len(weight))
    if indices.ndim == 1 and offsets is not None:
        drawn.confine(offsets, indices.size + 1)
        drawn.make_sorted(offsets)
        offsets[0] = 0
        if include_last_offset:
            offsets[-1] = indices.size


@mended_by(_valid_bags)
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    *,
    mode: str = "mean",
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    include_last_offset: bool = False,
    padding_idx: int = -1,
    declared: Declared,
) -> Tensors:
    """Only the gradient depends on `scale_grad_by_freq` and `sparse`, and only a sum on `per_sample_weights`."""
    require(mode in _MODES, f"with the mode {mode!r}")
    flat, dtype = (
        indices.reshape(-1).long(),
        torch.promote_types(indices.dtype, (indices if offsets is None else offsets).dtype),
    )
    if indices.ndim == 2:
        offsets = torch.arange(len(indices)) * indices.shape[1]
    elif offsets is None:
        raise InputError("a vector of indices needs offsets")
    elif include_last_offset:
        insist(offsets[-1] == len(flat), "the last offset is not the number of indices")
        offsets = offsets[:-1]
    starts, is_kept = offsets.long(), flat != padding_idx
    insist(starts[1:] >= starts[:-1], "the offsets are not sorted")
    scales = per_sample_weights.reshape(-1) if mode == "sum" and per_sample_weights is not None else None
    y = torch.ops.aten._embedding_bag(
        weight, flat, starts, False, _MODES.index(mode), False, scales, False, padding_idx
    )[0]
    bags = scattered(flat.new_zeros(len(flat) + 1), starts, flat.new_ones(()), "sum").cumsum(0)[:-1] - 1
    sizes, largest = scattered(torch.zeros_like(starts), bags, is_kept.long(), "sum").to(dtype), None
    if mode == "max":
        places = torch.where((weight[flat] == y[bags]) & is_kept[:, None], torch.arange(len(flat))[:, None], len(flat))
        firsts = scattered(torch.full(y.shape, len(flat)), bags, places, "amin")
        largest = torch.cat([flat, flat.new_zeros(1)])[firsts].to(dtype)
    # Ascend 950 has a size for the last offset too, which nothing defines.
    return [y, bags.to(dtype), sizes if declared.shape(2) in (None, sizes.shape) else None, largest]


@mended_by(lambda indices, num_weights: drawn.confine(indices, num_weights))
def _embedding_dense_grad(
    grad: Tensor, indices: Tensor, *, num_weights: int, padding_idx: int = -1, scale_grad_by_freq: bool = False
) -> Tensor:
    insist((indices >= 0) & (indices < num_weights), f"an index is not within 0 to {num_weights - 1}")
    grad, indices = grad.reshape(indices.numel(), grad.shape[-1]), indices.reshape(-1)
    return torch.ops.aten.embedding_dense_backward(grad, indices, num_weights, padding_idx, scale_grad_by_freq)


def _sorted_words(sort_indices: Array, pos_idx: Array, num_weights: int, random: Generator) -> None:
    drawn.confine(sort_indices, num_weights)
    drawn.make_sorted(sort_indices)
    drawn.make_permutation(pos_idx, random)


@mended_by(_sorted_words)
def _embedding_dense_grad_v2(
    grad: Tensor,
    sort_indices: Tensor,
    pos_idx: Tensor,
    *,
    num_weights: int,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    rows = grad.reshape(pos_idx.numel(), grad.shape[-1]).index_select(0, pos_idx.reshape(-1))
    return _embedding_dense_grad(
        rows, sort_indices, num_weights=num_weights, padding_idx=padding_idx, scale_grad_by_freq=scale_grad_by_freq
    )


def _sorted_coordinates(indices: Array, output_shape: Array, random: Generator) -> None:
    columns = drawn.columns_of(indices) if indices.ndim == 2 else [indices]
    drawn.confine_each(columns, output_shape.tolist())
    drawn.make_distinct(columns, output_shape.tolist(), random)
    indices[...] = indices[np.lexsort(columns[::-1])]


@mended_by(_sorted_coordinates)
def _sparse_to_dense(
    indices: Tensor, output_shape: Ints, values: Tensor, default_value: Tensor, *, validate_indices: bool = True
) -> Tensor:
    columns = indices.unbind(1) if indices.ndim == 2 else [indices.reshape(-1)]
    insist(len(columns) == len(output_shape), f"{len(columns)} indices do not fit the shape {output_shape}")
    places = flat_positions(columns, output_shape)
    if validate_indices:
        insist(places[1:] > places[:-1], "the indices are not sorted, or one is repeated")
    dense = default_value.reshape(()).to(values.dtype).expand(math.prod(output_shape))
    return scattered(dense, places, values).reshape(output_shape)


def _window_within(indices: Array, shape: Array, start: Array, size: Array) -> None:
    shape[...], size[...] = np.maximum(abs(shape), 1), abs(size)
    start %= shape
    drawn.confine_each(drawn.columns_of(indices), shape.tolist())


@mended_by(_window_within)
def _sparse_slice(indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> Tensors:
    is_inside = ((indices >= start) & (indices - start < size)).all(1)
    return [indices[is_inside] - start, values[is_inside], size.minimum(shape - start).clamp(min=0)]


OPERATORS: dict[str, Function] = {
    "dynamic_stitch": _dynamic_stitch,
    "embedding_bag": fused(_embedding_bag),
    "embedding_dense_grad": fused(_embedding_dense_grad),
    "embedding_dense_grad_v2": fused(_embedding_dense_grad_v2),
    "segment_sum": fused(any_type(_segment_sum)),
    "sparse_segment_mean": fused(_sparse_segment_mean),
    "sparse_slice": _sparse_slice,
    "sparse_to_dense": any_type(_sparse_to_dense),
    "unsorted_segment_min": in_own_types(any_type(_unsorted_segment_min, compares=True)),
    "unsorted_segment_sum": fused(any_type(_unsorted_segment_sum)),
}
