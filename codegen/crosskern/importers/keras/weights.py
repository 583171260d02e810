"""Checks a layer's stored weights against the shapes that its settings call for."""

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
    """Adds the bias, which is a list of one tensor or none."""
    return apply("add", x, *bias) if bias else x


def expect_with_bias(weights: Weights, *shapes: Sequence[int], channels: int, use_bias: bool) -> Weights:
    """Like `expect`, with a bias of that many channels after the other weights if the layer has one."""
    return expect(weights, *shapes, [channels]) if use_bias else expect(weights, *shapes)
