"""ONNX's operators that pick, place and order values."""

import math
from collections.abc import Callable

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter, choice, require
from crosskern.ir.dtypes import INT64
from crosskern.ir.expr import call, select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import indexing as ix
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, broadcast, cast, constant, known, known_ints, length, reshape
from crosskern.ops.checks import reject, reject_outside
from crosskern.ops.reductions import along, arg_reduce
from crosskern.ops.sorting import top_count, top_k
from crosskern.ops.suppression import GONE, corners_of, suppress_each

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "max", "min": "min", "mean": "mean"}


def _scatter(place: Callable[[Node, Node, str | None], Node], x: Node, updates: Node, reduction: str) -> Node:
    if (op := choice("reduction", reduction, _REDUCTIONS)) != "mean":
        return place(x, updates, op)
    require("the kind of its type", x.dtype.kind, "f", "i", "u")
    wide = x.dtype if x.dtype.kind == "f" or x.dtype.itemsize == 8 else INT64

    def total(part: Callable[[Node], Node]) -> Node:
        return place(part(cast(x, wide)), part(cast(updates, wide)), "add")

    count, unit = total(lambda v: broadcast(constant(1, wide), v.shape)), 2**32
    if wide.kind == "f":
        return apply("divide", total(lambda v: v), count)
    # The halves of the integers are summed apart, so that no sum overflows.
    high, low = total(lambda v: apply(fn.floor_divide, v, unit)), total(lambda v: apply(fn.floor_mod, v, unit))
    mean = apply(lambda h, v, n: fn.floor_divide(h, n) * unit + (fn.floor_mod(h, n) * unit + v) / n, high, low, count)
    return cast(mean, x.dtype)


def _scatter_nd(x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    return _scatter(lambda old, new, op: ix.scatter_nd(old, indices, new, op), x, updates, reduction)


def _scatter_elements(x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none") -> Node:
    if not x.rank == indices.rank == updates.rank:
        raise InputError(
            f"its operands have the ranks {x.rank}, {indices.rank} and {updates.rank}, which must be equal"
        )
    picks = [indices if a == as_axis(axis, x.rank) else ix.positions(indices, a) for a in range(x.rank)]
    targets = reshape(ix.flat_positions(picks, x.shape), [updates.size])
    rows, new = reshape(x, (-1, 1)), reshape(updates, (-1, 1))
    return reshape(_scatter(lambda old, new, op: ix.scatter(old, targets, new, op), rows, new, reduction), x.shape)


def _tensor_scatter(past: Node, new: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear") -> Node:
    require("mode", mode, "linear", "circular")
    count, room = new.shape[axis], past.shape[axis]
    if count > room:
        raise InputError(f"an update of {count} positions does not fit a cache of {room}")
    if starts:
        reject(apply("less", starts, 0), "a write index is negative")
    if starts and mode == "linear":
        reject(apply("less", room - count, starts), f"the write goes past the end of the cache, which holds {room}")
    if mode == "linear" and past.shape[0] == 1 and new.shape[0] == 1:
        return mv.overwritten(past, new, as_axis(axis, past.rank), length(starts, 0, room - count) if starts else 0)
    first = along(starts, 0, past.rank) if starts else 0
    rows = apply("subtract", ix.positions(past, axis), first)
    if mode == "circular":
        rows = apply(fn.floor_mod, rows, room)
    picked = mv.pick_elements(new, broadcast(rows, past.shape), axis)
    return apply(lambda row, a, b: select((row >= 0) & (row < count), a, b), rows, picked, past)


def _one_hot(indices: Node, depth: Node, values: Node, *, opset: int, axis: int = -1) -> Node:
    (count,), (off, on) = known_ints(depth, "depth"), ix.columns(reshape(values, [2]))
    hot = mv.unsqueeze(cast(indices, INT64), [axis])
    if opset >= 11:
        hot = apply(lambda i: select(i < 0, i + count, i), hot)
    return apply(select, apply("equal", hot, along(constant(np.arange(count), INT64), axis, hot.rank)), on, off)


def _hardmax(x: Node, *, opset: int, axis: int | None = None) -> Node:
    if opset < 13:
        rows = reshape(x, (math.prod(x.shape[: as_axis(1 if axis is None else axis, x.rank)]), -1))
        return reshape(_hardmax(rows, opset=13), x.shape)
    axis = -1 if axis is None else axis
    return cast(apply("equal", arg_reduce("max", x, axis, True), ix.positions(x, axis)), x.dtype)


def _top_k(
    x: Node, count: Node | None = None, *, k: int = -1, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Node, Node]:
    require("largest", largest, 0, 1)
    return top_k(x, top_count(count, x.shape[axis]) if count else k, axis, bool(largest))


def _running(op: str) -> Converter:
    return lambda x, axis, exclusive=0, reverse=0: ix.running(op, x, known(axis, "axis").item(), exclusive, reverse)


def _reverse_sequence(x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    require("(batch_axis, time_axis)", (batch_axis, time_axis), (0, 1), (1, 0))
    reject_outside(lengths, 0, x.shape[time_axis], "a sequence length")
    ends = along(lengths, batch_axis, x.rank)
    times = apply(lambda t, end: select(t < end, end - 1 - t, t), ix.positions(x, time_axis), ends)
    return mv.pick_elements(x, broadcast(times, x.shape), time_axis)


def _compress(x: Node, condition: Node, *, axis: int | None = None) -> Node:
    x, kept = reshape(x, [x.size]) if axis is None else x, ix.true_positions(condition)
    return mv.gather(x, kept, axis or 0)


def _non_zero(x: Node) -> Node:
    is_kept = apply(lambda value: ~call("equal", value, 0), x)
    return mv.matrix_transpose(ix.coordinates(is_kept))


def _non_max_suppression(
    boxes: Node,
    scores: Node,
    max_output_boxes_per_class: Node | None = None,
    iou_threshold: Node | None = None,
    score_threshold: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    boxes = mv.unsqueeze(boxes, [1])
    if choice("center_point_box", center_point_box, {0: False, 1: True}):
        a, b, c, d = ix.columns(boxes)
        corners = [
            apply(lambda middle, size, half: middle + size * half, *pair, half)
            for half in (-0.5, 0.5)
            for pair in ((b, d), (a, c))
        ]
    else:
        corners = corners_of(boxes)
    overlap = reshape(iou_threshold, ()) if iou_threshold else constant(0, scores.dtype)
    reject(apply(lambda limit: (limit < 0) | (limit > 1), overlap), "its iou_threshold is not within 0 to 1")
    least = reshape(score_threshold, ()) if score_threshold else constant(GONE, scores.dtype)
    most = length(max_output_boxes_per_class, 0, scores.shape[2]) if max_output_boxes_per_class else 0
    if not (most and scores.size):
        return constant(np.zeros((0, 3)), INT64)
    picks = suppress_each(corners, scores, most, least, overlap)
    found = reshape(ix.true_positions(apply("less_equal", 0, picks)), (-1, 1))
    chosen = cast(mv.pick(reshape(picks, [picks.size]), found, 0), INT64)
    return mv.concat([mv.take(ix.unravelled(found, picks.shape), {1: slice(2)}), chosen], 1)


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "CumProd": _running("multiply"),
    "CumSum": _running("add"),
    "GatherND": lambda x, indices, batch_dims=0: ix.gather_nd(x, indices, batch_dims),
    "Hardmax": _hardmax,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
}
