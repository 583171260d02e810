"""The primitives: constants, reshapes, and tensors defined elementwise (`apply`) or by index (`compute`)."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np

from crosskern.errors import InputError
from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT64, INT64, Array, DType, Shape
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ir.index import axes, clamp, reshaped
from crosskern.ir.sizes import Size, Symbol, agreed, highest, is_open, lowest, maximum, minimum, size_of
from crosskern.ir.symbolic import symbolic_value
from crosskern.ops.functions import integer_power

Operand: TypeAlias = Node | float


def placeholder(shape: Sequence[int], dtype: DType) -> Node:
    return Node(kinds.Input(), (), as_shape(shape), dtype)


def constant(value: Any, dtype: DType | None = None) -> Node:
    """A tensor of these values, which may be open sizes."""
    if (given := np.asarray(value)).dtype == object and is_open(*given.flat):
        return _sizes(given, INT64 if dtype is None else dtype)
    array = np.asarray(value, dtype)
    return Node(kinds.Const(array), (), array.shape, array.dtype)


def _sizes(values: Array, dtype: DType) -> Node:
    index = axes(values.shape)
    position, (body, *others) = (
        reshaped(index, values.shape, (values.size,))[0],
        (expr.const(x, dtype) for x in values.flat),
    )
    for n, other in enumerate(others, 1):
        body = expr.select(expr.call("equal", position, n), other, body)
    return Node(kinds.Sizes(index, body, values), (), values.shape, dtype)


def simplified(x: Node) -> Node:
    """Folds arithmetic on shapes, so that a fixed extent is a constant even where it was taken from an open shape."""
    if x.is_static or isinstance(x.kind, kinds.Sizes) or (values := symbolic_value(x)) is None:
        return x
    return constant(values, x.dtype)


def length(x: Node, low: int, high: int) -> int:
    """An integer scalar as a size, clipped to these bounds."""
    if (value := symbolic_value(x)) is not None:
        return minimum(maximum(value.item(), low), high)
    name = next((source.layer for source in x.sources), "length")
    return minimum(size_of(Symbol(name, lowest(low), highest(high), reshape(x, ()))), high)


class NotKnown(InputError):
    """`operand` must be fixed when the code is generated, but is not."""

    operand: Node


def not_known(operand: Node, message: str) -> NotKnown:
    error = NotKnown(message)
    error.operand = operand
    return error


def known(x: Node, role: str) -> Array:
    """The value of an operand that must be fixed when the code is generated. It may hold open sizes."""
    if x.is_static:
        return static_value(x)
    if (value := symbolic_value(x)) is None:
        raise not_known(x, f"its {role} must be constant, but depends on the model's input")
    return value if is_open(*value.flat) else value.astype(x.dtype)


def known_ints(x: Node, role: str) -> list[int]:
    return [*map(as_extent, known(x, role).ravel())]


def arange(start: Node, limit: Node, step: Node, counted_in: DType = FLOAT64) -> Node:
    """Builds a constant range. Its length is found in `counted_in`, which decides about a value just at the limit."""
    first, last, delta = (known(x, "range").item() for x in (start, limit, step))
    if is_open(first, last, delta):
        first, last = as_extent(first), as_extent(last)
        steps = counting(maximum(-((first - last) // int(delta)), 0), start.dtype)
        return steps if (first, delta) == (0, 1) else apply(lambda n: n * delta + first, steps)
    count = math.ceil(counted_in.type(last - first) / counted_in.type(delta))
    return constant(first + delta * np.arange(max(count, 0)), start.dtype)


def counting(count: int, dtype: DType) -> Node:
    """The vector 0, 1, 2 and so on."""
    return cut(constant(np.arange(highest(count)), dtype), (count,))


def cut(x: Node, shape: Shape) -> Node:
    """The first elements along each axis."""
    return x if shape == x.shape else Node(kinds.Slice((0,) * x.rank, (1,) * x.rank), (x,), shape, x.dtype)


def as_extent(value: Any) -> int:
    return value if isinstance(value, Size) else int(value)


def as_shape(extents: Iterable[int]) -> Shape:
    shape = tuple(map(as_extent, extents))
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
    resolved = as_shape(x.size // (fixed or 1) if extent == -1 else extent for extent in shape)
    if math.prod(resolved) != x.size or list(shape).count(-1) > 1:
        if is_open(x.size, fixed) and list(shape).count(-1) < 2:
            return _reshaped_if_equal(x, resolved)
        raise InputError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    if isinstance(x.kind, kinds.Reshape):
        (x,) = x.operands
    return x if resolved == x.shape else Node(kinds.Reshape(), (x,), resolved, x.dtype)


def _reshaped_if_equal(x: Node, shape: Shape) -> Node:
    """Reshapes to a shape that has as many elements only for some sizes, which a run then checks."""
    own, others = ([extent for extent in side if is_open(extent)] for side in (x.shape, shape))
    differing = [*(Counter(own) - Counter(others)).elements()], [*(Counter(others) - Counter(own)).elements()]
    is_renamed = [*map(len, differing)] == [1, 1] and x.size * differing[1][0] == math.prod(shape) * differing[0][0]
    if agreed(*((side[0] for side in differing) if is_renamed else (x.size, math.prod(shape)))) is None:
        raise InputError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    flat = reshape(x, (x.size,))
    return compute(shape, lambda *i: flat.at(clamp(reshaped(i, shape, (math.prod(shape),))[0], x.size)))


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """An open extent counts as more than 1: it never spreads."""
    result = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        if (extent := common_extent([n for n in extents if n != 1] or [1])) is None:
            raise InputError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(extent)
    return as_shape(reversed(result))


def common_extent(extents: Sequence[int]) -> int | None:
    """The one extent of several axes, or None if they differ. Operands must be `cut` to it."""
    common: int | None = extents[0]
    for extent in extents[1:]:
        common = None if common is None else agreed(common, extent)
    return common


def fitted(x: Node, shape: Shape) -> Node:
    """An operand with the rank of a shape that it broadcasts to, and with that shape's open extents."""
    x = with_rank(x, len(shape))
    return cut(x, tuple(1 if own == 1 else extent for own, extent in zip(x.shape, shape, strict=True)))


def apply(body: Callable[..., Expr] | str, *operands: Operand, shape: Sequence[int] = ()) -> Node:
    """A function of scalars, or a scalar operation by name, over operands that broadcast to each other and `shape`."""
    nodes = list(dict.fromkeys(x for x in operands if isinstance(x, Node)))
    scalars = [expr.operand(nodes.index(x), x.dtype) if isinstance(x, Node) else x for x in operands]
    value = expr.call(body, *scalars) if isinstance(body, str) else body(*scalars)
    full = broadcast_shapes(*(x.shape for x in nodes), *([shape] if shape else []))
    if value.op == "operand" and nodes[value.value].shape == full:
        return nodes[value.value]  # type: ignore[no-any-return]
    return Node(kinds.Elementwise(value), tuple(fitted(x, full) for x in nodes), full, value.dtype)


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
