"""TFLite's elementwise operators, on floats, plain integers and booleans."""

import functools
from collections.abc import Callable
from functools import partial

from crosskern.importers.model import Converter, elementwise, require
from crosskern.importers.tflite.clamps import activate, under_one_clamp
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply, cast, power
from crosskern.ops.checks import divisor, exponent, reject

COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "EQUAL": lambda a, b: call("equal", a, b),
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
    "NOT_EQUAL": lambda a, b: ~call("equal", a, b),
}
RELUS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}


def _floor_divide(a: Node, b: Node) -> Node:
    """Converts FLOOR_DIV. LiteRT divides floats in float64, so 1 // 0.1 is 9, though the float32 quotient is 10."""
    reject(apply("equal", b, 0), "a divisor is zero")  # LiteRT stops even for floats
    if a.dtype.kind != "f":
        return apply(fn.floor_divide, a, b)
    return apply(lambda p, q: expr.cast(fn.floor_divide(expr.cast(p, FLOAT64), expr.cast(q, FLOAT64)), p.dtype), a, b)


def _round(x: Expr) -> Expr:
    """Rounds ties to even. LiteRT rounds a small negative value to 0, where C gives -0."""
    return select((x < 0) & (x >= -0.5), 0, call("rint", x))


_ELEMENTWISE: dict[str, str | Callable[..., Expr]] = {
    **{name: name.lower() for name in ("ABS", "COS", "EXP", "FLOOR", "LOG", "SIN", "SQRT", "TANH")},
    **{name: partial(fn.clip, low=low, high=high) for name, (low, high) in RELUS.items()},
    **COMPARISONS,
    "CEIL": fn.ceil,
    "ELU": fn.elu,
    "HARD_SWISH": fn.hard_swish,
    "LOGICAL_AND": "bit_and",
    "LOGICAL_NOT": lambda x: ~x,
    "LOGICAL_OR": "bit_or",
    "LOGISTIC": fn.sigmoid,
    "NEG": "negate",
    "PRELU": fn.leaky_relu,
    "ROUND": _round,
    "RSQRT": fn.rsqrt,
    "SIGN": fn.sign,
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
}
_BINARY = {"ADD": "add", "DIV": "divide", "MUL": "multiply", "SUB": "subtract"}


def _binary(op: str, a: Node, b: Node, *, is_sole_reader: bool, fused_activation_function: str = "NONE") -> Node:
    """Converts a binary operator.

    An operand's clamp stays in place if another operator reads it: moving it costs a step.
    """
    if op == "divide":
        b = divisor(b)
    merged = under_one_clamp(op, a, b, fused_activation_function) if is_sole_reader else None
    return merged or activate(apply(op, a, b), fused_activation_function)


def _widen(x: Node) -> Node:
    require("the type of its input", x.dtype.name, "float16")
    return cast(x, FLOAT32)


def _right_shift(x: Node, bits: Node) -> Node:
    """Converts RIGHT_SHIFT. The count is clamped to lie between 0 and one less than the width."""
    require("the type of its input", x.dtype.name, "int8", "uint8", "int16", "uint16", "int32")
    counts = apply(lambda n: fn.clip(n, 0, 8 * x.dtype.itemsize - 1), cast(bits, INT32))
    return cast(apply("shift_right", cast(x, INT32), counts), x.dtype)


BITWISE: dict[str, Converter] = {"BITWISE_XOR": elementwise("bit_xor"), "RIGHT_SHIFT": _right_shift}
CONVERTERS: dict[str, Converter] = {
    **{name: elementwise(body) for name, body in _ELEMENTWISE.items()},
    **{name: partial(_binary, op) for name, op in _BINARY.items()},
    "ADD_N": lambda *operands: functools.reduce(lambda a, b: activate(apply("add", a, b), "NONE"), operands),
    "DEQUANTIZE": _widen,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": lambda a, b: apply(fn.floor_mod, a, divisor(b)),
    "GELU": lambda x, approximate=False: apply(partial(fn.gelu, approximate=approximate), x),
    "LEAKY_RELU": lambda x, alpha=0.0: apply(fn.leaky_relu, x, alpha),
    "POW": lambda x, n: power(x, exponent(n)),
}
