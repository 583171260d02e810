"""Generates random graphs of the operators that ONNX Runtime's quantisers write.

The tensors are codes with arbitrary scales, so only the very roundings of ONNX Runtime give equal results. A layer that
sums floats comes last, where its rounding errors cannot change a code.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from crosskern.fuzzing.draw import MAX_SIZE, Draw, RandomModel
from crosskern.fuzzing.onnx_builder import Builder, Value
from crosskern.ir.dtypes import FLOAT32, INT8, INT16, UINT8, UINT16, Array, Shape

_Coding = tuple[Array, Array]


class _Codes(Builder):
    """Builds a graph whose tensors are all int8 or all uint8, and stand for values near 1."""

    def __init__(self, draw: Draw) -> None:
        super().__init__(draw)
        self.dtype = draw.pick(INT8, UINT8)
        self.lowest = np.array(np.iinfo(self.dtype).min, self.dtype)

    def coding(self) -> _Coding:
        zero_point = self.draw.pick(0, 128, self.draw.between(60, 200), self.draw.between(60, 200)) + int(self.lowest)
        return np.array(self.draw.random.uniform(0.015, 0.05), FLOAT32), np.array(zero_point, self.dtype)

    def input(self, shape: Shape) -> Value:
        return self.quantised(super().input(shape))

    def quantised(self, x: Value) -> Value:
        return replace(self.node("QuantizeLinear", x, *(coding := self.coding())), coding=coding)

    def real(self, x: Value) -> Value:
        return self.node("DequantizeLinear", *_coded(x))

    def layer(self, op: str, shape: Shape, *operands: Any, coding: _Coding | None = None, **attributes: Any) -> Value:
        """Adds an operator whose last operands are the scale and the zero point of its result."""
        coding = coding or self.coding()
        return replace(self.contrib(op, shape, self.dtype, *operands, *coding, **attributes), coding=coding)

    def coded_weights(self, shape: Shape, each: Shape, depth: int) -> tuple[Array, Array, Array]:
        """Returns codes, with scales and zero points of shape `each`, for outputs that sum `depth` products."""
        scale = self.draw.random.uniform(0.5, 1.5, each) / (74 * math.sqrt(depth))
        return self.draw.random.integers(-128, 128, shape, np.int8), np.asarray(scale), np.zeros(each, np.int8)

    def bias(self, count: int) -> Array:
        return self.draw.random.integers(-9000, 9000, count, np.int32)


def _coded(x: Value) -> tuple[Value, Array, Array]:
    assert x.coding
    return x, *x.coding


def _transposed(b: _Codes, x: Value, *order: int) -> Value:
    return replace(b.node("Transpose", x, perm=order), coding=x.coding)


def _in_layout(b: _Codes, x: Value, shape: Shape, is_last: bool, layer: Callable[[Value, Shape], Value]) -> Value:
    """Adds a layer whose result has this shape, between transposes if it takes the channels last."""
    if not is_last:
        return layer(x, shape)
    y = layer(_transposed(b, x, 0, *range(2, x.rank), 1), (shape[0], *shape[2:], shape[1]))
    return _transposed(b, y, 0, x.rank - 1, *range(1, x.rank - 1))


def _window(d: Draw, x: Value, is_pool: bool) -> tuple[dict[str, Any], list[int]] | None:
    """Draws a window's attributes, and returns them with the extents of its result."""
    window = d.window(x.rank - 2)
    window = replace(window, dilations=[1] * (x.rank - 2)) if is_pool else window
    if x.rank < 3 or not window.fits(x.shape[2:]):
        return None
    pads = [d.between(0, n // 2) for n in window.size * 2]
    extents = window.over([n + sum(pads[a :: x.rank - 2]) for a, n in enumerate(x.shape[2:])], is_same=False)
    attributes = {"kernel_shape": window.size, "strides": window.strides, "pads": pads}
    return attributes if is_pool else attributes | {"dilations": window.dilations}, extents


def _conv(b: _Codes, x: Value) -> Value | None:
    if not (window := _window(d := b.draw, x, is_pool=False)):
        return None
    (attributes, extents), coding, is_last = window, b.coding(), d.chance()
    groups = x.shape[1] if d.chance(0.2) else 1
    depth = x.shape[1] // groups * math.prod(attributes["kernel_shape"])
    count = groups if groups > 1 else d.outputs(x.size // x.shape[1], depth)
    w = b.coded_weights((count, x.shape[1] // groups, *attributes["kernel_shape"]), d.pick((), (count,)), depth)
    if d.chance(0.25):  # as `quantize_dynamic` writes it
        codes, scale, zero_point = b.nodes("DynamicQuantizeLinear", b.real(x), count=3)
        sums = b.node(
            "Cast", b.node("ConvInteger", codes, w[0], zero_point, group=groups, **attributes), to=TensorProto.FLOAT
        )
        return b.quantised(b.node("Mul", sums, b.node("Mul", scale, w[1].mean())))

    def layer(x: Value, shape: Shape) -> Value:
        operands = *_coded(x), *w, *coding, b.bias(count)
        y = b.contrib("QLinearConv", shape, b.dtype, *operands, group=groups, channels_last=int(is_last), **attributes)
        return replace(y, coding=coding)

    return _in_layout(b, x, (x.shape[0], count, *extents), is_last, layer)


def _pool(b: _Codes, x: Value) -> Value | None:
    if not (window := _window(d := b.draw, x, is_pool=True)):
        return None
    (attributes, extents), op = window, d.pick("NhwcMaxPool", "QLinearAveragePool", "QLinearGlobalAveragePool")
    is_last = op == "NhwcMaxPool" or d.chance()

    def layer(x: Value, shape: Shape) -> Value:
        if op == "NhwcMaxPool":
            return replace(b.contrib(op, shape, b.dtype, x, **attributes), coding=x.coding)
        own = {} if "Global" in op else attributes | {"count_include_pad": d.between(0, 1)}
        return b.layer(op, shape, *_coded(x), coding=d.pick(x.coding, None), channels_last=int(is_last), **own)

    return _in_layout(b, x, (*x.shape[:2], *([1] * len(extents) if "Global" in op else extents)), is_last, layer)


def _resize(b: _Codes, x: Value) -> Value | None:
    if x.rank != 4 or x.size > MAX_SIZE // 8:
        return None
    d, shape = b.draw, (*x.shape[:2], *(b.draw.between(-(-n // 2), 2 * n + 1) for n in x.shape[2:]))
    mode = d.pick("half_pixel", "align_corners", "asymmetric")

    def layer(x: Value, shape: Shape) -> Value:
        y = b.node("Resize", x, None, None, shape, mode="linear", coordinate_transformation_mode=mode)
        return replace(y, coding=x.coding)

    return _in_layout(b, x, shape, d.chance(), layer)


def _matrix(b: _Codes, x: Value) -> Value:
    return replace(b.node("Reshape", x, [-1, x.shape[-1]]), coding=x.coding)


def _dense(b: _Codes, x: Value) -> Value:
    d, x = b.draw, _matrix(b, x)
    (rows, depth), op = x.shape, d.pick("QGemm", "QGemm", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
    count = d.outputs(rows, depth)
    w, scale, zero_point = b.coded_weights((depth, count), d.pick((), (count,)), depth)
    if op == "QGemm":
        flips = d.between(0, 1)
        return b.layer(
            op, (rows, count), *_coded(x), w.T if flips else w, scale, zero_point, b.bias(count), transB=flips
        )
    if op == "DynamicQuantizeMatMul":
        return b.quantised(b.contrib(op, (rows, count), FLOAT32, b.real(x), w, scale, zero_point))
    _, x_scale, x_zero = _coded(x)
    return b.quantised(b.contrib(op, (rows, count), FLOAT32, x, w, x_scale, scale, x_zero, zero_point))


def _partner(b: _Codes, x: Value) -> Value:
    """Draws a tensor that broadcasts to `x`: an earlier one, a new input or a constant."""
    d, shape = b.draw, b.draw.broadcasting(x.shape)
    if d.chance(0.5):
        return d.pick(x, *(y for y in b.tensors if y.shape == x.shape))
    if d.chance():
        return b.input(shape)
    return replace(b.constant(d.random.integers(0, 256, shape, np.uint8).view(b.dtype)), coding=b.coding())


def _binary(b: _Codes, x: Value) -> Value:
    op, other = b.draw.pick("QLinearAdd", "QLinearAdd", "QLinearMul", "QLinearWhere"), _partner(b, x)
    first, second = b.draw.pick((x, other), (other, x))
    condition = [b.normal(b.draw.broadcasting(x.shape)) > 0] if op == "QLinearWhere" else []
    return b.layer(op, x.shape, *condition, *_coded(first), *_coded(second))


def _activation(b: _Codes, x: Value) -> Value:
    if b.draw.chance():
        return b.layer("QLinearLeakyRelu", x.shape, *_coded(x), alpha=b.draw.pick(0.01, 0.1, 0.2))
    return b.layer("QLinearSigmoid", x.shape, *_coded(x), coding=(np.array(1 / 255, FLOAT32), b.lowest))


def _concat(b: _Codes, x: Value) -> Value | None:
    if x.size > MAX_SIZE // 2:
        return None
    d, axis = b.draw, b.draw.between(0, x.rank - 1)
    other, coding = d.pick(x, *(y for y in b.tensors if y.shape == x.shape)), d.pick(x.coding, None) or b.coding()
    shape = (*x.shape[:axis], 2 * x.shape[axis], *x.shape[axis + 1 :])
    y = b.contrib("QLinearConcat", shape, b.dtype, *coding, *_coded(x), *_coded(other), axis=axis)
    return replace(y, coding=coding)


def _sixteen_bits(b: _Codes, x: Value) -> Value:
    dtype = b.draw.pick(INT16, UINT16)
    coding = b.draw.random.uniform(5e-5, 2e-4), np.array(np.iinfo(dtype).min + b.draw.between(20_000, 40_000), dtype)
    codes = b.contrib("QuantizeLinear", x.shape, dtype, b.real(x), *coding)
    return b.quantised(b.contrib("DequantizeLinear", x.shape, FLOAT32, codes, *coding))


def _softmax(b: _Codes, x: Value) -> Value:
    """The order of its sum moves about one code in a million, so it is given only a few."""
    few = replace(b.node("Slice", _matrix(b, x), [0, 0], [3, 33]), coding=x.coding)
    attributes = {"axis": b.draw.between(0, 1), "opset": b.draw.pick(11, 13)}
    return b.layer(
        "QLinearSoftmax", few.shape, *_coded(few), coding=(np.array(1 / 256, FLOAT32), b.lowest), **attributes
    )


def _tokens(b: _Codes, x: Value) -> Value:
    """A few rows, as `[1, rows, features]`."""
    return replace(b.node("Unsqueeze", b.node("Slice", _matrix(b, x), [0], [20]), [0]), coding=x.coding)


def _lstm(b: _Codes, x: Value) -> Value:
    """It takes one step, since a later one would quantise a state that has rounding errors."""
    x, hidden = b.real(_tokens(b, x)), b.draw.pick(1, 5, 16, 33)
    each, state = b.draw.pick((1,), (1, 4 * hidden)), (1, x.shape[1], hidden)
    (w, *w_coding), (r, *r_coding) = (b.coded_weights((1, n, 4 * hidden), each, n) for n in (x.shape[2], hidden))
    operands = x, w, r, b.normal((1, 8 * hidden)), None, b.real(b.input(state)), b.normal(state), None
    return b.contrib("DynamicQuantizeLSTM", (1, *state), FLOAT32, *operands, *w_coding, *r_coding, hidden_size=hidden)


def _attention(b: _Codes, x: Value) -> Value:
    (x, x_scale, x_zero), heads = _coded(_tokens(b, x)), b.draw.between(1, 3)
    if b.dtype == INT8:  # ONNX Runtime's kernel takes only uint8
        x = b.node("QuantizeLinear", b.real(x), x_scale, x_zero := np.array(128, UINT8))
    width = heads * b.draw.pick(4, 8, 17)
    w, scale, zero_point = b.coded_weights((x.shape[2], 3 * width), b.draw.pick((), (3 * width,)), 16 * x.shape[2])
    operands = x, w, b.normal((3 * width,)), x_scale, scale, None, x_zero, zero_point
    attributes = {"num_heads": heads, "unidirectional": b.draw.between(0, 1)}
    return b.contrib("QAttention", (*x.shape[:2], width), FLOAT32, *operands, **attributes)


def _bnb4(b: _Codes, x: Value) -> Value:
    d, x = b.draw, b.real(_tokens(b, x))
    depth, count, block = x.shape[2], d.channels(), d.pick(16, 64)
    packed = d.random.integers(0, 256, -(-depth * count // 2), np.uint8)
    largest = d.random.uniform(0.5, 1, -(-depth * count // block)) / math.sqrt(depth)
    attributes = {"K": depth, "N": count, "block_size": block, "quant_type": d.between(0, 1)}
    return b.contrib("MatMulBnb4", (*x.shape[:2], count), FLOAT32, x, packed, largest, **attributes)


_LAYERS: dict[Callable[[_Codes, Value], Value | None], int] = {
    _conv: 8,
    _pool: 4,
    _resize: 2,
    _dense: 2,
    _binary: 6,
    _activation: 2,
    _concat: 2,
    _sixteen_bits: 1,
}
_LAST_LAYERS = (_softmax, _lstm, _attention, _bnb4)


def qoperator_graph(draw: Draw) -> RandomModel:
    b = _Codes(draw)
    batch, *extents, channels = draw.image(draw.pick(1, 2, 2, 2, 2))
    b.tensors.append(b.input((batch, channels, *extents)))
    ends = draw.grow(b.tensors, {partial(layer, b): weight for layer, weight in _LAYERS.items()})
    return b.finish([*ends, draw.pick(*_LAST_LAYERS)(b, ends[-1])] if draw.chance(0.4) else ends)
