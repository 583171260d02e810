"""TensorFlow's elementwise operators and reductions."""

import functools
import math
from collections.abc import Callable
from functools import partial

from crosskern.importers.model import Converter, elementwise
from crosskern.ir.dtypes import BOOL, INT64, DType
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply, cast, known_ints, power, reshape
from crosskern.ops.checks import divisor, exponent
from crosskern.ops.einsum import einsum
from crosskern.ops.indexing import coordinates, running
from crosskern.ops.reductions import arg_reduce, reduce, softmax

_ELEMENTWISE: dict[str, str | Callable[..., Expr]] = {
    **{
        name: name.lower()
        for name in ("Abs", "Acos", "Asin", "Atan", "Cos", "Equal", "Erf", "Exp", "Expm1", "Floor", "Less", "Log")
    },
    "Acosh": fn.acosh,
    "Add": "add",
    "AddV2": "add",
    "Asinh": fn.asinh,
    "Atan2": fn.atan2,
    "Atanh": fn.atanh,
    "BitwiseAnd": "bit_and",
    "BitwiseOr": "bit_or",
    "BitwiseXor": "bit_xor",
    "Ceil": fn.ceil,
    "ClipByValue": lambda x, low, high: call("max", call("min", x, high), low),
    "Cosh": fn.cosh,
    "DivNoNan": lambda a, b: select(call("equal", b, 0), 0, a / b),
    "Elu": fn.elu,
    "Erfc": "erfc",
    "Greater": lambda a, b: a > b,
    "GreaterEqual": lambda a, b: a >= b,
    "IsFinite": lambda x: call("abs", x) < math.inf,
    "IsInf": fn.is_inf,
    "IsNan": fn.is_nan,
    "LessEqual": "less_equal",
    "Log1p": "log1p",
    "LogicalAnd": "bit_and",
    "LogicalNot": lambda x: ~x,
    "LogicalOr": "bit_or",
    "Maximum": "max",
    "Minimum": "min",
    "Mul": "multiply",
    "Neg": "negate",
    "NotEqual": lambda a, b: ~call("equal", a, b),
    "RealDiv": "divide",
    "Reciprocal": lambda x: 1 / x,
    "Relu": fn.relu,
    "Relu6": fn.relu6,
    "Rint": "rint",
    "Round": lambda x: call("rint", x) if x.dtype.kind == "f" else x,
    "Rsqrt": fn.rsqrt,
    "SelectV2": select,
    "Selu": fn.selu,
    "Sigmoid": fn.sigmoid,
    "Sign": fn.sign,
    "Sin": "sin",
    "Sinh": fn.sinh,
    "Softplus": fn.softplus,
    "Softsign": fn.softsign,
    "Sqrt": "sqrt",
    "Square": lambda x: x * x,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
}
_REDUCTIONS = {"All": "min", "Any": "max", "Max": "max", "Mean": "mean", "Min": "min", "Prod": "multiply", "Sum": "add"}


def _reduction(op: str, x: Node, axes: Node, *, keep_dims: bool = False) -> Node:
    return reduce(op, x, known_ints(axes, "axes"), keep_dims)


def _arg_reduction(op: str, x: Node, axis: Node, *, output_type: DType = INT64) -> Node:
    return cast(arg_reduce(op, x, known_ints(axis, "axis")[0], keep=False, skips_nan=True), output_type)


def _cumulative(op: str, x: Node, axis: Node, *, exclusive: bool = False, reverse: bool = False) -> Node:
    return running(op, x, known_ints(axis, "axis")[0], exclusive, reverse)


def _select(condition: Node, a: Node, b: Node) -> Node:
    """Converts Select, whose condition, unlike SelectV2's, picks along the first axis."""
    return apply(select, reshape(condition, condition.shape + (1,) * (a.rank - condition.rank)), a, b)


CONVERTERS: dict[str, Converter] = {
    **{name: elementwise(body) for name, body in _ELEMENTWISE.items()},
    **{name: partial(_reduction, op) for name, op in _REDUCTIONS.items()},
    "AddN": lambda *operands: functools.reduce(partial(apply, "add"), operands),
    "ArgMax": partial(_arg_reduction, "max"),
    "ArgMin": partial(_arg_reduction, "min"),
    "Cumprod": partial(_cumulative, "multiply"),
    "Cumsum": partial(_cumulative, "add"),
    "Div": lambda a, b: apply("divide", a, divisor(b)),
    "Einsum": lambda *operands, equation: einsum(equation, operands),
    "FloorDiv": lambda a, b: apply(fn.floor_divide, a, divisor(b)),
    "FloorMod": lambda a, b: apply(fn.floor_mod, a, divisor(b)),
    "LeakyRelu": lambda x, alpha=0.2: apply(fn.leaky_relu, x, alpha),
    "LogSoftmax": lambda x: softmax(x, [-1], log=True),
    "Pow": lambda x, n: power(x, exponent(n)),
    "Select": _select,
    "TruncateMod": lambda a, b: apply("fmod", a, divisor(b)),
    "Where": lambda x: coordinates(cast(x, BOOL)),
    "Softmax": lambda x: softmax(x, [-1]),
}
