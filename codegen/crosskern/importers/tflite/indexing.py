"""TFLite's operators that sort, scatter and accumulate. Codes pass through those that only move them."""

import math
from functools import partial

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.importers.tflite.encoding import Encodings
from crosskern.importers.tflite.tensors import section
from crosskern.ir.dtypes import BOOL, INT64
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import is_open
from crosskern.ops import indexing as ix
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, broadcast, broadcast_shapes, cast, constant, known, known_ints, length, reshape
from crosskern.ops.checks import reject
from crosskern.ops.indexing import coordinates
from crosskern.ops.reductions import along
from crosskern.ops.sorting import top_count, top_k


def _top_k(x: Node, k: Node, *, outs: Encodings) -> tuple[Node, Node]:
    values, indices = top_k(x, top_count(k, x.shape[-1]), -1, largest=True)
    return values, cast(indices, outs[1].dtype)


def _cumsum(x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    return ix.running("add", x, known(axis, "axis").item(), exclusive, reverse)


def _scatter_nd(indices: Node, updates: Node, shape: Node) -> Node:
    zeros = broadcast(constant(0, updates.dtype), known_ints(shape, "shape"))
    return ix.scatter_nd(zeros, indices, updates, "max" if updates.dtype == BOOL else "add", wraps=False)


def _segments(op: str, x: Node, ids: Node, count: Node | None = None) -> Node:
    """Converts a reduction over segments. Rows with a negative id are left out."""
    rows = known(count, "number of segments").item() if count else max(known_ints(ids, "segment ids")) + 1
    reject(apply("less_equal", rows, ids), f"a segment id is above {rows - 1}")
    ends = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    start = {"add": 0, "multiply": 1, "max": float(ends.min), "min": float(ends.max)}[op]
    width = math.prod(x.shape[ids.rank :])
    empty = broadcast(constant(start, x.dtype), (rows, width))
    totals = ix.scatter(empty, reshape(ids, [-1]), reshape(x, (ids.size, width)), op)
    return reshape(totals, (rows, *x.shape[ids.rank :]))


def _update_slice(x: Node, update: Node, starts: Node) -> Node:
    """Converts DYNAMIC_UPDATE_SLICE. A start is moved as far as it takes for the update to fit."""
    spares = [extent - size for extent, size in zip(x.shape, update.shape, strict=True)]
    if min(spares, default=0) < 0:
        raise InputError(f"an update of {list(update.shape)} does not fit into {list(x.shape)}")
    axes = [axis for axis, spare in enumerate(spares) if spare]
    if len(axes) == 1:
        (axis,) = axes
        start = length(mv.gather(starts, constant(axis), 0), 0, spares[axis])
        if is_open(start):
            return mv.overwritten(x, update, axis, start)
        return mv.concat([section(x, axis, 0, start), update, section(x, axis, start + update.shape[axis], None)], axis)
    is_inside = constant(True)
    for axis in axes:
        first = apply("min", apply("max", cast(mv.gather(starts, constant(axis), 0), INT64), 0), spares[axis])
        offsets = apply("subtract", constant(np.arange(x.shape[axis]), INT64), first)
        nearest = apply("min", apply("max", offsets, 0), update.shape[axis] - 1)
        is_inside = apply("bit_and", is_inside, along(apply("equal", offsets, nearest), axis, x.rank))
        update = mv.pick(update, nearest, axis)
    return apply(select, is_inside, update, x)


def _reverse_sequence(x: Node, lengths: Node, *, seq_dim: int = 0, batch_dim: int = 0) -> Node:
    reject(apply("less", x.shape[seq_dim], lengths), f"a sequence length is above {x.shape[seq_dim]}")
    ends = along(cast(lengths, INT64), batch_dim, x.rank)
    sources = apply(lambda i, end: select(i < end, end - 1 - i, i), ix.positions(x, seq_dim), ends, shape=x.shape)
    return mv.pick_elements(x, sources, seq_dim)


def _set_diagonal(x: Node, diagonal: Node) -> Node:
    spread = mv.pad(diagonal, [*[(0, 0)] * (diagonal.rank - 1), (0, x.shape[-1] - diagonal.shape[-1])])
    places = ix.positions(x, -2), ix.positions(x, -1)
    return apply(lambda i, j, d, v: select(call("equal", i, j), d, v), *places, mv.unsqueeze(spread, [-2]), x)


def _broadcast_args(a: Node, b: Node) -> Node:
    return constant(broadcast_shapes(known_ints(a, "shapes"), known_ints(b, "shapes")), a.dtype)


_SEGMENTS = {"MAX": "max", "MIN": "min", "PROD": "multiply", "SUM": "add"}
CONVERTERS: dict[str, Converter] = {
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "MATRIX_DIAG": lambda x: _set_diagonal(broadcast(constant(0, x.dtype), (*x.shape, x.shape[-1])), x),
    "MATRIX_SET_DIAG": _set_diagonal,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "SCATTER_ND": _scatter_nd,
    "TOPK_V2": _top_k,
}

# These take no codes.
PLAIN: dict[str, Converter] = {
    "WHERE": lambda x: coordinates(cast(x, BOOL)),
    **{f"UNSORTED_SEGMENT_{name}": partial(_segments, op) for name, op in _SEGMENTS.items()},
    "BROADCAST_ARGS": _broadcast_args,
    "CUMSUM": _cumsum,
    "SEGMENT_SUM": partial(_segments, "add"),
}
