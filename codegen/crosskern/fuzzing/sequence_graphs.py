"""Generates random ONNX graphs with open dimensions, attention, recurrent layers, loops and branches.

Whatever decides a branch, a trip count or a length is read straight from an input, so rounding cannot change it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from crosskern.fuzzing.draw import Draw, RandomModel
from crosskern.fuzzing.onnx_builder import Value
from crosskern.fuzzing.sequence_builder import BOOL, FLOAT, INT64, QdqSequenceBuilder
from crosskern.fuzzing.sequence_builder import SequenceBuilder as Builder

_CHANNELS = (1, 3, 4, 8, 12, 16, 17, 24, 32, 33, 48, 64, 96)


def _like(y: Value, x: Value, label: int | None = None, channels: int | None = None) -> Value:
    return replace(y, shape=(x.shape[0], x.shape[1] if label is None else label, channels or x.shape[2]))


def _extent(b: Builder, x: Value, axis: int) -> Value:
    return b.node("Gather", b.node("Shape", x), axis)


def _sample(b: Builder) -> Value:
    """One value of the first input, as a scalar."""
    return b.node("Gather", b.node("Reshape", b.tensors[0], [-1]), b.draw.pick(0, -1))


def _dense(b: Builder, x: Value, channels: int | None = None) -> Value:
    d, depth, count = b.draw, x.shape[2], channels or b.draw.pick(*_CHANNELS)
    w, bias = b.weights(x, (depth, count), 1, depth)
    if not x.coding and d.chance(0.15):
        w = b.node("DequantizeLinear", d.random.integers(-127, 128, w.shape, np.int8), [0.01 / depth**0.5] * count)
    y = b.node("MatMul", x, w)
    return _like(b.requantise(b.node("Add", y, bias) if d.chance() else y), x, None, count)


def _window(b: Builder, x: Value) -> Value:
    """Adds a convolution or a pooling along the steps, in one dimension or in two."""
    d, size, stride = b.draw, b.draw.pick(1, 2, 3, 3, 5), b.draw.pick(1, 1, 2, 3)
    width = d.pick(1, 1, *(n for n in (2, 4, 8) if x.shape[2] % n == 0))
    channels, window = x.shape[2] // width, [size, *[d.pick(1, 3)] * (width > 1)]
    y = b.node("Reshape", x, [0, 0, width, channels]) if width > 1 else x
    y = b.requantise(b.node("Transpose", y, perm=[0, 1 + len(window), *range(1, 1 + len(window))]), x)
    pads = [d.pick(size // 2, size - 1), *(n // 2 for n in window[1:])]
    attributes = {"strides": [stride, 1][: len(window)], "pads": [*pads, size - 1 - pads[0], *pads[1:]]}
    if d.chance(0.25):
        y = b.requantise(b.node("MaxPool", y, kernel_shape=window, **attributes), x)
    else:
        groups = d.pick(1, 1, channels)
        depth, channels = channels // groups, channels if groups > 1 else d.pick(*_CHANNELS[:9])
        w, bias = b.weights(y, (channels, depth, *window), 0, depth * math.prod(window))
        y = b.requantise(b.node("Relu", b.node("Conv", y, w, bias, group=groups, **attributes)))
    z = b.node("Reshape", b.node("Transpose", y, perm=[0, *range(2, 2 + len(window)), 1]), [0, 0, width * channels])
    return _like(b.requantise(z, y), x, None if stride == 1 else b.label(), width * channels)


def _binary(b: Builder, x: Value) -> Value:
    d, fitting = b.draw, [y for y in b.tensors if y.shape == x.shape]
    other = d.pick(x, *fitting) if d.chance(0.7) else b.parameter(x.shape[2:])
    return b.requantise(b.node(d.pick("Add", "Sub", "Max"), x, other))


def _move(b: Builder, x: Value) -> Value:
    """Changes the number of steps, but never to 0."""
    d = b.draw
    match d.pick("Concat", "Slice", "Pad"):
        case "Concat":
            y = b.node("Concat", x, d.pick(x, *(y for y in b.tensors if y.shape[::2] == x.shape[::2])), axis=1)
        case "Slice":
            far, count = 2**40, d.between(1, 9)
            start, stop, step = d.pick((-count, far, 1), (0, count, 1), (0, far, 2), (-1, -far, -1), (-1, -far, -3))
            y = b.node("Slice", x, [start], [stop], [1], [step])
        case _:
            y = b.node("Pad", x, [0, d.between(0, 3), 0, 0, d.between(0, 3), 0])
    return _like(b.requantise(y, x), x, b.label())


def _unary(b: Builder, x: Value) -> Value:
    return b.node(b.draw.pick("Sigmoid", "Tanh", "Erf", "Relu", "Softplus", "Abs"), x)


def _normalise(b: Builder, x: Value) -> Value:
    d, axis = b.draw, b.draw.between(1, 2)
    match d.pick("layer", "rms", "soft", "centre", "running", "positions"):
        case "layer":
            return b.node("LayerNormalization", x, b.parameter(x.shape[2:]), b.parameter(x.shape[2:]), epsilon=0.1)
        case "rms":
            return b.node(
                "Div", x, b.node("Sqrt", b.node("Add", b.node("ReduceMean", b.node("Mul", x, x), [axis]), 0.1))
            )
        case "soft":
            return b.node(d.pick("Softmax", "LogSoftmax"), x, axis=axis)
        case "centre":
            return b.node("Sub", x, b.node(d.pick("ReduceMean", "ReduceMax"), x, [1]))
        case "running":
            return b.node("Tanh", b.node("CumSum", b.node("Mul", x, 0.1), 1, reverse=d.between(0, 1)))
    positions = b.node("Mod", b.node("Range", 0, _extent(b, x, 1), 1), 11)
    return b.node("Add", x, b.node("Gather", b.parameter((11, x.shape[2])), positions))


def _attention(b: Builder, x: Value) -> Value:
    d, memory = b.draw, b.draw.pick(x, x, *b.tensors)
    heads, groups, depth, width = d.pick(1, 2, 3), d.pick(1, 1, 2), d.pick(4, 8, 16, 20, 32), d.pick(5, 16, 32)

    def split(y: Value, count: int, size: int, perm: list[int]) -> Value:
        z = b.node("Reshape", _dense(b, y, count * size), [0, 0, count, 1, size])
        z = b.node("Expand", z, [1, 1, 1, heads * groups // count, 1])
        return b.node("Transpose", b.node("Reshape", z, [0, 0, heads * groups, size]), perm=perm)

    q, k = split(x, heads * groups, depth, [0, 2, 1, 3]), split(memory, heads, depth, [0, 2, 3, 1])
    scores = b.node("Mul", b.node("MatMul", q, k), 1 / depth)
    if d.chance():
        rows, columns = (b.node("Range", 0, _extent(b, y, 1), 1) for y in (x, memory))
        is_seen = b.node("LessOrEqual", columns, b.node("Unsqueeze", rows, [1]))
        masks = b.node("Where", is_seen, scores, -np.inf), b.node("Add", scores, b.node("Where", is_seen, 0.0, -1e9))
        scores = d.pick(*masks)
    y = b.node("MatMul", b.node("Softmax", scores), split(memory, heads, width, [0, 2, 1, 3]))
    return _like(
        b.node("Reshape", b.node("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]), x, None, heads * groups * width
    )


def _recurrent(b: Builder, x: Value) -> Value:
    d, (op, gates) = b.draw, b.draw.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction, units = d.pick("forward", "forward", "reverse", "bidirectional"), d.pick(*_CHANNELS[:10])
    ways = 1 + (direction == "bidirectional")
    w, r = (b.normal((ways, gates * units, depth)) / math.sqrt(2 * depth) for depth in (x.shape[2], units))
    operands = b.node("Transpose", x, perm=[1, 0, 2]), w, r, b.normal((ways, 2 * gates * units)) / 2
    y, last = b.nodes(op, *operands, count=2, hidden_size=units, direction=direction)
    y = b.node("Unsqueeze", last, [0]) if (is_last := d.chance(0.25)) else y
    y = b.node("Reshape", b.node("Transpose", y, perm=[2, 0, 1, 3]), [0, 0, -1])
    return _like(y, x, b.label() if is_last else None, ways * units)


def _inner(b: Builder, x: Value) -> Value:
    """Adds a few layers that keep the shape. Their result is small, and changes less than their operand does."""
    y, layers = x, [layer for layer, weight in (_EXACT | _INEXACT).items() for _ in range(weight)]
    for _ in range(b.draw.between(1, 2)):
        z = b.draw.pick(*layers)(b, y)
        b.tensors.append(y := z or y)
    y = _dense(b, y, x.shape[2])
    y = y if y.shape == x.shape else b.node("Add", x, b.node("ReduceMean", y, [1]))
    return b.node("Tanh", b.node("Mul", y, 0.3))


def _scan(b: Builder, x: Value) -> Value | None:
    if b.depth > 1:
        return None
    first, label = b.node("ReduceMax", x, [1]), b.label()

    def step(state: Value, row: Value) -> dict[Value, int]:
        new = _inner(b, b.node("Add", state, b.node("Unsqueeze", row, [1])))
        return {new: FLOAT, replace(b.node("Squeeze", b.draw.pick(new, state), [1]), shape=row.shape): FLOAT}

    ways = {f"scan_{side}_directions": [b.draw.between(0, 1)] for side in ("input", "output")}
    body, axes = (
        b.body({_like(first, x, label): FLOAT, replace(x, shape=x.shape[::2]): FLOAT}, step),
        {"scan_input_axes": [1], "scan_output_axes": [1]},
    )
    last, rows = b.nodes("Scan", first, x, count=2, body=body, num_scan_inputs=1, **axes, **ways)
    return b.draw.pick(_like(rows, x), _like(rows, x), _like(last, x, label))


def _loop(b: Builder, x: Value) -> Value | None:
    """Carries two sequences, which may change places, and one that grows. Data may decide on its trips."""
    if b.depth > 1:
        return None
    d, scalar = b.draw, partial(Value, "", ())
    stated = b.node("Cast", b.node("Clip", b.node("Mul", b.node("Abs", _sample(b)), 4.0), 0.0, 5.0), to=INT64)
    grown, grows = _like(b.node("ReduceMean", x, [1]), x, b.label()), d.chance(0.4)
    trips: Any = d.pick(d.between(0, 5), b.node("Min", _extent(b, x, 1), 4), *([] if grows else [stated]))

    def step(trip: Value, goes_on: Value, one: Value, other: Value, rows: Value) -> dict[Value, int]:
        b.tensors += one, other
        new = _inner(b, b.node("Add", one, b.node("Mul", b.node("Cast", trip, to=FLOAT), 0.1)))
        rows = b.node("Concat", rows, b.node("ReduceMax", new, [1]), axis=1) if grows else rows
        pair = d.pick((new, one), (other, new), (new, b.node("Sub", other, one)), (new, other))
        return {d.pick(goes_on, b.node("Less", trip, stated)): BOOL, **dict.fromkeys((*pair, rows), FLOAT)}

    other = b.node("Neg", x)
    body = b.body({scalar(): INT64, scalar(): BOOL, x: FLOAT, other: FLOAT, grown: FLOAT}, step)
    starts: Any = d.pick(True, True, b.node("Less", _sample(b), 1.0))
    one, other, rows = b.nodes("Loop", trips, starts, x, other, grown, count=3, body=body)
    return _like(rows, x, b.label()) if grows else b.node("Add", _like(one, x), d.pick(one, other))


def _branch(b: Builder, x: Value) -> Value | None:
    if b.depth > 1:
        return None
    d = b.draw
    condition = d.pick(b.node("Greater", _sample(b), 0.0), b.node("Less", _extent(b, x, 1), d.between(2, 20)))
    other = d.pick(_inner, _inner, lambda _, y: y, _move)
    then, otherwise = (b.body({}, lambda side=side: {side(b, x): FLOAT}) for side in (_inner, other))
    y = b.node("If", condition, then_branch=then, else_branch=otherwise)
    return _like(y, x, b.label() if other is _move else None)


def _select(b: Builder, x: Value) -> Value | None:
    """Keeps some of the steps, perhaps none, and adds one of zeros."""
    if x.shape[1] or b.depth:
        return None
    is_kept = b.node("Greater", b.node("ReduceMax", b.sequence(1), [0, 2], keepdims=0), b.draw.pick(0.0, 1.0, 9.0))
    if b.draw.chance():
        y = b.node("Compress", x, is_kept, axis=1)
    else:
        y = b.node("Gather", x, b.node("Squeeze", b.node("NonZero", is_kept), [0]), axis=1)
    return _like(b.node("Pad", y, [0, 0, 0, 0, 1, 0]), x, b.label())


_Layer = Callable[[Builder, Value], Value | None]
_EXACT: dict[_Layer, int] = {_dense: 4, _window: 4, _binary: 2, _move: 2}  # also in a quantised graph
_INEXACT: dict[_Layer, int] = {
    _unary: 1,
    _normalise: 4,
    _attention: 3,
    _recurrent: 3,
    _scan: 2,
    _loop: 3,
    _branch: 3,
    _select: 1,
}


def sequence_graph(draw: Draw) -> RandomModel:
    b, layers = (QdqSequenceBuilder(draw), _EXACT) if draw.chance(0.15) else (Builder(draw), _EXACT | _INEXACT)
    b.tensors.append(b.sequence(draw.pick(*_CHANNELS)))
    return b.finish(draw.grow(b.tensors, {partial(layer, b): weight for layer, weight in layers.items()}, 5))
