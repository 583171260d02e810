"""ATen's operators that read or write at positions that tensors give."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, choice
from crosskern.importers.torch.arithmetic import truth
from crosskern.importers.torch.promotion import pointwise, result_type, tensor
from crosskern.importers.torch.views import move_axes
from crosskern.ir.dtypes import BOOL, INT32, INT64, UINT8
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ir.scalars import identity
from crosskern.ops import functions as fn
from crosskern.ops import indexing as ix
from crosskern.ops import movement as mv
from crosskern.ops.basic import Operand, apply, as_axis, broadcast, cast, constant, known, reshape, with_rank
from crosskern.ops.checks import reject, reject_outside
from crosskern.ops.reductions import reduce

Indices = Sequence[Node | None]
_REDUCTIONS = {"sum": "add", "add": "add", "mean": "add", "prod": "multiply", "multiply": "multiply"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _nonzero(x: Node) -> Node:
    return ix.coordinates(truth(x))


def _nonzero_parts(x: Node) -> list[Node]:
    if x.is_static:
        return [constant(part) for part in np.nonzero(known(x, "mask"))]
    return [mv.gather(found, constant(axis), 1) for found in [_nonzero(x)] for axis in range(x.rank)]


def _masked_select(x: Node, mask: Node) -> Node:
    flat = (reshape(broadcast(part, other.shape), [-1]) for part, other in ((x, mask), (mask, x)))
    return mv.pick(next(flat), ix.true_positions(next(flat)), 0)


def _rows(x: Node, indices: Indices) -> tuple[list[int], Node, int]:
    """Returns the indexed axes, the flat positions along them, and where the indices' axes start in the result."""
    picks: list[Node | None] = []
    for index in indices:
        if index and index.dtype in (BOOL, UINT8):
            picks += _nonzero_parts(index)
        else:
            picks.append(index)
    axes = [axis for axis, pick in enumerate(picks) if pick]
    given, extents = [pick for pick in picks if pick], tuple(x.shape[axis] for axis in axes)
    are_adjacent = axes[-1] - axes[0] < len(axes)
    return axes, ix.flat_positions(given, extents), axes[0] if are_adjacent else 0


def _index(x: Node, indices: Indices) -> Node:
    axes, rows, start = _rows(x, indices)
    x, end = move_axes(x, axes, range(start, start + len(axes))), start + len(axes)
    return mv.pick(reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])), rows, start)


def _scatter_rows(x: Node, rows: Node, updates: Node, op: str | None) -> Node:
    if op and x.dtype == BOOL:
        return cast(_scatter_rows(cast(x, INT32), rows, cast(updates, INT32), op), BOOL)
    return ix.scatter(x, reshape(rows, [rows.size]), updates, op)


def _index_put(x: Node, indices: Indices, values: Node, accumulate: bool = False) -> Node:
    values, given = cast(values, x.dtype), [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) == 1 and given[0][1].dtype == BOOL:
        ((axis, mask),) = given
        after = x.rank - axis - mask.rank
        if math.prod(values.shape[: max(values.rank - after, 0)]) == 1:  # the same for all that the mask picks
            values = reshape(values, values.shape[max(values.rank - after, 0) :])
            new = pointwise("add", x, values) if accumulate else values
            return apply(select, reshape(mask, (*mask.shape, *[1] * after)), new, x)
    axes, rows, start = _rows(x, indices)
    front = move_axes(x, axes, range(len(axes)))
    rest = front.shape[len(axes) :]
    shape = (*rest[:start], *rows.shape, *rest[start:])
    values = broadcast(reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)
    updates = reshape(
        move_axes(values, range(start, start + rows.rank), range(rows.rank)), (rows.size, math.prod(rest))
    )
    table = reshape(front, (math.prod(front.shape[: len(axes)]), math.prod(rest)))
    result = _scatter_rows(table, rows, updates, "add" if accumulate else None)
    return move_axes(reshape(result, front.shape), range(len(axes)), axes)


def _put_along(x: Node, dim: int, index: Node, values: Node, accumulate: bool = False) -> Node:
    whole = with_rank(x, max(x.rank, 1))
    indices = [*[None] * as_axis(dim, whole.rank), reshape(index, [index.size])]
    return reshape(_index_put(whole, indices, values, accumulate), x.shape)


def _index_copy(x: Node, dim: int, index: Node, source: Node, accumulate: bool = False) -> Node:
    """Converts `index_copy`, which unlike `index_fill` takes no negative index."""
    reject(apply("less", index, 0), "an index is negative")
    return _put_along(x, dim, index, source, accumulate)


def _index_add(x: Node, dim: int, index: Node, source: Node, alpha: float = 1) -> Node:
    return _index_copy(x, dim, index, pointwise("multiply", source, tensor(alpha, x.dtype)), True)


def _index_select(x: Node, dim: int, index: Node) -> Node:
    return mv.gather(x, reshape(index, [index.size]), dim, wraps=False) if x.rank else x


def _gather(x: Node, dim: int, index: Node) -> Node:
    if not index.size:
        return constant(np.empty(index.shape, x.dtype))
    rank = max(x.rank, 1)
    return reshape(mv.gather_elements(with_rank(x, rank), with_rank(index, rank), dim, wraps=False), index.shape)


def _take_along_dim(x: Node, indices: Node, dim: int | None = None) -> Node:
    if dim is None:
        return _gather(reshape(x, [-1]), 0, reshape(indices, [-1]))
    others = [1 if axis == as_axis(dim, x.rank) else extent for axis, extent in enumerate(x.shape)]
    wider = [1 if axis == as_axis(dim, x.rank) else extent for axis, extent in enumerate(indices.shape)]
    wrapped = apply(fn.floor_mod, indices, x.shape[dim])  # PyTorch takes any index here
    return mv.pick_elements(broadcast(x, wider), broadcast(wrapped, others), dim)


def _scatter(
    x: Node,
    dim: int,
    index: Node,
    src: Node | None = None,
    value: Operand = 0,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    op = None if reduce is None else choice("reduce", reduce, _REDUCTIONS)
    if not index.size:
        return x
    whole, index = (with_rank(part, max(x.rank, 1)) for part in (x, index))
    source = with_rank(src, index.rank) if src else broadcast(tensor(value, x.dtype), index.shape)
    updates = reshape(mv.take(source, dict(enumerate(map(slice, index.shape)))), (-1, 1))
    picks = [index if a == as_axis(dim, whole.rank) else ix.positions(index, a) for a in range(whole.rank)]
    rows, table = ix.flat_positions(picks, whole.shape, wraps=False), reshape(x, (-1, 1))

    def filled(like: Node, number: float) -> Node:
        return broadcast(tensor(number, x.dtype), like.shape)

    if op and not include_self:
        table = ix.scatter(table, reshape(rows, [-1]), filled(updates, identity(op, x.dtype)))
    result = _scatter_rows(table, rows, updates, op)
    if reduce == "mean":
        counts = _scatter_rows(filled(table, include_self), rows, filled(updates, 1), "add")
        divide = fn.floor_divide if x.dtype.kind in "iu" else lambda a, b: a / b
        result = apply(lambda total, n: divide(total, call("max", n, 1)), result, counts)
    return reshape(result, x.shape)


def _masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    ones = reshape(broadcast(cast(mask, INT32), shape), [-1])
    if source.size < ones.size:
        reject(apply("less", source.size, reduce("add", ones, [0])), f"its mask picks more than {source.size} values")
    if not source.size:
        return x
    taken = mv.pick(reshape(source, [-1]), ix.running("add", ones, 0, True, False), 0)
    return apply(select, mask, reshape(taken, shape), x)


def _one_hot(x: Node, num_classes: int = -1) -> Node:
    count = known(x, "number of classes").max() + 1 if num_classes < 0 else num_classes
    reject_outside(x, 0, int(count) - 1, "a class")
    return cast(apply("equal", mv.unsqueeze(x, [-1]), constant(np.arange(count), x.dtype)), INT64)


def _bucketize(x: Node, boundaries: Node, out_int32: bool = False, right: bool = False) -> Node:
    """A binary search, which settles one bit of the count of smaller boundaries at each step. NaN comes last."""
    dtype, size = result_type(x, boundaries), int(boundaries.size)
    x, boundaries, count = cast(x, dtype), cast(boundaries, dtype), broadcast(constant(0, INT64), x.shape)
    for bit in reversed(range(size.bit_length())):
        more = apply("add", count, 1 << bit)
        is_past = apply("less" if right else "less_equal", x, mv.pick(boundaries, apply("subtract", more, 1), 0))
        count = apply(lambda past, old, new: select(past | (new > size), old, new), is_past, count, more)
    return cast(count, INT32 if out_int32 else INT64)


def _embedding_bag(
    weight: Node,
    indices: Node,
    offsets: Node,
    mode: int = 0,
    per_sample_weights: Node | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    wraps: bool = False,
) -> Node:
    """Gives the first result; the others serve the gradient. Unless it `wraps`, a negative `padding_idx` means none."""
    if indices.rank != 1:
        raise NotSupported(f"indices of rank {indices.rank} are not supported")
    rows = mv.gather(weight, indices, 0, wraps=False)
    count = offsets.size - 1 if include_last_offset else offsets.size
    reject_outside(offsets, 0, indices.size, "an offset")
    reject_outside(mv.take(offsets, {0: slice(1)}), 0, 0, "the first offset")
    if per_sample_weights:
        rows = apply("multiply", rows, mv.unsqueeze(per_sample_weights, [1]))
    started = apply("less_equal", cast(offsets, INT64), constant(np.arange(indices.size)[:, None], INT64))
    bags = apply("subtract", reduce("add", cast(started, INT64), [1], False), 1)
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0] if wraps else padding_idx
    bags = apply(lambda bag, i: select(call("equal", i, padding), count, bag), bags, indices)  # a bag that is dropped
    targets = broadcast(mv.unsqueeze(bags, [1]), rows.shape)
    empty = constant(np.zeros((count + 1, weight.shape[1]), weight.dtype))
    rule = choice("mode", mode, {0: "sum", 1: "mean", 2: "amax"})
    return mv.take(_scatter(empty, 0, targets, rows, reduce=rule, include_self=False), {0: slice(count)})


CONVERTERS: dict[str, Converter] = {
    "nonzero argwhere": _nonzero,
    "nonzero_numpy": _nonzero_parts,
    "masked_select": _masked_select,
    "bucketize": _bucketize,
    "embedding": lambda weight, indices, padding_idx=-1: mv.gather(weight, indices, 0, wraps=False),
    "embedding_bag": partial(_embedding_bag, wraps=True),
    "_embedding_bag _embedding_bag_forward_only": _embedding_bag,
    "gather": _gather,
    "index _unsafe_index": _index,
    "index_add": _index_add,
    "index_copy": lambda x, dim, index, source: _index_copy(x, dim, index, source),
    "index_fill": lambda x, dim, index, value: _put_along(x, dim, index, tensor(value, x.dtype)),
    "index_put _unsafe_index_put": _index_put,
    "index_select": _index_select,
    "masked_scatter": _masked_scatter,
    "one_hot": _one_hot,
    "scatter scatter_reduce": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, reduce="sum"),
    "take_along_dim": _take_along_dim,
}
