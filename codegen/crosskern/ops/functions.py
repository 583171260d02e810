"""Functions of scalars, for `apply`. Each keeps a NaN, and overflows only where its result does."""

import math

from crosskern.ir.dtypes import INT64
from crosskern.ir.expr import Expr, Scalar, call, cast, const, select

SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def is_nan(x: Expr) -> Expr:
    return ~call("equal", x, x)


def is_inf(x: Expr) -> Expr:
    return call("equal", call("abs", x), math.inf)


def is_negative(x: Expr) -> Expr:
    """Tests the sign bit, so that -0 counts as negative."""
    return (x < 0) | (1 / x < 0)


def clip(x: Expr, low: Scalar | None, high: Scalar | None) -> Expr:
    x = x if low is None else call("max", x, low)
    return x if high is None else call("min", x, high)


def relu(x: Expr) -> Expr:
    return clip(x, 0, None)


def relu6(x: Expr) -> Expr:
    return clip(x, 0, 6)


def leaky_relu(x: Expr, slope: Scalar) -> Expr:
    return select(x < 0, x * slope, x)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return select(x < 0, alpha * call("expm1", x), x)


def selu(x: Expr, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Expr:
    return gamma * elu(x, alpha)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return clip(x * alpha + beta, 0, 1)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def softplus(x: Expr) -> Expr:
    return relu(x) + call("log1p", call("exp", -call("abs", x)))


def softsign(x: Expr) -> Expr:
    return x / (1 + call("abs", x))


def gelu(x: Expr, approximate: bool = False) -> Expr:
    if approximate:
        return 0.5 * x * (1 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + call("erf", x * math.sqrt(0.5)))


def cosh(x: Expr) -> Expr:
    root = call("exp", call("abs", x) / 2)
    return 0.5 * root * root + 0.5 / root / root


def sinh(x: Expr) -> Expr:
    return call("tanh", x) * cosh(x)


_HUGE = 2.0**28  # from here on, 1 is lost beside a square


def asinh(x: Expr) -> Expr:
    a = call("abs", x)
    small = call("log1p", a + a * a / (1 + call("sqrt", 1 + a * a)))
    size = select(a < _HUGE, small, call("log", a) + math.log(2))
    return select(x < 0, -size, select(x > 0, size, x))


def acosh(x: Expr) -> Expr:
    small = call("log1p", x - 1 + call("sqrt", x - 1) * call("sqrt", x + 1))
    return select(x < _HUGE, small, call("log", x) + math.log(2))


def atanh(x: Expr) -> Expr:
    return (call("log1p", x) - call("log1p", -x)) / 2


def ceil(x: Expr) -> Expr:
    return -call("floor", -x)


def trunc(x: Expr) -> Expr:
    return select(x < 0, ceil(x), call("floor", x))


def sign(x: Expr) -> Expr:
    """Returns -1, 0 or 1. Both zeros give 0."""
    one = const(1, x.dtype)
    return select(x > 0, one, select(x < 0, -one, call("abs", x)))


def rsqrt(x: Expr) -> Expr:
    return 1 / call("sqrt", x)


def integer_power(base: Expr, exponent: Expr | int) -> Expr:
    """Raises to a power by squaring, so it is exact and wraps. A negative exponent gives 0, unless |base| is 1."""
    result, square = const(1, base.dtype), base
    if isinstance(exponent, int) and exponent >= 0:
        for bit in range(exponent.bit_length()):
            result, square = square * result if exponent >> bit & 1 else result, square * square
        return result
    bits = exponent = const(exponent, INT64) if isinstance(exponent, int) else exponent
    for _ in range(8 * bits.dtype.itemsize):
        result = select(call("equal", bits & 1, 0), result, result * square)
        square, bits = square * square, bits / 2
    return select((exponent < 0) & ~call("equal", call("abs", base), 1), 0, result)


def floor_mod(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of the divisor."""
    rest = call("fmod", a, b)
    return select((rest < 0) & (b > 0) | (rest > 0) & (b < 0), rest + b, rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype.kind == "f":
        return call("floor", a / b)
    return a / b - cast(~call("equal", floor_mod(a, b), call("fmod", a, b)), a.dtype)


def python_floor_divide(a: Expr, b: Expr) -> Expr:
    """Divides as Python does: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    if a.dtype.kind != "f":
        return floor_divide(a, b)
    rest = call("fmod", a, b)
    whole = call("rint", (a - rest) / b) - cast((rest < 0) & (b > 0) | (rest > 0) & (b < 0), a.dtype)
    zero = select(is_negative(a / b), const(-0.0, a.dtype), 0)
    return select(call("equal", b, 0), a / b, select(call("equal", whole, 0), zero, whole))


def atan2(y: Expr, x: Expr) -> Expr:
    """As in C, also for zeros of either sign and for infinities."""
    a, b = call("abs", y), call("abs", x)
    acute = call("atan", select(call("equal", a, b), cast(a > 0, a.dtype), a / b))
    angle = select(is_negative(x), math.pi - acute, acute)
    return select(is_negative(y), -angle, angle)


def log_add_exp(a: Expr, b: Expr) -> Expr:
    gap = select(call("equal", a, b), 0, call("abs", a - b))
    return call("max", a, b) + call("log1p", call("exp", -gap))
