"""TOSA's elementwise operators, conversions and reductions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from crosskern.importers.model import Converter, elementwise, require
from crosskern.importers.tosa.schema import SUPPORTED, Tensor, decode
from crosskern.ir import expr
from crosskern.ir.dtypes import BOOL, INT8, INT32, Array, DType, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ir.scalars import identity
from crosskern.ops import functions
from crosskern.ops.basic import apply, cast, compute, constant, reshape
from crosskern.ops.checks import divisor, reject, reject_outside
from crosskern.ops.functions import clip, is_nan
from crosskern.ops.reductions import along, reduce
from crosskern.ops.scaling import scale_in_32_bits, scale_in_64_bits, scale_in_floats


def _widened(x: Expr, is_unsigned: bool = False) -> Expr:
    wide = expr.cast(x, INT32) if x.dtype.itemsize < 4 else x
    return wide & 256**x.dtype.itemsize - 1 if is_unsigned else wide


def centred(x: Node, zero_point: Node, is_unsigned: bool = False) -> Node:
    """Subtracts the zero point, in at least 32 bits."""
    point = apply(lambda z: _widened(z, is_unsigned), reshape(zero_point, ()))
    if point.is_static and not static_value(point):
        return apply(lambda v: _widened(v, is_unsigned), x)
    return apply(lambda v, z: _widened(v, is_unsigned) - z, x, point)


def saturated(x: Node, zero_point: Node, is_unsigned: bool = False) -> Node:
    """Adds the zero point to an int32, and saturates to its type.

    An unsigned result has its bits in the signed type.
    """
    dtype = zero_point.dtype
    if dtype == INT32:
        return x

    def code(value: Expr, point: Expr) -> Expr:
        if is_unsigned:
            return expr.cast(clip(value + point, 0, 256**dtype.itemsize - 1), dtype)
        return expr.narrow(clip(value + point, *limits(dtype)), dtype)

    return apply(code, x, apply(lambda z: _widened(z, is_unsigned), reshape(zero_point, ())))


def _rescale(
    x: Node,
    multiplier: Node,
    shift: Node,
    input_zp: Node,
    output_zp: Node,
    *,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> Node:
    reject_outside(shift, 2, 62, "its shift")
    reject_outside(multiplier, 0, 2**31 - 1, "its multiplier")
    factor = [values if per_channel else reshape(values, ()) for values in (multiplier, shift)]
    scale = partial(scale_in_32_bits, rounds_twice=rounding_mode == "DOUBLE_ROUND") if scale32 else scale_in_64_bits
    scale = scale_in_floats if rounding_mode == "INEXACT_ROUND" else scale
    return saturated(cast(scale(centred(x, input_zp, input_unsigned), *factor), INT32), output_zp, output_unsigned)


def _int_div(a: Node, b: Node) -> Node:
    reject(apply(lambda p, q: call("equal", p, -(2**31)) & call("equal", q, -1), a, b), "a quotient overflows")
    return apply("divide", a, divisor(b))


def _mul(a: Node, b: Node, shift: Node) -> Node:
    reject_outside(shift, 0, 63 if a.dtype == INT32 else 0, "its shift")
    if a.dtype != INT32 or (shift.is_static and not static_value(shift).item()):
        return apply(lambda p, q: _widened(p) * _widened(q), a, b)
    return cast(scale_in_64_bits(a, b, reshape(shift, ())), INT32)


def _negate(x: Node, input_zp: Node, output_zp: Node) -> Node:
    if x.dtype.itemsize == 4:
        return apply("negate", x)
    return saturated(apply("negate", centred(x, input_zp)), output_zp)


def _shift(body: Callable[[Expr, Expr], Expr], x: Node, bits: Node) -> Node:
    reject_outside(bits, 0, 8 * x.dtype.itemsize - 1, "a shift")
    return apply(lambda value, count: expr.cast(body(value, _widened(count)), x.dtype), x, bits)


def _logical_right(x: Expr, bits: Expr) -> Expr:
    if x.dtype != INT32:
        return call("shift_right", _widened(x, is_unsigned=True), bits)
    return call("shift_right", x, bits) & ~call("shift_left", call("shift_right", -(2**31), bits), 1)


def _arithmetic_right(x: Node, bits: Node, *, round: bool) -> Node:
    def shifted(value: Expr, count: Expr) -> Expr:
        result = call("shift_right", _widened(value), count)
        return result + select(count > 0, call("shift_right", _widened(value), count - 1) & 1, 0) if round else result

    return _shift(shifted, x, bits)


def _table(x: Node, table: Node) -> Node:
    require("the length of its table", table.size, 256 if x.dtype == INT8 else 513)

    def element(*i: Index) -> Expr:
        code = _widened(x.at(*i))
        if x.dtype == INT8:
            return table.at(clamp(code + 128, 256))
        cell = clamp(call("shift_right", code, 7) + 256, 512)
        left, right = _widened(table.at(cell)), _widened(table.at(cell + 1))
        return left * 128 + (right - left) * (code & 127)

    return compute(x.shape, element)


def _cast(x: Node, *, out: Tensor, input_unsigned: bool) -> Node:
    require("input_unsigned", input_unsigned, False)
    dtype: DType = SUPPORTED[out.type]
    if dtype == BOOL:
        return apply(lambda value: ~call("equal", value, 0), x)
    return cast(apply("rint", x) if x.dtype.kind == "f" else x, dtype)


def _ignores_nan(x: Node, nan_mode: str) -> bool:
    return x.dtype.kind == "f" and nan_mode == "IGNORE"


def _clamp(x: Node, *, out: Tensor, min_val: Array, max_val: Array, nan_mode: str) -> Node:
    low, high = (decode(bound, out.type, 1).item() for bound in (min_val, max_val))
    if _ignores_nan(x, nan_mode):
        return apply(lambda value: select(is_nan(value), low, clip(value, low, high)), x)
    return apply(lambda value: clip(value, low, high), x)


def _extremum(op: str, a: Node, b: Node, *, nan_mode: str) -> Node:
    if _ignores_nan(a, nan_mode):
        return apply(lambda p, q: select(is_nan(p), q, select(is_nan(q), p, call(op, p, q))), a, b)
    return apply(op, a, b)


def extreme_of(op: str, gathered: Callable[[str, Node], Node], x: Node, nan_mode: str) -> Node:
    """Applies a NaN mode to `gathered`, a max or min of groups. Where NaN is ignored, a group of only NaN gives NaN."""
    if not _ignores_nan(x, nan_mode):
        return gathered(op, x)
    best = gathered(op, apply(lambda value: select(is_nan(value), identity(op, x.dtype), value), x))
    numbers = gathered("max", apply(lambda value: expr.cast(~is_nan(value), INT32), x))
    return apply(lambda value, count: select(count > 0, value, np.nan), best, numbers)


def _reduce_extreme(op: str, x: Node, *, axis: int, nan_mode: str) -> Node:
    return extreme_of(op, lambda how, values: reduce(how, values, [axis]), x, nan_mode)


def _reduce(op: str, x: Node, *, axis: int) -> Node:
    return reduce(op, x, [axis])


def _argmax(x: Node, *, axis: int, nan_mode: str) -> Node:
    def candidate(value: Expr, best: Expr, position: Expr) -> Expr:
        return select(call("equal", value, best) | is_nan(value) & is_nan(best), position, x.shape[axis])

    positions = along(constant(np.arange(x.shape[axis]), INT32), axis, x.rank)
    best = _reduce_extreme("max", x, axis=axis, nan_mode=nan_mode)
    return reduce("min", apply(candidate, x, best, positions), [axis], keep=False)


_PLAIN: dict[str, str | Callable[..., Expr]] = {
    **{name.upper(): name for name in ("abs", "add", "cos", "equal", "erf", "exp", "floor", "log", "pow", "sin")},
    **{f"{kind}_{op.upper()}": f"bit_{op}" for kind in ("BITWISE", "LOGICAL") for op in ("and", "or", "xor")},
    **dict.fromkeys(("BITWISE_NOT", "LOGICAL_NOT"), lambda x: ~x),
    "CEIL": functions.ceil,
    "CLZ": "leading_zeros",
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "RECIPROCAL": lambda x: 1 / x,
    "RSQRT": functions.rsqrt,
    "SELECT": select,
    "SIGMOID": functions.sigmoid,
    "SUB": "subtract",
    "TANH": "tanh",
}

CONVERTERS: dict[str, Converter] = {
    **{name: elementwise(body) for name, body in _PLAIN.items()},
    "ARGMAX": _argmax,
    "ARITHMETIC_RIGHT_SHIFT": _arithmetic_right,
    "CAST": _cast,
    "CLAMP": _clamp,
    "INTDIV": _int_div,
    "LOGICAL_LEFT_SHIFT": partial(_shift, lambda x, bits: call("shift_left", _widened(x), bits)),
    "LOGICAL_RIGHT_SHIFT": partial(_shift, _logical_right),
    "MAXIMUM": partial(_extremum, "max"),
    "MINIMUM": partial(_extremum, "min"),
    "MUL": _mul,
    "NEGATE": _negate,
    "REDUCE_ALL": partial(_reduce, "min"),
    "REDUCE_ANY": partial(_reduce, "max"),
    "REDUCE_MAX": partial(_reduce_extreme, "max"),
    "REDUCE_MIN": partial(_reduce_extreme, "min"),
    "REDUCE_PRODUCT": partial(_reduce, "multiply"),
    "REDUCE_SUM": partial(_reduce, "add"),
    "RESCALE": _rescale,
    "TABLE": _table,
}
