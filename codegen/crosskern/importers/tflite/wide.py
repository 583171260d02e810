"""TFLite's operators on int16 codes, whose zero point is 0. Convolutions and dense layers are in `networks`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.model import Converter
from crosskern.importers.tflite import codes, images, networks, reductions, tensors
from crosskern.importers.tflite.encoding import Encoding, Encodings, activation_bounds
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT16, INT32, Array
from crosskern.ir.expr import Expr, call
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.functions import clip
from crosskern.ops.movement import pick
from crosskern.ops.reductions import reduce
from crosskern.ops.rescale import rescale
from crosskern.ops.rounding import rounded

_LOW, _HIGH = -(2**15), 2**15 - 1


def _add(
    sign: int, a: Node, b: Node, *, ins: Encodings, out: Encoding, fused_activation_function: str = "NONE"
) -> Node:
    exponents = np.log2([own.scale for own in (*ins, out)])
    if (abs(exponents - np.rint(exponents)) < 1e-3).all():
        raise NotSupported("int16 scales that are all powers of two are not supported")
    gain = codes.factor(2 * float(max(ins[0].scale, ins[1].scale)) / 2**15 / float(out.scale))

    def code(first: Expr, second: Expr) -> Expr:
        x, y = codes.on_one_scale(first, second, ins, 15)
        return out.code(rescale(x + y if sign > 0 else x - y, *gain), activation_bounds(fused_activation_function))

    return apply(code, a, b)


def _mul(a: Node, b: Node, *, ins: Encodings, out: Encoding, fused_activation_function: str = "NONE") -> Node:
    gain, bounds = codes.factor(ins[0].ratio(out, ins[1].scale)), activation_bounds(fused_activation_function)
    return apply(lambda x, y: out.code(rescale(ins[0].centred(x) * ins[1].centred(y), *gain), bounds), a, b)


def _table(function: Callable[[Array], Array], start: float, width: float) -> Array:
    """Samples a function at 513 points in Q0, each moved by half the error of interpolating midway to the next."""
    step = np.float32(width) / 512
    points = np.float32(start) + np.arange(513, dtype=FLOAT32) * step
    samples, midway = (codes.libm(function)(at) * 2**15 for at in (points, points[:-1] + step / 2))
    errors = rounded((samples[1:] + rounded(samples[:-1]).astype(FLOAT32)) / 2) - rounded(midway)
    return np.asarray(np.clip(rounded(samples) - np.append(rounded(errors / 2), 0), _LOW, _HIGH), INT32)


def _interpolated(x: Node, table: Array) -> Node:
    x = apply(lambda value: clip(value, _LOW, _HIGH), x)
    cells = apply(lambda value: call("shift_right", value, 7) + 256, x)
    bases, slopes = (pick(constant(values), cells, 0) for values in (table, np.diff(table)))
    return apply(lambda v, base, slope: base + call("shift_right", slope * (v & 127) + 64, 7), x, bases, slopes)


def _softmax(x: Node, *, ins: Encodings, beta: float = 0.0) -> Node:
    """Converts SOFTMAX with two tables: the exponentials from -10 to 0, and the reciprocals from 1 to 2."""
    gain, wide = codes.factor(float(ins[0].scale) * beta / (10 / 65535)), cast(x, INT32)
    distances = apply(lambda v, top: rescale(v - top, *gain) + _HIGH, wide, reduce("max", wide, [-1]))
    powers = _interpolated(distances, _table(np.exp, -10, 10))
    total = reduce("add", powers, [-1])
    headroom = apply("leading_zeros", total)

    def fraction(t: Expr, zeros: Expr) -> Expr:
        return call("shift_right", call("shift_right", call("shift_left", t, zeros - 1), 13) + 1, 1) - 3 * 2**15

    def code(power: Expr, inverse: Expr, zeros: Expr) -> Expr:
        share = call("shift_right", call("shift_right", power * inverse, 30 - zeros) + 1, 1)
        return expr.narrow(clip(share, 0, _HIGH), INT16)

    return apply(
        code, powers, _interpolated(apply(fraction, total, headroom), _table(lambda v: 1 / (1 + v), 0, 1)), headroom
    )


_AS_FOR_8_BITS = (
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR"),
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"),
    *("DEQUANTIZE", "LEAKY_RELU", "QUANTIZE", "RELU", "RELU6"),
    *("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"),
)
_SHARED = {**codes.CONVERTERS, **images.CONVERTERS, **networks.CONVERTERS, **reductions.QUANTISED}
CONVERTERS: dict[str, Converter] = {
    **{name: move for name, move in tensors.CONVERTERS.items() if name != "EMBEDDING_LOOKUP"},
    **{name: _SHARED[name] for name in _AS_FOR_8_BITS},
    "ADD": partial(_add, 1),
    "MUL": _mul,
    "SOFTMAX": _softmax,
    "SUB": partial(_add, -1),
}
