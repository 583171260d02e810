"""Dynamic-range quantisation: 8-bit weights, and float activations that are quantised anew on each call."""

from collections.abc import Iterable
from typing import NamedTuple

from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT8, Array
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import quantised
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import clip
from crosskern.ops.reductions import reduce
from crosskern.ops.rounding import round_away, to_code


class Quantised(NamedTuple):
    codes: Node
    scale: Node
    zero_point: Node | None


def quantise(x: Node, axes: Iterable[int], is_asymmetric: bool) -> Quantised:
    """Quantises to int8, with a scale that fits the values along `axes`."""
    axes = list(axes)
    if not is_asymmetric:
        top = apply(lambda v: select(v > 0, v, 127), reduce("max", apply("abs", x), axes))
        codes = apply(lambda v, f: to_code(round_away(v * f), 0, (-127, 127), INT8), x, apply("divide", 127, top))
        return Quantised(codes, apply("divide", top, 127), None)
    low = apply(lambda v: expr.cast(call("min", v, 0), FLOAT64), reduce("min", x, axes))
    high = apply(lambda v: expr.cast(call("max", v, 0), FLOAT64), reduce("max", x, axes))
    step = apply(lambda a, b: select(a < b, (b - a) / 255, 1), low, high)
    zero_point, scale = apply(_zero_point, low, high, step), apply(lambda s: expr.cast(s, FLOAT32), step)

    def code(value: Expr, inverse: Expr, zero: Expr) -> Expr:
        return to_code(round_away(expr.cast(zero, FLOAT32) + value * inverse), 0, (-128, 127), INT8)

    return Quantised(apply(code, x, apply("divide", 1, scale), zero_point), scale, zero_point)


def _zero_point(low: Expr, high: Expr, step: Expr) -> Expr:
    """Computes the zero point from the nearer end of the range."""
    below, above = -low / step, high / step
    return clip(round_away(select(below + 128 < above + 127, below - 128, 127 - above)), -128, 127)


def matmul(x: Node, w: Node, scales: Array, is_asymmetric: bool) -> Node:
    """`x @ (w * scales)`, where each row of `x` gets a scale of its own."""
    codes, scale, zero_point = quantise(x, [-1], is_asymmetric)
    sums = quantised.matmul(codes, zero_point or 0, w)
    return apply(lambda total, a, b: expr.cast(total, FLOAT32) * (a * b), sums, scale, constant(scales))
