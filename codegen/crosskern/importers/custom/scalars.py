"""NumPy's ufuncs as functions of scalars, by name. Their operands already have the types that NumPy would give them."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from crosskern.errors import InputError
from crosskern.ir.dtypes import BOOL, INT32
from crosskern.ir.expr import Expr, call, cast, const, const_value
from crosskern.ops import functions as fn


def _truth(x: Expr) -> Expr:
    return x if x.dtype == BOOL else ~call("equal", x, 0)


def _of_floats(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A rounding, which leaves an integer as it is."""
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _power_of_two(x: Expr, count: Expr) -> int:
    most = np.iinfo(x.dtype).max.bit_length() - 1
    if count.op != "const" or not 0 <= (bits := int(const_value(count))) <= most:
        raise InputError(f"{x.dtype} can be shifted only by a number from 0 to {most}")
    return 1 << bits


def _right_shift(x: Expr, count: Expr) -> Expr:
    divisor = _power_of_two(x, count)
    if x.dtype == INT32 or x.dtype.itemsize < 4:
        return cast(call("shift_right", cast(x, INT32), cast(count, INT32)), x.dtype)
    return fn.floor_divide(x, const(divisor, x.dtype))


_SAME_NAME = "add subtract multiply divide fmod less less_equal equal rint sqrt exp expm1 log log1p tanh sin cos erf"
_RENAMED = {
    "negative": "negate",
    "absolute": "abs",
    "maximum": "max",
    "minimum": "min",
    "bitwise_and": "bit_and",
    "bitwise_or": "bit_or",
    "bitwise_xor": "bit_xor",
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
}
OF_TRUTHS = {"add": "logical_or", "multiply": "logical_and"}  # what these mean for bool
UFUNCS: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, name) for name in _SAME_NAME.split()},
    **{name: partial(call, own) for name, own in _RENAMED.items()},
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "not_equal": lambda a, b: ~call("equal", a, b),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_not": lambda x: ~_truth(x),
    "invert": lambda x: ~x,
    "left_shift": lambda x, count: x * _power_of_two(x, count),
    "right_shift": _right_shift,
    "floor_divide": fn.python_floor_divide,
    "remainder": fn.floor_mod,
    "floor": _of_floats(partial(call, "floor")),
    "ceil": _of_floats(fn.ceil),
    "sign": fn.sign,
    "square": lambda x: x * x,
    "log2": lambda x: call("log", x) / math.log(2),
    "log10": lambda x: call("log", x) / math.log(10),
    "sinh": fn.sinh,
    "cosh": fn.cosh,
    "isnan": fn.is_nan,
}
