"""TFLite's functions of int16 codes that interpolate in a table, and the softmax that is built on two of them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from crosskern.errors import InputError
from crosskern.importers.model import Converter
from crosskern.importers.tflite import codes
from crosskern.importers.tflite.encoding import Encoding, Encodings
from crosskern.ir import expr
from crosskern.ir.dtypes import INT16, INT32, INT64, Array
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.functions import clip
from crosskern.ops.movement import pick
from crosskern.ops.reductions import reduce
from crosskern.ops.rescale import rescale
from crosskern.ops.rounding import rounded

_LOW, _HIGH = -(2**15), 2**15 - 1


def _table(function: Callable[[Array], Array], scale: np.floating, zero_point: int, unit: np.floating) -> Array:
    """Samples a function at 513 codes, in steps of `unit`. Each sample moves by half the error midway to the next.

    The arithmetic is in the type of `scale`, and in LiteRT's order.
    """
    first, last = scale * (_LOW - zero_point), scale * (_HIGH - zero_point)
    step, gain = (last - first) / 512, 2**16 / (unit * _HIGH - unit * _LOW)
    points = first + np.arange(513, dtype=scale.dtype) * step
    samples, midway, end = (function(at) * gain for at in (points, points[:-1] + step / 2, np.array([last])))

    def whole(values: Array) -> Array:
        return rounded(values).astype(scale.dtype)

    errors = whole((samples[1:] + whole(samples[:-1])) / 2) - whole(midway)
    values = np.append(whole(samples[:-1]) - whole(errors / 2), whole(end))
    if np.isnan(values).any():
        raise InputError(f"its function overflows float32 within its input's range of {last:g}")
    return np.asarray(np.clip(values, _LOW, _HIGH), INT32)


def _cells(bases: Array, slopes: Array, positions: Node) -> Node:
    """Looks up two 16-bit numbers at once. `_base` and `_slope` take them apart."""
    return pick(constant((bases.astype(INT64) << 16 | slopes & 0xFFFF).astype(INT32)), positions, 0)


def _base(cell: Expr) -> Expr:
    return call("shift_right", cell, 16)


def _slope(cell: Expr) -> Expr:
    return _base(call("shift_left", cell, 16))


def _interpolated(x: Node, table: Array) -> Node:
    """The value at int16 codes in a `_table`. Slopes and results wrap at 16 bits, as LiteRT's do."""

    def value(code: Expr, cell: Expr) -> Expr:
        rise = call("shift_right", _slope(cell) * (expr.cast(code, INT32) & 127) + 64, 7)
        return expr.cast(_base(cell) + rise, INT16)

    positions = apply(lambda code: call("shift_right", expr.cast(code, INT32), 7) + 256, x)
    return apply(value, x, _cells(table[:-1], np.diff(table), positions))


def _function(real: Callable[[Array], Array], x: Node, *, ins: Encodings, out: Encoding) -> Node:
    return _interpolated(x, _table(real, ins[0].scale, 0, out.scale))


def _gelu(x: Node, *, ins: Encodings, out: Encoding, approximate: bool = False) -> Node:
    return _function(partial(codes.gelu, approximate), x, ins=ins, out=out)


def _log(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    return _function(lambda v: np.where(v > 0, codes.libm(np.log)(v), out.scale * _LOW), x, ins=ins, out=out)


def _rsqrt(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    codes.reject_negative(x, ins[0])
    return _function(lambda v: np.where(v > 0, 1 / np.sqrt(v), out.scale * _HIGH), x, ins=ins, out=out)


def _sigmoid_table() -> Array:
    """The logistic function of n / 24 in 65536ths, for n below 256. Each is moved by half the error midway."""
    here, midway, after = (2**16 / (1 + np.exp(-(np.arange(255) + offset) / 24)) for offset in (0, 0.5, 1))
    return np.append(rounded(here + (midway - (here + after) / 2) / 2), 2**16 - 1).astype(INT32)


def sigmoid(is_tanh: bool, x: Node, gain: int, shift: int) -> Node:
    """The logistic function or tanh, as Q0. `x * gain / 2^shift` is its argument in 12288ths."""
    bits = 8 if is_tanh else 9  # between two entries, since tanh(x) = 2 * logistic(2 * x) - 1
    table = _sigmoid_table() - 2**15

    def code(value: Expr, cell: Expr) -> Expr:
        size = call("abs", value)
        upper = call("shift_left", _base(cell), bits) + _slope(cell) * (size & 2**bits - 1)
        if not is_tanh:
            upper = select(size < 255 << bits, upper, 2**14 - 1 << 10)
        signed, drop = select(value < 0, -1 - upper, upper), 8 if is_tanh else 10
        return expr.narrow(call("shift_right", signed + (1 << drop - 1) + (0 if is_tanh else 2**24), drop), INT16)

    values = apply(lambda v: call("shift_right", expr.cast(v, INT32) * gain + (1 << shift >> 1), shift), x)
    positions = apply(lambda v: call("shift_right", call("abs", v), bits), values)
    return apply(code, values, _cells(table, np.append(np.diff(table), 0), positions))


def _sigmoid(is_tanh: bool, x: Node, *, ins: Encodings, out: Encoding) -> Node:
    if out.exponent != -15:
        raise InputError(f"its output's scale must be 1/32768, not {out.scale:g}")
    exponent, gain, shift = ins[0].exponent, float(ins[0].scale) * 12288, 0
    if exponent == -12 or (is_tanh and exponent == -11):
        gain = 3 << exponent + 12
    else:
        while gain <= _HIGH / 2 and shift <= 30:
            gain, shift = gain * 2, shift + 1
    if gain >= 2**16:
        raise InputError(f"its input's scale of {ins[0].scale:g} overflows LiteRT's arithmetic")
    return sigmoid(is_tanh, x, int(gain), shift)


def _softmax(x: Node, *, ins: Encodings, beta: float = 0.0) -> Node:
    """Converts SOFTMAX with two tables: the exponentials from -10 to 0, and the reciprocals from 1 to 2."""
    step, wide = np.float64(1 / 65535), cast(x, INT32)
    gain = codes.factor(float(ins[0].scale) * beta / (10 / 65535))

    def distance(value: Expr, top: Expr) -> Expr:
        return clip(rescale(value - top, *gain) + _HIGH, _LOW, _HIGH)

    def fraction(t: Expr, zeros: Expr) -> Expr:
        normal = call("shift_right", call("shift_right", call("shift_left", t, zeros - 1), 13) + 1, 1)
        return clip(normal - 3 * 2**15, _LOW, _HIGH)

    def code(power: Expr, inverse: Expr, zeros: Expr) -> Expr:
        share = call("shift_right", call("shift_right", power * inverse, 30 - zeros) + 1, 1)
        return expr.narrow(clip(share, 0, _HIGH), INT16)

    exponentials = _table(np.exp, 10 * step, _HIGH, 2 * step)
    powers = cast(_interpolated(apply(distance, wide, reduce("max", wide, [-1])), exponentials), INT32)
    total = reduce("add", powers, [-1])
    headroom = apply("leading_zeros", total)
    inverses = _interpolated(apply(fraction, total, headroom), _table(lambda v: 1 / (1 + v), step, _LOW, 2 * step))
    return apply(code, powers, cast(inverses, INT32), headroom)


CONVERTERS: dict[str, Converter] = {
    "EXP": partial(_function, codes.libm(np.exp)),
    "GELU": _gelu,
    "LOG": _log,
    "LOGISTIC": partial(_sigmoid, False),
    "RSQRT": _rsqrt,
    "SOFTMAX": _softmax,
    "TANH": partial(_sigmoid, True),
}
