"""The operators of ONNX Runtime's QOperator format, which take codes and give codes.

Each rounds exactly where ONNX Runtime's kernel for x86-64 does, since one different code spreads through a network.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, as_results, require
from crosskern.importers.onnx import dynamic, pooling, quantised
from crosskern.importers.onnx.networks import Ints, padding
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from crosskern.ir.expr import Expr, Scalar, call, select
from crosskern.ir.graph import Node
from crosskern.ir.sizes import highest
from crosskern.ops import linear, reductions
from crosskern.ops.basic import apply, as_axis, cast, constant, reshape
from crosskern.ops.functions import clip, leaky_relu
from crosskern.ops.movement import channels_first, channels_last, concat, matrix_transpose, pick
from crosskern.ops.quantised import quantize, saturated

# ONNX Runtime's sigmoid is 0.5 + x * P(x * x) / Q(x * x). These are the coefficients, from the highest power down.
_SIGMOID_P = (4.37031012579801e-11, 1.15627324459942e-07, 6.08574864600143e-05, 8.51377133304701e-03, 0.248287947061529)
_SIGMOID_Q = (
    6.10247389755681e-13,
    5.76102136993427e-09,
    6.29106785017040e-06,
    1.70198817374094e-03,
    0.116817656904453,
    0.993151921023180,
)


@dataclass(frozen=True)
class _Coding:
    """The scale and the zero point of a whole 8-bit tensor, as scalars."""

    scale: Node
    zero_point: Node

    @property
    def dtype(self) -> DType:
        return self.zero_point.dtype

    @property
    def offset(self) -> Node:
        return cast(self.zero_point, FLOAT32)

    def steps(self, codes: Node) -> Node:
        return apply("subtract", cast(codes, INT32), cast(self.zero_point, INT32))

    def decode(self, codes: Node) -> Node:
        return apply("multiply", cast(self.steps(codes), FLOAT32), self.scale)

    def encode(self, x: Node) -> Node:
        return quantize(x, self.scale, self.zero_point, self.dtype)

    def nearest(self, position: Node) -> Node:
        """Rounds a number that includes the zero point. If that is odd, a tie falls the other way than in `encode`."""
        return cast(apply("rint", position), self.dtype)


def _coding(like: Node, scale: Node, zero_point: Node | None) -> _Coding:
    require("the type of its codes", like.dtype.name, "int8", "uint8")
    require("the type of its scales", scale.dtype.name, "float32")
    zero_point = zero_point or constant(0, like.dtype)
    if scale.size != 1 or zero_point.size != 1 or zero_point.dtype != like.dtype:
        raise InputError(f"each of its tensors needs one scale, and one zero point of type {like.dtype}")
    return _Coding(reshape(scale, ()), reshape(zero_point, ()))


def _unary(x: Node, parameters: Sequence[Node | None]) -> tuple[_Coding, _Coding]:
    """The codings of the operand and of the result, from the operands that follow `x`."""
    x_scale, x_zero, scale, zero_point = (*parameters, None, None)[:4]
    if not (x_scale and scale):
        raise InputError("it lacks a scale")
    return _coding(x, x_scale, x_zero), _coding(x, scale, zero_point)


def _fused(a: Expr, b: Expr, c: Scalar) -> Expr:
    """`a * b + c`, rounded once. It goes through float64, so it is for what becomes a constant or a table."""
    addend = expr.const(c, FLOAT32) if isinstance(c, int | float) else c
    return expr.cast(expr.cast(a, FLOAT64) * expr.cast(b, FLOAT64) + expr.cast(addend, FLOAT64), FLOAT32)


def _add_product(total: Node, codes: Node, factor: Node, limit: Node) -> Node:
    """`codes * factor + total`, rounded once as by a fused multiply-add, in float32 vectors.

    `limit` is at least four times any term. Adding and subtracting it rounds a value to a grid so coarse that the
    coarse parts multiply and add up exactly. So do the small remainders, and only the sum of the two is rounded.
    """
    coarse = [apply(lambda v, m: v + m - m, x, limit) for x in (factor, total)]
    fine = [apply("subtract", x, part) for x, part in zip((factor, total), coarse, strict=True)]
    return apply("add", *(apply(lambda q, f, t: q * f + t, cast(codes, FLOAT32), *parts) for parts in (coarse, fine)))


def _add(a: Node, a_coding: _Coding, b: Node, b_coding: _Coding, result: _Coding) -> Node:
    if _is_repeated(a, b):  # ONNX Runtime first adds the operand that stays the same along a row
        a, a_coding, b, b_coding = b, b_coding, a, a_coding
    a_ratio, b_ratio = (apply("divide", coding.scale, result.scale) for coding in (a_coding, b_coding))
    offsets = apply(_fused, a_ratio, a_coding.offset, apply("multiply", b_ratio, b_coding.offset))
    limit = apply(lambda p, q: (call("abs", p) + call("abs", q) + 1) * 1024, a_ratio, b_ratio)
    total = _add_product(apply("subtract", result.offset, offsets), b, b_ratio, limit)
    return result.nearest(_add_product(total, a, a_ratio, limit))


def _is_repeated(a: Node, b: Node) -> bool:
    """Whether `a` is broadcast along the last axis that is longer than 1 in either."""
    rank = max(a.rank, b.rank)
    pairs = zip(*(((1,) * rank + x.shape)[::-1] for x in (a, b)), strict=False)
    return next((own == 1 for own, other in pairs if (own, other) != (1, 1)), True)


def _multiply(a: Node, a_coding: _Coding, b: Node, b_coding: _Coding, result: _Coding) -> Node:
    ratio = apply(lambda p, q, r: p * q / r, a_coding.scale, b_coding.scale, result.scale)
    steps = (cast(coding.steps(x), FLOAT32) for x, coding in ((a, a_coding), (b, b_coding)))
    return result.nearest(apply(lambda p, q, r, zero: p * q * r + zero, *steps, ratio, result.offset))


def _binary(
    operation: Callable[[Node, _Coding, Node, _Coding, _Coding], Node],
    a: Node,
    a_scale: Node,
    a_zero: Node | None,
    b: Node,
    b_scale: Node,
    b_zero: Node | None,
    scale: Node,
    zero_point: Node | None = None,
) -> Node:
    return operation(a, _coding(a, a_scale, a_zero), b, _coding(b, b_scale, b_zero), _coding(a, scale, zero_point))


def _function(body: Callable[[Expr], Expr], x: Node, *parameters: Node | None) -> Node:
    """A function of the real value. A pass turns it into a table."""
    coding, result = _unary(x, parameters)
    return result.encode(apply(body, coding.decode(x)))


def _sigmoid(x: Expr) -> Expr:
    x = clip(x, -18, 18)
    p, q = (
        reduce(lambda total, term: _fused(total, x * x, term), terms[1:], expr.const(terms[0], FLOAT32))
        for terms in (_SIGMOID_P, _SIGMOID_Q)
    )
    return clip(p * x / q + 0.5, 0, 1)


def _leaky_relu(x: Node, *parameters: Node | None, alpha: float = 0.01) -> Node:
    return _function(partial(leaky_relu, slope=alpha), x, *parameters)


def _recoded(x: Node, scale: Node, zero_point: Node | None, result: _Coding) -> Node:
    return result.encode(_coding(x, scale, zero_point).decode(x))


def _concat(scale: Node, zero_point: Node, *operands: Node, axis: int) -> Node:
    if not operands or len(operands) % 3:
        raise InputError("each of its parts needs codes, a scale and a zero point")
    result = _coding(operands[0], scale, zero_point)
    parts = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    return concat([_recoded(*part, result) for part in parts], axis)


def _where(condition: Node, *operands: Node) -> Node:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero_point = operands
    result = _coding(x, scale, zero_point)
    return apply(select, condition, _recoded(x, x_scale, x_zero, result), _recoded(y, y_scale, y_zero, result))


def _softmax(x: Node, *parameters: Node | None, axis: int = -1, opset: int) -> Node:
    """Looks the powers up by each code's distance from the largest, and rounds the number of steps in 1 down."""
    coding, result = _unary(x, parameters)
    first = as_axis(axis, x.rank)
    axes = [first] if opset >= 13 else range(first, x.rank)
    # The powers are scaled up as far as their sum allows, which decides how each is rounded.
    count = max(highest(math.prod(x.shape[a] for a in axes)), 1)
    headroom = float(np.float32(math.log(np.finfo(FLOAT32).max / np.float32(count)))) - 5
    exponents = apply(lambda n, s: (headroom / s - n) * s, constant(np.arange(256.0)), cast(coding.scale, FLOAT64))
    distances = apply("subtract", cast(reductions.reduce("max", x, axes), INT32), cast(x, INT32))
    powers = pick(cast(apply("exp", exponents), FLOAT32), distances, 0)
    unit = apply(lambda s: call("floor", 1 / s), result.scale)
    steps = apply(lambda p, n, total: p / total * n, powers, unit, reductions.reduce("add", powers, axes))
    return saturated(steps, result.zero_point, result.dtype)


def _mean(x: Node, *parameters: Node | None, axes: Ints, keepdims: int = 1) -> Node:
    coding, result = _unary(x, parameters)
    axes = axes or range(x.rank)
    count = math.prod(x.shape[as_axis(axis, x.rank)] for axis in axes)
    if highest(count) >= 2**23:
        raise NotSupported(f"a sum of {highest(count)} codes may overflow; leave this layer out of the quantisation")
    total = reductions.reduce("add", coding.steps(x), axes, bool(keepdims))
    factor = apply(lambda a, b, n: a / (b * n), coding.scale, result.scale, constant(count, FLOAT32))
    return saturated(apply("multiply", cast(total, FLOAT32), factor), result.zero_point, result.dtype)


def _global_average_pool(x: Node, *parameters: Node | None) -> Node:
    return _mean(x, *parameters, axes=range(2, x.rank))


def _average_pool(
    x: Node,
    *parameters: Node | None,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    """Sums the real values. With `count_include_pad`, even the cells that `ceil_mode` adds count."""
    window = linear.window(kernel_shape, strides)
    widths = padding(channels_last(x), window, auto_pad, pads)
    if tuple(kernel_shape) == x.shape[2:] and not any(map(any, widths)):
        return _global_average_pool(x, *parameters)
    coding, result = _unary(x, parameters)
    real = channels_last(coding.decode(x))
    widths = pooling.rounded_up(real, window, widths) if ceil_mode else widths
    mean = channels_first(linear.average_pool(real, window, widths, widths if count_include_pad else None))
    return result.nearest(apply(lambda v, s, zero: v / s + zero, mean, result.scale, result.offset))


def _gemm(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero_point: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    """Gives floats if the result has no scale."""
    a, b = matrix_transpose(a) if transA else a, matrix_transpose(b) if transB else b
    sums = quantised.matmul_integer(a, b, a_zero, b_zero)
    sums = cast(apply("add", sums, bias) if bias else sums, FLOAT32)
    factor = apply(lambda p, q: alpha * p * q, _coding(a, a_scale, a_zero).scale, b_scale)
    if not (scale or zero_point):
        return apply("multiply", sums, factor)
    if not (scale and zero_point):
        raise InputError("its result needs both a scale and a zero point, or neither")
    result = _coding(zero_point, scale, zero_point)
    return saturated(apply("multiply", sums, apply("divide", factor, result.scale)), result.zero_point, result.dtype)


def _transposed(converter: Converter, x: Node, *operands: Node | None, **attributes: Any) -> Node:
    """Runs a converter that expects the channels first on a tensor that has them last."""
    return channels_last(as_results(converter(channels_first(x), *operands, **attributes))[0])


def _in_either_layout(converter: Converter) -> Converter:
    """Adds the attribute `channels_last` to a converter."""

    def convert(*operands: Node, channels_last: int = 0, **attributes: Any) -> Node | Sequence[Node]:
        return (partial(_transposed, converter) if channels_last else converter)(*operands, **attributes)

    own = inspect.signature(converter).parameters.values()
    convert.__signature__ = inspect.Signature([*own, inspect.signature(convert).parameters["channels_last"]])  # type: ignore[attr-defined]
    return convert


def _nhwc_max_pool(
    x: Node,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    pool = partial(pooling.CONVERTERS["MaxPool"], output_count=1, kernel_shape=kernel_shape, auto_pad=auto_pad)
    return _transposed(pool, x, ceil_mode=ceil_mode, dilations=dilations, pads=pads, strides=strides)


CONVERTERS: dict[str, Converter] = dynamic.CONVERTERS | {
    "com.microsoft.NhwcMaxPool": _nhwc_max_pool,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearAdd": partial(_binary, _add),
    "com.microsoft.QLinearAveragePool": _in_either_layout(_average_pool),
    "com.microsoft.QLinearConcat": _concat,
    "com.microsoft.QLinearConv": _in_either_layout(quantised.CONVERTERS["QLinearConv"]),
    "com.microsoft.QLinearGlobalAveragePool": _in_either_layout(_global_average_pool),
    "com.microsoft.QLinearLeakyRelu": _leaky_relu,
    "com.microsoft.QLinearMul": partial(_binary, _multiply),
    "com.microsoft.QLinearReduceMean": _mean,
    "com.microsoft.QLinearSigmoid": partial(_function, _sigmoid),
    "com.microsoft.QLinearSoftmax": _softmax,
    "com.microsoft.QLinearWhere": _where,
}
