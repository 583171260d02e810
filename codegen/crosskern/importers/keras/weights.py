"""A layer's stored weights, held to the shapes that its settings call for."""

from collections.abc import Sequence
from typing import TypeAlias

from crosskern.errors import InputError
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply

Weights: TypeAlias = Sequence[Node]


def expect(weights: Weights, *shapes: Sequence[int]) -> Weights:
    if (found := [list(w.shape) for w in weights]) != (wanted := list(map(list, shapes))):
        raise InputError(f"it needs weights of shapes {wanted}, but the file has {found} for it")
    return weights


def biased(x: Node, bias: Weights) -> Node:
    """`bias` has one tensor or none."""
    return apply("add", x, *bias) if bias else x
