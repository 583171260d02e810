"""ATen's copies and constructors."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.limits import check_size
from crosskern.importers.model import Converter, choice, require
from crosskern.importers.torch.program import Meta
from crosskern.importers.torch.promotion import converted, is_float, pointwise, promoted, tensor
from crosskern.importers.torch.views import VIEWS, Ints, axis_of, diagonal_of, flattened, listed, selected, sliced
from crosskern.ir.dtypes import INT32, INT64, DType
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ir.sizes import is_open
from crosskern.ops import movement as mv
from crosskern.ops.basic import (
    Operand,
    arange,
    broadcast,
    broadcast_shapes,
    cast,
    constant,
    known,
    known_ints,
    reshape,
    with_rank,
)
from crosskern.ops.placing import place
from crosskern.ops.positional import roll, triangle

_COPIED = "alias diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unsqueeze view"


def _through(view: Callable[[Node], Node], x: Node, src: Node) -> Node:
    """Returns `x` with `src` in place of that view of it."""
    positions = view(constant(np.arange(x.size, dtype=INT32).reshape(x.shape)))
    return place(x, static_value(positions), broadcast(converted(src, x.dtype), positions.shape))


def _slice_scatter(
    x: Node, src: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    return _through(lambda whole: sliced(whole, dim, start, end, step), x, src)


def _diagonal_scatter(x: Node, src: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    return _through(lambda whole: diagonal_of(whole, offset, dim1, dim2), x, src)


def _to(x: Node, dtype: DType | None = None, other: Node | None = None) -> Node:
    return converted(x, other.dtype if other else x.dtype if dtype is None else dtype)


def _cat(tensors: Sequence[Node], dim: int = 0) -> Node:
    """Converts `cat`, which accepts an empty vector beside tensors of any rank."""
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
    x, axis = (reshape(x, [-1]), 0) if dim is None else (x, axis_of(x, dim))
    if len(counts) == 1 and counts[0] and x.size:
        return mv.repeat(x, axis, counts[0])
    return mv.gather(x, constant(np.arange(x.shape[axis]).repeat(counts)), axis)


def _pad(x: Node, pad: Ints, mode: str = "constant", value: float | None = None) -> Node:
    """Converts `pad`, whose pairs start at the last axis.

    What is cropped can still be reflected, but does not wrap round.
    """
    rule = choice("mode", mode, {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"})
    pads = [*[(0, 0)] * (x.rank - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2], strict=True)))]
    if rule in ("constant", "wrap"):
        return mv.pad(x, pads, static_value(tensor(value or 0, x.dtype)), rule)
    grown = mv.pad(x, [(max(before, 0), max(after, 0)) for before, after in pads], mode=rule)
    return mv.pad(grown, [(min(before, 0), min(after, 0)) for before, after in pads])


def _edge_pad(mode: str, x: Node, padding: Ints) -> Node:
    return _pad(x, padding, mode)


def _diff(x: Node, n: int = 1, dim: int = -1, prepend: Node | None = None, append: Node | None = None) -> Node:
    x = _cat([part for part in (prepend, x, append) if part], dim) if n else x
    for _ in range(n):
        x = pointwise("subtract", sliced(x, dim, 1), sliced(x, dim, 0, -1))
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
    """Fills a tensor of the traced type, whatever the default type was. What PyTorch leaves uninitialised is 0."""
    return broadcast(tensor(fill_value, traced.dtype), x.shape if x and size is None else size or ())


def _arange(end: float, start: float = 0, step: float = 1, dtype: DType | None = None, *, traced: Meta) -> Node:
    if is_open(start, end, step):
        return cast(arange(constant(start, INT64), constant(end, INT64), constant(step, INT64)), traced.dtype)
    check_size([count := math.ceil((end - start) / step)])
    if traced.dtype == INT64 and all(isinstance(n, int) for n in (start, end, step)):
        return constant(np.arange(start, end, step, dtype=INT64))
    first, delta = (start, step) if is_float(traced.dtype) else (int(start), int(step))
    return cast(constant(first + delta * np.arange(count)), traced.dtype)


def _linspace(start: Operand, end: Operand, steps: int, dtype: DType | None = None, *, traced: Meta) -> Node:
    if not is_float(traced.dtype):
        raise NotSupported(f"dtype={traced.dtype} is not supported, only floats")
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
    "flatten ravel": flattened,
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
    "roll": lambda x, shifts, dims=(): roll(x, listed(shifts), listed(dims)),
    "scalar_tensor": lambda s, dtype=None, *, traced: tensor(s, traced.dtype),
    "select_scatter": lambda x, src, dim, index: _through(lambda whole: selected(whole, dim, index), x, src),
    "slice_scatter": _slice_scatter,
    "stack": lambda tensors, dim=0: _cat([mv.unsqueeze(x, [dim]) for x in tensors], dim),
    "sym_numel": lambda x: constant(x.size),
    "sym_size": lambda x, dim: constant(x.shape[dim]),
    "tile": lambda x, dims: _repeat(x, dims),
    "to _to_copy type_as": _to,
    "tril": lambda x, diagonal=0: triangle(x, diagonal, is_lower=True),
    "triu": lambda x, diagonal=0: triangle(x, diagonal, is_lower=False),
}
