"""TOSA's constants, and its operators that move or resample values."""

from collections.abc import Sequence

import numpy as np

from crosskern.importers.model import Converter
from crosskern.importers.tosa.schema import SUPPORTED, Tensor
from crosskern.ir import expr
from crosskern.ir.dtypes import INT32, Shape
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ops import indexing, movement
from crosskern.ops.basic import apply, broadcast, constant, known_ints, reshape
from crosskern.ops.checks import reject_outside
from crosskern.ops.reductions import along
from crosskern.ops.resize import nearest


def pairs(widths: Sequence[int]) -> movement.Pads:
    return list(zip(widths[::2], widths[1::2], strict=True))


def _concat(*parts: Node, axis: int) -> Node:
    return movement.concat(parts, axis)


def _pad(x: Node, padding: Node, fill: Node) -> Node:
    pads = pairs(known_ints(padding, "padding"))
    if fill.is_static:
        return movement.pad(x, pads, static_value(fill).item())
    inside = movement.pad(broadcast(constant(True), x.shape), pads, False)
    return apply(expr.select, inside, movement.pad(x, pads), fill)


def _slice(x: Node, start: Node, size: Node) -> Node:
    spans = zip(known_ints(start, "start"), known_ints(size, "size"), strict=True)
    return movement.take(x, {axis: slice(first, first + count) for axis, (first, count) in enumerate(spans)})


def _reverse(x: Node, *, axis: int) -> Node:
    return movement.take(x, {axis: slice(None, None, -1)})


def _transpose(x: Node, *, perms: Shape) -> Node:
    return movement.transpose(x, perms)


def _rows(x: Node, indices: Node) -> tuple[Node, Node]:
    """Returns the batches of `x` as one matrix, and the indices as rows of that."""
    batches, count, depth = x.shape
    reject_outside(indices, 0, count - 1, "an index")
    firsts = constant(np.arange(batches)[:, None] * count, INT32)
    rows = apply(lambda i, first: expr.call("min", expr.call("max", i, 0), count - 1) + first, indices, firsts)
    return reshape(x, (-1, depth)), rows


def _scatter(x: Node, indices: Node, updates: Node) -> Node:
    matrix, rows = _rows(x, indices)
    return reshape(indexing.scatter(matrix, reshape(rows, [-1]), reshape(updates, (rows.size, -1))), x.shape)


def _resize(x: Node, scale: Node, offset: Node, border: Node, *, out: Tensor, mode: str) -> Node:
    """Converts RESIZE.

    Integers are blended by the positions' numerators, and so come out scaled by the denominators.
    """
    dtype = SUPPORTED[out.type]
    steps = zip(pairs(known_ints(scale, "scale")), known_ints(offset, "offset"), strict=True)
    for axis, ((unit, step), first) in enumerate(steps, 1):
        cells, rests = np.divmod(np.arange(out.shape[axis]) * step + first, unit)
        if mode == "NEAREST":
            x = nearest(x, axis, np.where(2 * rests >= unit, cells + 1, cells))
            continue
        weights = np.stack([unit - rests, rests]) / (unit if dtype.kind == "f" else 1)
        x = apply(
            lambda a, b, p, q: expr.cast(a, dtype) * p + expr.cast(b, dtype) * q,
            *(nearest(x, axis, cells + tap) for tap in range(2)),
            *(along(constant(row, dtype), axis, x.rank) for row in weights),
        )
    return x


def _constant(*, out: Tensor) -> Node:
    return constant(out.stored)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("CONST", "CONST_SHAPE"), _constant),
    **dict.fromkeys(("IDENTITY", "VARIABLE_READ", "VARIABLE_WRITE"), lambda x: x),
    "CONCAT": _concat,
    "GATHER": lambda x, indices: movement.pick(*_rows(x, indices), 0),
    "PAD": _pad,
    "RESHAPE": lambda x, shape: reshape(x, known_ints(shape, "shape")),
    "RESIZE": _resize,
    "REVERSE": _reverse,
    "SCATTER": _scatter,
    "SLICE": _slice,
    "TILE": lambda x, multiples: movement.tile(x, known_ints(multiples, "multiples")),
    "TRANSPOSE": _transpose,
}
