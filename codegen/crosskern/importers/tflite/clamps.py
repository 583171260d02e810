"""Fused activations of tensors that are not quantised.

LiteRT's float kernels always clamp their results. Where the activation sets no bound, the bound is the largest finite
float, so an infinity becomes that. A NaN stays.
"""

import numpy as np

from crosskern.importers.tflite.encoding import activation_bounds
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, call, operand
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import clip

LARGEST = float(np.finfo(FLOAT32).max)


def activate(x: Node, name: str) -> Node:
    low, high = activation_bounds(name)
    if x.dtype != FLOAT32:
        return apply(lambda value: clip(value, low, high), x)
    return _clamped(x, np.array(-LARGEST if low is None else low), np.array(LARGEST if high is None else high))


def under_one_clamp(op: str, a: Node, b: Node, activation: str) -> Node | None:
    """Adds a constant for each channel to a clamped tensor, or multiplies by one, and only then clamps.

    Both operations are monotonic, so applying them to the bounds too gives the same values. The constant then lies
    next to the layer before the clamp, where a pass can fold it into the weights. None for any other operands.
    """
    x, values = sorted((a, b), key=lambda node: node.is_static)
    if op not in ("add", "multiply") or not _is_clamped(x) or not values.is_static:
        return None
    numbers = static_value(values)
    if any(extent != 1 for extent in values.shape[:-1]) or not np.isfinite(numbers).all():
        return None
    if op == "multiply" and not numbers.all():  # zero times an infinity that is not yet clamped would be NaN
        return None
    unclamped, *bounds = x.operands
    ends = [static_value(activate(apply(op, bound, values), activation)) for bound in bounds]
    return _clamped(apply(op, unclamped, values), np.minimum(*ends), np.maximum(*ends))


def _between(x: Expr, low: Expr, high: Expr) -> Expr:
    return call("at_most", call("at_least", x, low), high)


def _clamped(x: Node, low: Array, high: Array) -> Node:
    bounds = (bound.flat[0] if np.unique(bound).size == 1 else bound for bound in (low, high))
    return apply(_between, x, *(constant(bound, FLOAT32) for bound in bounds))


def _is_clamped(x: Node) -> bool:
    return isinstance(x.kind, kinds.Elementwise) and x.kind.body is _between(*(operand(n, FLOAT32) for n in range(3)))
