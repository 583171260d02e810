"""PyTorch's rules of type promotion."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from crosskern.ir import expr
from crosskern.ir.dtypes import BOOL, CARRIERS, FLOAT32, INT32, INT64, DType, carrier, convert
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ops.basic import Operand, apply, cast, constant
from crosskern.ops.precision import narrowed, widened

Body = str | Callable[..., Expr]
_OF_NUMBERS = {bool: BOOL, int: INT64, float: FLOAT32}
_KEEP_A_SCALAR = ("mul", "multiply", "div", "divide", "true_divide", "floor_divide")  # as their second operand
_ROUND_OPERANDS = {
    **dict.fromkeys(("add", "sub", "subtract", "rsub", "fmod", "remainder", *_KEEP_A_SCALAR), "x other alpha"),
    "hardshrink": "lambd",
    "pow": "x exponent",
}


def _category(dtype: DType) -> int:
    return {"b": 0, "i": 1, "u": 1}.get(dtype.kind, 2)


def is_float(dtype: DType) -> bool:
    return _category(dtype) == 2


def is_scalar(x: Operand) -> bool:
    return not isinstance(x, Node) or x.size == 1


def promoted(a: DType, b: DType) -> DType:
    if a == b or _category(a) != _category(b):
        return max(a, b, key=_category)
    return FLOAT32 if is_float(a) and a.itemsize == b.itemsize else np.promote_types(a, b)


def result_type(*operands: Operand) -> DType:
    """Promotes types. Tensors with axes rank above scalar tensors, then numbers; a lower rank wins only by category."""
    nodes = [x for x in operands if isinstance(x, Node)]
    tiers = (
        [x.dtype for x in nodes if x.rank],
        [x.dtype for x in nodes if not x.rank],
        [_OF_NUMBERS[type(x)] for x in operands if not isinstance(x, Node)],
    )
    return max((reduce(promoted, tier) for tier in tiers if tier), key=_category)


def floating(dtype: DType) -> DType:
    return dtype if is_float(dtype) else FLOAT32


def tensor(x: Operand, dtype: DType) -> Node:
    return converted(x, dtype) if isinstance(x, Node) else constant(_number(x, dtype))


def converted(x: Node, dtype: DType) -> Node:
    """Casts as PyTorch does. A float goes to a narrow integer through a wider one, so -1.0 wraps to 255 as a uint8."""
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        wide = INT64 if x.dtype.itemsize == 8 else INT32
        beyond = 2.0 ** (8 * wide.itemsize - 1)  # from here on, a float's low bits are all 0
        x = apply(lambda v: expr.cast(expr.select(v < beyond, v, 0), wide), widened(x))
    return cast(x, dtype)


def rounded_operands(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Rounds numbers and integers to a narrow float, as some operators do before they compute it in float32."""
    if name not in _ROUND_OPERANDS:
        return {}
    dtype = result_type(*(arguments[key] for key in ("x", "other", "exponent") if key in arguments))
    if dtype not in CARRIERS:
        return {}
    operands = {key: arguments[key] for key in _ROUND_OPERANDS[name].split() if key in arguments}
    if name in _KEEP_A_SCALAR and is_scalar(arguments["other"]):
        del operands["other"]
    return {key: cast(x, dtype) if isinstance(x, Node) else float(_number(x, dtype)) for key, x in operands.items()}


def _number(x: float, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return convert(np.asarray(x), dtype)


def typed(body: Body, dtype: DType, *operands: Operand) -> Node:
    """Like `apply`, with every operand cast to that type."""
    if not any(isinstance(x, Node) for x in operands):
        operands = (tensor(operands[0], dtype), *operands[1:])
    wide = carrier(dtype)
    values: list[Any] = [
        widened(cast(x, dtype)) if isinstance(x, Node) else expr.const(_number(x, dtype).astype(wide), wide)
        for x in operands
    ]
    return narrowed(apply(body, *values), dtype)


def pointwise(body: Body, *operands: Operand) -> Node:
    """Applies an elementwise function after promotion. Booleans count as 0 and 1, and any result but 0 is true."""
    dtype = result_type(*operands)
    return cast(typed(body, INT32, *operands), BOOL) if dtype == BOOL else typed(body, dtype, *operands)


def real(body: Body, *operands: Operand) -> Node:
    """Like `pointwise`, for a function that gives floats for integers."""
    return typed(body, floating(result_type(*operands)), *operands)
