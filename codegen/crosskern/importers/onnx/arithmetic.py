"""ONNX's elementwise operators and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial

import ml_dtypes
import numpy as np

from crosskern.importers.model import Converter, choice, elementwise, require
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, FLOAT64, UINT64, limits
from crosskern.ir.expr import Expr, call, operand, select
from crosskern.ir.graph import Node
from crosskern.ir.scalars import identity
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply, as_axis, cast, constant, known_ints, power
from crosskern.ops.einsum import einsum
from crosskern.ops.movement import pick
from crosskern.ops.precision import narrowed, unrounded, widened
from crosskern.ops.reductions import arg_reduce, log_sum_exp, reduce, rounded_softmax, shifted_log_sum_exp, softmax

_FLOAT32_MAX = float(np.finfo(FLOAT32).max)
_ELEMENTWISE: dict[str, str | Callable[..., Expr]] = {
    **{
        name: name.lower()
        for name in ("Abs", "Acos", "Asin", "Atan", "Cos", "Equal", "Erf", "Exp", "Floor", "Less", "Sin")
    },
    "Acosh": fn.acosh,
    "Add": "add",
    "And": "bit_and",
    "Asinh": fn.asinh,
    "Atanh": fn.atanh,
    "BitwiseAnd": "bit_and",
    "BitwiseNot": lambda x: ~x,
    "BitwiseOr": "bit_or",
    "BitwiseXor": "bit_xor",
    "Ceil": fn.ceil,
    "Cosh": fn.cosh,
    "Div": "divide",
    "Expm1": "expm1",
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "HardSwish": fn.hard_swish,
    "IsNaN": fn.is_nan,
    "LessOrEqual": "less_equal",
    "Log1p": "log1p",
    "Mish": lambda x: x * call("tanh", fn.softplus(x)),
    "Mul": "multiply",
    "Neg": "negate",
    "Not": lambda x: ~x,
    "Or": "bit_or",
    "PRelu": fn.leaky_relu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": fn.relu,
    "Round": "rint",
    "Sigmoid": fn.sigmoid,
    "Sign": fn.sign,
    "Sinh": fn.sinh,
    "Softplus": fn.softplus,
    "Softsign": fn.softsign,
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tan": "tan",
    "Tanh": "tanh",
    "Where": select,
    "Xor": "bit_xor",
}


def _variadic(op: str, *operands: Node) -> Node:
    return functools.reduce(partial(apply, op), operands)


def _clip(
    x: Node,
    low: Node | None = None,
    high: Node | None = None,
    *,
    opset: int,
    min: float = -_FLOAT32_MAX,
    max: float = _FLOAT32_MAX,
) -> Node:
    """Converts Clip. A missing bound is the farthest finite value: of float32 before opset 11, and then of the type."""
    wide = widened(x)
    if wide.dtype.kind != "f":
        min, max = limits(x.dtype)
    elif opset >= 11:
        max = float(ml_dtypes.finfo(x.dtype).max)
        min = -max
    for op, bound in (("max", widened(low) if low else min), ("min", widened(high) if high else max)):
        if bound != identity(op, wide.dtype):
            wide = apply(op, wide, bound)
    return narrowed(wide, x.dtype)


def _shrink(x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    """Converts Shrink directly: ONNX's function casts the attributes to the type of `x`, which spoils integers."""
    if x.dtype.kind != "f":
        return cast(_shrink(cast(x, FLOAT64), bias=bias, lambd=lambd), x.dtype)
    return apply(lambda v: select(v < -lambd, v + bias, select(v > lambd, v - bias, 0)), x)


def _is_inf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    high, low = math.inf if detect_positive else math.nan, -math.inf if detect_negative else math.nan
    return apply(lambda v: call("equal", v, high) | call("equal", v, low), x)


def _bit_shift(x: Node, bits: Node, *, direction: str) -> Node:
    """Converts BitShift as a product or a quotient, which every integer type has. A count out of range gives 0."""
    require("direction", direction, "LEFT", "RIGHT")
    require("the kind of its type", x.dtype.kind, "i", "u")
    width = 8 * x.dtype.itemsize
    count = apply(lambda n: select((n >= 0) & (n < width), n, width), bits)
    factor = pick(constant(np.array([*(1 << n for n in range(width)), 0], UINT64).astype(x.dtype)), count, 0)
    if direction == "LEFT":
        return apply("multiply", x, factor)
    return apply(lambda v, f: select(v < 0, ~(~v / f), v / f), x, factor)


def _gelu(x: Node, *, approximate: str = "none") -> Node:
    return apply(partial(fn.gelu, approximate=choice("approximate", approximate, {"none": False, "tanh": True})), x)


def _sum_of_squares(x: Node, axes: Sequence[int], keep: bool) -> Node:
    return reduce("add", apply("multiply", x, x), axes, keep)


_REDUCTIONS: dict[str, Callable[[Node, Sequence[int], bool], Node]] = {
    "ReduceL1": lambda x, axes, keep: reduce("add", apply("abs", x), axes, keep),
    "ReduceL2": lambda x, axes, keep: apply("sqrt", _sum_of_squares(x, axes, keep)),
    "ReduceLogSum": lambda x, axes, keep: apply("log", reduce("add", x, axes, keep)),
    "ReduceLogSumExp": lambda x, axes, keep: reduce("max", shifted_log_sum_exp(x, axes), axes, keep),
    "ReduceMax": partial(reduce, "max"),
    "ReduceMean": partial(reduce, "mean"),
    "ReduceMin": partial(reduce, "min"),
    "ReduceProd": partial(reduce, "multiply"),
    "ReduceSum": partial(reduce, "add"),
    "ReduceSumSquare": _sum_of_squares,
}


def _reduction(
    name: str,
    x: Node,
    given: Node | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = known_ints(given, "axes") if given else axes
    return _REDUCTIONS[name](x, chosen if chosen or noop_with_empty_axes else range(x.rank), bool(keepdims))


def _arg_reduction(op: str, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    return arg_reduce(op, x, axis, bool(keepdims), bool(select_last_index))


def _softmax(log: bool, x: Node, *, opset: int, axis: int | None = None) -> Node:
    first = as_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    axes = [first] if opset >= 13 else range(first, x.rank)
    return narrowed(softmax(widened(x), axes, log), x.dtype) if log else rounded_softmax(x, axes)


def _log(x: Node) -> Node:
    """Converts Log.

    Exporters write LogSoftmax out in steps, so the log of a sum of exponentials becomes `log_sum_exp`.
    """
    if isinstance((total := unrounded(x)).kind, kinds.Reduce) and total.kind.op == "add":
        terms = unrounded(total.operands[0])
        if isinstance(terms.kind, kinds.Elementwise) and terms.kind.body is call("exp", operand(0, x.dtype)):
            return log_sum_exp(terms.operands[0], total.kind.axes)
    return apply("log", x)


def _lp_normalization(x: Node, *, axis: int = -1, p: int = 2) -> Node:
    require("p", p, 1, 2)
    norm = _REDUCTIONS[f"ReduceL{p}"](x, [axis], True)
    return apply(lambda v, n: select(call("equal", n, 0), 0, v / n), x, norm)


CONVERTERS: dict[str, Converter] = {
    **{name: elementwise(body) for name, body in _ELEMENTWISE.items()},
    **{name: partial(_reduction, name) for name in _REDUCTIONS},
    "ArgMax": partial(_arg_reduction, "max"),
    "ArgMin": partial(_arg_reduction, "min"),
    "BitShift": _bit_shift,
    "Celu": lambda x, alpha=1.0: apply(lambda v: select(v < 0, alpha * call("expm1", v / alpha), v), x),
    "Einsum": lambda *operands, equation: einsum(equation, operands),
    "Elu": lambda x, alpha=1.0: apply(partial(fn.elu, alpha=alpha), x),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: apply(fn.hard_sigmoid, x, alpha, beta),
    "IsInf": _is_inf,
    "LeakyRelu": lambda x, alpha=0.01: apply(fn.leaky_relu, x, alpha),
    "Log": _log,
    "LpNormalization": _lp_normalization,
    "Max": partial(_variadic, "max"),
    "Mean": lambda *operands: apply("divide", _variadic("add", *operands), len(operands)),
    "Min": partial(_variadic, "min"),
    "Mod": lambda a, b, fmod=0: apply("fmod" if fmod else fn.floor_mod, a, b),
    "Pow": lambda x, exponent: power(x, exponent),
    "Selu": lambda x, alpha=fn.SELU_ALPHA, gamma=fn.SELU_GAMMA: apply(fn.selu, x, alpha, gamma),
    "Shrink": _shrink,
    "Sum": partial(_variadic, "add"),
    "Swish": lambda x, alpha=1.0: apply(lambda v: v * fn.sigmoid(v * alpha), x),
    "ThresholdedRelu": lambda x, alpha=1.0: apply(lambda v: select(v > alpha, v, 0), x),
}
# They see to the narrow floats themselves.
MIXED: dict[str, Converter] = {
    "Clip": _clip,
    "LogSoftmax": partial(_softmax, True),
    "Softmax": partial(_softmax, False),
}
