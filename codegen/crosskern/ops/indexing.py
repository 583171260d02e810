"""Operators whose positions come from data, and running totals."""

import math
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from ml_dtypes import finfo

from crosskern.errors import InputError
from crosskern.ir.dtypes import BOOL, INT32, INT64, Array, Shape, carrier
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ir.index import dense_strides
from crosskern.ir.kinds import Routine
from crosskern.ir.scalars import SCALAR_OPS, identity
from crosskern.ir.sizes import agreed, highest
from crosskern.ir.symbolic import MAX_SIZES
from crosskern.ops.basic import apply, as_axis, broadcast, cast, constant, counting, cut, length, reshape
from crosskern.ops.movement import concat, from_the_start, gather, pad, pick, take
from crosskern.ops.reductions import along, reduce
from crosskern.ops.routines import routine


def positions(x: Node, along_axis: int) -> Node:
    """Each element's position on one axis, shaped to broadcast."""
    return along(counting(x.shape[along_axis], INT64), along_axis, x.rank)


def flat_positions(coordinates: list[Node], shape: tuple[int, ...], wraps: bool = True) -> Node:
    """Turns coordinates into positions in the flattened tensor. Each coordinate is checked as by `gather`."""
    total = constant(0, INT64)
    for index, extent, stride in zip(coordinates, shape, dense_strides(shape), strict=True):
        inside = apply("min", apply("max", from_the_start(index, extent, wraps), 0), extent - 1)
        total = apply(lambda t, i, s: t + i * s, total, cast(inside, INT64), stride)
    return total


def columns(indices: Node) -> list[Node]:
    return [gather(indices, constant(n), -1) for n in range(indices.shape[-1])]


def gather_nd(x: Node, indices: Node, batch_axes: int = 0, wraps: bool = True) -> Node:
    """The last axis of `indices` picks along the axes of `x` after those that the two share."""
    picks = columns(indices)
    picks = [*(positions(picks[0], a) for a in range(batch_axes)), *picks]
    rows = reshape(x, (math.prod(x.shape[: len(picks)]), *x.shape[len(picks) :]))
    return pick(rows, flat_positions(picks, x.shape[: len(picks)], wraps), 0)


def scatter(x: Node, targets: Node, updates: Node, op: str | None = None) -> Node:
    """Row `k` of the matrix `updates` replaces row `targets[k]` of `x`, or joins it by add, multiply, max or min.

    The updates apply in order, and one whose row does not exist is left out.
    """
    if updates.dtype != x.dtype:
        raise InputError(f"updates of {updates.dtype} do not fit a tensor of {x.dtype}")
    if not (updates.size and x.size):
        return x
    updates = broadcast(updates, (targets.size, x.shape[1]))
    if op is None and targets.is_static and not x.symbols and x.size <= MAX_SIZES:
        return _replaced_rows(x, static_value(targets), updates)
    rounds = op in ("add", "multiply") and carrier(x.dtype).kind == "f"
    kind = Routine(
        f"scatter<{(op or 'replace').title()}>",
        "scatter.h",
        (*x.shape, targets.size),
        lambda *arguments: _scattered(op, *arguments[3:]),
        error=partial(_scatter_error, op) if rounds else None,
    )
    return routine(kind, [x, cast(targets, INT64), updates], x.shape, x.dtype)


def scatter_nd(x: Node, indices: Node, updates: Node, op: str | None = None, wraps: bool = True) -> Node:
    """`scatter`, where the last axis of `indices` picks along the first axes of `x`."""
    *outer, depth = indices.shape
    pairs = zip_longest(updates.shape, (*outer, *x.shape[depth:]), fillvalue=-1)
    shape: Any = tuple(agreed(*pair) for pair in pairs)
    if None in shape:
        raise InputError(f"updates of {list(updates.shape)} do not fit indices of {list(indices.shape)}")
    indices, updates = cut(indices, (*shape[: len(outer)], depth)), cut(updates, shape)
    targets, width = flat_positions(columns(indices), x.shape[:depth], wraps), math.prod(x.shape[depth:])
    return reshape(scatter(reshape(x, (-1, width)), reshape(targets, [-1]), reshape(updates, (-1, width)), op), x.shape)


def _scattered(op: str | None, x: Array, targets: Array, updates: Array) -> Array:
    result, exists = x.copy(), (targets >= 0) & (targets < len(x))
    if op:
        ufunc: Any = SCALAR_OPS[op].numpy
        ufunc.at(result, targets[exists], updates[exists])
    else:
        result[targets[exists]] = updates[exists]
    return result


def _scatter_error(op: str | None, x: Array, targets: Array, updates: Array) -> Array:
    """Other runtimes may take the updates in another order."""
    terms = _scattered("add", np.zeros((len(x), 1)), targets, np.ones((len(targets), 1)))
    return np.asarray(float(finfo(x.dtype).eps) / 2 * np.sqrt(terms) * _scattered(op, abs(x), targets, abs(updates)))


def _replaced_rows(x: Node, targets: Array, updates: Node) -> Node:
    """A small scatter as a formula, which stays known if it edits a shape."""
    rows = np.arange(x.shape[0] + targets.size)
    return pick(concat([x, updates], 0), constant(_scattered(None, rows[: x.shape[0]], targets, rows[x.shape[0] :])), 0)


def running(op: str, x: Node, along_axis: int, exclusive: bool, reverse: bool) -> Node:
    """Computes cumulative sums or products, by doubling the distance in each pass."""
    a = as_axis(along_axis, x.rank)
    direction = {a: slice(None, None, -1 if reverse else 1)}
    x = take(x, direction)
    if exclusive and x.size:
        x = pad(x, [(1, -1) if b == a else (0, 0) for b in range(x.rank)], identity(op, x.dtype))
    distance = 1
    while distance < highest(x.shape[a]):
        later = take(x, {a: slice(distance, None)})
        joined = apply(op, cut(x, later.shape), later)
        x, distance = concat([take(x, {a: slice(distance)}), joined], a), 2 * distance
    return take(x, direction)


def true_positions(is_kept: Node) -> Node:
    """The positions of the true elements in a flattened tensor. How many there are is an open size."""
    if is_kept.is_static or not is_kept.size:
        return constant(np.flatnonzero(static_value(is_kept)) if is_kept.size else [], INT64)
    flat = reshape(cast(is_kept, BOOL), [is_kept.size])
    count = length(reduce("add", cast(flat, INT32), [0]), 0, flat.size)
    kind = Routine("true_positions", "scatter.h", (flat.size, count), _true_positions)
    return routine(kind, [flat], [count], INT64)


def _true_positions(_: int, count: int, is_kept: Array) -> Array:
    """There may be fewer than `count` where `record` adds rounding errors, since those change no size."""
    found = np.flatnonzero(is_kept)[:count]
    return np.pad(found, (0, count - len(found)))


def coordinates(is_kept: Node) -> Node:
    """`numpy.argwhere`."""
    return unravelled(reshape(true_positions(is_kept), (-1, 1)), is_kept.shape)


def unravelled(flat: Node, shape: Shape) -> Node:
    """The coordinates of a column of positions in a flattened tensor."""
    strides, extents = (constant(sizes, INT64) for sizes in (dense_strides(shape), shape))
    return apply(lambda n, stride, extent: call("fmod", n / stride, extent), flat, strides, extents)
