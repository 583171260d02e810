"""TFLite's quotients, roots and products of int8 and int16 codes."""

import math
from collections.abc import Callable, Sequence

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter
from crosskern.importers.tflite.codes import factor, reject_negative
from crosskern.importers.tflite.encoding import Encoding, Encodings, activation_bounds
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT8, INT32, INT64
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import fixed_point as fx
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, cast, known_ints, reshape
from crosskern.ops.checks import reject
from crosskern.ops.control import Trip, loop
from crosskern.ops.functions import relu
from crosskern.ops.rescale import rescale_wide, rounding_shift
from crosskern.ops.tables import tabulated


def _mapped(body: Callable[[Expr], Expr], x: Node) -> Node:
    return tabulated(body, x) if x.dtype == INT8 else apply(body, x)


def _div(a: Node, b: Node, *, ins: Encodings, out: Encoding, fused_activation_function: str = "NONE") -> Node:
    reject(apply(lambda code: call("equal", ins[1].centred(code), 0), b), "a divisor is zero")
    multiplier, shift = factor(float(ins[0].scale) / (float(ins[1].scale) * float(out.scale)))
    if shift > 22:
        raise NotSupported("its output's scale is too small for those of its operands")

    def size(code: Expr) -> Expr:
        return call("max", call("abs", ins[1].centred(code)), 1)

    def reciprocal(code: Expr) -> Expr:
        return fx.one_over_one_plus(call("shift_left", size(code), call("leading_zeros", size(code))) & 2**31 - 1)

    def quotient(top: Expr, bottom: Expr, inverse: Expr) -> Expr:
        x = select(ins[1].centred(bottom) < 0, -ins[0].centred(top), ins[0].centred(top))
        headroom = call("leading_zeros", call("bit_xor", x, call("shift_right", x, 31))) - 1
        value = fx.multiply(fx.multiply(call("shift_left", x, headroom), inverse), multiplier)
        bits = headroom + (31 - shift) - call("leading_zeros", size(bottom))
        return out.code(select(bits > 31, 0, rounding_shift(value, bits)), activation_bounds(fused_activation_function))

    return apply(quotient, a, b, _mapped(reciprocal, b))


def _sqrt(x: Node, *, ins: Encodings, out: Encoding) -> Node:
    """Converts SQRT, whose result is rounded down."""
    reject_negative(x, ins[0])

    def code(stored: Expr) -> Expr:
        real = expr.cast(relu(ins[0].centred(stored)), FLOAT32) * float(ins[0].scale)
        return out.code(expr.cast(call("sqrt", real) / float(out.scale), INT32))

    return _mapped(code, x)


def _product(x: Node, axes: Node, *, ins: Encodings, out: Encoding, keep_dims: bool = False) -> Node:
    """Converts REDUCE_PROD. Each factor takes an equal share of the rescaling, and is rounded in its turn."""
    reduced = sorted({as_axis(axis, x.rank) for axis in known_ints(axes, "axes")})
    count = math.prod(x.shape[axis] for axis in reduced)
    if count < 2:
        raise InputError(f"it multiplies {count} codes, and needs at least 2")
    share = float(ins[0].scale) / float(out.scale) ** (1 / count)
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    rows = reshape(mv.transpose(apply(ins[0].centred, x), [*reduced, *kept]), (count, -1))
    factors = mv.pad(rows, [(0, 1), (0, 0)], 1)

    def trip(n: int, totals: Sequence[Node]) -> Trip:
        row = mv.take(factors, {0: slice(n + 1, n + 2)})
        return Trip([rescale_wide(apply("multiply", cast(totals[0], INT64), cast(row, INT64)), share)])

    (total,) = loop(trip, [mv.take(rows, {0: slice(1)})], count).last
    shape = [1 if axis in reduced else extent for axis, extent in enumerate(x.shape) if keep_dims or axis in kept]
    return reshape(apply(out.code, total), shape)


CONVERTERS: dict[str, Converter] = {"DIV": _div, "REDUCE_PROD": _product, "SQRT": _sqrt}
