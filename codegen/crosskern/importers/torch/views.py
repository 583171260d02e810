"""ATen's views."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter
from crosskern.importers.torch.program import Meta
from crosskern.ir.dtypes import INT64
from crosskern.ir.graph import Node
from crosskern.ir.index import affine, dense_strides
from crosskern.ir.sizes import Size
from crosskern.ops import movement as mv
from crosskern.ops.basic import (
    as_axis,
    broadcast,
    compute,
    constant,
    known,
    reshape,
    with_rank,
)

Ints = Sequence[int]


def axis_of(x: Node, dim: int) -> int:
    return as_axis(dim, max(x.rank, 1))


def listed(value: int | Ints) -> Ints:
    return [value] if isinstance(value, int | Size) else value


def flattened(x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    start, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _unflatten(x: Node, dim: int, sizes: Ints) -> Node:
    axis = axis_of(x, dim)
    sizes = [x.shape[axis] // -math.prod(sizes) if size == -1 else size for size in sizes]
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _squeeze(x: Node, dim: int | Ints | None = None) -> Node:
    return mv.squeeze(x, None if dim is None or not x.rank else [a for a in listed(dim) if x.shape[a] == 1])


def _expand(x: Node, size: Ints) -> Node:
    x = with_rank(x, len(size))
    return broadcast(x, [own if extent == -1 else extent for own, extent in zip(x.shape, size, strict=True)])


def move_axes(x: Node, source: int | Ints, destination: int | Ints) -> Node:
    moves = {axis_of(x, to): axis_of(x, at) for at, to in zip(listed(source), listed(destination), strict=True)}
    others = (axis for axis in range(x.rank) if axis not in moves.values())
    return mv.transpose(x, [moves[axis] if axis in moves else next(others) for axis in range(x.rank)])


def _swap(x: Node, dim0: int, dim1: int) -> Node:
    return move_axes(x, [dim0, dim1], [dim1, dim0])


def sliced(x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    return mv.take(x, {dim: slice(start, end, step)})


def _narrow(x: Node, dim: int, start: int | Node, length: int) -> Node:
    first = known(start, "start").item() if isinstance(start, Node) else start
    if first < 0:
        first += x.shape[dim]
    return sliced(x, dim, first, first + length)


def selected(x: Node, dim: int, index: int) -> Node:
    return mv.gather(x, constant(index), dim)


def _split(x: Node, split_size: int | Ints, dim: int = 0) -> list[Node]:
    if not isinstance(split_size, int):
        return mv.split(x, dim, split_size)
    return [sliced(x, dim, start, start + split_size) for start in range(0, x.shape[dim] or 1, split_size or 1)]


def _chunk(x: Node, chunks: int, dim: int = 0) -> list[Node]:
    return _split(x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x] * chunks


def _tensor_split(x: Node, sections: int = 0, indices: Ints = (), dim: int = 0) -> list[Node]:
    if sections:
        sizes = [x.shape[dim] // sections + (1 if n < x.shape[dim] % sections else 0) for n in range(sections)]
        return mv.split(x, dim, sizes)
    return [sliced(x, dim, start, end) for start, end in pairwise([None, *indices, None])]


def diagonal_of(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    x = mv.take(
        move_axes(x, [dim1, dim2], [-2, -1]), {-2: slice(max(-offset, 0), None), -1: slice(max(offset, 0), None)}
    )
    shape = (*x.shape[:-2], min(x.shape[-2:]))
    return compute(shape, lambda *i: x.at(*i, i[-1])) if x.size else reshape(x, shape)


def _unfold(x: Node, dimension: int, size: int, step: int) -> Node:
    if not x.rank:
        return broadcast(x, [size])
    axis = axis_of(x, dimension)
    shape = (*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size)
    return compute(shape, lambda *i: x.at(*i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1]))


def _as_strided(x: Node, size: Ints, stride: Ints, storage_offset: int | None = None, *, source: Meta) -> Node:
    """Converts `as_strided`, which addresses the operand's memory and so needs the layout that was traced."""
    strides: Any = dense_strides(x.shape) if source.is_contiguous else source.strides
    if not all(isinstance(n, int) for n in (*strides, source.offset)):
        raise NotSupported("the layout of its operand depends on a dynamic size; export it with static shapes")
    start, flat = 0 if storage_offset is None else storage_offset - int(source.offset), reshape(x, [-1])
    own, wanted = _addresses(x.shape, strides).ravel(), _addresses(size, stride) + start
    if not np.isin(wanted, own).all():
        raise NotSupported("it reads memory outside its operand, which is not supported")
    if source.is_contiguous and wanted.size:
        return compute(size, lambda *i: flat.at(affine(zip(i, stride, strict=True), start)))
    order = np.argsort(own)
    return mv.gather(flat, constant(order[np.searchsorted(own[order], wanted)]), 0)


def _addresses(shape: Ints, strides: Ints) -> Any:
    steps = (np.arange(extent) * stride for extent, stride in zip(shape, strides, strict=True))
    return reduce(np.add.outer, steps, np.zeros((), INT64))


# Their results always share memory with their first operand.
VIEWS: dict[str, Converter] = {
    "alias detach lift_fresh positive resolve_conj resolve_neg": lambda x: x,
    "as_strided": _as_strided,
    "chunk unsafe_chunk": _chunk,
    "diagonal": diagonal_of,
    "expand broadcast_to": _expand,
    "expand_as": lambda x, other: broadcast(x, other.shape),
    "mT": lambda x: _swap(x, -2, -1),
    "movedim moveaxis": move_axes,
    "narrow": _narrow,
    "permute": lambda x, dims: mv.transpose(x, dims),
    "select": selected,
    "slice": sliced,
    "split unsafe_split": _split,
    "split_with_sizes": lambda x, split_sizes, dim=0: mv.split(x, dim, split_sizes),
    "squeeze": _squeeze,
    "swapaxes": lambda x, axis0, axis1: _swap(x, axis0, axis1),
    "t numpy_T": lambda x: mv.transpose(x, range(x.rank)[::-1]),
    "tensor_split": _tensor_split,
    "transpose swapdims": _swap,
    "unbind": lambda x, dim=0: [selected(x, dim, n) for n in range(x.shape[dim])],
    "unflatten": _unflatten,
    "unfold": _unfold,
    "unsqueeze": lambda x, dim: mv.unsqueeze(x, [dim]),
    "view _unsafe_view": lambda x, size: reshape(x, size),
    "view_as": lambda x, other: reshape(x, other.shape),
}
