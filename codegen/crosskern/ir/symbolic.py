"""Evaluates the small tensors that follow from open sizes, such as the operand of a reshape, to arrays of sizes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import BOOL, Array, limits
from crosskern.ir.evaluate import node_value, scalar_value, static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node, between
from crosskern.ir.index import Index
from crosskern.ir.sizes import OpenSize, highest, is_open, lowest, maximum, minimum

MAX_SIZES = 64  # in one tensor


def _divide(a: int, b: int) -> int:
    return -(-a // b) if a < 0 < b else a // b if b > 0 else -_divide(a, -b) if b < 0 else 0


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "abs": abs,
    "divide": _divide,
    "fmod": lambda a, b: a - _divide(a, b) * b,
    **dict.fromkeys(("max", "at_least"), maximum),
    **dict.fromkeys(("min", "at_most"), minimum),
    **dict.fromkeys(("floor", "rint"), lambda a: a),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": lambda a, b: not (a < b or a > b),
}


def symbolic_value(node: Node) -> Array | None:
    """An array of numbers and sizes, or None if data decides it, or if it is no formula of the sizes."""
    if node.is_data:
        return None
    values: dict[Node, Array] = {}
    try:
        for x in between(node, ()):
            if x.is_static or isinstance(x.kind, kinds.Sizes):
                values[x] = x.kind.values if isinstance(x.kind, kinds.Sizes) else static_value(x)
            elif is_open(*x.shape) or x.size > MAX_SIZES:
                return None
            else:
                values[x] = _node(x, [values[operand] for operand in x.operands])
    except OpenSize:
        return None
    return values[node]


def _node(node: Node, operands: list[Array]) -> Array:
    if isinstance(kind := node.kind, kinds.View | kinds.Concat | kinds.Branch) and not node.symbols:
        return np.asarray(node_value(node, [x.astype(object) for x in operands]), object)
    result = np.empty(node.shape, object)
    for index in np.ndindex(node.shape):
        if isinstance(kind, kinds.Elementwise):
            result[index] = _scalar(kind.body, {}, [np.broadcast_to(x, node.shape)[index] for x in operands])
        elif isinstance(kind, kinds.Compute):
            result[index] = _scalar(kind.body, dict(zip(kind.axes, index, strict=True)), operands)
        elif isinstance(kind, kinds.Reduce):
            terms = operands[0][tuple(slice(None) if a in kind.axes else i for a, i in enumerate(index))]
            result[index] = reduce(_OPERATIONS[kind.op], terms.flat) if terms.size else int(kind.op == "multiply")
        else:
            raise OpenSize(f"{node} is no formula")
    return result


def _scalar(e: Expr, positions: Mapping[Index, int], operands: Sequence[Any]) -> Any:
    if e.op in ("size", "open", "axis", "operand"):
        return positions[e] if e.op == "axis" else operands[e.value] if e.op == "operand" else e.value  # type: ignore[index]
    if e.op == "reduce":
        raise OpenSize("a reduction is no formula")
    args = [_scalar(arg, positions, operands) for arg in e.args]
    if e.op == "load":
        return operands[e.value][tuple(map(operator.index, args))]
    if e.op == "select":
        return args[1] if args[0] else args[2]
    if not is_open(*args):
        with np.errstate(all="ignore"):
            arrays = [np.asarray(value, arg.dtype) for value, arg in zip(args, e.args, strict=True)]
            return np.asarray(scalar_value(e, arrays, []), e.dtype).item()
    if e.op == "cast":
        return args[0] > 0 or args[0] < 0 if e.dtype == BOOL else _exactly(args[0], e)
    if (
        e.op not in _OPERATIONS
        or (e.dtype.kind == "f" and e.op == "divide")
        or any(not is_open(x) and x % 1 for x in args)
    ):
        raise OpenSize(f"{e.op} gives no formula")
    return _exactly(_OPERATIONS[e.op](*(x if is_open(x) else int(x) for x in args)), e)


def _exactly(size: int, e: Expr) -> int:
    """Returns the size, if the expression's type holds each of its values."""
    low, high = (-(2**24), 2**24) if e.dtype.name in ("float32", "float64") else limits(e.dtype)
    if not np.isfinite(low) or lowest(size) < low or highest(size) > high:
        raise OpenSize(f"{e.dtype} does not hold {size}")
    return size
