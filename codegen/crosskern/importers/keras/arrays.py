"""Functions of arrays that Keras 3's operations and TensorFlow's functions both have, under their own names."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.keras.operands import axes_of, ints, tensor
from crosskern.importers.model import choice, require
from crosskern.ir.dtypes import INT32
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, cast, constant, known, reshape
from crosskern.ops.reductions import reduce, shifted_log_sum_exp
from crosskern.ops.sorting import top_k


def flat_without(x: Node, axis: Any) -> tuple[Node, int]:
    """The tensor and the axis for a function that flattens its operand if it is given no axis."""
    return (reshape(x, [-1]), 0) if axis is None else (x, ints(axis, "axis")[0])


def reduction(op: str, x: Node, *, axis: Any = None, keepdims: bool = False) -> Node:
    return reduce(op, x, axes_of(x, axis), keepdims)


def variance(x: Node, *, axis: Any = None, keepdims: bool = False) -> Node:
    squares = apply(lambda v, mean: (v - mean) * (v - mean), x, reduce("mean", x, axes_of(x, axis)))
    return reduction("mean", squares, axis=axis, keepdims=keepdims)


def deviation(x: Node, *, axis: Any = None, keepdims: bool = False) -> Node:
    return apply("sqrt", variance(x, axis=axis, keepdims=keepdims))


def moments(x: Node, *, axes: Any, keepdims: bool = False) -> list[Node]:
    return [reduction("mean", x, axis=axes, keepdims=keepdims), variance(x, axis=axes, keepdims=keepdims)]


def log_sum_exp(x: Node, *, axis: Any = None, keepdims: bool = False) -> Node:
    result = shifted_log_sum_exp(x, axes_of(x, axis))
    return result if keepdims else mv.squeeze(result, axes_of(x, axis))


def vector_norm(x: Node, order: float, axes: Sequence[int], keepdims: bool) -> Node:
    if order == 2:
        return apply("sqrt", reduce("add", apply("multiply", x, x), axes, keepdims))
    if op := {1: "add", math.inf: "max", -math.inf: "min"}.get(order):
        return reduce(op, apply("abs", x), axes, keepdims)
    if not order:
        return reduce("add", cast(apply(lambda v: ~call("equal", v, 0), x), x.dtype), axes, keepdims)
    return apply(
        "pow", reduce("add", apply(lambda v: call("pow", call("abs", v), order), x), axes, keepdims), 1 / order
    )


def l2_normalised(x: Node, axes: Sequence[int], least_square: float) -> Node:
    squares = reduce("add", apply("multiply", x, x), axes)
    return apply("multiply", x, apply(lambda total: fn.rsqrt(call("max", total, least_square)), squares))


def tensordot(a: Node, b: Node, *, axes: Any = 2) -> Node:
    pair = (range(a.rank - axes, a.rank), range(axes)) if isinstance(axes, int) else map(ints, axes)
    left, right = ([as_axis(axis, x.rank) for axis in own] for x, own in zip((a, b), pair, strict=True))
    rows, columns = ([axis for axis in range(x.rank) if axis not in own] for x, own in ((a, left), (b, right)))
    depth = math.prod(a.shape[axis] for axis in left)
    a, b = mv.transpose(a, [*rows, *left]), mv.transpose(b, [*right, *columns])
    product = linear.matmul(reshape(a, (*a.shape[: len(rows)], depth)), reshape(b, (depth, -1)))
    return reshape(product, (*a.shape[: len(rows)], *b.shape[len(right) :]))


def flip(x: Node, axis: Any = None) -> Node:
    return mv.take(x, dict.fromkeys(axes_of(x, axis), slice(None, None, -1)))


def squeeze(x: Node, axis: Any = None) -> Node:
    return mv.squeeze(x, ints(axis, "axis") or None)


def transpose(x: Node, order: Any) -> Node:
    return mv.transpose(x, ints(order, "permutation") or reversed(range(x.rank)))


def repeat(x: Node, *, repeats: Any, axis: Any = None) -> Node:
    (x, axis), counts = flat_without(x, axis), ints(repeats, "repeats")
    if len(counts) == 1:
        return mv.repeat(x, as_axis(axis, x.rank), counts[0])
    return mv.gather(x, constant(np.arange(x.shape[axis]).repeat(counts)), axis)


def equal_parts(x: Node, count: int, axis: int) -> list[Node]:
    return mv.split(x, axis, [x.shape[axis] // count] * count)


def unstack(x: Node, *, num: int | None = None, axis: int = 0) -> list[Node]:
    if num not in (None, x.shape[axis]):
        raise InputError(f"an axis of {x.shape[axis]} does not have {num} parts")
    return [mv.squeeze(part, [axis]) for part in equal_parts(x, x.shape[axis], axis)]


def pad(x: Node, widths: Any, mode: str, fill: Any) -> Node:
    flat, modes = ints(widths, "padding"), {name: name for name in ("constant", "reflect", "symmetric")}
    value = known(tensor(0 if fill is None else fill, x.dtype), "constant_values")
    return mv.pad(x, list(zip(flat[::2], flat[1::2], strict=True)), value, choice("mode", mode.lower(), modes))


def ranked(x: Node, axis: int, k: int | None = None, is_descending: bool = False) -> list[Node]:
    """The first `k` values in sorted order, by default all, and their indices."""
    values, indices = top_k(x, x.shape[axis] if k is None else k, axis, is_descending)
    return [values, cast(indices, INT32)]


def grey(x: Node) -> Node:
    """The luminance of RGB images in floats, with channels last."""
    require("the kind of its type", x.dtype.kind, "f")
    return linear.matmul(x, constant([[0.2989], [0.587], [0.114]], x.dtype))


def patches(x: Node, size: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str) -> Node:
    """Lays each window of an image out along the channels."""
    window = linear.window(size, strides, rates)
    if choice("padding", padding.lower(), {"valid": False, "same": True}):
        x = mv.pad(x, [(0, 0), *linear.same_pads(x, window), (0, 0)])
    for axis, (taps, stride, rate, span) in enumerate(zip(size, strides, rates, window.span, strict=True)):
        starts = np.arange(0, x.shape[2 * axis + 1] - span + 1, stride)
        x = mv.gather(x, constant(starts[:, None] + rate * np.arange(taps)), 2 * axis + 1)
    x = mv.transpose(x, (0, 1, 3, 2, 4, 5))
    return reshape(x, (*x.shape[:3], -1))
