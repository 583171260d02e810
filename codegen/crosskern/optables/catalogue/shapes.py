"""Joining, splitting, reordering, filling and clipping tensors, and their diagonals."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from crosskern.ir.dtypes import Array
from crosskern.optables.catalogue.entries import Declared, Function, Int, Ints, Tensor, Tensors, mended_by
from crosskern.optables.catalogue.positions import any_type, from_first, insist
from crosskern.optables.catalogue.random_indices import confine
from crosskern.optables.catalogue.unsigned import ordering
from crosskern.optables.tensors import torch


def _counted(x: Tensors, n: int) -> Tensors:
    insist(n in (1, len(x)), f"N is {n}, but the row has {len(x)} tensor(s)")  # 1 is the default
    return x


def _concat_d(x: Tensors, *, concat_dim: int, n: int = 1) -> Tensor:
    return torch.cat([torch.atleast_1d(part) for part in _counted(x, n)], concat_dim)


def _concat(concat_dim: Int, x: Tensors, *, n: int = 1) -> Tensor:
    return _concat_d(x, concat_dim=concat_dim, n=n)


def _pack(x: Tensors, *, axis: int = 0, n: int = 1) -> Tensor:
    return torch.stack(_counted(x, n), axis)


def _unpack(x: Tensor, *, num: int, axis: int = 0) -> Tensors:
    insist(num == x.shape[axis], f"num is {num}, but axis {axis} has {x.shape[axis]} values")
    return list(x.unbind(axis))


def _split(split_dim: Int, x: Tensor, *, num_split: int) -> Tensors:
    insist(x.shape[split_dim] % num_split == 0, f"{x.shape[split_dim]} values do not make {num_split} equal parts")
    return list(x.tensor_split(num_split, split_dim))


def _split_v(x: Tensor, size_splits: Ints, split_dim: Int, *, num_split: int) -> Tensors:
    """A size of -1 takes the rest."""
    insist(num_split == len(size_splits), f"num_split is {num_split}, but there are {len(size_splits)} sizes")
    rest = x.shape[split_dim] - sum(n for n in size_splits if n != -1)
    return list(x.split([rest if n == -1 else n for n in size_splits], split_dim))


def _transpose(x: Tensor, perm: Ints | None = None) -> Tensor:
    return x.permute(list(range(x.ndim))[::-1] if perm is None else perm).contiguous()


def _confusion_transpose_d(x: Tensor, *, perm: Sequence[int], shape: Sequence[int], transpose_first: bool) -> Tensor:
    return x.permute(perm).reshape(shape) if transpose_first else x.reshape(shape).permute(perm).contiguous()


def _broadcast_to(x: Tensor, shape: Ints) -> Tensor:
    return x.broadcast_to(shape).contiguous()


def _reverse_v2(x: Tensor, axis: Ints) -> Tensor:
    return x.flip(axis)


def _fill(dims: Ints, value: Tensor, *, declared: Declared) -> Tensor:
    return value.reshape(()).to(declared.dtype(0, value.dtype)).expand(dims).contiguous()


def _fills(x: Tensor, *, value: float) -> Tensor:
    return torch.full_like(x, value, dtype=torch.float32).to(x.dtype)  # the attribute is a float32


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask.bool(), value.to(x.dtype), x)


def _clip_by_value(x: Tensor, clip_value_min: Tensor, clip_value_max: Tensor) -> Tensor:
    return x.minimum(clip_value_max).maximum(clip_value_min)


def _clip_by_value_v2(x: Tensor, clip_value_min: Tensor, clip_value_max: Tensor) -> Tensor:
    """Where the bounds cross, the kernel gives the upper one, as PyTorch does. Its README has the lower."""
    return x.maximum(clip_value_min).minimum(clip_value_max)


def _clip_by_norm_no_div_sum(x: Tensor, greater_zeros: Tensor, select_ones: Tensor, maximum_ones: Tensor) -> Tensor:
    root = torch.where(x > greater_zeros, x, select_ones).sqrt()
    return torch.where(x <= greater_zeros, x, root).maximum(maximum_ones)


def _diag_flat(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return torch.diagflat(x, diagonal)


def _matrix_set_diag_v2(input: Tensor, diagonal: Tensor, k: Ints) -> Tensor:
    """`diagonal` has the band's diagonals from the highest down, each padded at its end."""
    (*batch, height, width), low, high = input.shape, k[0], k[-1]
    insist(len(k) <= 2 and low <= high, f"k is {k}, and not one diagonal or the lowest and the highest")
    longest = min(height + min(high, 0), width - max(low, 0))
    shape = [*batch, longest] if low == high else [*batch, high - low + 1, longest]
    insist(list(diagonal.shape) == shape, f"the diagonals have the shape {list(diagonal.shape)}, not {shape}")
    if not diagonal.numel():
        return input.clone()
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    is_set = (columns - rows >= low) & (columns - rows <= high)
    sources = torch.where(is_set, (high - columns + rows) * longest + rows.minimum(columns), 0)
    return torch.where(is_set, diagonal.flatten(len(batch))[..., sources], input)


def _shapes_to_join(concat_dim: Array, x: list[Array]) -> None:
    confine(concat_dim, x[0].size, from_end=True)
    for shape in x:
        shape[...] = abs(np.where(np.arange(shape.size) == concat_dim.item() % shape.size, shape, x[0]))


@mended_by(_shapes_to_join)
def _concat_offset(concat_dim: Int, x: Tensors, *, n: int = 1) -> Tensors:
    shapes = torch.stack(_counted(x, n))
    is_joined = torch.arange(shapes.shape[1]) == from_first(concat_dim, shapes.shape[1])
    insist(is_joined | (shapes == shapes[0]), "the shapes differ along another axis than concat_dim")
    return list(torch.where(is_joined, shapes.cumsum(0) - shapes, 0).to(shapes.dtype).unbind())


def _shapes_to_broadcast(x1: Array, x2: Array, random: Generator) -> None:
    x1[...], x2[...] = abs(x1), abs(x2)
    for axis in range(-min(x1.size, x2.size), 0):
        if x1[axis] != x2[axis] and 1 not in (x1[axis], x2[axis]):
            (x1, x2)[random.integers(2)][axis] = 1


@mended_by(_shapes_to_broadcast)
def _broadcast_gradient_args(x1: Ints, x2: Ints, *, declared: Declared) -> Tensors:
    """As in TensorFlow, equal shapes give no axes, and any others give every axis of extent 1."""
    shapes = [[1] * (max(len(x1), len(x2)) - len(x)) + x for x in (x1, x2)]
    insist(all(a == b or 1 in (a, b) for a, b in zip(*shapes, strict=True)), "the shapes do not broadcast")
    axes = ([] if x1 == x2 else [axis for axis, n in enumerate(shape) if n == 1] for shape in shapes)
    return [torch.tensor(x, dtype=declared.dtypes[0] or torch.int32) for x in axes]


OPERATORS: dict[str, Function] = {
    "broadcast_gradient_args": _broadcast_gradient_args,
    "broadcast_to": _broadcast_to,
    "clip_by_norm_no_div_sum": _clip_by_norm_no_div_sum,
    "clip_by_value": ordering(_clip_by_value),
    "clip_by_value_v2": ordering(_clip_by_value_v2),
    "concat": _concat,
    "concat_d": _concat_d,
    "concat_offset": _concat_offset,
    "confusion_transpose_d": _confusion_transpose_d,
    "diag": lambda x: _diag_flat(x).reshape(*x.shape, *x.shape),
    "diag_flat": _diag_flat,
    "diag_v2": lambda x, *, diagonal=0: torch.diag(torch.atleast_1d(x), diagonal),
    "fill": _fill,
    "fills": _fills,
    "masked_fill": _masked_fill,
    "matrix_set_diag": lambda x, diagonal: _matrix_set_diag_v2(x, diagonal, [0]),
    "matrix_set_diag_v2": _matrix_set_diag_v2,
    "pack": _pack,
    "reverse_v2": any_type(_reverse_v2),
    "roll": lambda x, *, shifts, dims=(): torch.roll(x, shifts, dims),
    "split": _split,
    "split_v": _split_v,
    "tensor_move": lambda x: x.clone(),
    "transpose": _transpose,
    "tril": any_type(lambda x, *, diagonal=0: x.tril(diagonal)),
    "triu": any_type(lambda x, *, diagonal=0: x.triu(diagonal)),
    "unpack": _unpack,
    "zeros_like": lambda x: torch.zeros_like(x),
}
