"""Reductions, and the normalisations built on them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from crosskern.errors import InputError
from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT16, INT64
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.scalars import identity
from crosskern.ir.sizes import highest
from crosskern.ops.basic import apply, as_axis, cast, counting, reshape
from crosskern.ops.functions import is_nan, rsqrt
from crosskern.ops.movement import squeeze
from crosskern.ops.precision import narrowed, widened


def reduce(op: str, x: Node, axes: Iterable[int], keep: bool = True) -> Node:
    """Reduces over the axes by add, multiply, max, min or mean."""
    reduced = sorted({as_axis(axis, x.rank) for axis in axes})
    if op == "mean":
        total = reduce("add", cast(x, INT64) if x.dtype.itemsize < 8 and x.dtype.kind in "iu" else x, reduced, keep)
        return cast(apply("divide", total, math.prod(x.shape[axis] for axis in reduced)), x.dtype)
    if long := tuple(axis for axis in reduced if x.shape[axis] != 1):
        shape = tuple(1 if axis in long else extent for axis, extent in enumerate(x.shape))
        x = Node(kinds.Reduce(op, long), (x,), shape, x.dtype)
    return x if keep else squeeze(x, reduced)


def along(values: Node, axis: int, rank: int) -> Node:
    """A vector laid along one axis, to broadcast over the others."""
    return reshape(values, [-1 if a == as_axis(axis, rank) else 1 for a in range(rank)])


def arg_reduce(op: str, x: Node, axis: int, keep: bool, last: bool = False, skips_nan: bool = False) -> Node:
    """Computes argmax or argmin: the first (or last) position. A NaN counts as both, or as neither if skipped."""
    extent = x.shape[as_axis(axis, x.rank)]
    skips_nan = skips_nan and x.dtype.kind == "f"

    def number(value: Expr) -> Expr:
        return select(is_nan(value), identity(op, x.dtype), value) if skips_nan else value

    def candidate(value: Expr, best: Expr, position: Expr) -> Expr:
        value = number(value)
        is_best = call("equal", value, best) if skips_nan else call("equal", value, best) | is_nan(value)
        return select(is_best, position, -1 if last else extent)

    positions = along(counting(extent, INT64), axis, x.rank)
    candidates = apply(candidate, x, reduce(op, apply(number, x), [axis]), positions)
    return reduce("max" if last else "min", candidates, [axis], keep)


def softmax(x: Node, axes: Iterable[int], log: bool = False, scale: float = 1) -> Node:
    """Computes softmax of `x * scale`. The maximum is subtracted first, so that scaling loses no differences."""
    axes = list(axes)
    shifted = apply("multiply", apply("subtract", x, reduce("max", x, axes)), scale)
    if log:
        return apply("subtract", shifted, log_sum_exp(shifted, axes))
    powers = apply("exp", shifted)
    return apply("divide", powers, reduce("add", powers, axes))


def rounded_softmax(x: Node, axes: Sequence[int]) -> Node:
    """Softmax for any float type. In float16 each step is rounded, as ONNX defines it, unless the sum may overflow."""
    if x.dtype != FLOAT16 or highest(math.prod(x.shape[axis] for axis in axes)) > np.finfo(FLOAT16).max:
        return narrowed(softmax(widened(x), axes), x.dtype)

    def rounded(values: Node) -> Node:
        return widened(cast(values, FLOAT16))

    shifted = rounded(apply("subtract", widened(x), reduce("max", widened(x), axes)))
    powers = rounded(apply("exp", shifted))
    return cast(apply("divide", powers, rounded(reduce("add", powers, axes))), FLOAT16)


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    """Computes log(sum(exp(x))). Terms of exactly 1 are counted apart, or far smaller ones would be lost."""
    ones = reduce("add", cast(apply("equal", x, 0), x.dtype), axes)
    rest = reduce("add", apply(lambda v: select(call("equal", v, 0), 0, call("exp", v)), x), axes)
    return apply(lambda n, r: select(n > 0, call("log1p", r + (n - 1)), call("log", r)), ones, rest)


def shifted_log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    """Computes log(sum(exp(x))) for values of any size, by taking out the maximum first if it is finite."""
    peak = apply(lambda m: select(call("abs", m) < math.inf, m, 0), reduce("max", x, axes))
    total = reduce("add", apply(lambda v, m: call("exp", v - m), x, peak), axes)
    return apply(lambda t, m: call("log", t) + m, total, peak)


def standardise(x: Node, axes: Iterable[int], epsilon: float) -> Node:
    """Normalises to zero mean and unit variance over the axes."""
    return standardise_with_statistics(x, axes, epsilon)[0]


def standardise_with_statistics(x: Node, axes: Iterable[int], epsilon: float) -> tuple[Node, Node, Node]:
    """Returns the result of `standardise`, the mean, and the inverse of the standard deviation."""
    axes = list(axes)
    mean = reduce("mean", x, axes)
    centred = apply("subtract", x, mean)
    factor = inverse_rms(centred, axes, epsilon)
    return apply("multiply", centred, factor), mean, factor


def inverse_rms(x: Node, axes: Iterable[int], epsilon: float) -> Node:
    """One over the root of the mean square. The axes stay, with extent 1."""
    return apply(lambda v: rsqrt(v + epsilon), reduce("mean", apply("multiply", x, x), axes))


def batch_norm(x: Node, axis: int, scale: Node, bias: Node, mean: Node, variance: Node, epsilon: float) -> Node:
    """Batch normalisation as a multiply and an add, which a pass folds into the convolution before them."""
    if any(values.size != x.shape[as_axis(axis, x.rank)] for values in (scale, bias, mean, variance)):
        raise InputError(f"its statistics do not have one value for each of {x.shape[axis]} channels")
    factor = apply(lambda s, v: s / call("sqrt", v + epsilon), scale, variance)
    shift = apply(lambda b, m, f: b - m * f, bias, mean, factor)
    return apply("add", apply("multiply", x, along(factor, axis, x.rank)), along(shift, axis, x.rank))
