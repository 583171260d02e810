"""Generates random ONNX graphs of sequences, from ONNX Runtime's fused operators and some rare standard ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from crosskern.fuzzing.draw import Draw, RandomModel
from crosskern.fuzzing.onnx_builder import Value
from crosskern.fuzzing.sequence_builder import FLOAT, SequenceBuilder

_DOMAIN = "com.microsoft"
_CHANNELS = (2, 3, 8, 12, 16, 17, 32, 40, 64)
_ACTIVATIONS = {"Relu": (), "Tanh": (), "Sigmoid": (), "LeakyRelu": (0.1,), "HardSigmoid": (0.2, 0.5)}


class _Builder(SequenceBuilder):
    def fused(self, op: str, *operands: Any, channels: int | None = None, **attributes: Any) -> Value:
        """Adds one of ONNX Runtime's own operators, whose result is a sequence like its first operand."""
        y = self.nodes(op, *operands, count=1, domain=_DOMAIN, **attributes)[0]
        return _with_channels(y, y, channels or y.shape[2])

    def integers(self, limit: int) -> Value:
        """An input with a number below `limit` for each step."""
        return self._feed(self.draw.random.integers(0, limit, (self.batch, self.steps), np.int32))

    def finish(self, outputs: list[Value]) -> RandomModel:
        drawn = super().finish(outputs)
        model = onnx.ModelProto.FromString(drawn.content)
        model.opset_import.add(domain=_DOMAIN, version=1)
        return replace(drawn, content=model.SerializeToString())


def _with_channels(y: Value, like: Value, channels: int) -> Value:
    return replace(y, shape=(like.shape[0], 0, channels))


def _matmul(b: _Builder, x: Value, channels: int | None = None) -> Value:
    d, depth, count = b.draw, x.shape[2], channels or b.draw.pick(*_CHANNELS)
    flags = {"transA": d.between(0, 1), "transB": d.between(0, 1)}
    w, _ = b.weights(x, (count, depth) if flags["transB"] else (depth, count), 0, depth)
    x = b.node("Transpose", x, perm=[0, 2, 1]) if flags["transA"] else x
    return b.fused("FusedMatMul", x, w, channels=count, alpha=d.pick(1.0, 0.3), **flags)


def _gemm(b: _Builder, x: Value) -> Value:
    depth, count, activation = x.shape[2], b.draw.pick(*_CHANNELS), b.draw.pick(*_ACTIVATIONS)
    parameters: dict[str, Any] = dict(
        zip(("activation_alpha", "activation_beta"), _ACTIVATIONS[activation], strict=False)
    )
    rows, weights = b.node("Reshape", x, [-1, depth]), b.weights(x, (depth, count), 1, depth)
    y = b.fused("FusedGemm", rows, *weights, activation=activation, **parameters)
    return _with_channels(b.node("Reshape", y, b.node("Concat", b.node("Shape", x, end=2), [count], axis=0)), x, count)


def _conv(b: _Builder, x: Value) -> Value:
    d, channels = b.draw, x.shape[2]
    size, groups, activation = d.pick(1, 3, 5), d.pick(1, 1, channels), d.pick(*_ACTIVATIONS)
    image = b.node("Transpose", x, perm=[0, 2, 1])
    operands = image, *b.weights(x, (channels, channels // groups, size), 0, channels // groups * size), image
    attributes: dict[str, Any] = {
        "activation": activation,
        "activation_params": _ACTIVATIONS[activation] or None,
        "group": groups,
    }
    y = b.fused("FusedConv", *operands[: d.between(2, 4)], pads=[size // 2] * 2, **attributes)
    return b.node("Transpose", y, perm=[0, 2, 1])


def _gelu(b: _Builder, x: Value) -> Value:
    op, has_bias = b.draw.pick(("Gelu", False), ("QuickGelu", False), ("BiasGelu", True), ("FastGelu", b.draw.chance()))
    return b.fused(op, x, b.parameter(x.shape[2:])) if has_bias else b.fused(op, x)


def _skip_norm(b: _Builder, x: Value) -> Value:
    skip = b.draw.pick(*(y for y in b.tensors if y.shape == x.shape))
    vectors = [b.parameter(x.shape[2:]) for _ in range(b.draw.between(1, 3))]
    return b.fused("SkipLayerNormalization", x, skip, *vectors, epsilon=0.1)


def _attention(b: _Builder, x: Value) -> Value:
    d, depth = b.draw, x.shape[2]
    width = (heads := d.between(1, 3)) * d.pick(4, 8, 16, 20)
    attributes: dict[str, Any] = {"num_heads": heads, "unidirectional": d.between(0, 1), "scale": d.pick(None, 0.1)}
    mask = None
    if d.chance(0.7):  # a query that sees only padding would have its scores rounded by the usual -10000
        mask, attributes["mask_filter_value"] = b.integers(2), d.pick(-4.0, -1e30)
        mask = b.node("ReduceSum", mask, [1], keepdims=0) if d.chance() else mask
    if d.chance():
        return b.fused("Attention", x, *b.weights(x, (depth, 3 * width), 1, depth), mask, channels=width, **attributes)
    parts = [_matmul(b, y, width) for y in (x, *[d.pick(*b.tensors)] * 2)]
    return b.fused("MultiHeadAttention", *parts, b.parameter((3 * width,)) if d.chance() else None, mask, **attributes)


def _embedding(b: _Builder, x: Value) -> Value:
    channels, has_segments = x.shape[2], b.draw.chance()
    tables = [b.parameter((rows, channels)) for rows in (11, 130)]
    segments = (b.integers(2), b.parameter((2, channels))) if has_segments else (None, None)
    operands = b.integers(11), segments[0], *tables, segments[1], *(b.parameter((channels,)) for _ in range(2))
    y, _ = b.nodes("EmbedLayerNormalization", *operands, count=2, domain=_DOMAIN, epsilon=0.1)
    return b.node("Add", x, y)


def _regions(b: _Builder, x: Value) -> Value:
    """Pools a few regions of the sequence as an image, and adds each channel's largest result."""
    d, count = b.draw, b.draw.between(1, 4)
    corners = d.random.uniform(-2, 6, (count, 2))
    regions = np.concatenate([corners, corners + d.random.uniform(0, 9, (count, 2))], 1)
    image = b.node("Unsqueeze", b.node("Transpose", x, perm=[0, 2, 1]), [3])
    sizes = {"output_height": d.between(1, 3), "output_width": d.between(1, 2), "sampling_ratio": d.between(0, 2)}
    y = b.node("RoiAlign", image, regions, [0] * count, **sizes)
    return b.node("Add", x, b.node("ReduceMax", y, [0, 2, 3], keepdims=0))


def _determinant(b: _Builder, x: Value) -> Value:
    size = b.draw.between(1, 4)
    matrices = b.node("Reshape", b.node("Tanh", _matmul(b, x, size * size)), [0, 0, size, size])
    return b.node("Add", x, b.node("Unsqueeze", b.node("Det", matrices), [2]))


def _counts(b: _Builder, x: Value) -> Value:
    """Adds how often each step's number occurs in the input."""
    numbers = b.integers(b.draw.pick(2, 9, 200))
    *_, inverse, counts = b.nodes("Unique", b.node("Cast", numbers, to=FLOAT), count=4, sorted=b.draw.between(0, 1))
    each = b.node("Reshape", b.node("Cast", b.node("Gather", counts, inverse), to=FLOAT), b.node("Shape", numbers))
    return b.node("Add", x, b.node("Unsqueeze", b.node("Reciprocal", each), [2]))


_LAYERS: dict[Callable[[_Builder, Value], Value], int] = {
    _matmul: 2,
    _gemm: 2,
    _conv: 3,
    _gelu: 2,
    _skip_norm: 3,
    _attention: 5,
    _embedding: 1,
    _regions: 1,
    _determinant: 1,
    _counts: 1,
}


def fused_graph(draw: Draw) -> RandomModel:
    b = _Builder(draw)
    b.tensors.append(b.sequence(draw.pick(*_CHANNELS)))
    return b.finish(draw.grow(b.tensors, {partial(layer, b): weight for layer, weight in _LAYERS.items()}, 5))
