"""Writes into part of a tensor, at places that are known when the code is generated."""

from collections.abc import Sequence

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT32, Array
from crosskern.ir.expr import select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, constant, reshape
from crosskern.ops.movement import concat, gather, take


def place(x: Node, positions: Array, values: Node) -> Node:
    """`x` with each of `values` at its flat position."""
    positions = positions.ravel()
    if not positions.size:
        return x
    corners = np.unravel_index(positions[[0, -1]], x.shape) if x.rank else ()
    box = [slice(int(first), int(last) + 1) for first, last in corners]
    inside = np.arange(x.size, dtype=INT32).reshape(x.shape)[tuple(box)]
    if np.array_equal(inside.ravel(), positions):
        return _replace_box(x, box, reshape(values, inside.shape), 0)
    writers = np.full(x.size, -1, INT32)
    writers[positions] = np.arange(positions.size)
    if np.count_nonzero(writers >= 0) < positions.size:
        raise InputError("it writes more than once to one element, so the result is not defined")
    writers = writers.reshape(x.shape)
    moved = gather(reshape(values, [-1]), constant(np.maximum(writers, 0)), 0)
    return moved if positions.size == x.size else apply(select, constant(writers >= 0), moved, x)


def _replace_box(x: Node, box: Sequence[slice], values: Node, axis: int) -> Node:
    """Replaces a box of `x` with `values` by concatenating what lies around it, which needs no index table."""
    if axis == x.rank:
        return values
    middle = _replace_box(take(x, {axis: box[axis]}), box, values, axis + 1)
    return concat([take(x, {axis: slice(box[axis].start)}), middle, take(x, {axis: slice(box[axis].stop, None)})], axis)
