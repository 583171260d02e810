"""Exact convolutions and matrix products of int16 data, from sums that fit the 32-bit lanes of the kernels.

A result is int32 if no data can overflow that. Otherwise the sum is cut into runs that cannot, and their int64 total
is the result. A run has at least 256 products, so adding them up is a small part of the work.
"""

import numpy as np

from crosskern.ir import expr
from crosskern.ir.dtypes import INT8, INT16, INT32, INT64, UINT8, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ir.sizes import is_open
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, reshape
from crosskern.ops.reductions import reduce

_MAX_WEIGHT = 2**16 - 1  # the sum of a run's magnitudes, which times 2^15 stays below 2^31


def conv(x: Node, w: Node, window: Window, pads: mv.Pads, groups: int = 1) -> Node:
    """`linear.conv` with int8 weights. Each run of input channels becomes a group of its own."""
    runs = _count_runs(_magnitudes(w).sum(tuple(range(w.rank - 2))))
    if runs < 2:
        return linear.conv(x, w, window, pads, groups, INT32 if runs else INT64)
    data = _in_runs(reshape(x, (*x.shape[:-1], groups, -1)), -1, runs)
    weights = _in_runs(reshape(w, (*w.shape[:-1], groups, -1)), -3, runs)
    n = len(window.size)
    weights = reshape(mv.transpose(weights, (*range(n), n + 1, n + 2, n, n + 3)), (*window.size, data.shape[-1], -1))
    sums = linear.conv(reshape(data, (*x.shape[:-1], -1)), weights, window, pads, groups * runs, INT32)
    totals = _total(reshape(sums, (*sums.shape[:-1], groups, runs, -1)), -2)
    return reshape(totals, (*sums.shape[:-1], -1))


def matmul(x: Node, w: Node) -> Node:
    """`linear.matmul` of matrices, or stacks of them. Weights of 16 bits are multiplied a byte at a time."""
    if is_open(*w.shape):
        return linear.matmul(x, w, INT64)
    if w.dtype == INT16:
        high = apply(lambda v: expr.narrow(call("shift_right", expr.cast(v, INT32), 8), INT8), w)
        return apply(lambda a, b: a * 256 + b, *(cast(matmul(x, part), INT64) for part in (high, cast(w, UINT8))))
    runs = _count_runs(_magnitudes(w))
    if runs == 1:
        return linear.matmul(x, w, INT32)
    n = x.rank
    data = mv.transpose(_in_runs(x, -1, runs), (*range(n - 2), n - 1, n - 2, n))
    return _total(linear.matmul(data, _in_runs(w, -2, runs), INT32), -3)


def _magnitudes(w: Node) -> Array:
    """The most that each weight can be."""
    if w.is_static:
        return np.asarray(np.abs(static_value(w).astype(INT32)))
    return np.full((*w.shape[:-1], 1), 128 if w.dtype == INT8 else 255)


def _count_runs(magnitudes: Array) -> int:
    """How many equal runs the last axis but one must be cut into, or 0 if one element is already too much.

    A count that divides the axis needs no padding, so it may be up to twice as high.
    """
    depth = magnitudes.shape[-2]
    fewest = -(-int(magnitudes.sum(-2).max(initial=0)) // _MAX_WEIGHT)
    if fewest < 2:
        return 1
    if magnitudes.max() > _MAX_WEIGHT:
        return 0
    counts = [*(n for n in range(fewest, 2 * fewest + 1) if depth % n == 0), *range(fewest, depth + 1)]
    starts = ((n, np.arange(0, depth, -(-depth // n))) for n in counts)
    return next(n for n, firsts in starts if np.add.reduceat(magnitudes, firsts, -2).max() <= _MAX_WEIGHT)


def _in_runs(x: Node, axis: int, count: int) -> Node:
    """Splits an axis into so many runs and the place within each, after padding it with zeros."""
    axis += x.rank
    padded = mv.pad(x, [(0, -extent % count if n == axis else 0) for n, extent in enumerate(x.shape)])
    return reshape(padded, (*x.shape[:axis], count, -1, *x.shape[axis + 1 :]))


def _total(sums: Node, axis: int) -> Node:
    return reduce("add", cast(sums, INT64), [axis], keep=False)
