"""TFLite's elementwise operators, on floats, plain integers and booleans."""

import functools
from collections.abc import Callable
from functools import partial

from crosskern.importers.model import Converter, elementwise, require
from crosskern.importers.tflite.encoding import activate
from crosskern.ir.dtypes import FLOAT32, INT32
from crosskern.ir.expr import Expr, call
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply, cast, power

COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "EQUAL": lambda a, b: call("equal", a, b),
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
    "NOT_EQUAL": lambda a, b: ~call("equal", a, b),
}
RELUS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}

_ELEMENTWISE: dict[str, str | Callable[..., Expr]] = {
    **{name: name.lower() for name in ("ABS", "COS", "EXP", "FLOOR", "LOG", "SIN", "SQRT", "TANH")},
    **{name: partial(fn.clip, low=low, high=high) for name, (low, high) in RELUS.items()},
    **COMPARISONS,
    "CEIL": fn.ceil,
    "ELU": fn.elu,
    "FLOOR_DIV": fn.floor_divide,
    "FLOOR_MOD": fn.floor_mod,
    "HARD_SWISH": fn.hard_swish,
    "LOGICAL_AND": "bit_and",
    "LOGICAL_NOT": lambda x: ~x,
    "LOGICAL_OR": "bit_or",
    "LOGISTIC": fn.sigmoid,
    "NEG": "negate",
    "PRELU": fn.leaky_relu,
    "ROUND": "rint",
    "RSQRT": fn.rsqrt,
    "SIGN": fn.sign,
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
}
_BINARY = {"ADD": "add", "DIV": "divide", "MUL": "multiply", "SUB": "subtract"}


def _binary(op: str, a: Node, b: Node, *, fused_activation_function: str = "NONE") -> Node:
    return activate(apply(op, a, b), fused_activation_function)


def _widen(x: Node) -> Node:
    require("the type of its input", x.dtype.name, "float16")
    return cast(x, FLOAT32)


def _right_shift(x: Node, bits: Node) -> Node:
    """A count is held between 0 and one less than the width."""
    require("the type of its input", x.dtype.name, "int8", "uint8", "int16", "uint16", "int32")
    counts = apply(lambda n: fn.clip(n, 0, 8 * x.dtype.itemsize - 1), cast(bits, INT32))
    return cast(apply("shift_right", cast(x, INT32), counts), x.dtype)


BITWISE: dict[str, Converter] = {"BITWISE_XOR": elementwise("bit_xor"), "RIGHT_SHIFT": _right_shift}
CONVERTERS: dict[str, Converter] = {
    **{name: elementwise(body) for name, body in _ELEMENTWISE.items()},
    **{name: partial(_binary, op) for name, op in _BINARY.items()},
    "ADD_N": lambda *operands: functools.reduce(partial(apply, "add"), operands),
    "DEQUANTIZE": _widen,
    "GELU": lambda x, approximate=False: apply(partial(fn.gelu, approximate=approximate), x),
    "LEAKY_RELU": lambda x, alpha=0.0: apply(fn.leaky_relu, x, alpha),
    "POW": power,
}
