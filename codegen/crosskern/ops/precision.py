"""Arithmetic on the narrow floats, which is that of float32 with the result rounded."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, DType, carrier
from crosskern.ir.graph import Node
from crosskern.ops.basic import cast


def widened(x: Node) -> Node:
    return cast(x, carrier(x.dtype))


def narrowed(x: Node, like: DType) -> Node:
    """Rounds `x` to the type `like`, if that is a narrow float and `x` was computed in float32 in its place."""
    return cast(x, like) if x.dtype == carrier(like) == FLOAT32 else x


def unrounded(x: Node) -> Node:
    """What `x` was before it was narrowed and widened again, if it was."""
    if (
        _is_cast(x)
        and _is_cast(narrow := x.operands[0])
        and carrier(narrow.dtype) == x.dtype == narrow.operands[0].dtype
    ):
        return narrow.operands[0]
    return x


def _is_cast(x: Node) -> bool:
    if not isinstance(x.kind, kinds.Elementwise) or [operand.shape for operand in x.operands] != [x.shape]:
        return False
    return x.kind.body is expr.cast(expr.operand(0, x.operands[0].dtype), x.dtype)


def in_float32(operator: Callable[..., Node | Sequence[Node]], typed_by: int = 0) -> Callable[..., list[Node]]:
    """Wraps an operator to compute narrow floats in float32, and round once to the type of operand `typed_by`."""

    @wraps(operator)
    def wrapped(*operands: Node | None, **attributes: Any) -> list[Node]:
        result = operator(*(x and widened(x) for x in operands), **attributes)
        like = operands[typed_by]
        return [narrowed(x, like.dtype) if like else x for x in ([result] if isinstance(result, Node) else result)]

    return wrapped
