"""Quantised tensors, and integer convolutions and matrix products."""

from collections.abc import Callable

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT16, INT32, INT64, Array, DType, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ops import linear
from crosskern.ops.basic import Operand, apply, broadcast, cast, constant
from crosskern.ops.movement import Pads, concat, pad
from crosskern.ops.reductions import reduce


def quantize(x: Node, scale: Operand, zero_point: Operand, dtype: DType) -> Node:
    """Divides, rounds ties to even and saturates, as ONNX does."""
    return saturated(apply("divide", x, scale), zero_point, dtype)


def saturated(steps: Node, zero_point: Operand, dtype: DType) -> Node:
    """The code that lies the nearest whole number of steps from the zero point, ties to even."""
    offset = cast(zero_point, steps.dtype) if isinstance(zero_point, Node) else zero_point
    return cast(apply("add", apply("rint", steps), offset), dtype)


def dequantize(codes: Node, scale: Node, zero_point: Node) -> Node:
    """Computes `(codes - zero_point) * scale`. If these two are constant, passes can keep the work in integers."""
    value = apply(
        lambda q, s, z: expr.cast(expr.cast(q, INT32) - expr.cast(z, INT32), s.dtype) * s, codes, scale, zero_point
    )
    if not (scale.is_static and zero_point.is_static and scale.dtype == FLOAT32 and codes.dtype.itemsize == 1):
        return value
    low, high = limits(codes.dtype)
    return dequantized(value, static_value(scale), static_value(zero_point), (int(low), int(high)))


def dequantized(value: Node, scale: Array, zero_point: Array, span: tuple[int, int], is_low_bit: bool = False) -> Node:
    """Marks an elementwise node as being, but for rounding, `(its first operand - zero_point) * scale`."""
    assert isinstance(value.kind, kinds.Elementwise)
    kind = kinds.Dequantize(value.kind.body, np.asarray(scale), np.asarray(zero_point, INT32), span, is_low_bit)
    return Node(kind, value.operands, value.shape, value.dtype)


def centred(codes: Node, zero_point: Operand) -> Node:
    """8-bit codes less their zero point, as int16."""
    if not isinstance(zero_point, Node):
        zero_point = constant(zero_point, INT16)
    return apply("subtract", cast(codes, INT16), cast(zero_point, INT16))


def conv(x: Node, zero_point: Operand, w: Node, window: kinds.Window, pads: Pads, groups: int = 1) -> Node:
    """The int32 sums of `(x - zero_point) * w`, laid out as for `linear.conv`. Padding adds nothing."""
    sums = linear.conv(_padded(x, pads, zero_point), w, window, [(0, 0)] * len(pads), groups, INT32)
    return _subtract_zero_point(sums, zero_point, w, lambda wide: reduce("add", wide, range(w.rank - 1), keep=False))


def _padded(x: Node, pads: Pads, zero_point: Operand) -> Node:
    """Pads the spatial axes with a zero point, which may be a scalar that is computed at run time."""
    if not isinstance(zero_point, Node):
        return pad(x, [(0, 0), *pads, (0, 0)], zero_point)
    for axis, widths in reversed([*enumerate(pads, 1)]):
        before, after = (broadcast(zero_point, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in widths)
        x = concat([before, x, after], axis)
    return x


def matmul(x: Node, zero_point: Operand, w: Node) -> Node:
    """The int32 sums of `(x - zero_point) @ w`. The zero point may be computed at run time, and may vary by row."""
    sums = linear.matmul(x, w, INT32)
    return _subtract_zero_point(sums, zero_point, w, lambda wide: reduce("add", wide, [max(w.rank - 2, 0)], w.rank > 2))


def _subtract_zero_point(sums: Node, zero_point: Operand, w: Node, total: Callable[[Node], Node]) -> Node:
    """Subtracts the zero point's share of the sums as a bias, since kernels multiply the codes as they are."""
    if not isinstance(zero_point, Node):
        if zero_point == 0:
            return sums
        zero_point = constant(zero_point, INT32)
    return apply("add", sums, apply(lambda z, t: -(z * t), cast(zero_point, INT32), total(cast(w, INT32))))


def weight_sums(layer: Node, weights: Array) -> Array:
    """For each output of a Conv or a MatMul, the sum of its weights, shaped to broadcast."""
    summed = tuple(range(weights.ndim - 1)) if isinstance(layer.kind, kinds.Conv) else -2
    return np.asarray(weights.sum(summed, INT64, keepdims=True))
