"""The elementwise operations of `keras.ops`, which also stand for Python's operators on tensors, as in `x + 3`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from crosskern.importers.keras.activations import named
from crosskern.importers.keras.files import Version
from crosskern.importers.keras.operands import named_type, tensor
from crosskern.importers.keras.promotion import floating, promoted
from crosskern.importers.model import Converter, require
from crosskern.importers.tensorflow import CONVERTERS as RAW
from crosskern.ir.dtypes import BOOL, FLOAT32, INT32
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops.basic import apply, cast
from crosskern.ops.checks import divisor


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# By Keras' name, the TensorFlow operator that computes it. The tables differ in the types that they give the operands.
_OF_FLOATS = {
    **_same("Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Log Log1p Reciprocal Rsqrt Sin Sinh Sqrt Tan"),
    **{f"Arc{name}": f"A{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "Fabs": "Abs",
    "Isfinite": "IsFinite",
    "Isinf": "IsInf",
    "Isnan": "IsNan",
}
_OF_ANY_TYPE = {
    **_same("Sign Square StopGradient"),
    "Absolute": "Abs",
    "Copy": "Identity",
    "Negative": "Neg",
}
_ARITHMETIC = {**_same("Add Maximum Minimum"), "Multiply": "Mul", "Power": "Pow", "Subtract": "Sub"}
_QUOTIENTS = {"Divide": "RealDiv", "DivideNoNan": "DivNoNan", "TrueDivide": "RealDiv"}
# For these, a Python number is a tensor of 32 bits like any other.
_OF_TENSORS = {
    **_same("Equal Greater GreaterEqual Less LessEqual NotEqual"),
    "Fmod": "TruncateMod",
    "Mod": "FloorMod",
}
_LOGICAL = {**_same("LogicalAnd LogicalOr"), "LogicalXor": "NotEqual"}

_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "Deg2rad": lambda x: x * (math.pi / 180),
    "Exp2": lambda x: call("pow", 2, x),
    "Log10": lambda x: call("log", x) / math.log(10),
    "Log2": lambda x: call("log", x) / math.log(2),
    "Rad2deg": lambda x: x * (180 / math.pi),
}
_ACTIVATIONS = (
    "hard_sigmoid hard_silu hard_tanh log_sigmoid relu relu6 selu sigmoid silu softplus softsign tanh tanh_shrink"
)


def _unary(converter: Callable[[Node], Any], prepare: Callable[[Node], Node] = lambda x: x) -> Converter:
    return lambda x: converter(prepare(x))


def _binary(converter: Converter, prepare: Callable[[Any, Any], list[Node]]) -> Converter:
    return lambda x1, x2: converter(*prepare(x1, x2))


def _quotient(converter: Converter, x1: Any, x2: Any, *, version: Version) -> Node | Sequence[Node]:
    """Until Keras 3.16, even integers of 64 bits were divided in float32."""
    operands = promoted(x1, x2)
    is_narrowed = version < (3, 16) and operands[0].dtype.kind != "f"
    return converter(*(cast(x, FLOAT32) if is_narrowed else floating(x) for x in operands))


def _tensors(*values: Any, to_float: bool = False) -> list[Node]:
    operands = promoted(*map(tensor, values))
    return [floating(x) for x in operands] if to_float else operands


def _truths(*values: Any) -> list[Node]:
    return [tensor(x, BOOL) for x in values]


def _clip(x: Node, *, x_min: Any, x_max: Any) -> Node:
    x = cast(x, INT32) if x.dtype == BOOL else x
    return apply(
        lambda v, low, high: call("max", call("min", v, high), low), *(tensor(v, x.dtype) for v in (x, x_min, x_max))
    )


def _round(x: Node, *, decimals: int = 0) -> Node:
    if x.dtype.kind != "f":
        require("the number of decimals to which it rounds integers", min(decimals, 0), 0)
        return x
    return apply(lambda v: call("rint", v * 10.0**decimals) / 10.0**decimals, x)


def _nan_to_num(x: Node, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Node:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    x = apply(lambda v: select(fn.is_nan(v), nan, v), x)
    for infinity, number in ((1, posinf), (-1, neginf)):
        is_infinite = apply("equal", x, infinity * math.inf)
        x = apply(select, is_infinite, infinity * largest if number is None else number, x)
    return x


def _where(condition: Any, x1: Any = None, x2: Any = None) -> Node:
    require("the number of its operands", sum(x is not None for x in (condition, x1, x2)), 3)
    return apply(select, tensor(condition, BOOL), *promoted(x1, x2))


def _converted(x: Node, *, dtype: str | None = None) -> Node:
    return cast(x, named_type(dtype)) if dtype else x


CONVERTERS: dict[str, Converter] = {
    **{name: _unary(RAW[op], floating) for name, op in _OF_FLOATS.items()},
    **{name: _unary(RAW[op]) for name, op in _OF_ANY_TYPE.items()},
    **{name: _unary(partial(apply, body), floating) for name, body in _FUNCTIONS.items()},
    **{name.title().replace("_", ""): _unary(named(name, 3)) for name in _ACTIVATIONS.split()},
    **{name: _binary(RAW[op], promoted) for name, op in _ARITHMETIC.items()},
    **{name: partial(_quotient, RAW[op]) for name, op in _QUOTIENTS.items()},
    **{name: _binary(RAW[op], _tensors) for name, op in _OF_TENSORS.items()},
    **{name: _binary(RAW[op], _truths) for name, op in _LOGICAL.items()},
    **dict.fromkeys(("Array", "Cast", "ConvertToTensor"), _converted),
    **{name: _binary(RAW[name], promoted) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")},
    "Arctan2": _binary(RAW["Atan2"], partial(_tensors, to_float=True)),
    "Celu": lambda x, alpha=1.0: apply(lambda v: alpha * fn.elu(v / alpha), floating(x)),
    "Clip": _clip,
    "Elu": lambda x, alpha=1.0: apply(lambda v: fn.elu(v, alpha), floating(x)),
    "FloorDivide": _binary(lambda a, b: apply(fn.python_floor_divide, a, divisor(b)), promoted),
    "Gelu": lambda x, approximate=True: apply(lambda v: fn.gelu(v, approximate), floating(x)),
    "LeakyRelu": lambda x, negative_slope=0.2: apply(fn.leaky_relu, floating(x), negative_slope),
    "Logaddexp": _binary(partial(apply, fn.log_add_exp), partial(_tensors, to_float=True)),
    "LogicalNot": _unary(RAW["LogicalNot"], partial(cast, dtype=BOOL)),
    "NanToNum": _nan_to_num,
    "Round": _round,
    "Trunc": lambda x: apply(fn.trunc, x) if x.dtype.kind == "f" else x,
    "Where": _where,
}
