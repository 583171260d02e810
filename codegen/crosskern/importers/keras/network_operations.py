"""The operations of `keras.ops.nn` and `keras.ops.image`, other than the elementwise ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from crosskern.importers.keras import arrays
from crosskern.importers.keras.images import convolved, either_format, pooled, resized
from crosskern.importers.keras.operands import axes_of, for_each_axis, ints, named_type, tensor
from crosskern.importers.keras.promotion import floating, promoted
from crosskern.importers.model import Converter, require
from crosskern.ir.dtypes import FLOAT32, INT64
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import functions as fn
from crosskern.ops import movement as mv
from crosskern.ops.attention import CAUSAL, attention
from crosskern.ops.basic import apply, cast, constant
from crosskern.ops.positional import one_hot
from crosskern.ops.reductions import inverse_rms, softmax, standardise

_EPSILON = 1e-7  # Keras' default


def _normalize(x: Node, *, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Node:
    x, least = floating(x), _EPSILON if epsilon is None else epsilon
    if order == 2:
        return arrays.l2_normalised(x, axes_of(x, axis), least * least)
    return apply(lambda v, size: v / call("max", size, least), x, arrays.vector_norm(x, order, [axis], keepdims=True))


def _rms_norm(x: Node, scale: Any = None, *, axis: Any = -1, epsilon: float | None = None) -> Node:
    y = apply("multiply", x, inverse_rms(x, ints(axis), _EPSILON if epsilon is None else epsilon))
    return y if scale is None else apply("multiply", y, tensor(scale, x.dtype))


def _one_hot(x: Node, *, num_classes: int, axis: int = -1, dtype: str | None = None) -> Node:
    on, off = (constant(value, named_type(dtype) if dtype else FLOAT32) for value in (1, 0))
    return one_hot(cast(x, INT64), num_classes, on, off, axis)


def _pool(op: str, x: Node, *, pool_size: Any, strides: Any = None, padding: str = "valid") -> Node:
    size, steps = (for_each_axis(value, x.rank - 2) for value in (pool_size, strides))
    return pooled(op, x, pool_size=size, strides=steps, padding=padding)


def _resize(
    x: Node,
    *,
    size: Any,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
) -> Node:
    require("the type of its input", x.dtype.name, "float32")
    return resized(x, ints(size), interpolation, crop_to_aspect_ratio)


def _patches(x: Node, *, size: Any, strides: Any = None, dilation_rate: Any = 1, padding: str = "valid") -> Node:
    require("the rank of its input", x.rank, 4)
    sizes, steps, rates = (for_each_axis(value, 2) for value in (size, strides or size, dilation_rate))
    return arrays.patches(x, sizes, steps, rates, padding)


def _blocks(move: Callable[[Node, int], Node], x: Node, block_size: int, data_format: str = "channels_last") -> Node:
    require("data_format", data_format, "channels_last")
    return move(x, block_size)


def _layer_norm(x: Node, gamma: Any = None, beta: Any = None, *, axis: Any = -1, epsilon: float | None = None) -> Node:
    y = standardise(x, ints(axis), _EPSILON if epsilon is None else epsilon)
    for op, values in (("multiply", gamma), ("add", beta)):
        if values is not None:
            require("the axis of its gamma or beta", ints(axis)[0] % x.rank, x.rank - 1)
            y = apply(op, y, tensor(values, x.dtype))
    return y


def _conv(
    is_depthwise: bool,
    x: Node,
    kernel: Any,
    *,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Node:
    require("data_format", data_format, None, "channels_last")
    steps, rates = (for_each_axis(value, x.rank - 2) for value in (strides, dilation_rate))
    return convolved(x, tensor(kernel, x.dtype), padding, steps, rates, is_depthwise)


def _attention(query: Node, key: Node, value: Node, *, scale: float | None = None, is_causal: bool = False) -> Node:
    """Converts DotProductAttention, whose operands have their positions before their heads."""
    q, k, v = (mv.transpose(x, (0, 2, 1, 3)) for x in promoted(query, key, value))
    return mv.transpose(attention(q, k, v, scale=scale, band=CAUSAL if is_causal else None).output, (0, 2, 1, 3))


CONVERTERS: dict[str, Converter] = {
    "AveragePool": either_format(partial(_pool, "mean")),
    "Conv": partial(_conv, False),
    "DepthToSpace": partial(_blocks, mv.depth_to_space),
    "DepthwiseConv": partial(_conv, True),
    "DotProductAttention": _attention,
    "ExtractPatches": either_format(_patches),
    "Glu": lambda x, axis=-1: apply(lambda a, b: a * fn.sigmoid(b), *arrays.equal_parts(x, 2, axis)),
    "LayerNorm": _layer_norm,
    "LogSoftmax": lambda x, axis=-1: softmax(floating(x), axes_of(x, axis), log=True),
    "MaxPool": either_format(partial(_pool, "max")),
    "Normalize": _normalize,
    "OneHot": _one_hot,
    "RGBToGrayscale": either_format(arrays.grey),
    "RMSNorm": _rms_norm,
    "Resize": either_format(_resize),
    "Softmax": lambda x, axis=-1: softmax(floating(x), axes_of(x, axis)),
    "SpaceToDepth": partial(_blocks, mv.space_to_depth),
}
