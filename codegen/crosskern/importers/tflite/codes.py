"""TFLite's elementwise operators on 8-bit codes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.tflite.arithmetic import COMPARISONS, RELUS
from crosskern.importers.tflite.encoding import Bounds, Encoding, Encodings, activation_bounds
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import fixed_point as fx
from crosskern.ops import quantised
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.checks import reject
from crosskern.ops.functions import clip
from crosskern.ops.reductions import along
from crosskern.ops.rescale import fixed_point, requantise, rescale, rounding_shift
from crosskern.ops.rounding import round_away, rounded, weighted_sum
from crosskern.ops.tables import all_codes, lookup, tabulated


def factor(real: float | np.float32) -> tuple[int, int]:
    """Converts one real factor with `fixed_point`."""
    if not abs(float(real)) < 2**30:
        raise NotSupported(f"its scales differ by a factor of {real:g}, which is too much")
    multiplier, shift = fixed_point(real)
    return int(multiplier), int(shift)


def _times(x: Expr, real: float | np.float32) -> Expr:
    return x if real == 1 else rescale(x, *factor(real))


def _quantize(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    if ins[0].is_code:
        return apply(lambda code: out.code(_times(ins[0].centred(code), ins[0].ratio(out))), x)
    require("the type of its input", x.dtype.name, "float32", "int8", "uint8")
    return apply(lambda value: out.code(round_away(value / float(out.scale))), x)


def dequantize(x: Node, *, ins: Encodings) -> Node:
    """Only weights get `ops.quantised.dequantize`. After that of data, a pass could make float operators integer."""
    scales, zeros = ins[0].per_channel(x.shape, ins[0].axis)
    scale, zero = (constant(v[0]) if v.size == 1 else along(constant(v), ins[0].axis, x.rank) for v in (scales, zeros))
    if x.is_static:
        return quantised.dequantize(x, scale, cast(zero, INT32))
    return apply(lambda code, s, z: expr.cast(expr.cast(code, INT32) - z, FLOAT32) * s, x, scale, cast(zero, INT32))


def on_one_scale(a: Expr, b: Expr, ins: Encodings, bits: int) -> tuple[Expr, Expr]:
    """Rescales both operands to units of twice the larger scale, over 2^bits."""
    larger = float(max(ins[0].scale, ins[1].scale))

    def scaled(code: Expr, own: Encoding) -> Expr:
        if own.scale == larger:
            return call("shift_left", own.centred(code), bits - 1)
        return _times(call("shift_left", own.centred(code), bits), float(own.scale) / (2 * larger))

    return scaled(a, ins[0]), scaled(b, ins[1])


def _add(
    sign: int, a: Node, b: Node, *, ins: Encodings, out: Encoding, fused_activation_function: str = "NONE"
) -> Node:
    bounds, unit = activation_bounds(fused_activation_function), 2 * float(max(ins[0].scale, ins[1].scale)) / 2**20

    def code(first: Expr, second: Expr) -> Expr:
        x, y = on_one_scale(first, second, ins, 20)
        return out.code(_times(x + y if sign > 0 else x - y, unit / float(out.scale)), bounds)

    require("the types of its operands", (a.dtype.name, b.dtype.name), (out.dtype.name,) * 2)
    table = static_value(apply(code, constant(all_codes(a.dtype)[:, None]), constant(all_codes(b.dtype))))
    slopes = ins[0].ratio(out), sign * ins[1].ratio(out)
    return weighted_sum(a, b, slopes, table, out.span(bounds)) or apply(code, a, b)


def _mul(a: Node, b: Node, *, ins: Encodings, out: Encoding, fused_activation_function: str = "NONE") -> Node:
    products = apply(lambda x, y: ins[0].centred(x) * ins[1].centred(y), a, b)
    factors = fixed_point(ins[0].ratio(out, ins[1].scale))
    span = out.span(activation_bounds(fused_activation_function))
    return requantise(products, factors, out.zero_point, span, out.dtype, 255**2)


def _squared_difference(a: Node, b: Node, *, ins: Encodings, out: Encoding) -> Node:
    unit = 2 * float(max(ins[0].scale, ins[1].scale)) / 2**7

    def code(first: Expr, second: Expr) -> Expr:
        x, y = on_one_scale(first, second, ins, 7)
        return out.code(_times((x - y) * (x - y), unit * unit / float(out.scale)))

    return apply(code, a, b)


def _compare(relation: Callable[[Expr, Expr], Expr], a: Node, b: Node, *, ins: Encodings) -> Node:
    def real(code: Expr, own: Encoding) -> Expr:
        return _times(call("shift_left", own.centred(code), 8), own.scale)

    return apply(lambda x, y: relation(real(x, ins[0]), real(y, ins[1])), a, b)


def _relu(bounds: Bounds, x: Node, *, ins: Encodings, out: Encoding) -> Node:
    return apply(lambda code: out.code(_times(ins[0].centred(code), ins[0].ratio(out)), bounds), x)


def _abs(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    return apply(lambda code: out.code(_times(call("abs", ins[0].centred(code)), ins[0].ratio(out))), x)


def _two_slopes(value: Expr, below: Expr, slope: float | np.float32, own: Encoding, out: Encoding) -> Expr:
    return out.code(select(value < 0, _times(below, own.ratio(out, slope)), _times(value, own.ratio(out))))


def _leaky_relu(x: Node, *, ins: Encodings, out: Encoding, alpha: float = 0.0) -> Node:
    own = ins[0]
    return apply(lambda code: _two_slopes(own.centred(code), own.centred(code), alpha, own, out), x)


def _prelu(x: Node, alpha: Node, *, ins: Encodings, out: Encoding) -> Node:
    own, slopes = ins
    return apply(
        lambda v, a: _two_slopes(own.centred(v), own.centred(v) * slopes.centred(a), slopes.scale, own, out), x, alpha
    )


def _hard_swish(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    """Computes in 16-bit fixed point: the input on the output's scale, times a ramp from 0 at -3 to 1 at 3."""

    def short_factor(real: np.float32) -> tuple[int, int]:
        multiplier, shift = factor(real)
        return min(multiplier + 2**15 >> 16, 2**15 - 1), shift

    def saturated(value: Expr, bits: int) -> Expr:
        return clip(call("shift_left", value, min(bits, 16)), -(2**15), 2**15 - 1)

    fine = ins[0].scale / 128
    (gain, gain_shift), (slope, slope_shift) = short_factor(fine / out.scale), short_factor(fine / (3 / 2**15))
    if gain_shift > 0:
        raise NotSupported("its output's scale must be more than 1/128 of its input's")

    def code(stored: Expr) -> Expr:
        value = ins[0].centred(stored) * 128
        if slope_shift > 0:
            ramp = saturated(fx.multiply(saturated(value, slope_shift - 1), slope, 16), 1)
        else:
            ramp = rounding_shift(fx.multiply(value, slope, 16), -slope_shift)
        product = call("shift_right", ramp + 2**15, 1) * fx.multiply(value, gain, 16) / 2**15
        return out.code(rounding_shift(product, -gain_shift))

    return tabulated(code, x)


def reject_negative(x: Node, own: Encoding) -> None:
    """Ends the run at a negative value, as LiteRT does before it takes a root."""
    reject(apply(lambda code: own.centred(code) < 0, x), "its input is negative")


def _rsqrt(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    """Converts RSQRT. Zero gives the highest code."""
    reject_negative(x, ins[0])
    multiplier, shift = factor(1 / float(np.sqrt(ins[0].scale) * out.scale))

    def code(stored: Expr) -> Expr:
        value = ins[0].centred(stored)
        root, root_shift = fx.inverse_sqrt(value)
        fine = rescale(expr.const(1, INT32), root, root_shift + 20)
        return out.code(select(value > 0, rescale(fine, multiplier, max(shift - 20, -31)), 255))

    return tabulated(code, x)


def _function(real: Callable[[Array], Array], x: Node, *, ins: Encodings, out: Encoding) -> Node:
    """Converts a float32 function of one operand as a lookup table."""
    values = real(ins[0].scale * (all_codes(x.dtype).astype(FLOAT32) - ins[0].zero_point))
    scaled = np.clip(values * (1 / out.scale), -512, 512)
    return lookup(x, np.clip(rounded(scaled) + out.zero_point, *out.span()).astype(out.dtype))


def libm(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Rounds a function's result correctly to float32, so that a table is the same wherever it is generated."""
    return lambda x: function(x.astype(FLOAT64)).astype(FLOAT32)


def gelu(approximate: bool, v: Array) -> Array:
    if approximate:
        return np.asarray(0.5 * v * (1 + libm(np.tanh)(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))))
    return np.asarray(0.5 * v * libm(np.vectorize(math.erfc))(v * -math.sqrt(0.5)))


def _gelu(x: Node, *, ins: Encodings, out: Encoding, approximate: bool = False) -> Node:
    return _function(partial(gelu, approximate), x, ins=ins, out=out)


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "ELU": lambda x: np.where(x < 0, libm(np.expm1)(x), x),
    "EXP": libm(np.exp),
    "LOG": lambda x: libm(np.log)(np.maximum(x, 0)),
    "LOGISTIC": lambda x: 1 / (1 + libm(np.exp)(-x)),
    "TANH": libm(np.tanh),
}

CONVERTERS: dict[str, Converter] = {
    **{name: partial(_compare, relation) for name, relation in COMPARISONS.items()},
    **{name: partial(_function, real) for name, real in _FUNCTIONS.items()},
    **{name: partial(_relu, bounds) for name, bounds in RELUS.items()},
    "ABS": _abs,
    "ADD": partial(_add, 1),
    "DEQUANTIZE": dequantize,
    "GELU": _gelu,
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leaky_relu,
    "MUL": _mul,
    "PRELU": _prelu,
    "QUANTIZE": _quantize,
    "RSQRT": _rsqrt,
    "SQUARED_DIFFERENCE": _squared_difference,
    "SUB": partial(_add, -1),
}
