"""TFLite's convolutions and matrix products: in float, with dynamic-range weights, and on codes."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from crosskern.errors import InputError, NotSupported
from crosskern.importers.model import Converter, require
from crosskern.importers.tflite import hybrid
from crosskern.importers.tflite.clamps import activate
from crosskern.importers.tflite.encoding import Encoding, Encodings, activation_bounds
from crosskern.importers.tflite.images import pads_for
from crosskern.importers.tflite.schema import TRANSPOSE_BIAS
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, Array, DType
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ops import linear, quantised, wide_products
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, cast, constant, known, known_ints, placeholder, reshape
from crosskern.ops.reductions import reduce
from crosskern.ops.rescale import fixed_point, requantise, rescale_wide
from crosskern.ops.rounding import requantise_in_double, round_away


@dataclass(frozen=True)
class _Weights:
    """A layer's weights, output channels last. Codes are centred on zero, with one scale or one for each channel."""

    node: Node
    scales: Array
    bias: Node | None
    is_wide: bool = False  # its sums have 64 bits; otherwise those of codes wrap at 32

    def biased(self, sums: Node) -> Node:
        return apply("add", sums, reshape(self.bias, [-1])) if self.bias else sums

    def wide_codes(self, sums: Node, own: Encoding, out: Encoding, activation: str, depth_axes: int) -> Node:
        """The output codes for sums from `wide_products`, which lack the bias."""
        bias = known(self.bias, "bias").ravel() if self.bias else 0
        steps = rescale_wide(sums, _factors(own, self, out), bias, self.bound(own, depth_axes))
        return apply(lambda v: out.code(v, activation_bounds(activation)), steps)

    def bound(self, own: Encoding, depth_axes: int) -> Array:
        """For each channel, the largest |sum| that inputs in this encoding can give."""
        reach = max(abs(end - own.zero_point) for end in own.span())
        if self.node.is_static:
            sums = np.abs(static_value(self.node).astype(INT64)).sum(tuple(range(-1 - depth_axes, -1)))
            weight = sums.reshape(-1, sums.shape[-1]).max(axis=0)
        else:
            weight = np.array((255 if own.is_8_bit else 2**15) * math.prod(self.node.shape[-1 - depth_axes : -1]))
        return np.asarray(reach * weight + (np.abs(known(self.bias, "bias").astype(INT64).ravel()) if self.bias else 0))


def _weights(
    x: Node, w: Node, bias: Node | None, own: Encoding, order: tuple[int, ...], sum_type: DType = INT64
) -> _Weights:
    """Checks and prepares a layer's weights. `order` puts the stored axes in the order that `ops.linear` takes.

    `sum_type` is for int16 data.
    """
    allowed = ("float32", "int8") if x.dtype == FLOAT32 else ("int8" if x.dtype == INT16 else x.dtype.name,)
    require(f"the type of weights for {x.dtype} data", w.dtype.name, *allowed)
    if x.dtype == INT16 and bias:
        require(f"the type of the bias for {sum_type} sums", bias.dtype.name, "int32", sum_type.name)
    moved = mv.transpose(w, order)
    if bias and bias.size != moved.shape[-1]:
        raise InputError(f"its bias has {bias.size} values for {moved.shape[-1]} channels")
    if not own.is_8_bit:
        return _Weights(moved, np.ones(1, FLOAT32), bias)
    scales, zero_points = own.per_channel(w.shape, order[-1])
    if zero_points.any():
        if x.dtype != w.dtype or scales.size > 1:
            raise NotSupported("per-channel weights, and those for float32 or int16 data, must have a zero point of 0")
        moved = quantised.centred(moved, int(zero_points[0]))
    if moved.is_static:
        values = static_value(moved).astype(INT16)
        moved = constant(values, INT8 if np.array_equal(values, values.astype(INT8)) else INT16)
    return _Weights(moved, scales, bias, x.dtype == INT16 and sum_type == INT64)


def _factors(own: Encoding, weights: _Weights, out: Encoding) -> Array:
    """Returns the factors that rescale the sums to output codes."""
    require(f"the type of its result for {own.dtype} data", out.dtype.name, own.dtype.name)
    return np.asarray(float(own.scale) * weights.scales.astype(FLOAT64) / float(out.scale))


def _convolve(
    x: Node, w: _Weights, window: Window, pads: mv.Pads, own: Encoding, out: Encoding, activation: str, kind: str
) -> Node:
    groups = x.shape[-1] // w.node.shape[-2]
    if w.is_wide:
        return w.wide_codes(wide_products.conv(x, w.node, window, pads, groups), own, out, activation, 3)
    if not own.is_code:
        is_hybrid = w.node.dtype != x.dtype
        sums = _hybrid_conv(x, w, window, pads, kind) if is_hybrid else linear.conv(x, w.node, window, pads, groups)
        return activate(w.biased(sums), activation)
    sums = w.biased(quantised.conv(x, own.zero_point, w.node, window, pads, groups))
    factors, span = fixed_point(_factors(own, w, out)), out.span(activation_bounds(activation))
    return requantise(sums, factors, out.zero_point, span, out.dtype, w.bound(own, 3))


def _hybrid_conv(x: Node, w: _Weights, window: Window, pads: mv.Pads, kind: str) -> Node:
    """Convolves floats with int8 weights.

    Each image gets one scale, and is padded first, as zeros become the zero point.
    """
    groups = x.shape[-1] // w.node.shape[-2]
    is_asymmetric = kind != "dense" or groups > 1 or len(set(w.scales)) > 1
    codes, scale, zero_point = hybrid.quantise(mv.pad(x, [(0, 0), *pads, (0, 0)]), [1, 2, 3], is_asymmetric)
    sums = quantised.conv(codes, 0, w.node, window, [(0, 0)] * 2, groups)
    if zero_point:
        sums = apply(lambda s, z, t: s - z * t, sums, zero_point, reduce("add", cast(w.node, INT32), [0, 1, 2]))
    if kind == "dense" and is_asymmetric:  # the order decides the last bit, and with it a code in the next layer
        return apply(lambda s, a, b: expr.cast(s, FLOAT32) * b * a, sums, scale, constant(w.scales))
    return apply(lambda s, a, b: expr.cast(s, FLOAT32) * (a * b), sums, scale, constant(w.scales))


def _conv(
    kind: str,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    ins: Encodings,
    out: Encoding,
    padding: str,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: str,
    sum_type: DType = INT64,
) -> Node:
    weights = _weights(x, w, bias, ins[1], (1, 2, 0, 3) if kind == "depthwise" else (1, 2, 3, 0), sum_type)
    window = linear.window(w.shape[1:3], (stride_h, stride_w), (dilation_h_factor, dilation_w_factor))
    return _convolve(x, weights, window, pads_for(padding, x, window), ins[0], out, fused_activation_function, kind)


def _transpose_conv(
    shape: Node,
    w: Node,
    x: Node,
    bias: Node | None = None,
    *,
    ins: Encodings,
    out: Encoding,
    padding: str,
    stride_h: int,
    stride_w: int,
    fused_activation_function: str,
    sum_type: DType = INT64,
) -> Node:
    weights, own = _weights(x, w, bias, ins[1], (1, 2, 3, 0), sum_type), ins[2]
    result = placeholder(known_ints(shape, "output shape"), x.dtype)
    window, phases = linear.window(w.shape[1:3], (stride_h, stride_w)), stride_h * stride_w
    more, crops = [], []
    for axis, (before, _) in enumerate(pads_for(padding, result, window)):
        stride = window.strides[axis]
        spare = (x.shape[axis + 1] - 1) * stride + window.size[axis] - before - result.shape[axis + 1]
        extra = max(-(spare // stride), 0)  # inputs of zero, for the outputs that get only the bias
        more.append((0, extra))
        crops.append((before, spare + extra * stride))

    def convolve(x: Node, by_phase: Node, taps: Window, pads: mv.Pads, _: int) -> Node:
        scales = np.tile(weights.scales, phases if weights.scales.size > 1 else 1)
        tiled = _Weights(by_phase, scales, bias and mv.tile(bias, [phases]), weights.is_wide)
        return _convolve(x, tiled, taps, pads, own, out, fused_activation_function, "transposed")

    padded = mv.pad(x, [(0, 0), *more, (0, 0)], own.zero_point if own.is_8_bit else 0)
    if weights.node.dtype == FLOAT32:
        return activate(
            weights.biased(linear.conv_transpose(padded, weights.node, window, crops)), fused_activation_function
        )
    return linear.conv_transpose(padded, weights.node, window, crops, convolve=convolve)


def _transpose_bias(
    x: Node, w: Node, bias: Node, *, ins: Encodings, out: Encoding, padding: str, stride_h: int, stride_w: int
) -> Node:
    """Converts MediaPipe's Convolution2DTransposeBias, which computes its result's shape itself."""
    require("padding", padding, "SAME", "VALID")
    require("the type of its weights", w.dtype.name, "float32")
    axes = list(zip(x.shape[1:3], w.shape[1:3], (stride_h, stride_w), strict=True))
    if padding == "SAME" and any(n % stride or size < stride for n, size, stride in axes):
        raise InputError(
            "SAME padding needs extents that the strides divide, and a window as large as they are; "
            "otherwise MediaPipe's kernel and XNNPACK disagree"
        )
    extents = [(n - 1) * stride + (stride if padding == "SAME" else size) for n, size, stride in axes]
    convert = partial(_transpose_conv, padding=padding, stride_h=stride_h, stride_w=stride_w)
    shape = constant(np.array([x.shape[0], *extents, w.shape[0]]))
    return convert(shape, w, x, bias, ins=[out, ins[1], ins[0]], out=out, fused_activation_function="NONE")


def _fully_connected(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    ins: Encodings,
    out: Encoding,
    fused_activation_function: str = "NONE",
    weights_format: str = "DEFAULT",
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
    sum_type: DType = INT64,
) -> Node:
    require("weights_format", weights_format, "DEFAULT")
    weights, rows = _weights(x, w, bias, ins[1], (1, 0), sum_type), reshape(x, (-1, w.shape[1]))
    if x.dtype == INT16:
        if weights.is_wide:  # a double holds these sums exactly, and fewer processors convert int64 than int32
            sums = cast(wide_products.matmul(rows, weights.node), FLOAT64)
            sums = apply("add", sums, cast(reshape(bias, [-1]), FLOAT64)) if bias else sums
        else:
            sums = weights.biased(linear.matmul(rows, weights.node, INT32))
        steps = apply("multiply", cast(sums, FLOAT64), constant(_factors(ins[0], weights, out)))
        result = apply(lambda v: out.code(round_away(v), activation_bounds(fused_activation_function)), steps)
    elif ins[0].is_8_bit:
        sums = weights.biased(quantised.matmul(rows, ins[0].zero_point, weights.node))
        factors, bound = _factors(ins[0], weights, out), int(weights.bound(ins[0], 1).max())
        span = out.span(activation_bounds(fused_activation_function))
        result = requantise_in_double(sums, factors, out.zero_point, span, out.dtype, bound)
    else:
        result = activate(
            weights.biased(_product(rows, weights, asymmetric_quantize_inputs)), fused_activation_function
        )
    return reshape(result, (*x.shape[:-1], w.shape[0])) if keep_num_dims else result


def _batch_matmul(
    a: Node,
    b: Node,
    *,
    ins: Encodings,
    out: Encoding,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
) -> Node:
    x, w = mv.matrix_transpose(a) if adj_x else a, mv.matrix_transpose(b) if adj_y else b
    require("the number of scales of its second operand", ins[1].scales.size, 0, 1)
    if x.dtype == INT16:
        require("the zero point of its second operand", ins[1].zero_point, 0)
        require("the type of its second operand", w.dtype.name, "int16", "int8")
        weights = _Weights(w, ins[1].scales, None, is_wide=True)
        return weights.wide_codes(wide_products.matmul(x, w), ins[0], out, "NONE", 1)
    weights = _weights(x, w, None, ins[1], tuple(range(w.rank)))
    if x.dtype != w.dtype and sum(extent > 1 for extent in x.shape[:-2]) > 1:
        raise NotSupported("dynamic-range weights take one batch axis: with more, LiteRT mixes up the rows' scales")
    if not ins[0].is_8_bit:
        return _product(x, weights, asymmetric_quantize_inputs)
    sums, factor = (
        quantised.matmul(x, ins[0].zero_point, weights.node),
        fixed_point(_factors(ins[0], weights, out)),
    )
    return requantise(sums, factor, out.zero_point, out.span(), out.dtype, weights.bound(ins[0], 1))


def _product(x: Node, w: _Weights, is_asymmetric: bool) -> Node:
    return linear.matmul(x, w.node) if w.node.dtype == x.dtype else hybrid.matmul(x, w.node, w.scales, is_asymmetric)


CONVERTERS: dict[str, Converter] = {
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": partial(_conv, "dense"),
    "DEPTHWISE_CONV_2D": partial(_conv, "depthwise"),
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transpose_conv,
}
FLOAT: dict[str, Converter] = {TRANSPOSE_BIAS: _transpose_bias}
