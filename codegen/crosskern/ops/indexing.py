"""Operators whose positions come from data, and running totals."""

import math

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT32, INT64
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, call, cast, const, fold, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, axis, clamp, dense_strides
from crosskern.ir.scalars import identity
from crosskern.ir.sizes import highest, is_open, lowest, minimum
from crosskern.ops.basic import apply, as_axis, compute, constant, counting, cut, length, reshape
from crosskern.ops.checks import reject
from crosskern.ops.functions import is_nan
from crosskern.ops.movement import concat, from_the_start, gather, pad, pick, pick_elements, take, transpose
from crosskern.ops.reductions import along, reduce

MAX_COMPARISONS = 2**30  # loops only gather, so sorting and scattering compare every pair


def positions(x: Node, along_axis: int) -> Node:
    """Each element's position on one axis, shaped to broadcast."""
    return along(counting(x.shape[along_axis], INT64), along_axis, x.rank)


def flat_positions(coordinates: list[Node], shape: tuple[int, ...], wraps: bool = True) -> Node:
    """Turns coordinates into positions in the flattened tensor. Each coordinate is checked as by `gather`."""
    total = constant(0, INT64)
    for index, extent, stride in zip(coordinates, shape, dense_strides(shape), strict=True):
        inside = apply("min", apply("max", from_the_start(index, extent, wraps), 0), extent - 1)
        total = apply(lambda t, i, s: t + cast(i, INT64) * s, total, inside, stride)
    return total


def columns(indices: Node) -> list[Node]:
    return [gather(indices, constant(n), -1) for n in range(indices.shape[-1])]


def gather_nd(x: Node, indices: Node, batch_axes: int = 0, wraps: bool = True) -> Node:
    """The last axis of `indices` picks along the axes of `x` after those that the two share."""
    picks = columns(indices)
    picks = [*(positions(picks[0], a) for a in range(batch_axes)), *picks]
    rows = reshape(x, (math.prod(x.shape[: len(picks)]), *x.shape[len(picks) :]))
    return pick(rows, flat_positions(picks, x.shape[: len(picks)], wraps), 0)


def _check_comparison_count(comparisons: int) -> None:
    if highest(comparisons) > MAX_COMPARISONS:
        raise InputError(
            f"it would take {highest(comparisons)} comparisons, and at most {MAX_COMPARISONS} are supported"
        )


def _last_writers(targets: Node, count: int) -> Node:
    """For each of `count` places, the last position in the vector `targets` that names it, or -1."""
    if targets.is_static and not is_open(count):
        writers = np.full(count, -1, INT32)
        np.maximum.at(writers, static_value(targets), np.arange(targets.size, dtype=INT32))
        return constant(writers)
    _check_comparison_count(count * targets.size)
    places, order = counting(count, INT32), counting(targets.size, INT32)
    narrow = apply(lambda t: cast(t, INT32), targets)

    def writer(i: Index) -> Expr:
        k = axis(targets.size)
        return fold("max", select(call("equal", narrow.at(k), places.at(i)), order.at(k), -1), k)

    return compute([count], writer)


def scatter(x: Node, targets: Node, updates: Node, op: str | None = None) -> Node:
    """Row `k` of the matrix `updates` replaces row `targets[k]` of `x`, or joins it by add, multiply, max or min."""
    if not (updates.size and x.size):
        return x
    if op is None:
        writers = _last_writers(targets, x.shape[0])
        rows = pick(updates, writers, 0)
        return apply(lambda k, new, old: select(k < 0, old, new), reshape(writers, (-1, 1)), rows, x)
    _check_comparison_count(x.size * targets.size)
    places = counting(x.shape[0], INT64)

    def total(i: Index, j: Index) -> Expr:
        k = axis(targets.size)
        return fold(op, select(call("equal", targets.at(k), places.at(i)), updates.at(k, j), identity(op, x.dtype)), k)

    return apply(op, x, compute(x.shape, total))


def top_k(x: Node, k: int, along_axis: int, largest: bool) -> tuple[Node, Node]:
    """Returns the top `k` values and their indices, sorted. Ties keep their order, and a NaN is above all others."""
    a = as_axis(along_axis, x.rank)
    extent, order = x.shape[a], (*range(a), *range(a + 1, x.rank), a)
    if k < 0 or highest(extent - k) < 0:
        raise InputError(f"an axis of {extent} has no top {k}")
    if lowest(extent - k) < 0:
        reject(apply("less", constant(extent - k), 0), f"an axis is too short for its top {k}")
        k = minimum(k, extent)
    _check_comparison_count(x.size * extent)
    rows = reshape(transpose(x, order), (-1, extent))
    places = counting(extent, INT32)

    def above(p: Expr, q: Expr) -> Expr:
        return (p > q) | is_nan(p) & ~is_nan(q)

    def rank(row: Index, i: Index) -> Expr:
        j = axis(extent)
        other, own = rows.at(row, j), rows.at(row, i)
        p, q = (other, own) if largest else (own, other)
        return fold("add", cast(above(p, q) | ~above(q, p) & (places.at(j) < places.at(i)), INT32), j)

    ranks = compute(rows.shape, rank)

    def holder(row: Index, n: Index) -> Expr:
        j = axis(extent)
        return cast(fold("max", select(call("equal", ranks.at(row, j), places.at(n)), places.at(j), 0), j), INT64)

    found = reshape(compute((rows.shape[0], k), holder), (*(x.shape[b] for b in order[:-1]), k))
    indices = transpose(found, np.argsort(order).tolist())
    return pick_elements(x, indices, a), indices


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
    ones = apply(lambda kept: cast(kept, INT32), reshape(is_kept, [is_kept.size]))
    totals = running("add", ones, 0, False, False)

    def position(n: Index) -> Expr:
        """Finds by bisection how many of the running totals are at most `n`."""
        found = const(0, INT32)
        for bit in reversed(range((highest(ones.size) - 1).bit_length())):
            found = select(totals.at(clamp(found + (2**bit - 1), ones.size)) <= n, found + 2**bit, found)
        return cast(found, INT64)

    return compute([length(reduce("add", ones, [0]), 0, ones.size)], position)


def coordinates(is_kept: Node) -> Node:
    """`numpy.argwhere`."""
    flat, shape = reshape(true_positions(is_kept), (-1, 1)), is_kept.shape
    strides, extents = (constant(sizes, INT64) for sizes in (dense_strides(shape), shape))
    return apply(lambda n, stride, extent: call("fmod", n / stride, extent), flat, strides, extents)
