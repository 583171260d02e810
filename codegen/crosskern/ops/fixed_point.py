"""Transcendental functions in fixed point, which give the same bits as gemmlowp's.

Values are int32 expressions that hold `width`-bit numbers, where `width` is 16 or 32. Qn has n integer bits besides
the sign, so Q0 runs from -1 to just below 1; its highest value stands in for 1.
"""

import math

from crosskern.ir.dtypes import INT32
from crosskern.ir.expr import Expr, Scalar, call, const, select
from crosskern.ops.rescale import rounding_shift


def multiply(a: Expr, b: Scalar, width: int = 32) -> Expr:
    """Qm times Qn as Q(m + n), with ties up."""
    return call("high_multiply", a, b) if width == 32 else call("shift_right", a * b + 2 ** (width - 2), width - 1)


def exp(x: Expr, integer_bits: int, width: int = 32) -> Expr:
    """e^x as Q0, for x <= 0: a polynomial over one quarter, times a constant for each bit of the rest."""
    point = width - 1 - integer_bits
    quarter = 1 << point - 2
    fraction = (x & quarter - 1) - quarter
    y = call("shift_left", fraction, integer_bits) + _number(1 / 8, 0, width)
    y2 = multiply(y, y, width)
    higher = rounding_shift(multiply(y2, y2, width), 2) + multiply(y2, y, width)
    series = y + rounding_shift(multiply(higher, _number(1 / 3, 0, width), width) + y2, 1)
    centre = _number(math.exp(-1 / 8), 0, width)
    result = multiply(series, centre, width) + centre
    if width == 16:
        result = call("min", result, _one(width))
    for power in range(-2, min(integer_bits, 5)):
        factor = _number(math.exp(-(2.0**power)), 0, width)
        result = select(call("equal", fraction - x & 1 << point + power, 0), result, multiply(result, factor, width))
    if integer_bits > 5:
        result = select(x < -32 << point, 0, result)
    return select(call("equal", x, 0), _one(width), result)


def one_over_one_plus(x: Expr, width: int = 32) -> Expr:
    """1 / (1 + x), from Q0 to Q0, for x >= 0."""
    return _saturating_shift(_two_over_one_plus(x, width), 1, width)


def logistic(x: Expr, integer_bits: int, width: int) -> Expr:
    """Computes the logistic function, as Q0."""
    upper = one_over_one_plus(exp(-call("abs", x), integer_bits, width), width)
    return select(x > 0, upper, select(x < 0, _one(width) - upper, _number(0.5, 0, width)))


def tanh(x: Expr, integer_bits: int, width: int) -> Expr:
    """Computes the hyperbolic tangent, as Q0."""
    doubled = _two_over_one_plus(exp(-call("abs", x), integer_bits + 1, width), width)
    upper = _saturating_shift(doubled - _number(1, 2, width), 2, width)
    return select(x > 0, upper, select(x < 0, -upper, 0))


def log(x: Expr, integer_bits: int) -> Expr:
    """The natural logarithm as Q5, for x >= 1: half-integer powers of two, and a rational function of the rest."""

    def q0(value: float) -> int:
        return _number(value, 0, 32)

    def normalised(value: Expr, bits: Expr) -> Expr:
        return select(value > call("shift_right", _one(32), bits), _one(32), call("shift_left", value, bits))

    root, half_root = 2**0.25, q0(math.sqrt(0.5))
    zeros, headroom = call("leading_zeros", x), call("leading_zeros", multiply(x, half_root)) - 1
    rest = call("min", _saturating_shift(multiply(normalised(x, zeros - 1), half_root), 1, 32), normalised(x, headroom))
    quarters = call("max", (integer_bits - zeros) * 4 + 1, (integer_bits - headroom) * 4 - 1)
    gap = rest - q0(1 / root)
    mean, y = call("shift_right", gap + 1, 1) + q0(1 / root), gap * 2
    y2 = multiply(y, y)
    above = multiply(y, rest) + multiply(multiply(y, y2), q0(11 / 240 * root))
    below = multiply(mean, y + q0(2 / root - root) + multiply(y2, q0(root / 20))) + multiply(y, q0(root / 4))
    whole = multiply(quarters * _number(1 / 4, 6, 32), q0(math.log(2)))
    return (whole + multiply(rounding_shift(above, 6), one_over_one_plus(below))) * 2


def inverse_sqrt(x: Expr) -> tuple[Expr, Expr]:
    """1 / sqrt(x) of an integer, as a multiplier and a shift for `rescale`. Below 2 it is 1."""
    pairs = call("shift_right", call("leading_zeros", x) - 3, 1)  # of bits, that bring x between 2^27 and 2^29
    normal = select(pairs < 0, call("shift_right", x, 2), call("shift_left", x, pairs * 2))
    half = rounding_shift(call("shift_right", normal, 1), 1)
    root = const(_number(1, 3, 32), INT32)
    for _ in range(5):  # Newton's method in Q3
        cube = _saturating_shift(multiply(multiply(root, root), root), 6, 32)
        root = _saturating_shift(multiply(root, _number(1.5, 3, 32)) - multiply(half, cube), 3, 32)
    multiplier = call("shift_left", multiply(root, _number(math.sqrt(0.5), 0, 32)), call("max", pairs - 11, 0))
    return select(x < 2, _one(32), multiplier), select(x < 2, 0, call("min", pairs - 11, 0))


def _two_over_one_plus(x: Expr, width: int) -> Expr:
    """Computes 2 / (1 + x) as Q2, by three steps of Newton's method."""
    half = call("shift_right", x, 1) + _number(0.5, 0, width)
    inverse = multiply(half, _number(-32 / 17, 2, width), width) + _number(48 / 17, 2, width)
    for _ in range(3):
        error = _number(1, 2, width) - multiply(half, inverse, width)
        inverse = inverse + call("shift_left", multiply(inverse, error, width), 2)
    return inverse


def _saturating_shift(x: Expr, bits: int, width: int) -> Expr:
    """Shifts left and saturates, for a value that can only be too high."""
    return select(x > _one(width) >> bits, _one(width), call("shift_left", x, bits))


def _number(value: float, integer_bits: int, width: int) -> int:
    return round(math.ldexp(value, width - 1 - integer_bits))


def _one(width: int) -> int:
    return (1 << width - 1) - 1
