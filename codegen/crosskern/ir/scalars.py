"""The scalar operations. Each is total, and has a C++ function of the same name in templates/kernels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from crosskern.ir.dtypes import BOOL, FLOAT32, INT32, LANE_TYPES, Array, DType, limits


@dataclass(frozen=True)
class ScalarOp:
    numpy: Callable[..., Any]
    kinds: str  # the NumPy dtype kinds that its operands may have
    vector: frozenset[DType] = frozenset()  # the operand types for which it has a vector form
    cost: int = 1  # rough instructions, to choose between loops
    predicate: bool = False  # gives bool


def _divide(a: Array, b: Array) -> Array:
    """Integers truncate; a division by zero gives 0, and the lowest value over -1 wraps."""
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, b)) // b)


def _pow(x: Array, exponent: Array) -> Array:
    """As in C. NumPy takes a square root for an exponent of 0.5, which differs at -0 and at minus infinity."""
    return np.asarray(np.pow(np.where((exponent == 0.5) & (np.isinf(x) | (x == 0)), np.abs(x), x), exponent))


def _high_multiply(a: Array, b: Array) -> Array:
    return np.asarray((a.astype(np.int64) * b + 2**30) >> 31)


def _upper_product(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(np.uint32).astype(np.uint64) * b.astype(np.uint32) >> 32).astype(np.int32)


def _rescale(is_away: bool, x: Array, multiplier: Array, shift: Array) -> Array:
    return np.asarray((_high_multiply(x, multiplier) + (1 << ~shift) - (is_away & (x < 0))) >> -shift)


def _from_math(function: Callable[[float], float]) -> Callable[..., Any]:
    return np.vectorize(function, otypes=[np.float64])


_FLOAT = frozenset({FLOAT32})
_WORD = frozenset({FLOAT32, INT32})  # narrower integers would not wrap in a 32-bit lane
_INT = frozenset({INT32})
_NUMBERS = LANE_TYPES - {BOOL}
_BITS = LANE_TYPES - _FLOAT

SCALAR_OPS: dict[str, ScalarOp] = {
    "add": ScalarOp(np.add, "fiu", _WORD),
    "subtract": ScalarOp(np.subtract, "fiu", _WORD),
    "multiply": ScalarOp(np.multiply, "fiu", _WORD),
    "divide": ScalarOp(_divide, "fiu", _FLOAT, cost=4),
    "fmod": ScalarOp(np.fmod, "fiu", cost=20),
    "negate": ScalarOp(np.negative, "fiu", _WORD),
    "abs": ScalarOp(np.abs, "fiu", _WORD),
    "max": ScalarOp(np.maximum, "bfiu", _NUMBERS),
    "min": ScalarOp(np.minimum, "bfiu", _NUMBERS),
    # Cheaper forms of max and min, for a second operand that is not NaN.
    "at_least": ScalarOp(np.maximum, "bfiu", _NUMBERS),
    "at_most": ScalarOp(np.minimum, "bfiu", _NUMBERS),
    "less": ScalarOp(np.less, "fiu", _NUMBERS, predicate=True),
    "less_equal": ScalarOp(np.less_equal, "fiu", _NUMBERS, predicate=True),
    "equal": ScalarOp(np.equal, "bfiu", LANE_TYPES, predicate=True),
    "bit_and": ScalarOp(np.bitwise_and, "biu", _BITS),
    "bit_or": ScalarOp(np.bitwise_or, "biu", _BITS),
    "bit_xor": ScalarOp(np.bitwise_xor, "biu", _BITS),
    # Of int32, or of int64 for the shifts. A count is taken modulo 32.
    "shift_left": ScalarOp(lambda x, bits: x << (bits & 31), "i", _INT),
    "shift_right": ScalarOp(lambda x, bits: x >> (bits & 31), "i", _INT),
    "leading_zeros": ScalarOp(lambda x: 32 - np.frexp(x.astype(np.uint32))[1], "i", _INT, cost=8),
    # Of int32: a * b / 2^31 with ties up. The two must not both be the lowest value.
    "high_multiply": ScalarOp(_high_multiply, "i", _INT, cost=8),
    # Of int32: the upper 32 bits of the product of the two as unsigned numbers.
    "upper_product": ScalarOp(_upper_product, "i", _INT, cost=5),
    # Of int32: `high_multiply(x, multiplier)` times 2^shift, with ties up or away from zero. The magnitude of x is
    # below 2^29, the multiplier is not negative, and the shift is from -31 to -1.
    "rescale_up": ScalarOp(partial(_rescale, False), "i", _INT, cost=8),
    "rescale_away": ScalarOp(partial(_rescale, True), "i", _INT, cost=10),
    "floor": ScalarOp(np.floor, "f", _FLOAT),
    "rint": ScalarOp(np.rint, "f", _FLOAT),
    "sqrt": ScalarOp(np.sqrt, "f", _FLOAT, cost=4),
    "exp": ScalarOp(np.exp, "f", _FLOAT, cost=25),
    "tanh": ScalarOp(np.tanh, "f", _FLOAT, cost=40),
    "erf": ScalarOp(_from_math(math.erf), "f", _FLOAT, cost=50),
    # These call libm for each lane.
    "erfc": ScalarOp(_from_math(math.erfc), "f", _FLOAT, cost=30),
    "pow": ScalarOp(_pow, "f", _FLOAT, cost=30),
    **{
        name: ScalarOp(getattr(np, name), "f", _FLOAT, cost=30)
        for name in ("log", "log1p", "expm1", "sin", "cos", "tan", "asin", "acos", "atan")
    },
}


def identity(op: str, dtype: DType) -> float:
    """Returns the identity element of `op`, from which a reduction starts."""
    lowest, highest = limits(dtype)
    return {"add": 0, "multiply": 1, "max": lowest, "min": highest}[op]
