"""Operators that pick or blank elements by their positions."""

from collections.abc import Sequence

from crosskern.errors import InputError
from crosskern.ir.dtypes import INT64
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ops.basic import apply, as_axis, cast, compute, constant, counting, reshape
from crosskern.ops.movement import concat, from_the_start, gather, take, unsqueeze
from crosskern.ops.reductions import along


def roll(x: Node, shifts: Sequence[int], axes: Sequence[int]) -> Node:
    """`numpy.roll`. With no axes, it rolls the flattened tensor."""
    if not axes:
        return reshape(roll(reshape(x, [-1]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % max(x.shape[axis], 1)
        x = concat([take(x, {axis: slice(cut, None)}), take(x, {axis: slice(cut)})], axis) if x.size else x
    return x


def triangle(x: Node, diagonal: int = 0, *, is_lower: bool) -> Node:
    """`numpy.tril` or `numpy.triu`."""
    rows, columns = reshape(counting(x.shape[-2], INT64), (x.shape[-2], 1)), counting(x.shape[-1], INT64)
    above = apply(lambda row, column, first: column - row - first, rows, columns, constant(diagonal, INT64))
    return apply(select, apply(lambda n: n <= 0 if is_lower else n >= 0, above), x, 0)


def one_hot(indices: Node, depth: int, on: Node, off: Node, axis: int) -> Node:
    """Adds an axis that is `on` at each index. An index out of range leaves it all `off`."""
    indices = unsqueeze(indices if indices.dtype.itemsize > 2 else cast(indices, INT64), [axis])
    places = along(counting(depth, indices.dtype), axis, indices.rank)
    return apply(lambda i, place, a, b: select(call("equal", i, place), a, b), indices, places, on, off)


def batch_gather(x: Node, indices: Node, axis: int, batch_dims: int) -> Node:
    """TensorFlow's gather, in which `x` and the indices share their first `batch_dims` axes."""
    if not batch_dims:
        return gather(x, indices, axis, wraps=False)
    axis, shared = as_axis(axis, x.rank), batch_dims + indices.rank if batch_dims < 0 else batch_dims
    if not 0 <= shared <= axis or x.shape[:shared] != indices.shape[:shared]:
        raise InputError(f"batch_dims={batch_dims} does not fit {list(x.shape)} and {list(indices.shape)}")
    end, picks = axis + indices.rank - shared, from_the_start(indices, x.shape[axis], wraps=False)

    def element(*i: Index) -> Expr:
        return x.at(*i[:axis], clamp(picks.at(*i[:shared], *i[axis:end]), x.shape[axis]), *i[end:])

    return compute((*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :]), element)
