"""Generates random ONNX graphs, in floats or quantised."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from crosskern.fuzzing.draw import MAX_SIZE, Draw, RandomModel, Window
from crosskern.fuzzing.noise_layers import noise
from crosskern.fuzzing.onnx_builder import Builder, QdqBuilder, Value
from crosskern.fuzzing.qonnx_builder import QonnxBuilder

_SMOOTH = "Sigmoid Tanh HardSigmoid HardSwish LeakyRelu Elu Selu Softplus Softsign Erf Mish Sin Cos Abs Neg Relu"


def _maybe_clamp(b: Builder, y: Value) -> Value:
    """Adds a Relu or a Clip half of the time."""
    limits = b.draw.pick((0.0, 6.0), (-1.0, 1.0))
    op = b.draw.pick("", "", "Relu", "Relu" if b.has_outliers else "Clip")
    if op == "Clip":
        return b.node(op, y, *limits)
    return b.node(op, y) if op else y


def _window_attributes(d: Draw, window: Window, x: Value, is_pool: bool = False) -> dict[str, Any] | None:
    """Draws a window's padding and returns its attributes. No pooling window lies wholly in the padding."""
    reach = window.size if is_pool else window.spans
    centred = [(n - 1) // 2 for n in reach] + [n // 2 for n in reach]
    pads = d.pick(centred, centred, [0] * len(centred), [d.between(0, n - 1) for n in reach * 2])
    padded = [n + pads[a] + pads[a + len(reach)] for a, n in enumerate(x.shape[2:])]
    if not window.fits(x.shape[2:] if is_pool else padded):
        return None
    return {"kernel_shape": window.size, "strides": window.strides, "dilations": window.dilations, "pads": pads}


def _conv(b: Builder, x: Value) -> Value | None:
    d = b.draw
    if x.rank < 3 or x.shape[1] > 1024 or not (attributes := _window_attributes(d, window := d.window(x.rank - 2), x)):
        return None
    groups = x.shape[1] if d.chance(0.15) else d.groups(x.shape[1])
    depth = x.shape[1] // groups * math.prod(window.size)
    each = d.pick(1, 1, 1, 2) if groups == x.shape[1] > 1 else -(-d.outputs(x.size // x.shape[1], depth) // groups)
    w, bias = b.weights(x, (groups * each, x.shape[1] // groups, *window.size), 0, depth)
    operands = (x, w, bias) if d.chance(0.8) else (x, w)
    return b.requantise(_maybe_clamp(b, b.node("Conv", *operands, group=groups, **attributes)))


def _block(b: Builder, x: Value) -> Value | None:
    if x.rank != 4 or not (layers := b.draw.block(x.size // x.shape[1], x.shape[1])):
        return None
    y = x
    for layer in layers:
        groups = 1 if layer.outputs else y.shape[1]
        shape = layer.outputs or groups, y.shape[1] // groups, *layer.window.size
        w, bias = b.weights(y, shape, 0, math.prod(shape[1:]))
        y = b.node("Conv", y, w, bias, group=groups, strides=layer.window.strides, pads=[layer.size // 2] * 4)
        y = b.requantise(b.node("Relu", y) if layer.is_rectified else y)
    return b.requantise(b.node("Add", x, y)) if y.shape == x.shape else y


def _local_magnitude(b: Builder, x: Value) -> Value | None:
    """Adds the root of a blur of squares, which is NaN if a sum that should be zero comes out negative."""
    if x.rank not in (3, 4) or x.shape[1] > 64:
        return None
    shape = b.draw.outputs(x.size // x.shape[1], x.shape[1] * 9), x.shape[1], *[3] * (x.rank - 2)
    w = b.normal(shape) ** 2 / math.prod(shape[1:])
    return b.node("Sqrt", b.node("Conv", b.node("Mul", x, x), w, pads=[1] * (2 * x.rank - 4)))


def _conv_transpose(b: Builder, x: Value) -> Value | None:
    d, axes = b.draw, x.rank - 2
    if axes not in (1, 2) or x.size > MAX_SIZE // 16:
        return None
    size, strides = ([d.between(1, high) for _ in range(axes)] for high in (4, 3))
    count = d.outputs(x.size // x.shape[1] * 9, depth := x.shape[1] * math.prod(size))
    w, bias = b.weights(x, (x.shape[1], count, *size), 1, depth)
    pads = [d.between(0, (k - 1) // 2) for k in size * 2]
    return b.node("ConvTranspose", x, w, bias, strides=strides, pads=pads)


def _dense(b: Builder, x: Value) -> Value | None:
    d, depth = b.draw, x.shape[-1]
    if depth > 20_000:
        return None
    count = d.outputs(x.size // depth, depth)
    if x.rank == 2 and d.chance():
        is_transposed = d.chance()
        w, bias = b.weights(x, (count, depth) if is_transposed else (depth, count), int(not is_transposed), depth)
        return b.requantise(_maybe_clamp(b, b.node("Gemm", x, w, bias, transB=int(is_transposed))))
    w, bias = b.weights(x, (depth, count), 1, depth)
    y = b.node("MatMul", x, w)
    return b.requantise(_maybe_clamp(b, b.node("Add", y, bias) if d.chance() else y))


def _product(b: Builder, x: Value) -> Value | None:
    """Adds a matrix product of two non-constant tensors, as in attention."""
    if x.rank < 2 or x.size * x.shape[-2] > 4 * MAX_SIZE or x.size // x.shape[-1] * x.shape[-2] > MAX_SIZE:
        return None
    transposed = b.node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    other = b.draw.pick(transposed, None) or b.input((x.shape[-1], b.draw.outputs(x.size // x.shape[-1], x.shape[-1])))
    return b.requantise(b.node("Mul", b.node("MatMul", x, other), 2.0 ** -(x.shape[-1].bit_length() - 1)))


def _pool(op: str, b: Builder, x: Value) -> Value | None:
    if not 3 <= x.rank <= 5:
        return None
    window = replace(b.draw.window(x.rank - 2), dilations=[1] * (x.rank - 2))
    if not (attributes := _window_attributes(b.draw, window, x, is_pool=True)):
        return None
    attributes |= {"count_include_pad": b.draw.between(0, 1)} if op == "AveragePool" else {}
    return b.requantise(b.node(op, x, **attributes), x)


def _binary(b: Builder, x: Value) -> Value:
    d, op = b.draw, b.draw.pick("Add", "Add", "Sub", "Mul", "Max", "Min")
    fitting = [
        y for y in b.tensors if y.rank == x.rank and all(m in (1, n) for m, n in zip(y.shape, x.shape, strict=True))
    ]
    other = d.pick(x, *fitting) if d.chance(0.6) else d.pick(b.input, b.parameter)(d.broadcasting(x.shape))
    if op == "Mul" and not x.coding:  # or products of products would grow without bound
        other = b.node("Sigmoid", other)
    return b.requantise(_maybe_clamp(b, b.node(op, *d.pick((x, other), (other, x)))))


def _unary(b: Builder, x: Value) -> Value:
    return b.node(b.draw.pick(*_SMOOTH.split()), x)


def _formula(b: Builder, x: Value) -> Value:
    """Adds an operator with a restricted domain, or a selection whose result is continuous."""
    op = b.draw.pick("Sqrt", "Log", "Reciprocal", "Div", "Pow", "Exp", "Where", "PRelu")
    if op == "PRelu":
        return b.node(op, x, b.parameter(b.draw.broadcasting(x.shape)))
    if op == "Where":
        return b.node(op, b.node("Greater", x, 0.0), x, b.node("Tanh", x))
    positive = b.node("Add", b.node("Abs", x), 0.5)
    if op == "Exp":
        return b.node(op, b.node("Neg", positive))
    exponent = b.draw.pick(0.5, -1.0, 0.7)
    if op == "Pow":
        return b.node(op, positive, exponent)
    return b.node(op, x, positive) if op == "Div" else b.node(op, positive)


def _normalise(b: Builder, x: Value) -> Value | None:
    d = b.draw
    op = d.pick("BatchNormalization", "BatchNormalization", "LayerNormalization", "Softmax", "LogSoftmax")
    if op.endswith("max"):
        return b.node(op, x, axis=d.between(0, x.rank - 1))
    if op == "LayerNormalization":
        return b.node(op, x, b.parameter(x.shape[-1:]), b.parameter(x.shape[-1:]), epsilon=0.1)
    if x.rank < 2:
        return None
    return b.node(op, x, *(b.parameter(x.shape[1:2]) for _ in range(3)), d.random.uniform(0.5, 4, x.shape[1]))


def _reduction(b: Builder, x: Value) -> Value | None:
    d, op = b.draw, b.draw.pick("ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceLogSumExp")
    if x.rank > 2 and d.chance(0.3):
        return b.node(d.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    axes = d.order(x.rank)[: d.between(1, x.rank)]
    if op == "ReduceSum" and math.prod(x.shape[a] for a in axes) > 32:
        return None
    return b.node(op, x, axes, keepdims=int(len(axes) == x.rank or d.chance()))


def _concat(b: Builder, x: Value) -> Value | None:
    d = b.draw
    a = d.pick(min(1, x.rank - 1), d.between(0, x.rank - 1))
    fitting = [
        y for y in b.tensors if y.rank == x.rank and y.shape[:a] + y.shape[a + 1 :] == x.shape[:a] + x.shape[a + 1 :]
    ]
    parts = [x, *(d.pick(x, *fitting) for _ in range(d.between(1, 2)))]
    if sum(y.size for y in parts) > MAX_SIZE:
        return None
    parts += [b.input((*x.shape[:a], d.between(1, 3), *x.shape[a + 1 :]))] if d.chance(0.3) else []
    return b.requantise(b.node("Concat", *(parts[n] for n in d.order(len(parts))), axis=a), x)


def _slice(b: Builder, x: Value) -> Value:
    d = b.draw
    a = d.between(0, x.rank - 1)
    low = d.between(0, (x.shape[a] - 1) // 2)
    high, step = d.between((low + x.shape[a]) // 2 + 1, x.shape[a]), d.pick(1, 1, 1, 2, 3, -1, -2)
    if low and d.chance(0.3):
        parts = [b.requantise(y, x) for y in b.nodes("Split", x, [low, x.shape[a] - low], count=2, axis=a)]
        b.tensors += parts
        return d.pick(*parts)
    start, stop = (low, high) if step > 0 else (high - 1, low - 1 - x.shape[a])
    return b.requantise(b.node("Slice", x, [start], [stop], [a], [step]), x)


def _pad(b: Builder, x: Value) -> Value | None:
    d, mode = b.draw, b.draw.pick("constant", "constant", "reflect", "edge")
    pads = [min(d.pick(0, 0, 1, 2), n - 1 if mode == "reflect" else 2) for n in x.shape * 2]
    if math.prod(n + 4 for n in x.shape) > 4 * MAX_SIZE:
        return None
    fill = d.pick(0.0, 0.0, 0.5)
    operands = (x, pads, fill) if mode == "constant" else (x, pads)
    return b.requantise(b.node("Pad", *operands, mode=mode), x)


def _move(b: Builder, x: Value) -> Value | None:
    d, op = b.draw, b.draw.pick("Transpose", "Transpose", "Reshape", "Reshape", "Gather", "Tile", "Blocks", "Resize")
    a, is_small = d.between(0, x.rank - 1), x.size <= MAX_SIZE // 4
    if op == "Transpose":
        y = b.node(op, x, perm=d.order(x.rank))
    elif op == "Reshape":
        y = b.node(op, x, d.reshaped(x.shape))
    elif op == "Gather":
        y = b.node(op, x, d.random.integers(-x.shape[a], x.shape[a], d.between(1, x.shape[a])), axis=a)
    elif op == "Tile" and is_small:
        y = b.node(op, x, [d.between(2, 3) if n == a else 1 for n in range(x.rank)])
    elif op == "Blocks" and x.rank == 4 and x.shape[1] % 4 == 0:
        y = b.node("DepthToSpace", x, blocksize=2, mode=d.pick("DCR", "CRD"))
    elif op == "Blocks" and x.rank == 4 and x.shape[2] % 2 == x.shape[3] % 2 == 0:
        y = b.node("SpaceToDepth", x, blocksize=2)
    elif op == "Resize" and x.rank == 4 and is_small:
        y = b.node(op, x, None, [1.0, 1.0, d.pick(1.0, 2.0), 2.0], mode=d.pick("nearest", "linear"))
    else:
        return None
    return b.requantise(y, x)


_Layer = Callable[[Builder, Value], Value | None]
# These are exact in a quantised graph.
_EXACT: dict[_Layer, int] = {
    _conv: 16,
    _dense: 4,
    _product: 1,
    partial(_pool, "MaxPool"): 2,
    _binary: 6,
    _concat: 2,
    _slice: 2,
    _pad: 1,
    _move: 5,
}
_INEXACT: dict[_Layer, int] = {
    _conv_transpose: 1,
    partial(_pool, "AveragePool"): 2,
    _unary: 4,
    _formula: 2,
    _local_magnitude: 1,
    _normalise: 3,
    _reduction: 2,
    noise: 1,
}


# These never saturate, so the rounding errors that an outlier causes stay in proportion to some output.
_PROPORTIONAL: dict[_Layer, int] = {
    _conv: 16,
    _conv_transpose: 3,
    _dense: 2,
    partial(_pool, "MaxPool"): 1,
    partial(_pool, "AveragePool"): 1,
    _local_magnitude: 1,
    _concat: 1,
    _pad: 1,
}


def _graph(b: Builder, layers: dict[_Layer, int]) -> RandomModel:
    d = b.draw
    if not d.is_network and d.chance(0.25):
        x = b.input(d.matrix())
        layers = layers | {_conv: 1, _dense: 16}
    else:
        layers = layers | {_block: 150 if d.is_network else 0}
        batch, *extents, channels = shape = d.image(2 if d.is_network else d.pick(1, 2, 2, 2, 2, 2, 2, 3))
        if d.chance(0.3):  # as a model from TensorFlow has it
            x = b.requantise(b.node("Transpose", x := b.input(shape), perm=[0, x.rank - 1, *range(1, x.rank - 1)]), x)
        else:
            x = b.input((batch, channels, *extents))
    b.tensors.append(x)
    return b.finish(d.grow(b.tensors, {partial(layer, b): weight for layer, weight in layers.items()}))


def float_graph(draw: Draw) -> RandomModel:
    has_outliers = draw.chance(0.15)
    return _graph(Builder(draw, has_outliers), _PROPORTIONAL if has_outliers else _EXACT | _INEXACT)


def qdq_graph(draw: Draw) -> RandomModel:
    return _graph(QdqBuilder(draw), _EXACT)


def qonnx_graph(draw: Draw) -> RandomModel:
    return _graph(QonnxBuilder(draw), _EXACT)
