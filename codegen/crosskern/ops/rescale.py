"""Multiplying integers by a real factor in fixed point, with TFLite's two roundings."""

import numpy as np
from numpy.typing import ArrayLike

from crosskern.errors import InputError
from crosskern.ir import expr
from crosskern.ir.dtypes import INT32, INT64, Array, DType
from crosskern.ir.expr import Expr, Scalar, call
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import clip
from crosskern.ops.rounding import to_code


def fixed_point(factor: ArrayLike) -> tuple[Array, Array]:
    """`(multiplier, shift)`, with factor = multiplier * 2^(shift - 31) and the multiplier from 2^30 up, or 0."""
    fraction, shift = np.frexp(np.asarray(factor, np.float64))
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(INT64)
    carry = multiplier == 2**31
    vanishes = shift + carry < -31
    return np.where(vanishes, 0, multiplier >> carry).astype(INT32), np.where(vanishes, 0, shift + carry).astype(INT32)


def rounding_shift(x: Expr, bits: Scalar) -> Expr:
    """x / 2^bits, with ties away from zero. `bits` is from 0 to 31."""
    mask = call("shift_left", expr.const(1, INT32), bits) - 1
    threshold = call("shift_right", mask, 1) - call("shift_right", x, 31)
    return call("shift_right", x, bits) + expr.cast(x & mask > threshold, INT32)


def rescale(x: Expr, multiplier: Scalar, shift: "Expr | int") -> Expr:
    """An int32 times a `fixed_point` factor."""
    if isinstance(shift, Expr):
        x = call("high_multiply", call("shift_left", x, call("max", shift, 0)), multiplier)
        return rounding_shift(x, call("max", -shift, 0))
    x = call("high_multiply", call("shift_left", x, shift) if shift > 0 else x, multiplier)
    return rounding_shift(x, -shift) if shift < 0 else x


def _short_factor(factor: ArrayLike) -> tuple[Array, Array]:
    """`(multiplier, bits)`, with factor = multiplier / 2^bits, a multiplier of 15 bits, and `bits` from 8 to 46."""
    multiplier, shift = (part.astype(INT64) for part in fixed_point(factor))
    if (shift > 7).any():
        raise InputError(f"its scales differ by a factor of {np.max(factor):g}, which is too much")
    return np.minimum(multiplier + 2**15 >> 16, 2**15 - 1), 15 - shift


def rescale_wide(x: Node, factor: ArrayLike, bias: ArrayLike = 0, bound: ArrayLike = 2**31) -> Node:
    """`(x + bias) * factor` as int32, rounded once with ties up. The sum has up to 48 bits, and the factor keeps 15.

    Each constant is one value, or one for each channel of the last axis. An int32 `x` stays in 32-bit lanes unless a
    factor is a half or more, and takes fewer steps if `bound`, the largest |x + bias|, rules out overflow.
    """
    multiplier, bits = _short_factor(factor)
    offset = np.asarray(bias, INT64) * multiplier + (1 << bits - 1)
    if x.dtype != INT32 or (bits < 16).any():

        def wide(value: Expr, m: Expr, k: Expr, first: Expr, second: Expr) -> Expr:
            product = expr.cast(value, INT64) * m + k
            return expr.cast(call("shift_right", call("shift_right", product, first), second), INT32)

        return apply(wide, x, *(_operand(v, INT64) for v in (multiplier, offset, bits // 2, bits - bits // 2)))
    if (bits <= 31).all() and np.max(bound) < 2**31:
        return apply("high_multiply", apply("add", x, _operand(np.asarray(bias))), _operand(multiplier << 31 - bits))

    def by_halves(value: Expr, m: Expr, low: Expr, middle: Expr, right: Expr, whole: Expr) -> Expr:
        # Each product is below 2^31 - 2^16, and the two together are at most 2^30, as is `middle`.
        product = call("shift_right", value, 16) * m + call("shift_right", (value & 0xFFFF) * m + low, 16)
        return call("shift_right", product + middle, right) + whole

    whole, rest = np.divmod(offset, 1 << bits)
    return apply(by_halves, x, *map(_operand, (multiplier, rest & 0xFFFF, rest >> 16, bits - 16, whole)))


def requantise(
    sums: Node, factor: tuple[Array, Array], zero_point: int, span: tuple[int, int], dtype: DType, bound: ArrayLike
) -> Node:
    """`clip(rescale(sums, *factor) + zero_point, *span)` as `dtype`.

    The factor is one `fixed_point` value, or one for each channel of the last axis. `bound` is the largest |sum| that
    can occur, likewise; where it rules out overflow, a shorter sequence gives the same bits.
    """
    multiplier, bits, bound = np.broadcast_arrays(
        factor[0].astype(INT64), -factor[1].astype(INT64), np.asarray(bound, INT64)
    )
    is_dead = (multiplier == 0) | ((bits > 1) & (bound < 2.0 ** (bits - 1)))  # always rounds to zero
    multiplier, bits = np.where(is_dead, 0, multiplier), np.where(is_dead, 1, bits)

    if (bits < 1).any() or (bound * ~is_dead >= 2**29).any():

        def general(x: Expr, m: Expr, s: Expr) -> Expr:
            return expr.narrow(clip(rescale(x, m, s) + zero_point, *span), dtype)

        return apply(general, sums, *map(_operand, factor))

    def code(x: Expr, m: Expr, s: Expr) -> Expr:
        if span[0] >= zero_point:  # a ReLU hides how negative ties are rounded
            return to_code(call("rescale_up", x, m, s), zero_point, span, dtype)
        return expr.narrow(clip(call("rescale_away", x, m, s) + zero_point, *span), dtype)

    return apply(code, sums, _operand(multiplier), _operand(-bits))


def _operand(values: Array, dtype: DType = INT32) -> Node:
    flat = values.ravel().astype(dtype)
    return constant(flat[0] if (flat == flat[0]).all() else flat, dtype)
