"""The primitives: constants, reshapes, and tensors defined elementwise (`apply`) or by index (`compute`)."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from crosskern.errors import InputError
from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT64, Array, DType, Shape
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ir.index import axes
from crosskern.ops.functions import integer_power

Operand: TypeAlias = Node | float


def placeholder(shape: Sequence[int], dtype: DType) -> Node:
    return Node(kinds.Input(), (), as_shape(shape), dtype)


def constant(value: Any, dtype: DType | None = None) -> Node:
    array = np.asarray(value, dtype)
    return Node(kinds.Const(array), (), array.shape, array.dtype)


class NotKnown(InputError):
    """`operand` must be fixed when the code is generated, but is not."""

    operand: Node


def not_known(operand: Node, message: str) -> NotKnown:
    error = NotKnown(message)
    error.operand = operand
    return error


def known(x: Node, role: str) -> Array:
    """The value of an operand that must be fixed when the code is generated."""
    if not x.is_static:
        raise not_known(x, f"its {role} must be constant, but depends on the model's input")
    return static_value(x)


def known_ints(x: Node, role: str) -> list[int]:
    return [int(value) for value in known(x, role).ravel()]


def arange(start: Node, limit: Node, step: Node, counted_in: DType = FLOAT64) -> Node:
    """Builds a constant range. Its length is found in `counted_in`, which decides about a value just at the limit."""
    first, last, delta = (known(x, "range").item() for x in (start, limit, step))
    count = math.ceil(counted_in.type(last - first) / counted_in.type(delta))
    return constant(first + delta * np.arange(max(count, 0)), start.dtype)


def as_shape(extents: Iterable[int]) -> Shape:
    shape = tuple(int(extent) for extent in extents)
    if any(extent < 0 for extent in shape):
        raise InputError(f"{list(shape)} is not a shape")
    return shape


def as_axis(axis: int, rank: int) -> int:
    """Normalises an axis that may be negative, and refuses one that is out of range."""
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return int(axis) % rank


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """Reshapes, as NumPy does. One extent may be -1."""
    fixed = math.prod(extent for extent in shape if extent != -1)
    resolved = as_shape(x.size // max(fixed, 1) if extent == -1 else extent for extent in shape)
    if math.prod(resolved) != x.size or list(shape).count(-1) > 1:
        raise InputError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    if isinstance(x.kind, kinds.Reshape):
        (x,) = x.operands
    return x if resolved == x.shape else Node(kinds.Reshape(), (x,), resolved, x.dtype)


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast") from None


def apply(body: Callable[..., Expr] | str, *operands: Operand, shape: Sequence[int] = ()) -> Node:
    """A function of scalars, or a scalar operation by name, over operands that broadcast to each other and `shape`."""
    nodes = list(dict.fromkeys(x for x in operands if isinstance(x, Node)))
    scalars = [expr.operand(nodes.index(x), x.dtype) if isinstance(x, Node) else x for x in operands]
    value = expr.call(body, *scalars) if isinstance(body, str) else body(*scalars)
    full = broadcast_shapes(*(x.shape for x in nodes), *([shape] if shape else []))
    if value.op == "operand" and nodes[value.value].shape == full:
        return nodes[value.value]  # type: ignore[no-any-return]
    return Node(kinds.Elementwise(value), tuple(with_rank(x, len(full)) for x in nodes), full, value.dtype)


def cast(x: Node, dtype: DType) -> Node:
    return apply(lambda value: expr.cast(value, dtype), x)


def power(x: Node, exponent: Node) -> Node:
    """Raises `x` to a power, in the type of `x`. Squares and cubes, which are common, need no call into libm."""
    n = static_value(exponent).item() if exponent.is_static and exponent.size == 1 else None
    if n in (2, 3):
        return apply(lambda v: v * v if n == 2 else v * v * v, x, shape=exponent.shape)
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        return apply(integer_power, x, exponent if n is None else n, shape=exponent.shape)
    # As a float32, a large odd exponent would be even.
    if x.dtype.kind == "f" and (np.can_cast(exponent.dtype, x.dtype) or (n is not None and abs(n) <= 2**24)):
        return apply("pow", x, cast(exponent, x.dtype))
    return cast(apply("pow", cast(x, FLOAT64), cast(exponent, FLOAT64)), x.dtype)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    return apply(lambda value: value, x, shape=as_shape(shape))


def compute(shape: Sequence[int], body: Callable[..., Expr]) -> Node:
    """The tensor whose element is `body(*index)`, which reads other tensors through `Node.at`."""
    index = axes(shape)
    value = body(*index)
    operands = list(dict.fromkeys(e.value for e in expr.walk(value) if e.op == "load"))
    numbered = expr.transform(
        value, lambda e: expr.load(operands.index(e.value), e.dtype, e.args) if e.op == "load" else None
    )
    return Node(kinds.Compute(index, numbered), tuple(operands), as_shape(shape), value.dtype)
