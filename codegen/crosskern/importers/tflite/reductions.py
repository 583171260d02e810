"""TFLite's reductions, and the normalisations built on them."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.tflite.clamps import LARGEST
from crosskern.importers.tflite.codes import factor
from crosskern.importers.tflite.encoding import Encoding, Encodings
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT32, INT64, UINT8
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import fixed_point as fx
from crosskern.ops.basic import apply, as_axis, cast, constant, known_ints
from crosskern.ops.functions import clip
from crosskern.ops.reductions import along, arg_reduce, reduce, softmax
from crosskern.ops.rescale import rescale, rounding_shift
from crosskern.ops.tables import tabulated

_SUM_BITS = 12  # the integer bits of a softmax's denominator


def _reduction(op: str, x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
    """Converts a reduction. Unless it takes every axis, LiteRT starts a max or a min from the farthest finite float."""
    reduced = {as_axis(axis, x.rank) for axis in known_ints(axes, "axes")}
    if x.dtype == FLOAT32 and op in ("max", "min") and 0 < len(reduced) < x.rank:
        x = apply(op, x, -LARGEST if op == "max" else LARGEST)
    return reduce(op, x, reduced, keep_dims)


def _arg_reduction(op: str, x: Node, axis: Node, *, ins: Encodings, out: Encoding) -> Node:
    (chosen,) = known_ints(axis, "axis")
    extent = x.shape[as_axis(chosen, x.rank)]
    bits = (extent - 1).bit_length()
    if not ins[0].is_8_bit or bits > 22:
        return cast(arg_reduce(op, x, chosen, keep=False, skips_nan=True), out.dtype)
    # One pass: the position goes below the code, counted so that the first of equals wins.
    flip = 2**bits - 1 if op == "max" else 0
    positions = along(constant(np.arange(extent) ^ flip, INT32), chosen, x.rank)
    keys = apply(lambda code, position: call("shift_left", expr.cast(code, INT32), bits) | position, x, positions)
    best = reduce(op, keys, [chosen], keep=False)
    return cast(apply(lambda key: call("bit_xor", key & 2**bits - 1, flip), best), out.dtype)


def _total(is_mean: bool, x: Node, axes: Node, *, ins: Encodings, out: Encoding, keep_dims: bool = False) -> Node:
    reduced = {as_axis(axis, x.rank) for axis in known_ints(axes, "axes")}
    count = math.prod(x.shape[axis] for axis in reduced)
    multiplier, shift = factor(ins[0].ratio(out))
    if is_mean:
        bits = min(count.bit_length() - 1, 31 + shift)
        multiplier, shift = (multiplier << bits) // count, shift - bits
    sums = reduce("add", cast(x, INT32), reduced, keep_dims)
    return apply(lambda total: out.code(rescale(total - count * ins[0].zero_point, multiplier, shift)), sums)


def _softmax(x: Node, *, beta: float = 0.0) -> Node:
    return softmax(x, [-1], scale=beta)


class _Powers(NamedTuple):
    """The exponentials of a softmax of codes."""

    distances: Node  # below the highest code of the row, as uint8
    gain: tuple[int, int]  # from a distance to Q5
    reach: int  # the last distance that counts
    values: Node  # as Q0
    total: Node  # of each row


def _powers(x: Node, own: Encoding, beta: float) -> _Powers:
    real = min(beta * float(own.scale) * 2**26, 2**30 - 1)
    if not real > 1:
        raise NotSupported(f"beta={beta} times its input's scale of {own.scale:g} must be above 2^-26")
    gain, wide = factor(real), cast(x, INT32)
    reach = 31 << 26 >> gain[1]
    distances = apply(lambda v, top: expr.narrow(top - v, UINT8), wide, reduce("max", wide, [-1]))

    def power(distance: Expr) -> Expr:
        return select(distance > reach, 0, fx.exp(rescale(-distance, *gain), 5))

    values = tabulated(lambda distance: power(expr.cast(distance, INT32)), distances)
    terms = apply(lambda p: rounding_shift(p, _SUM_BITS), values)
    if x.shape[-1] < 2**_SUM_BITS:
        return _Powers(distances, gain, reach, values, reduce("add", terms, [-1]))
    total = apply(lambda t: expr.cast(call("min", t, 2**31 - 1), INT32), reduce("add", cast(terms, INT64), [-1]))
    return _Powers(distances, gain, reach, values, total)


def _log_softmax_of_codes(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    """Converts a quantised LOG_SOFTMAX, whose result LiteRT writes in sixteenths below the highest code."""
    distances, (multiplier, shift), reach, _, total = _powers(x, ins[0], 1.0)
    logarithm, (low, high) = apply(lambda t: fx.log(t, _SUM_BITS), total), out.span()
    back = factor(2.0 ** (31 - shift) / multiplier)
    limit = apply(lambda v: call("min", -rescale(v + -(2**31), *back), reach + 1), logarithm)

    def code(stored: Expr, log_total: Expr, too_far: Expr) -> Expr:
        distance = expr.cast(stored, INT32)
        value = rounding_shift(rescale(-distance, multiplier, shift) - log_total, 22) + high
        return expr.narrow(select(distance < too_far, clip(value, low, high), low), out.dtype)

    return apply(code, distances, logarithm, limit)


def _softmax_of_codes(x: Node, *, ins: Encodings, out: Encoding, beta: float = 0.0) -> Node:
    """Converts a quantised SOFTMAX. Whatever the output's encoding says, LiteRT writes 256ths above the lowest code."""
    *_, powers, total = _powers(x, ins[0], beta)
    headroom = apply("leading_zeros", total)
    inverse = apply(lambda t, h: fx.one_over_one_plus(call("shift_left", t, h) & 2**31 - 1), total, headroom)
    bits = apply(lambda h: call("min", _SUM_BITS + 22 - h, 31), headroom)
    low, high = out.span()

    def code(p: Expr, scale: Expr, all_but_one: Expr) -> Expr:
        share = call("shift_right", call("shift_right", fx.multiply(p, scale), all_but_one) + 1, 1)
        return expr.narrow(call("min", share + low, high), out.dtype)

    return apply(code, powers, inverse, bits)


def _l2_normalization(x: Node, *, ins: Encodings, out: Encoding, fused_activation_function: str = "NONE") -> Node:
    require("fused_activation_function", fused_activation_function, "NONE")
    values = apply(ins[0].centred, x) if out.is_8_bit else x
    squares = reduce("add", apply("multiply", values, values), [-1])
    if not out.is_8_bit:
        return apply("divide", x, apply(lambda total: call("max", call("sqrt", total), 1e-6), squares))
    multiplier, shift = (apply(lambda total, n=n: fx.inverse_sqrt(total)[n], squares) for n in range(2))
    if x.dtype == UINT8:
        return apply(lambda v, m, s: out.code(rescale(v * 128, m, s)), values, multiplier, shift)
    return apply(lambda v, m, s: out.code(rescale(v, m, s + 7)), values, multiplier, shift)


_FOR_BOTH: dict[str, Converter] = {
    "ARG_MAX": partial(_arg_reduction, "max"),
    "ARG_MIN": partial(_arg_reduction, "min"),
    "L2_NORMALIZATION": _l2_normalization,
    "REDUCE_MAX": partial(_reduction, "max"),
    "REDUCE_MIN": partial(_reduction, "min"),
}
PLAIN: dict[str, Converter] = {
    **_FOR_BOTH,
    "LOG_SOFTMAX": lambda x: softmax(x, [-1], log=True),
    "MEAN": partial(_reduction, "mean"),
    "REDUCE_ALL": partial(_reduction, "min"),
    "REDUCE_ANY": partial(_reduction, "max"),
    "REDUCE_PROD": partial(_reduction, "multiply"),
    "SOFTMAX": _softmax,
    "SUM": partial(_reduction, "add"),
}
QUANTISED: dict[str, Converter] = {
    **_FOR_BOTH,
    "LOG_SOFTMAX": _log_softmax_of_codes,
    "MEAN": partial(_total, True),
    "SOFTMAX": _softmax_of_codes,
    "SUM": partial(_total, False),
}
