"""ATen's elementwise operators. A key of a table names all the operators that share its entry."""

import math
from collections.abc import Callable
from functools import partial

import ml_dtypes

from crosskern.importers.model import Converter, choice
from crosskern.importers.torch.program import Meta
from crosskern.importers.torch.promotion import Body, is_float, is_scalar, pointwise, real, result_type, tensor, typed
from crosskern.ir import expr
from crosskern.ir.dtypes import BOOL
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops.basic import Operand, apply, reshape
from crosskern.ops.checks import divisor
from crosskern.ops.movement import split
from crosskern.ops.precision import narrowed, widened


def truth(x: Node) -> Node:
    return x if x.dtype == BOOL else apply(lambda v: ~call("equal", v, 0), widened(x))


_POWERS: dict[float, Body] = {
    -1: lambda v: 1 / v,
    -0.5: fn.rsqrt,
    0.5: "sqrt",
    1: lambda v: v,
    2: lambda v: v * v,
    3: lambda v: v * v * v,
}


def power(x: Operand, exponent: Operand) -> Node:
    dtype = result_type(x, exponent)
    if not isinstance(exponent, Node) and exponent in _POWERS and dtype != BOOL:
        return typed(_POWERS[exponent], dtype, x)
    return pointwise("pow" if is_float(dtype) else fn.integer_power, x, exponent)


def _sum(op: str, x: Operand, other: Operand, alpha: Operand = 1) -> Node:
    dtype = result_type(x, other)
    if alpha != 1:
        other = pointwise("multiply", tensor(other, dtype), tensor(alpha, dtype))
    return pointwise(op, x, other) if dtype == BOOL else typed(op, dtype, x, other)


def _div(x: Operand, other: Operand, rounding_mode: str | None = None, *, traced: Meta) -> Node:
    if rounding_mode is None:
        return real("divide", x, other)
    if rounding_mode == "trunc" and is_float(traced.dtype):
        quotient = real("divide", x, other)  # of two narrow tensors, it is rounded before it is truncated
        return pointwise(fn.trunc, quotient if is_scalar(other) else narrowed(quotient, traced.dtype))
    modes = {"floor": fn.python_floor_divide, "trunc": "divide"}
    return _quotient(choice("rounding_mode", rounding_mode, modes), x, other)


def _quotient(body: Body, x: Operand, other: Operand) -> Node:
    divisor(tensor(other, result_type(x, other)))
    return pointwise(body, x, other)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    bounds = [(op, bound) for op, bound in (("max", min), ("min", max)) if bound is not None]
    dtype = result_type(x, *(bound for _, bound in bounds))
    for op, bound in bounds:
        x = typed(op, dtype, x, bound)
    return x


def _where(condition: Node, x: Operand, other: Operand) -> Node:
    dtype = result_type(x, other)
    return apply(select, truth(condition), tensor(x, dtype), tensor(other, dtype))


def _round(x: Node, decimals: int = 0) -> Node:
    scale = 10.0 ** abs(decimals)
    if not is_float(x.dtype):
        return x
    return apply(lambda v: call("rint", v * scale) / scale if decimals >= 0 else call("rint", v / scale) * scale, x)


def _nan_to_num(
    x: Node, traced: Meta, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Node:
    if not is_float(x.dtype):
        return x
    largest = float(ml_dtypes.finfo(traced.dtype).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return apply(
        lambda v: select(fn.is_nan(v), nan or 0, select(fn.is_inf(v), select(v > 0, _like(high, v), low), v)), x
    )


def _like(value: float, x: Expr) -> Expr:
    return expr.const(value, x.dtype)


def _logit(x: Node, eps: float | None = None) -> Node:
    x = x if eps is None else real(lambda v: select(v < eps, eps, select(v > 1 - eps, 1 - eps, v)), x)
    return real(lambda v: call("log", v / (1 - v)), x)


def _lerp(x: Node, end: Node, weight: Operand) -> Node:
    return real(lambda a, b, w: select(call("abs", w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w)), x, end, weight)


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return apply(lambda v: select(v < 0, call("expm1", v * input_scale) * (alpha * scale), v * scale), x)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return apply(lambda v: select(v * beta > threshold, v, fn.softplus(v * beta) / beta), x)


def _gelu(x: Node, approximate: str = "none") -> Node:
    return apply(partial(fn.gelu, approximate=choice("approximate", approximate, {"none": False, "tanh": True})), x)


def _glu(x: Node, dim: int = -1) -> Node:
    return apply(lambda a, b: a * fn.sigmoid(b), *split(x, dim, [x.shape[dim] // 2] * 2))


def _prelu(x: Node, weight: Node) -> Node:
    return apply(fn.leaky_relu, x, reshape(weight, [-1 if axis == 1 else 1 for axis in range(x.rank)]))


_REAL: dict[str, Body] = {
    **{name: name for name in ("cos", "erf", "erfc", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tan", "tanh")},
    **{f"a{name} arc{name}": f"a{name}" for name in ("cos", "sin", "tan")},
    "acosh arccosh": fn.acosh,
    "asinh arcsinh": fn.asinh,
    "atanh arctanh": fn.atanh,
    "cosh": fn.cosh,
    "deg2rad": lambda x: x * (math.pi / 180),
    "exp2": lambda x: call("pow", 2, x),
    "hardsigmoid": lambda x: fn.hard_sigmoid(x, 1 / 6, 0.5),
    "hardswish": fn.hard_swish,
    "isfinite": lambda x: call("abs", x) < math.inf,
    "isinf": fn.is_inf,
    "isnan": fn.is_nan,
    "isneginf": lambda x: call("equal", x, -math.inf),
    "isposinf": lambda x: call("equal", x, math.inf),
    "log10": lambda x: call("log", x) / math.log(10),
    "log2": lambda x: call("log", x) / math.log(2),
    "log_sigmoid": lambda x: 0 - fn.softplus(-x),
    "mish": lambda x: x * call("tanh", fn.softplus(x)),
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": fn.rsqrt,
    "selu": fn.selu,
    "sigmoid special_expit": fn.sigmoid,
    "silu": lambda x: x * fn.sigmoid(x),
    "sinh": fn.sinh,
}
_UNARY: dict[str, Body] = {
    "abs absolute": "abs",
    "ceil": lambda x: fn.ceil(x) if is_float(x.dtype) else x,
    "floor": lambda x: call("floor", x) if is_float(x.dtype) else x,
    "frac": lambda x: x - fn.trunc(x),
    "neg negative": "negate",
    "relu": fn.relu,
    "relu6": fn.relu6,
    "sign sgn": lambda x: select(fn.is_nan(x), 0, fn.sign(x)),
    "trunc fix": lambda x: fn.trunc(x) if is_float(x.dtype) else x,
}
_BINARY: dict[str, Body] = {
    "eq": "equal",
    "fmax": lambda a, b: select(fn.is_nan(a) | (b > a), b, a),
    "fmin": lambda a, b: select(fn.is_nan(a) | (b < a), b, a),
    "ge greater_equal": lambda a, b: a >= b,
    "gt greater": lambda a, b: a > b,
    "le less_equal": "less_equal",
    "lt less": "less",
    "maximum": "max",
    "minimum": "min",
    "mul multiply": "multiply",
    "ne not_equal": lambda a, b: ~call("equal", a, b),
}


def _unary(rule: Callable[..., Node], body: Body, x: Node) -> Node:
    return rule(body, x)


def _binary(rule: Callable[..., Node], body: Body, x: Operand, other: Operand) -> Node:
    return rule(body, x, other)


def _bitwise(op: str, x: Operand, other: Operand) -> Node:
    return typed(op, result_type(x, other), x, other)


def _logical(op: str, x: Node, other: Node) -> Node:
    return apply(op, truth(x), truth(other))


CONVERTERS: dict[str, Converter] = {
    **{names: partial(_unary, real, body) for names, body in _REAL.items()},
    **{names: partial(_unary, pointwise, body) for names, body in _UNARY.items()},
    **{names: partial(_binary, pointwise, body) for names, body in _BINARY.items()},
    **{f"bitwise_{op} __{op}__": partial(_bitwise, f"bit_{op}") for op in ("and", "or", "xor")},
    **{f"logical_{op}": partial(_logical, f"bit_{op}") for op in ("and", "or", "xor")},
    "add": partial(_sum, "add"),
    "addcdiv": lambda x, tensor1, tensor2, value=1: real(lambda a, b, c, k: a + k * b / c, x, tensor1, tensor2, value),
    "addcmul": lambda x, tensor1, tensor2, value=1: typed(
        lambda a, b, c, k: a + k * b * c, result_type(x, tensor1, tensor2), x, tensor1, tensor2, value
    ),
    "atan2 arctan2": partial(_binary, real, fn.atan2),
    "bitwise_not": lambda x: apply(lambda v: ~v, x),
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "clamp clip clamp_min clamp_max": _clamp,
    "div divide true_divide": _div,
    "elu": _elu,
    "floor_divide": partial(_quotient, fn.python_floor_divide),
    "fmod": partial(_quotient, "fmod"),
    "gelu": _gelu,
    "glu": _glu,
    "hardshrink": lambda x, lambd=0.5: apply(lambda v: select(call("abs", v) <= lambd, 0, v), x),
    "hardtanh": lambda x, min_val=-1, max_val=1: typed(fn.clip, x.dtype, x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: apply(fn.leaky_relu, x, negative_slope),
    "lerp": _lerp,
    "logaddexp": partial(_binary, real, fn.log_add_exp),
    "logical_not": lambda x: apply(lambda v: ~v, truth(x)),
    "logit": _logit,
    "masked_fill": lambda x, mask, value: apply(select, mask, tensor(value, x.dtype), x),
    "nan_to_num": _nan_to_num,
    "pow": power,
    "prelu": _prelu,
    "remainder": partial(_quotient, fn.floor_mod),
    "round": _round,
    "rsub": lambda x, other, alpha=1: _sum("subtract", other, x, alpha),
    "softplus": _softplus,
    "softshrink": lambda x, lambd=0.5: apply(lambda v: v - fn.clip(v, -lambd, lambd), x),
    "square": lambda x: power(x, 2),
    "sub subtract": partial(_sum, "subtract"),
    "threshold": lambda x, threshold, value: typed(lambda v, t, w: select(v <= t, w, v), x.dtype, x, threshold, value),
    "where": _where,
}
