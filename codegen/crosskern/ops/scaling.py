"""Integers times `multiplier / 2^shift`, with TOSA's roundings. The factors may be computed at run time."""

import numpy as np

from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT32, INT64, UINT64
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.movement import pick


def scale_in_64_bits(x: Node, multiplier: Node, shift: Node) -> Node:
    """Scales in int64, and rounds ties up. The shift is from 0 to 63."""

    def scaled(value: Expr, factor: Expr, unit: Expr, half: Expr) -> Expr:
        total = expr.cast(value, INT64) * expr.cast(factor, INT64) + half
        return (total & -unit) / unit  # only int32 can be shifted, and this division is exact

    units = 1 << np.arange(64, dtype=UINT64)  # the last wraps in int64, as does the only total that reaches it
    return apply(scaled, x, multiplier, *(pick(constant(t.astype(INT64)), shift, 0) for t in (units, units >> 1)))


def scale_in_floats(x: Node, multiplier: Node, shift: Node) -> Node:
    """Scales in float32 to a whole number, with ties to even. Both factors and their product are rounded."""
    factor = apply("multiply", cast(multiplier, FLOAT32), pick(constant(0.5 ** np.arange(63), FLOAT32), shift, 0))
    return apply("rint", apply("multiply", cast(x, FLOAT32), factor))


def scale_in_32_bits(x: Node, multiplier: Node, shift: Node, rounds_twice: bool = False) -> Node:
    """Of int32, with ties up, in operations that have vector forms. `x` must fit in `shift` bits, its sign included.

    `rounds_twice` moves the product away from zero by 2^30 first, if the shift is above 31.
    """

    def downwards(value: Expr, factor: Expr, bits: Expr) -> Expr:
        # `high_multiply` has added 2^30. One rounding takes its carry back; two turn it round for a negative value.
        mend = call("shift_right", value if rounds_twice else call("shift_left", value * factor, 1), 31)
        halves = call("shift_right", call("high_multiply", value, factor) + mend, bits)
        return call("shift_right", halves + 1, 1)

    def either_way(value: Expr, factor: Expr, bits: Expr) -> Expr:
        upwards = call("high_multiply", call("shift_left", value, ~bits), factor)
        return select(bits < 0, upwards, downwards(value, factor, bits))

    excess = apply("subtract", cast(shift, INT32), 32)
    is_small = excess.is_static and static_value(excess).min() >= 0
    return apply(downwards if is_small else either_way, x, multiplier, excess)
