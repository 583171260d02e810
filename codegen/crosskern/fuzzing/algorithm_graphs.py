"""Generates random ONNX graphs that sort, scatter, transform and suppress, at open sizes.

Whatever decides an order or a position is read straight from an input, so rounding cannot change it.
"""

import numpy as np

from crosskern.fuzzing.draw import Draw, RandomModel
from crosskern.fuzzing.onnx_builder import Value
from crosskern.fuzzing.sequence_builder import FLOAT, INT64
from crosskern.fuzzing.sequence_builder import SequenceBuilder as Builder

_REDUCTIONS = ("none", "add", "mul", "max", "min")


def _keys(b: Builder, channels: int) -> Value:
    """Whole numbers, with many ties or few."""
    return b.node("Round", b.node("Mul", b.sequence(channels), b.draw.pick(1.0, 4.0, 100.0)))


def _positions(b: Builder, channels: int, extent: Value | int) -> Value:
    return b.node("Mod", b.node("Cast", _keys(b, channels), to=INT64), extent)


def _steps(b: Builder, x: Value) -> Value:
    return b.node("Gather", b.node("Shape", x), [1])


def _top(b: Builder) -> Value:
    d, channels = b.draw, b.draw.pick(b.draw.channels(), b.draw.between(60, 3000))
    x, axis = _keys(b, channels), d.pick(1, 2, 2)
    count = d.pick(1, min(5, channels), d.between(1, channels), channels)
    k = b.node("Min", _steps(b, x), [count]) if axis == 1 else [count]
    x = b.node("Cast", x, to=d.pick(FLOAT, FLOAT, INT64))
    values, indices = b.nodes("TopK", x, k, count=2, axis=axis, largest=d.between(0, 1))
    return b.node("Concat", *(b.node("Cast", y, to=FLOAT) for y in (values, indices)), axis=0)


def _scatter_elements(b: Builder) -> Value:
    d, x = b.draw, b.sequence(channels := b.draw.channels())
    positions, updates = _positions(b, count := d.channels(), channels), b.node("Tanh", b.sequence(count))
    return b.node("ScatterElements", x, positions, updates, axis=2, reduction=d.pick(*_REDUCTIONS))


def _scatter_rows(b: Builder) -> Value:
    x = b.sequence(b.draw.channels())
    rows = b.node("Transpose", x, perm=[1, 0, 2])
    positions, updates = b.node("Gather", _positions(b, 1, _steps(b, x)), 0), b.node("Sin", rows)
    return b.node("ScatterND", rows, positions, updates, reduction=b.draw.pick(*_REDUCTIONS))


def _length(d: Draw) -> int:
    return d.pick(2 ** d.between(0, 9), 2 ** d.between(0, 9), d.between(1, 150), d.pick(60, 96, 200, 400))


def _dft(b: Builder) -> Value:
    d, parts, length = b.draw, b.draw.between(1, 2), _length(b.draw)
    samples, is_inverse = d.pick(length, d.between(1, length)), d.chance(0.3)
    x = b.node("Reshape", b.sequence(samples * parts), [0, 0, samples, parts])
    onesided = parts == 1 and not is_inverse and d.chance()
    y = b.node("DFT", x, length, axis=2, inverse=int(is_inverse), onesided=int(onesided))
    return b.node("Mul", y, 0.1 * (1 if is_inverse else samples**-0.5))


def _stft(b: Builder) -> Value:
    d, length = b.draw, _length(b.draw)
    signal = b.node("Pad", b.node("Reshape", b.sequence(d.channels()), [0, -1, 1]), [0, length, 0, 0, 0, 0])
    window = 0.1 * np.hamming(length) / length**0.5
    return b.node("STFT", signal, d.between(-(-length // 4), length), window, length, onesided=d.between(0, 1))


def _suppression(b: Builder) -> Value:
    d = b.draw
    boxes, scores = _keys(b, 4), b.node("Transpose", _keys(b, d.between(1, 5)), perm=[0, 2, 1])
    limits = [d.pick(1, 5, 2**62)], [d.pick(0.0, 0.1, 0.5)], [d.pick(-1e9, 0.0, 2.0)]
    picks = b.node("NonMaxSuppression", boxes, scores, *limits, center_point_box=d.between(0, 1))
    return b.node("Pad", b.node("Cast", picks, to=FLOAT), [1, 0, 0, 0])


def algorithm_graph(draw: Draw) -> RandomModel:
    b, layers = Builder(draw), (_top, _scatter_elements, _scatter_rows, _dft, _stft, _suppression)
    return b.finish([draw.pick(*layers)(b) for _ in range(draw.between(1, 3))])
