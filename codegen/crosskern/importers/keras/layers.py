"""Keras' dense, normalising, merging and reshaping layers."""

import functools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from crosskern.errors import NotSupported
from crosskern.importers.keras.activations import Activation, listed
from crosskern.importers.keras.arrays import l2_normalised
from crosskern.importers.keras.weights import Weights, biased, expect, expect_with_bias
from crosskern.importers.model import Converter, choice
from crosskern.ir.dtypes import FLOAT32, INT32, INT64, limits
from crosskern.ir.expr import call
from crosskern.ir.graph import Node
from crosskern.ops import linear
from crosskern.ops import movement as mv
from crosskern.ops.basic import apply, as_axis, cast, constant, reshape
from crosskern.ops.checks import reject_outside
from crosskern.ops.positional import one_hot
from crosskern.ops.reductions import batch_norm, inverse_rms, reduce, standardise

Axes = int | Sequence[int]


def _dense(x: Node, *, weights: Weights, units: int, activation: Activation, use_bias: bool) -> Node:
    w, *bias = expect_with_bias(weights, (x.shape[-1], units), channels=units, use_bias=use_bias)
    return activation(biased(linear.matmul(cast(x, FLOAT32), w), bias))


def _embedding(
    x: Node, *, weights: Weights, major: int, input_dim: int, output_dim: int, mask_zero: bool = False
) -> Node:
    """Converts Embedding. Its mask is a tensor of its own."""
    (table,) = expect(weights, (input_dim, output_dim))
    return mv.gather(table, x if x.dtype.kind in "iu" else cast(x, INT32), 0, wraps=major > 2)


def _category_encoding(x: Node, *, major: int, num_tokens: int, output_mode: str) -> Node:
    total = choice("output_mode", output_mode, {"one_hot": None, "multi_hot": "max", "count": "add"})
    tokens = cast(x, INT64)
    if total and x.rank > 2:
        raise NotSupported(f"{output_mode} is supported for a vector or a matrix, not for {list(x.shape)}")
    if total or major == 2:  # Keras 3 passes over a token that is too large
        reject_outside(tokens, 0, num_tokens - 1 if major == 2 else int(limits(INT64)[1]), "a token")
    if not total and x.shape[-1] == 1 and (x.rank > 1 or major == 2):
        tokens = mv.squeeze(tokens, [-1])
    flags = one_hot(tokens, num_tokens, constant(1, FLOAT32), constant(0, FLOAT32), -1)
    return reduce(total, flags, [-2], keep=False) if total else flags


def _axes(x: Node, axis: Axes | None) -> list[int]:
    return sorted(as_axis(a, x.rank) for a in listed(axis))


def _spread(values: Node, x: Node, axes: Sequence[int]) -> Node:
    return reshape(values, [extent if axis in axes else 1 for axis, extent in enumerate(x.shape)])


def _affine_shapes(shape: Sequence[int], center: bool, scale: bool) -> list[Sequence[int]]:
    """The shapes of gamma and beta, for those of them that the layer has."""
    return [shape for is_learnt in (scale, center) if is_learnt]


def _batch_norm(x: Node, *, weights: Weights, axis: Axes, epsilon: float, center: bool, scale: bool) -> Node:
    if len(axes := _axes(x, axis)) != 1:
        raise NotSupported(f"axis={axis!r} is not supported, only one axis")
    depth = x.shape[axes[0]]
    *learnt, mean, variance = expect(weights, *_affine_shapes([depth], center, scale), [depth], [depth])
    gamma = learnt[0] if scale else constant([1] * depth, FLOAT32)
    beta = learnt[-1] if center else constant([0] * depth, FLOAT32)
    return batch_norm(cast(x, FLOAT32), axes[0], gamma, beta, mean, variance, epsilon)


def _affine(x: Node, weights: Weights, axes: Sequence[int], center: bool, scale: bool) -> Node:
    shapes = _affine_shapes([x.shape[axis] for axis in axes], center, scale)
    learnt = [_spread(w, x, axes) for w in expect(weights, *shapes)]
    return biased(apply("multiply", x, learnt[0]), learnt[1:]) if scale else biased(x, learnt)


def _layer_norm(x: Node, *, weights: Weights, axis: Axes, epsilon: float, center: bool, scale: bool) -> Node:
    return _affine(standardise(x, _axes(x, axis), epsilon), weights, _axes(x, axis), center, scale)


def _rms_norm(x: Node, *, weights: Weights, axis: Axes, epsilon: float) -> Node:
    return _affine(apply("multiply", x, inverse_rms(x, _axes(x, axis), epsilon)), weights, _axes(x, axis), False, True)


def _unit_norm(x: Node, *, major: int, axis: Axes) -> Node:
    return l2_normalised(cast(x, FLOAT32), _axes(x, axis), 1e-12 if major == 2 else 1e-24)


def _group_norm(
    x: Node, *, weights: Weights, groups: int, axis: int, epsilon: float, center: bool, scale: bool
) -> Node:
    axis = as_axis(axis, x.rank)
    grouped = reshape(x, (*x.shape[:axis], x.shape[axis] if groups == -1 else groups, -1, *x.shape[axis + 1 :]))
    unit = standardise(grouped, [a for a in range(1, grouped.rank) if a != axis], epsilon)
    return _affine(reshape(unit, x.shape), weights, [axis], center, scale)


def _normalization(
    x: Node, *, weights: Weights, axis: Axes | None, mean: Any = None, variance: Any = None, invert: bool = False
) -> Node:
    axes = _axes(x, axis)
    shape = [x.shape[a] for a in axes]
    if mean is None:
        statistics = expect(weights, shape, shape, ())[:2]
    else:
        statistics = [constant(values, FLOAT32) for values in (mean, variance)]
    centre, spread = (w if w.size == 1 and w.rank <= x.rank else _spread(w, x, axes) for w in statistics)
    deviation = apply(lambda v: call("max", call("sqrt", v), 1e-7), spread)
    return apply(lambda v, m, d: m + v * d if invert else (v - m) / d, cast(x, FLOAT32), centre, deviation)


def _rescaling(x: Node, *, scale: Any, offset: Any = 0.0) -> Node:
    factor, shift = constant(scale, FLOAT32), constant(offset, FLOAT32)
    if factor.rank and x.rank == 4 and x.shape[1] == factor.size > 1 and x.shape[-1] != factor.size:
        raise NotSupported("a scale for each channel is only supported with channels last")
    return apply(lambda v, a, b: v * a + b, cast(x, FLOAT32), factor, shift)


def _merge(op: str, parts: Sequence[Node]) -> Node:
    """Converts a merging layer. Keras gives a tensor of lower rank its new axes after the batch."""
    rank = max(x.rank for x in parts)
    aligned = [reshape(x, (x.shape[0], *[1] * (rank - x.rank), *x.shape[1:])) for x in parts]
    return functools.reduce(partial(apply, op), aligned)


def _average(parts: Sequence[Node]) -> Node:
    """Converts Average. Integers are summed in their own type, and divided in the smallest float that holds it."""
    total = _merge("add", parts)
    return apply("divide", cast(total, np.promote_types(total.dtype, FLOAT32)), len(parts))


def _flatten(x: Node, *, data_format: str | None = None) -> Node:
    is_first = choice("data_format", data_format, {None: False, "channels_last": False, "channels_first": True})
    return reshape(mv.channels_last(x) if is_first and x.rank > 1 else x, (x.shape[0], -1))


def _layer_scale(x: Node, *, weights: Weights, projection_dim: int, init_values: float) -> Node:
    return apply("multiply", x, *expect(weights, [projection_dim]))


_MERGES = {"Add": "add", "Maximum": "max", "Minimum": "min", "Multiply": "multiply", "Subtract": "subtract"}
CONVERTERS: dict[str, Converter] = {
    **{name: partial(_merge, op) for name, op in _MERGES.items()},
    "ActivityRegularization": lambda x, l1=0, l2=0: x,
    "Average": _average,
    "BatchNormalization": _batch_norm,
    "CategoryEncoding": _category_encoding,
    "Concatenate": lambda parts, axis=-1: mv.concat([parts] if isinstance(parts, Node) else parts, axis),
    "Dense": _dense,
    "Embedding": _embedding,
    "Flatten": _flatten,
    "GroupNormalization": _group_norm,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "Normalization": _normalization,
    "Permute": lambda x, dims: mv.transpose(x, (0, *dims)),
    "RMSNormalization": _rms_norm,
    "RepeatVector": lambda x, n: mv.tile(mv.unsqueeze(x, [1]), (1, n, 1)),
    "Rescaling": _rescaling,
    "Reshape": lambda x, target_shape: reshape(x, (x.shape[0], *target_shape)),
    "UnitNormalization": _unit_norm,
    # The layers that keras.applications defines for ConvNeXt and InceptionResNetV2.
    "applications.CustomScaleLayer": lambda parts, scale: apply(lambda a, b: a + b * scale, *parts),
    "applications.LayerScale": _layer_scale,
    "applications.StochasticDepth": lambda x, drop_path_rate: x,
}
