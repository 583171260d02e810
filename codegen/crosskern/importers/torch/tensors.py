"""ATen's views, copies and constructors."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.limits import check_size
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.torch.program import Meta
from crosskern.importers.torch.promotion import is_float, pointwise, promoted, tensor
from crosskern.ir.dtypes import BOOL, INT32, INT64, DType
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ir.index import affine, dense_strides
from crosskern.ops import movement as mv
from crosskern.ops.basic import (
    Operand,
    apply,
    as_axis,
    broadcast,
    broadcast_shapes,
    cast,
    compute,
    constant,
    known,
    known_ints,
    reshape,
    with_rank,
)
from crosskern.ops.placing import place

Ints = Sequence[int]


def _axis(x: Node, dim: int) -> int:
    return as_axis(dim, max(x.rank, 1))


def _listed(value: int | Ints) -> Ints:
    return [value] if isinstance(value, int) else value


def _flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    start, end = _axis(x, start_dim), _axis(x, end_dim) + 1
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _unflatten(x: Node, dim: int, sizes: Ints) -> Node:
    axis = _axis(x, dim)
    sizes = [x.shape[axis] // -math.prod(sizes) if size == -1 else size for size in sizes]
    return reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _squeeze(x: Node, dim: int | Ints | None = None) -> Node:
    return mv.squeeze(x, None if dim is None or not x.rank else [a for a in _listed(dim) if x.shape[a] == 1])


def _expand(x: Node, size: Ints) -> Node:
    x = with_rank(x, len(size))
    return broadcast(x, [own if extent == -1 else extent for own, extent in zip(x.shape, size, strict=True)])


def move_axes(x: Node, source: int | Ints, destination: int | Ints) -> Node:
    moves = {_axis(x, to): _axis(x, at) for at, to in zip(_listed(source), _listed(destination), strict=True)}
    others = (axis for axis in range(x.rank) if axis not in moves.values())
    return mv.transpose(x, [moves[axis] if axis in moves else next(others) for axis in range(x.rank)])


def _swap(x: Node, dim0: int, dim1: int) -> Node:
    return move_axes(x, [dim0, dim1], [dim1, dim0])


def _slice(x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    return mv.take(x, {dim: slice(start, end, step)})


def _narrow(x: Node, dim: int, start: int | Node, length: int) -> Node:
    first = known(start, "start").item() if isinstance(start, Node) else start
    first += x.shape[dim] * (first < 0)
    return _slice(x, dim, first, first + length)


def _select(x: Node, dim: int, index: int) -> Node:
    return mv.gather(x, constant(index), dim)


def _split(x: Node, split_size: int | Ints, dim: int = 0) -> list[Node]:
    if not isinstance(split_size, int):
        return mv.split(x, dim, split_size)
    return [_slice(x, dim, start, start + split_size) for start in range(0, x.shape[dim] or 1, split_size or 1)]


def _chunk(x: Node, chunks: int, dim: int = 0) -> list[Node]:
    return _split(x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x] * chunks


def _tensor_split(x: Node, sections: int = 0, indices: Ints = (), dim: int = 0) -> list[Node]:
    if sections:
        return mv.split(x, dim, [x.shape[dim] // sections + (n < x.shape[dim] % sections) for n in range(sections)])
    return [_slice(x, dim, start, end) for start, end in pairwise([None, *indices, None])]


def _diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    x = mv.take(
        move_axes(x, [dim1, dim2], [-2, -1]), {-2: slice(max(-offset, 0), None), -1: slice(max(offset, 0), None)}
    )
    shape = (*x.shape[:-2], min(x.shape[-2:]))
    return compute(shape, lambda *i: x.at(*i, i[-1])) if x.size else reshape(x, shape)


def _unfold(x: Node, dimension: int, size: int, step: int) -> Node:
    if not x.rank:
        return broadcast(x, [size])
    axis = _axis(x, dimension)
    shape = (*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size)
    return compute(shape, lambda *i: x.at(*i[:axis], i[axis] * step + i[-1], *i[axis + 1 : -1]))


def _as_strided(x: Node, size: Ints, stride: Ints, storage_offset: int | None = None, *, source: Meta) -> Node:
    """It addresses the operand's memory, so it needs the layout that was traced."""
    strides: Any = dense_strides(x.shape) if source.is_contiguous else source.strides
    if not all(isinstance(n, int) for n in (*strides, source.offset)):
        raise InputError("the layout of its operand depends on a dynamic size; export it with static shapes")
    start, flat = 0 if storage_offset is None else storage_offset - int(source.offset), reshape(x, [-1])
    own, wanted = _addresses(x.shape, strides).ravel(), _addresses(size, stride) + start
    if not np.isin(wanted, own).all():
        raise InputError("it reads memory outside its operand, which is not supported")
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
    "diagonal": _diagonal,
    "expand broadcast_to": _expand,
    "expand_as": lambda x, other: broadcast(x, other.shape),
    "mT": lambda x: _swap(x, -2, -1),
    "movedim moveaxis": move_axes,
    "narrow": _narrow,
    "permute": lambda x, dims: mv.transpose(x, dims),
    "select": _select,
    "slice": _slice,
    "split unsafe_split": _split,
    "split_with_sizes": lambda x, split_sizes, dim=0: mv.split(x, dim, split_sizes),
    "squeeze": _squeeze,
    "swapaxes": lambda x, axis0, axis1: _swap(x, axis0, axis1),
    "t numpy_T": lambda x: mv.transpose(x, range(x.rank)[::-1]),
    "tensor_split": _tensor_split,
    "transpose swapdims": _swap,
    "unbind": lambda x, dim=0: [_select(x, dim, n) for n in range(x.shape[dim])],
    "unflatten": _unflatten,
    "unfold": _unfold,
    "unsqueeze": lambda x, dim: mv.unsqueeze(x, [dim]),
    "view _unsafe_view": lambda x, size: reshape(x, size),
    "view_as": lambda x, other: reshape(x, other.shape),
}
_COPIED = "alias diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unsqueeze view"


def _through(view: Callable[[Node], Node], x: Node, src: Node) -> Node:
    """`x`, with `src` in place of that view of it."""
    positions = view(constant(np.arange(x.size, dtype=INT32).reshape(x.shape)))
    return place(x, static_value(positions), broadcast(cast(src, x.dtype), positions.shape))


def _slice_scatter(
    x: Node, src: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    return _through(lambda whole: _slice(whole, dim, start, end, step), x, src)


def _diagonal_scatter(x: Node, src: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    return _through(lambda whole: _diagonal(whole, offset, dim1, dim2), x, src)


def _to(x: Node, dtype: DType | None = None, other: Node | None = None) -> Node:
    return cast(x, other.dtype if other else x.dtype if dtype is None else dtype)


def _cat(tensors: Sequence[Node], dim: int = 0) -> Node:
    """A vector of no values joins a tensor of any rank."""
    dtype = reduce(promoted, (x.dtype for x in tensors))
    if not (parts := [cast(x, dtype) for x in tensors if x.shape != (0,)]):
        return cast(tensors[0], dtype)
    if any(x.size for x in parts):
        return mv.concat(parts, dim)
    shape = list(parts[0].shape)
    shape[dim] = sum(x.shape[dim] for x in parts)
    return reshape(parts[0], shape)


def _repeat(x: Node, repeats: Ints) -> Node:
    rank = max(x.rank, len(repeats))
    return mv.tile(with_rank(x, rank), [*[1] * (rank - len(repeats)), *repeats])


def _repeat_interleave(
    repeats: Node | int, x: Node | None = None, dim: int | None = None, output_size: int | None = None
) -> Node:
    counts = known_ints(repeats, "repeats") if isinstance(repeats, Node) else [repeats]
    if x is None:
        return cast(
            constant(np.arange(len(counts)).repeat(counts)), repeats.dtype if isinstance(repeats, Node) else INT64
        )
    x, axis = (reshape(x, [-1]), 0) if dim is None else (x, _axis(x, dim))
    if len(counts) == 1 and counts[0] and x.size:
        return mv.repeat(x, axis, counts[0])
    return mv.gather(x, constant(np.arange(x.shape[axis]).repeat(counts)), axis)


def _roll(x: Node, shifts: int | Ints, dims: int | Ints = ()) -> Node:
    if not _listed(dims):
        return reshape(_roll(reshape(x, [-1]), shifts, 0), x.shape)
    for shift, dim in zip(_listed(shifts), _listed(dims), strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = mv.concat([_slice(x, dim, cut), _slice(x, dim, 0, cut)], dim) if x.size else x
    return x


def _pad(x: Node, pad: Ints, mode: str = "constant", value: float | None = None) -> Node:
    """The pairs start at the last axis. What is cropped can still be reflected, but does not wrap round."""
    rule = choice("mode", mode, {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"})
    pads = [*[(0, 0)] * (x.rank - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2], strict=True)))]
    if rule in ("constant", "wrap"):
        return mv.pad(x, pads, static_value(tensor(value or 0, x.dtype)), rule)
    grown = mv.pad(x, [(max(before, 0), max(after, 0)) for before, after in pads], mode=rule)
    return mv.pad(grown, [(min(before, 0), min(after, 0)) for before, after in pads])


def _edge_pad(mode: str, x: Node, padding: Ints) -> Node:
    return _pad(x, padding, mode)


def _triangle(keep: Callable[..., Any], x: Node, diagonal: int = 0) -> Node:
    return apply(select, constant(keep(np.ones(x.shape[-2:], BOOL), diagonal)), x, 0)


def _diff(x: Node, n: int = 1, dim: int = -1, prepend: Node | None = None, append: Node | None = None) -> Node:
    x = _cat([part for part in (prepend, x, append) if part], dim) if n else x
    for _ in range(n):
        x = pointwise("subtract", _slice(x, dim, 1), _slice(x, dim, 0, -1))
    return x


def _meshgrid(tensors: Sequence[Node], indexing: str = "ij") -> list[Node]:
    require("indexing", indexing, "ij", "xy")
    axes = list(range(len(tensors)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    return _broadcast_all(
        [reshape(x, [x.size if a == axis else 1 for a in sorted(axes)]) for x, axis in zip(tensors, axes, strict=True)]
    )


def _broadcast_all(tensors: Sequence[Node]) -> list[Node]:
    return [broadcast(x, broadcast_shapes(*(other.shape for other in tensors))) for x in tensors]


def _full(
    fill_value: Operand = 0,
    size: Ints | None = None,
    x: Node | None = None,
    dtype: DType | None = None,
    stride: Ints = (),
    physical_layout: Ints = (),
    *,
    traced: Meta,
) -> Node:
    """The traced type is right whatever the default one was. What PyTorch leaves uninitialised is 0."""
    return broadcast(tensor(fill_value, traced.dtype), x.shape if x and size is None else size or ())


def _arange(end: float, start: float = 0, step: float = 1, dtype: DType | None = None, *, traced: Meta) -> Node:
    check_size([count := math.ceil((end - start) / step)])
    if traced.dtype == INT64 and all(isinstance(n, int) for n in (start, end, step)):
        return constant(np.arange(start, end, step, dtype=INT64))
    first, delta = (start, step) if is_float(traced.dtype) else (int(start), int(step))
    return cast(constant(first + delta * np.arange(count)), traced.dtype)


def _linspace(start: Operand, end: Operand, steps: int, dtype: DType | None = None, *, traced: Meta) -> Node:
    if not is_float(traced.dtype):
        raise InputError(f"dtype={traced.dtype} is not supported, only floats")
    first, last = (known(n, "range").item() if isinstance(n, Node) else n for n in (start, end))
    check_size([steps])
    return constant(np.linspace(first, last, steps), traced.dtype)


CONVERTERS: dict[str, Converter] = {
    **VIEWS,
    **{f"{name}_copy": VIEWS[names] for names in VIEWS if (name := names.split()[0]) in _COPIED.split()},
    **{f"reflection_pad{n}d": partial(_edge_pad, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": partial(_edge_pad, "replicate") for n in (1, 2, 3)},
    "arange": _arange,
    "broadcast_tensors": _broadcast_all,
    "cat concat concatenate": _cat,
    "clone contiguous lift_fresh_copy": lambda x: x,
    "copy": lambda x, src: broadcast(tensor(src, x.dtype), x.shape),
    "diagonal_scatter": _diagonal_scatter,
    "diff": _diff,
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided": _full,
    "eye": lambda n, m=None, dtype=None, *, traced: constant(np.eye(n, m), traced.dtype),
    "fill": lambda x, value: broadcast(tensor(value, x.dtype), x.shape),
    "flatten ravel": _flatten,
    "flip": lambda x, dims: mv.take(x, dict.fromkeys(dims if x.rank else (), slice(None, None, -1))),
    "full full_like new_full zero zeros zeros_like new_zeros": _full,
    "item _local_scalar_dense": lambda x: reshape(x, ()),
    "linspace": _linspace,
    "meshgrid": _meshgrid,
    "ones ones_like new_ones": partial(_full, fill_value=1),
    "pad constant_pad_nd": _pad,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "reshape": lambda x, shape: reshape(x, shape),
    "reshape_as": VIEWS["view_as"],
    "roll": _roll,
    "scalar_tensor": lambda s, dtype=None, *, traced: tensor(s, traced.dtype),
    "select_scatter": lambda x, src, dim, index: _through(lambda whole: _select(whole, dim, index), x, src),
    "slice_scatter": _slice_scatter,
    "stack": lambda tensors, dim=0: _cat([mv.unsqueeze(x, [dim]) for x in tensors], dim),
    "sym_numel": lambda x: constant(x.size),
    "sym_size": lambda x, dim: constant(x.shape[dim]),
    "tile": lambda x, dims: _repeat(x, dims),
    "to _to_copy type_as": _to,
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
}
